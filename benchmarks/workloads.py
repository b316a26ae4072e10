"""Seeded jobs of plain rows. Each word here is one token to GPT-2 and SmolLM2, so lengths need no tokenizer."""

import json
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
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


def _decode(rng: random.Random, rows: int) -> Lengths:
    return ((prose(rng, 16), 96) for _ in range(rows))


def _long(rng: random.Random, rows: int) -> Lengths:
    return ((prose(rng, 4000), 16) for _ in range(max(rows // 128, 1)))


def _gsm8k(path: Path, rows: int) -> Lengths:
    """Four worked examples, and then a question."""
    problems = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    examples = "".join(f"Question: {one['question']}\nAnswer: {one['answer']}\n\n" for one in problems[:4])
    return ((f"{examples}Question: {one['question']}\nAnswer:", 32) for one in problems[4 : 4 + rows])


KINDS: dict[str, Callable[[random.Random, int], Lengths]] = {
    "mixed": _mixed,
    "shared-prefix": _shared_prefix,
    "decode": _decode,
    "long": _long,
}


def make_rows(kind: str, rows: int, gsm8k: Path | None = None) -> list[dict[str, Any]]:
    lengths = _gsm8k(gsm8k, rows) if kind == "gsm8k" and gsm8k else KINDS[kind](random.Random(kind), rows)
    return [{"prompt": prompt, "max_tokens": tokens, "ignore_eos": True} for prompt, tokens in lengths]
