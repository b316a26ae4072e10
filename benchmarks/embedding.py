"""Embedding and reranking texts of mixed lengths, against sentence-transformers on the same cores.

Both sides are timed from texts to answers, with the model loaded. batchline's time also covers its queue and saving.
"""

import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.ranks import checkpoint
from tests.support.site import Site, read_rows

from .measuring import Run, choose, interleaved, run_job

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PEER = "sentence-transformers"
FLOAT32 = "--dtype float32"
ROUNDED = ["--dtype bfloat16", "--quantize int8"]
TEXTS = 1000
DOCUMENTS = 20  # for each query
_WORDS = [
    "the",
    "a",
    "of",
    "to",
    "and",
    "in",
    "is",
    "was",
    "for",
    "with",
    "on",
    "farmer",
    "river",
    "market",
    "basket",
    "teacher",
    "window",
    "carried",
    "opened",
    "quickly",
    "unbelievable",
    "photosynthesis",
    "1984",
    "e-mail",
    "government",
    "reviews",
    "battery",
    "shipping",
    "disappointed",
    "recommend",
    ",",
    ".",
]


def mixed_texts(count: int) -> list[str]:
    """From titles to passages: 3 to 160 words, with a median of 30."""
    rng = random.Random(0)
    lengths = [min(max(round(rng.lognormvariate(3.4, 0.9)), 3), 160) for _ in range(count)]
    return [" ".join(rng.choices(_WORDS, k=length)) for length in lengths]


def compare(
    rows: list[dict[str, Any]],
    read: Callable[[Any], Any],
    peer: Callable[[], Any],
    runs: int,
    settings: list[str],
) -> None:
    """Time batchline with each setting. `read` gives a response's numbers, which in float32 must be the peer's."""
    answers = {}

    def ours(flags: str) -> Run:
        with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
            run = run_job(site, rows, *flags.split())
            lines = read_rows((Path(folder) / "results.jsonl").read_text())
        answers[flags] = np.array([read(line["response"]["body"]) for line in lines])
        return run

    def theirs() -> Run:
        began = time.perf_counter()
        answers[PEER] = np.reshape(peer(), (len(rows), -1))
        return Run(time.perf_counter() - began, 0, {})

    timed = interleaved({flags: partial(ours, flags) for flags in settings} | {PEER: theirs}, runs)
    for flags in settings:
        run, own, exact = timed[flags], answers[flags], answers[PEER]
        if flags == FLOAT32:
            np.testing.assert_allclose(own, exact, atol=1e-3)
        cosines = (own * exact).sum(1) / np.linalg.norm(own, axis=1) / np.linalg.norm(exact, axis=1)
        print(
            f"{flags}: {TEXTS / run.seconds:.0f} texts/s ({run.tokens['prompt']:,} tokens), "
            f"{timed[PEER].seconds / run.seconds:.2f} times the speed of {PEER}. "
            f"The cosine to its answers is {cosines.mean():.5f} (least {cosines.min():.5f}), "
            f"and no number is off by over {abs(own - exact).max():.2g}"
        )


def embed(runs: int, settings: list[str] | None = None) -> None:
    texts = mixed_texts(TEXTS)
    model = SentenceTransformer(str(checkpoint(EMBEDDER).folder), device="cpu")
    model.encode(texts[:32])
    rows = [
        {"custom_id": index, "url": "/v1/embeddings", "body": {"model": EMBEDDER, "input": text}}
        for index, text in enumerate(texts)
    ]

    def vector(body: Any) -> list[float]:
        return body["data"][0]["embedding"]

    compare(rows, vector, lambda: model.encode(texts), runs, settings or [FLOAT32])


def rerank(runs: int, settings: list[str] | None = None) -> None:
    texts = mixed_texts(TEXTS)
    pairs = [(f"which farmer opened window {index // DOCUMENTS}", text) for index, text in enumerate(texts)]
    model = CrossEncoder(str(checkpoint(RERANKER).folder), device="cpu")
    model.predict(pairs[:32])
    bodies = [
        {"model": RERANKER, "query": pairs[start][0], "documents": texts[start : start + DOCUMENTS]}
        for start in range(0, TEXTS, DOCUMENTS)
    ]
    rows = [{"custom_id": index, "url": "/v1/rerank", "body": body} for index, body in enumerate(bodies)]

    def scores(body: Any) -> list[float]:
        return [one["relevance_score"] for one in sorted(body["results"], key=lambda one: one["index"])]

    compare(rows, scores, lambda: model.predict(pairs), runs, settings or [FLOAT32])


def embed_rounded(runs: int) -> None:
    embed(runs, ROUNDED)


def rerank_rounded(runs: int) -> None:
    rerank(runs, ROUNDED)


if __name__ == "__main__":
    choose(__doc__, [embed, rerank, embed_rounded, rerank_rounded])
