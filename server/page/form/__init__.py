"""Serve the form at /new, which checks and submits a job."""
