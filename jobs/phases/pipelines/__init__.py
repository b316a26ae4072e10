"""Run the phases that a task file lists. Each reads a table and makes one."""
