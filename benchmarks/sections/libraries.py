"""batchline against what a script of one's own would use: transformers' `generate`, and sentence-transformers."""

import sys
import time
from collections.abc import Callable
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


def compare(ours: Callable[..., Run], peer: Callable[[], Run], runs: int) -> list[str]:
    """Give the cells for float32 and for int8. `ours` takes batchline's flags, and runs last in float32."""
    timed = interleaved(
        {"the peer": peer, "int8": partial(ours, "--quantize", "int8"), "float32": ours}, runs
    )
    return [speed(timed[precision], timed["the peer"]) for precision in ("float32", "int8")]


def generating(site: Site, rows: list[dict[str, Any]], runs: int) -> list[str]:
    folder = str(checkpoint(SMOL).folder)
    peer = peer_contender(
        sys.executable, "transformers_job.py", site.file(rows), GENERATE_BATCHES, folder=folder
    )
    return compare(partial(run_job, site, rows, "--model", SMOL), peer, runs)


def embedding(site: Site, texts: list[str], runs: int) -> list[str]:
    """Time both from texts to vectors, with the model loaded. In float32 the vectors must be the same."""
    model = SentenceTransformer(str(checkpoint(EMBEDDER).folder), device="cpu")
    expected = model.encode(texts[:32])
    rows = [
        {"custom_id": index, "url": "/v1/embeddings", "body": {"model": EMBEDDER, "input": text}}
        for index, text in enumerate(texts)
    ]

    def peer() -> Run:
        began = time.perf_counter()
        model.encode(texts)
        return Run(time.perf_counter() - began, 0, {})

    cells = compare(partial(run_job, site, rows), peer, runs)
    results = read_rows((site.folder / "results.jsonl").read_text())[: len(expected)]
    found = [result["response"]["body"]["data"][0]["embedding"] for result in results]
    np.testing.assert_allclose(found, expected, atol=1e-3)
    return cells


def measure(plan: Plan) -> Table:
    rows, texts = make_rows("mixed", plan.size(32, smoke=1)), mixed_texts(plan.size(1000, smoke=8))
    with new_site() as site:
        lines = [
            [
                f"{len(rows)} mixed rows",
                f"`generate` of transformers {version('transformers')}",
                *generating(site, rows, plan.runs),
            ],
            [
                f"Embedding {len(texts):,} texts of 3 to 160 words",
                f"sentence-transformers {version('sentence-transformers')}",
                *embedding(site, texts, plan.runs),
            ],
        ]
    return Table(["Job", "The peer, in float32", "float32", "`--quantize int8`"], lines)
