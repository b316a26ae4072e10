"""What a fake rank answers. A test can work it out for itself."""

import hashlib


def made_up_text(fingerprint, prompt, seed=None, sample=0):
    """`seed` is None for a greedy row."""
    drawn = None if seed is None else (seed, sample)
    return hashlib.sha256(repr((fingerprint, prompt, drawn)).encode()).hexdigest()
