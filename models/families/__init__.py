"""What only one family of models needs."""
