"""What a worker does besides running rows."""
