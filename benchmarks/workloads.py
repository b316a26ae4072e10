"""Seeded jobs of plain rows. Each word here is one token to GPT-2 and SmolLM2, so lengths need no tokenizer."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

_SLOTS = [
    ["One", "Every", "That", "Another", "This"],
    ["green", "heavy", "early", "broken", "simple", "local", "cold", "large"],
    ["train", "baker", "horse", "student", "ship", "neighbor", "doctor", "machine"],
    ["passed", "reached", "followed", "watched", "left", "joined", "missed", "crossed"],
    ["a", "the", "our", "their"],
    ["tower", "field", "crowd", "street", "island", "office", "camp", "mountain"],
    ["today", "again", "twice", "slowly", "yesterday", "alone"],
    ["."],
]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
Lengths = Iterator[tuple[str, int]]  # prompts, each with the tokens to generate


def prose(rng: random.Random, tokens: int) -> str:
    return " ".join(rng.choice(_SLOTS[index % len(_SLOTS)]) for index in range(tokens)).replace(" .", ".")


def _spread(rng: random.Random, low: int, high: int) -> int:
    """As likely in each doubling."""
    return round(low * math.exp(rng.random() * math.log(high / low)))


def mixed_lengths(rng: random.Random, rows: int) -> Iterator[tuple[int, int]]:
    return ((_spread(rng, 16, 256), _spread(rng, 8, 128)) for _ in range(rows))


def _mixed(rng: random.Random, rows: int) -> Lengths:
    return ((prose(rng, prompt), new) for prompt, new in mixed_lengths(rng, rows))


def _shared_prefix(rng: random.Random, rows: int) -> Lengths:
    """Two interleaved tasks, each with about 400 tokens of examples."""
    labels = ["city", "farm", "sea", "work"]
    examples = [
        "".join(f"Note: {prose(rng, 19)}\nTopic: {rng.choice(labels)}\n" for _ in range(15)) for _ in range(2)
    ]
    for row in range(rows):
        task = f"Task {row % 2}: name the topic of each note.\n{examples[row % 2]}"
        yield f"{task}Note: {prose(rng, rng.randint(13, 45))}\nTopic:", rng.randint(4, 16)


def _long(rng: random.Random, rows: int) -> Lengths:
    return ((prose(rng, 4000), 16) for _ in range(rows))


KINDS: dict[str, Callable[[random.Random, int], Lengths]] = {
    "mixed": _mixed,
    "shared-prefix": _shared_prefix,
    "long": _long,
}


def make_rows(kind: str, rows: int) -> list[dict[str, Any]]:
    lengths = KINDS[kind](random.Random(kind), rows)
    return [{"prompt": prompt, "max_tokens": tokens, "ignore_eos": True} for prompt, tokens in lengths]


def mixed_texts(count: int) -> list[str]:
    """Make texts of 3 to 160 words, with a median of 30. Each is numbered, since batchline computes a repeat once."""
    rng = random.Random(0)
    lengths = [min(max(round(rng.lognormvariate(3.4, 0.9)), 3), 160) for _ in range(count)]
    return [f"{number}. {prose(rng, length)}" for number, length in enumerate(lengths)]
