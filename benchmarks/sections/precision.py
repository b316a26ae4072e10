"""How far each way of rounding moves a language model's perplexity, and an embedding model's vectors."""

from contextlib import closing

import numpy as np

from batchline.engine.requests.result import numbers_of
from batchline.engine.requests.tasks import Embed
from tests.support.perplexity import perplexity
from tests.support.ranks import SMOL, Ranks, checkpoint
from tests.support.requests import request_of

from ..tables import Plan, Table
from ..workloads import EMBEDDER, mixed_texts

# These are what an embedding model can take too, on a CPU.
WEIGHTS = [{"dtype": "bfloat16"}, {"quantize": "int8"}]
FP8 = [{"quantize": "fp8"}, {"kv_cache_dtype": "fp8"}]


def prepare() -> None:
    checkpoint(SMOL)
    checkpoint(EMBEDDER)


def unit_vectors(ranks: Ranks, texts: list[str], **options: str) -> np.ndarray:
    [result] = ranks.run(EMBEDDER, [request_of(prompts=texts, task=Embed())], **options)
    vectors = np.array([numbers_of(vector) for vector in result["embeddings"]])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def measure(plan: Plan) -> Table:
    passages, texts = plan.size(16, smoke=1), mixed_texts(plan.size(200, smoke=4))
    lines = []
    with closing(Ranks(threads=None)) as ranks:
        exact_perplexity, exact_vectors = perplexity(ranks, SMOL, passages), unit_vectors(ranks, texts)
        for options in WEIGHTS + FP8:
            [(name, value)] = options.items()
            change = perplexity(ranks, SMOL, passages, **options) / exact_perplexity - 1
            cosine = ""
            if options in WEIGHTS:
                cosines = (unit_vectors(ranks, texts, **options) * exact_vectors).sum(axis=1)
                cosine = f"{cosines.mean():.5f} ({cosines.min():.5f})"
            lines.append([f"`--{name.replace('_', '-')} {value}`", f"{change:+.2%}", cosine])
    return Table(["Flag", "Perplexity against float32's", "Mean cosine to float32's vectors (least)"], lines)
