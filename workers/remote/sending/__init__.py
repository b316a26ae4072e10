"""Send rows to another engine's server: how many at once, and what to do when a call fails."""
