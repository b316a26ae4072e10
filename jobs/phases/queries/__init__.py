"""Run a user's SQL over a job's tables, in a child process with caps.

The child imports this package by itself, since the rest of batchline is slow to import. So `child.py`, and what
it imports, use nothing outside this folder.
"""
