"""How right each way of labelling is on Banking77, and what it costs beside a head made with other libraries."""

import csv
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from batchline.jobs import Client
from batchline.jobs.labelling.learning.examples import DEFAULT_EMBEDDER
from tests.support.ranks import SMOL

from ..tables import Plan, Table

Rows = list[dict[str, str]]  # with the columns text and category
EXAMPLES = 10  # of each intent
ASKING = "Name the intent of this message to a bank."
METHODS: dict[str, dict[str, Any]] = {
    "MiniLM, `--examples`": {"model": DEFAULT_EMBEDDER, "examples": True},
    "MiniLM, `--labels` alone": {"model": DEFAULT_EMBEDDER},
    "SmolLM2-135M, `--examples`": {"model": SMOL, "examples": True},
    "SmolLM2-135M, `--labels` alone": {"model": SMOL, "system": ASKING},
    "The same, `--calibrate blank`": {"model": SMOL, "system": ASKING, "calibrate": "blank"},
}


def by_intent(path: Path | None) -> dict[str, Rows]:
    """Group the file's rows, each group in a seeded random order."""
    assert path
    groups: dict[str, Rows] = defaultdict(list)
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            groups[row["category"]].append({"text": row["text"], "category": row["category"]})
    return {intent: random.Random(intent).sample(rows, len(rows)) for intent, rows in sorted(groups.items())}


@contextmanager
def fresh_client() -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as folder:
        yield Client(home=folder)


def peer(examples: Rows, rows: Rows) -> tuple[float, float]:
    """Return the accuracy and the seconds of sentence-transformers with scikit-learn's cross-validated regression."""
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegressionCV

    model = SentenceTransformer(DEFAULT_EMBEDDER, device="cpu")
    model.encode(["to warm up"])
    began = time.monotonic()
    head = LogisticRegressionCV(Cs=[1, 10, 100, 1000], cv=5, max_iter=200)
    head.fit(model.encode([row["text"] for row in examples]), [row["category"] for row in examples])
    accuracy = head.score(model.encode([row["text"] for row in rows]), [row["category"] for row in rows])
    return float(accuracy), time.monotonic() - began


def measure(plan: Plan) -> Table:
    groups = by_intent(plan.labelled)
    few, every = (
        random.Random(0).sample(list(groups), plan.size(8, 2)),
        list(groups)[: plan.size(len(groups), 3)],
    )
    cells: dict[str, list[str]] = defaultdict(list)
    with (
        fresh_client() as client,
        client.session(template="{{ text }}", progress=False, device="cpu") as session,
    ):
        for model in (SMOL, DEFAULT_EMBEDDER):  # so that no job's time includes loading it
            session.run([{"text": "to warm up"}], model=model, labels="a,b")
        for intents in (few, every):
            examples = [row for intent in intents for row in groups[intent][:EXAMPLES]]
            for name, method in METHODS.items():
                # A generating model gets fewer rows of the many intents, and fewest where it only guesses.
                is_slow = method["model"] == SMOL and intents is every
                each = (3 if "examples" in method else 1) if is_slow else EXAMPLES
                rows = [
                    row
                    for intent in intents
                    for row in groups[intent][EXAMPLES : EXAMPLES + plan.size(each, 1)]
                ]
                given = (
                    {"examples": examples, "gold": "category"}
                    if "examples" in method
                    else {"labels": intents}
                )
                began = time.monotonic()
                session.run(rows, name="job", **method | given)
                seconds, found = time.monotonic() - began, client.evaluate("job", "category")
                cells[name].append(f"{found['accuracy']:.1%} of {found['rows']}")
                if intents is every:
                    cells[name] += [f"{found['calibration']['error']:.3f}", f"{seconds:.1f} s"]
                print(f"  {name}: {cells[name]}", flush=True)
            rows = [row for intent in intents for row in groups[intent][EXAMPLES : 2 * EXAMPLES]]
            accuracy, seconds = peer(examples, rows)
            own = cells["MiniLM in sentence-transformers, with scikit-learn's head"]
            own += [f"{accuracy:.1%} of {len(rows)}", *(["", f"{seconds:.1f} s"] if intents is every else [])]
    titles = [
        "Method",
        f"{len(few)} intents",
        f"{len(every)} intents",
        "Their calibration error",
        "Their time",
    ]
    return Table(titles, [[name, *own] for name, own in cells.items()])
