"""Score each of a row's possible answers."""
