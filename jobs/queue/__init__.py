"""The queue in the database: leases, offers, commits, status, the roster, and waking workers."""
