"""batchline against what a script of one's own would use: transformers' `generate`, and sentence-transformers."""

import sys
import time
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer

from tests.support.ranks import SMOL, checkpoint
from tests.support.site import Site, read_rows

from ..measuring import Run, interleaved, new_site, peer_contender, run_job, speed
from ..tables import Plan, Table
from ..workloads import EMBEDDER, make_rows, mixed_texts

GENERATE_BATCHES = (8, 16)  # rows


def prepare() -> None:
    checkpoint(SMOL)
    checkpoint(EMBEDDER)


def generating(site: Site, rows: list[dict[str, Any]], runs: int) -> list[str]:
    folder = str(checkpoint(SMOL).folder)
    contenders = {
        "batchline": partial(run_job, site, rows, "--model", SMOL),
        "generate": peer_contender(
            sys.executable, "transformers_job.py", site.file(rows), GENERATE_BATCHES, folder=folder
        ),
    }
    ours, theirs = interleaved(contenders, runs).values()
    return [
        f"{len(rows)} mixed rows",
        f"`generate` of transformers {version('transformers')}",
        speed(ours, theirs),
    ]


def embedding(site: Site, texts: list[str], runs: int) -> list[list[str]]:
    """Time both from texts to vectors, with the model loaded. In float32 the vectors must be the same."""
    model = SentenceTransformer(str(checkpoint(EMBEDDER).folder), device="cpu")
    model.encode(texts[:32])
    rows = [
        {"custom_id": index, "url": "/v1/embeddings", "body": {"model": EMBEDDER, "input": text}}
        for index, text in enumerate(texts)
    ]

    def peer() -> Run:
        """Time the peer, and hold its vectors against those of the run before it."""
        began = time.perf_counter()
        expected = model.encode(texts)
        seconds = time.perf_counter() - began
        results = read_rows((site.folder / "results.jsonl").read_text())
        found = [result["response"]["body"]["data"][0]["embedding"] for result in results]
        np.testing.assert_allclose(found, expected, atol=1e-3)
        return Run(seconds, 0, {})

    contenders = {
        "int8": partial(run_job, site, rows, "--quantize", "int8"),
        "float32": partial(run_job, site, rows),
        "sentence-transformers": peer,
    }
    rounded, exact, theirs = interleaved(contenders, runs).values()
    name = f"sentence-transformers {version('sentence-transformers')}"
    return [
        [f"Embedding {len(texts):,} texts of mixed lengths", name, speed(exact, theirs)],
        ["The same with `--quantize int8`", name, speed(rounded, theirs)],
    ]


def measure(plan: Plan) -> Table:
    rows, texts = make_rows("mixed", plan.size(24, smoke=1)), mixed_texts(plan.size(1000, smoke=32))
    with new_site() as site:
        lines = [generating(site, rows, plan.runs), *embedding(site, texts, plan.runs)]
    return Table(["Job", "The peer, in float32", "Speed against the peer"], lines)
