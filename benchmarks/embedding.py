"""Embedding and reranking texts of mixed lengths, against sentence-transformers on the same cores.

Both sides are timed from texts to answers, with the model loaded. batchline's time also covers its queue and saving.
"""

import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.ranks import checkpoint
from tests.support.site import Site, read_rows

from .measuring import Run, choose, interleaved, run_job

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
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
    rows: list[dict[str, Any]], read: Callable[[Any], Any], peer: Callable[[], Any], runs: int
) -> None:
    """`read` gives a response's numbers, which must be the peer's."""
    answers = {}

    def ours() -> Run:
        with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
            run = run_job(site, rows)
            lines = read_rows((Path(folder) / "results.jsonl").read_text())
        answers["ours"] = np.ravel([read(line["response"]["body"]) for line in lines])
        return run

    def theirs() -> Run:
        began = time.perf_counter()
        answers["theirs"] = np.ravel(peer())
        return Run(time.perf_counter() - began, 0, {})

    timed = interleaved({"batchline": ours, "sentence-transformers": theirs}, runs)
    np.testing.assert_allclose(answers["ours"], answers["theirs"], atol=1e-3)
    own, other = (run.seconds for run in timed.values())
    tokens = timed["batchline"].tokens["prompt"]
    print(
        f"{TEXTS / own:.0f} texts/s ({tokens:,} tokens), {other / own:.2f} times sentence-transformers' speed"
    )


def embed(runs: int) -> None:
    texts = mixed_texts(TEXTS)
    model = SentenceTransformer(str(checkpoint(EMBEDDER).folder), device="cpu")
    model.encode(texts[:32])
    rows = [
        {"custom_id": index, "url": "/v1/embeddings", "body": {"model": EMBEDDER, "input": text}}
        for index, text in enumerate(texts)
    ]
    compare(rows, lambda body: body["data"][0]["embedding"], lambda: model.encode(texts), runs)


def rerank(runs: int) -> None:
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

    compare(rows, scores, lambda: model.predict(pairs), runs)


if __name__ == "__main__":
    choose(__doc__, [embed, rerank])
