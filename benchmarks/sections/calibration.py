"""When `--calibrate blank` helps, over many small tasks drawn from Banking77. No time is measured."""

import random
from collections import Counter, defaultdict
from statistics import mean

from tests.support.ranks import SMOL

from ..tables import Plan, Table
from .labelling import ASKING, by_intent, fresh_client

LOPSIDED = 0.8  # of the rows, for one label
ROWS = 8  # of each intent


def measure(plan: Plan) -> Table:
    groups = by_intent(plan.labelled)
    # These are each task's accuracies without and with, by whether it is lopsided.
    tasks: dict[bool, list[list[float]]] = defaultdict(list)
    options = {"model": SMOL, "system": ASKING, "template": "{{ text }}", "reuse": True}
    with fresh_client() as client, client.session(progress=False, device="cpu", **options) as session:
        for seed in range(plan.size(24, 1)):
            intents = random.Random(seed).sample(list(groups), 2 + seed % 3)
            rows = [row for intent in intents for row in groups[intent][:ROWS]]
            calibrated, plain = (session.run(rows, labels=intents, calibrate=how) for how in ("blank", None))
            [(_, commonest)] = Counter(row["label"] for row in plain).most_common(1)
            right = [mean(row["label"] == row["category"] for row in own) for own in (plain, calibrated)]
            print(
                f"  {len(intents)} intents, {commonest / len(rows):.0%} with one label: {right}", flush=True
            )
            tasks[commonest >= LOPSIDED * len(rows)].append(right)
    found = [
        [
            f"{'At least' if is_lopsided else 'Under'} {LOPSIDED:.0%} of the rows",
            f"{sum(after > before for before, after in own)} of {len(own)}",
            *(f"{mean(side):.0%}" for side in zip(*own, strict=True)),
        ]
        for is_lopsided, own in sorted(tasks.items(), reverse=True)
    ]
    return Table(
        ["Uncalibrated, one label took", "Tasks that it helped", "Right without", "Right with"], found
    )
