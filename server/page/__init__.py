"""The web page, and its data as JSON under /api/."""
