"""What a fake rank answers. A test can work it out for itself."""

import hashlib


def made_up_text(fingerprint, prompt, seed=None, sample=0):
    """`seed` is None for a greedy row."""
    drawn = None if seed is None else (seed, sample)
    return hashlib.sha256(repr((fingerprint, prompt, drawn)).encode()).hexdigest()


def made_up_vector(text):
    """Texts that have words in common lie close together."""
    each = (
        [byte - 127.5 for byte in hashlib.sha256(word.encode()).digest()]
        for word in text.casefold().split() or "?"
    )
    return [sum(column) for column in zip(*each, strict=True)]


def made_up_scores(fingerprint, prompt, labels):
    """All models nearly agree on these. A label that ends with "!" is one that they favour in every row.

    A prompt or a last message that has the words "about card" gets the label card.
    """
    asked = prompt[-1]["content"] if isinstance(prompt[-1], dict) else str(prompt).rpartition("\n\n")[2]

    def draw(*seed):
        return int(made_up_text(None, seed)[:8], 16) / 16**8

    return {
        one: 6 * draw(prompt, one)
        + draw(fingerprint, prompt, one)
        + 20 * (one.endswith("!") or f"about {one}" in asked)
        - 30
        for one in labels
    }
