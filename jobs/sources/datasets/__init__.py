"""Read several files as one input: which they are, documents, and the parts of a table."""
