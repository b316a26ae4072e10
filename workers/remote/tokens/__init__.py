"""Send rows as token ids, so that templates, stops, thinking and tools mean what they do on our own engine."""
