"""Choose an engine, start it, keep it warm, and offer several as one, whether they are ours or another's."""
