"""Learn labels from examples: read them, put them in prompts, and fit heads to their vectors."""
