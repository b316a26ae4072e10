"""Database tables and connections, and the object store."""
