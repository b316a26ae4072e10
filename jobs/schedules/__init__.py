"""Jobs that run on a cron schedule."""
