"""A reply that is more than its text: the thinking before the answer, and calls of tools."""
