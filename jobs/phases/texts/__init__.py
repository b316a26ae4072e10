"""Measure texts in a model's tokens, and cut them into chunks."""
