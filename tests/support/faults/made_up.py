"""What a fake rank answers. A test can work it out for itself."""

import hashlib


def made_up_text(fingerprint, prompt, seed=None, sample=0):
    """`seed` is None for a greedy row."""
    drawn = None if seed is None else (seed, sample)
    return hashlib.sha256(repr((fingerprint, prompt, drawn)).encode()).hexdigest()


def made_up_scores(fingerprint, prompt, labels):
    """All models nearly agree on these. A label that ends with "!" is one that they favour in every row."""

    def draw(*seed):
        return int(made_up_text(None, seed)[:8], 16) / 16**8

    return {
        one: 6 * draw(prompt, one) + draw(fingerprint, prompt, one) + 20 * one.endswith("!") - 30
        for one in labels
    }
