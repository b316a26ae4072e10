"""What a feature costs, against the same rows without it. The engine runs alone, with no queue and no store."""

import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from batchline.models.checkpoints.files import Checkpoint
from tests.support.adapters import run_together, write_adapter
from tests.support.ranks import SMOL, Ranks, checkpoint
from tests.support.requests import request_of

from ..measuring import Run, interleaved, speed
from ..tables import Plan, Table
from ..workloads import make_rows

ADAPTERS = 4
ADAPTER_RANK = 16
# No row has the tokens to finish it, so each generates as many as it does without a schema.
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "maxLength": 40},
        "score": {"type": "integer"},
        "words": {"type": "array", "items": {"type": "string"}, "minItems": 40},
    },
    "required": ["topic", "score", "words"],
    "additionalProperties": False,
}


def prepare() -> None:
    checkpoint(SMOL)


def timed(ranks: Ranks, models: list[Checkpoint], rows: list[dict[str, Any]], **settings: Any) -> Run:
    """Time rows that the models take in turn. Each model has loaded, and the prefix cache is empty."""
    requests = [
        request_of(prompts=[row["prompt"]], max_tokens=row["max_tokens"], ignore_eos=True, **settings)
        for row in rows
    ]
    warm_up = request_of(prompts=["warm"], max_tokens=1, **settings)
    run_together(ranks, {model: [warm_up] for model in models}, fresh=True)
    began = time.perf_counter()
    results = run_together(ranks, {model: requests[at :: len(models)] for at, model in enumerate(models)})
    tokens = sum(result["completion_tokens"] for own in results.values() for result in own)
    return Run(time.perf_counter() - began, 0, {"completion": tokens})


def measure(plan: Plan) -> Table:
    rows = [
        row | {"max_tokens": plan.size(24, smoke=2)} for row in make_rows("mixed", plan.size(32, smoke=4))
    ]
    base = [checkpoint(SMOL)]
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Ranks(threads=None)) as one_rank,
        closing(Ranks(threads=None, pipeline=2)) as two_ranks,
    ):
        adapters = [
            checkpoint(write_adapter(Path(folder, str(seed)), SMOL, seed, ADAPTER_RANK, 0.02))
            for seed in range(ADAPTERS)
        ]
        features = {
            "A JSON schema": partial(timed, one_rank, base, rows, grammar=("json", SCHEMA)),
            f"{ADAPTERS} LoRA adapters of rank {ADAPTER_RANK}": partial(timed, one_rank, adapters, rows),
            "`--pipeline 2`, on the same cores": partial(timed, two_ranks, base, rows),
        }
        runs = interleaved({"plain": partial(timed, one_rank, base, rows)} | features, plan.runs)
    return Table(
        ["Feature", "Speed against plain rows"],
        [[name, speed(runs[name], runs["plain"])] for name in features],
    )
