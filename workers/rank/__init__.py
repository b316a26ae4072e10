"""The code that runs inside a rank's process."""
