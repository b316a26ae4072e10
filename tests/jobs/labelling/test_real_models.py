"""Calibration and a cascade on real models, held against gold labels and against plain jobs."""

import csv
import itertools

import pytest

from tests.support.ranks import SMOL

LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
SYSTEM = "Say whether the review is positive or negative."
WORDS = {
    "positive": ("wonderful", "great", "lovely", "superb", "perfect"),
    "negative": ("awful", "bad", "dreadful"),
}
THINGS = ("film", "meal", "hotel", "book", "show")
REVIEWS = [
    {"text": f"The {thing} was {word}.", "gold": gold}
    for gold, words in WORDS.items()
    for word, thing in itertools.product(words, THINGS)
]
OPTIONS = {"template": "{{ text }}", "system": SYSTEM, "labels": list(WORDS), "reuse": True}


def table(site, job):
    site.finish(job)
    site.client.write_results(job, path := site.folder / "out.csv")
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.long
def test_gold_rows_calibrate_a_real_model_and_a_cascade_keeps_to_the_large_one(embedded):
    embedded.worker()
    own, large = (
        [row["label"] for row in table(embedded, embedded.submit(REVIEWS, model=model, **OPTIONS))]
        for model in (SMOL, LARGE)
    )
    job = embedded.submit(REVIEWS, model=SMOL, calibrate="gold", **OPTIONS)
    calibrated = [row["label"] for row in table(embedded, job)]
    right = [
        sum(label == row["gold"] for label, row in zip(one, REVIEWS, strict=True))
        for one in (own, calibrated)
    ]
    assert right[0] < right[1] and embedded.client.evaluate(job, "gold")["accuracy"] >= 0.85

    job = embedded.submit(REVIEWS, model=LARGE, cascade=SMOL, agreement=0.7, seed=1, **OPTIONS)
    rows = table(embedded, job)
    assert {row["answered_by"] for row in rows} == {SMOL, LARGE}
    for row, small_label, large_label in zip(rows, own, large, strict=True):
        assert row["label"] == (small_label if row["answered_by"] == SMOL else large_label)
    assert sum(row["label"] == label for row, label in zip(rows, large, strict=True)) >= 0.7 * len(rows)
