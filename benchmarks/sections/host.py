"""How many tokens a second the host's code allows, with a device that takes no time: 1,024 rows decoding at once."""

import json
import os
import random
import time
from pathlib import Path
from typing import Any

import numpy as np

from batchline.engine.engine import Engine
from batchline.engine.loading.model_manager import ModelManager
from batchline.engine.options import EngineOptions, Model
from batchline.engine.pipeline.ring import Ring
from batchline.engine.pipeline.stage_runner import StageRunner
from batchline.engine.requests import Request
from batchline.workers.rank.main import make_collections_rare
from tests.support.ranks import SMOL, checkpoint
from tests.support.requests import changed, request_of
from tests.support.site import Site

from .. import free_device
from ..free_device import DEVICE, SCRIPT, VOCABULARY
from ..measuring import compute_seconds, new_site
from ..tables import Plan, Table

ROWS = 1024
STEPS = 96
CONTEXT = 2048
_SENTENCE = "the customer said that a card was late and the order broken again so please refund it quickly"
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"enum": ["card", "transfer", "other"]},
        "urgency": {"type": "integer", "minimum": 1, "maximum": 5},
        "summary": {"type": "string"},
        "items": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["topic", "urgency", "summary", "items"],
    "additionalProperties": False,
}


def prepare() -> None:
    checkpoint(SMOL)


def open_engine(model: Path) -> Engine:
    free_device.install()
    make_collections_rare()
    manager = ModelManager(StageRunner(Ring(DEVICE)))
    return manager.open(Model("model", "model", str(model), EngineOptions("cuda", "bfloat16")))


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_SENTENCE.split(), k=count))


def begin_decoding(engine: Engine, rows: int, request: Request) -> None:
    """Compute every row's prompt. They share one but for its end, so that all start to decode together."""
    shared = np.random.default_rng(0).integers(100, VOCABULARY, CONTEXT - 1).tolist()
    engine.add([changed(request, id=row, seed=row, prompts=[[*shared, 100 + row]]) for row in range(rows)])
    while len(engine.runner._scheduler.running) < rows:
        engine.step()
    engine.step()


def decoding_rate(engine: Engine, plan: Plan, **settings: Any) -> float:
    """Count the tokens a second from when every row is decoding until the last has its result."""
    rows = plan.size(ROWS, smoke=8)
    request = request_of(**{"max_tokens": STEPS, "ignore_eos": True} | settings)
    rates = []
    for _ in range(plan.runs):
        begin_decoding(engine, rows, request)
        engine.generated = 0
        results = []
        began = time.perf_counter()
        while engine.busy:
            results += engine.step()
        rates.append(engine.generated / (time.perf_counter() - began))
        reasons = {result["choices"][0]["finish_reason"] for result in results}
        assert (len(results), reasons) == (rows, {"stop" if "grammar" in settings else "length"})
    return max(rates)


def schema_rate(engine: Engine, plan: Plan) -> float:
    """Have every row spell out one answer that fits the schema."""
    rng = random.Random(0)
    answer = {
        "topic": "card",
        "urgency": 3,
        "summary": words(rng, 55),
        "items": [words(rng, 4) for _ in range(4)],
    }
    [tokens] = engine.input_processors[0].tokenizer.encode([json.dumps(answer)])
    SCRIPT.tokens = np.array([0] * (CONTEXT - 1) + tokens + [0] * 4)
    rate = decoding_rate(engine, plan, grammar=("json", SCHEMA), max_tokens=200)
    SCRIPT.tokens = None
    return rate


def chat_job_rate(site: Site, model: Path, plan: Plan) -> float:
    """Time `batchline run`, whose ranks are given the free device as they start."""
    rng = random.Random(0)
    system = {"role": "system", "content": words(rng, 60)}
    settings = {"model": str(model), "max_tokens": 110, "ignore_eos": True}
    rows = [
        {"messages": [system, {"role": "user", "content": words(rng, 276)}], **settings}
        for _ in range(plan.size(3 * ROWS, smoke=8))
    ]
    (site.folder / "sitecustomize.py").write_text(
        "import sys\nif 'batchline.workers.rank.forkserver' in sys.orig_argv:\n"
        "    import benchmarks.free_device\n    benchmarks.free_device.install()\n"
    )
    path = os.pathsep.join(
        [str(site.folder), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    )
    rates = []
    for _ in range(plan.runs):
        site.cli("run", site.file(rows), "-o", "results.jsonl", env={"PYTHONPATH": path})
        [status] = site.client.list(limit=1)
        rates.append(status["tokens"]["completion"] / compute_seconds(status))
    return max(rates)


def measure(plan: Plan) -> Table:
    with new_site() as site:
        model = free_device.make_model(site.folder / "model")
        engine = open_engine(model)
        rates = {
            f"Sampling, at a context of {CONTEXT:,}": decoding_rate(engine, plan, temperature=0.8, top_p=0.9),
            "With a JSON schema": schema_rate(engine, plan),
            "`batchline run` on chats of 350 tokens, 110 out": chat_job_rate(site, model, plan),
        }
    return Table(
        ["Work", "Generated tokens a second"],
        [[work, f"{round(rate, -3):,.0f}"] for work, rate in rates.items()],
    )
