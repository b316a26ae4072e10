"""Gold labels: how they are matched, what they calibrate, and how fairly they then judge."""

import json
import random

import datasets
import pytest
from sklearn import metrics

from batchline.jobs import Refused
from batchline.jobs.labelling import fitting
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.queue.work import Pin
from batchline.jobs.watching.result_pages import RowsWanted, read_page
from tests.support.measured import OPTIONS, answer_all


def noise(request):
    draw = random.Random(request.input.prompts[0])
    scores = {label: draw.gauss(-5, 1) for label in request.task.labels}
    choice = {
        "text": max(scores, key=scores.get),
        "finish_reason": "stop",
        "token_ids": [],
        "label_logprobs": scores,
    }
    return {"choices": [choice]}


def test_a_label_with_no_gold_row_is_named_before_the_job(embedded):
    rows = [{"text": str(n), "gold": "card" if n < 4 else None} for n in range(12)]
    with pytest.raises(Refused, match="no row has 'loan', 'login' in 'gold'"):
        embedded.submit(rows, **OPTIONS, labels=["card", "loan", "login"], calibrate="gold")
    with pytest.raises(Refused, match="and 9,989 more"):
        embedded.submit(rows, **OPTIONS, labels=["card", *map(str, range(9999))], calibrate="gold")
    assert embedded.client.list() == []


def test_rows_of_several_files_are_told_apart_though_their_lines_are_equal(embedded):
    files = [
        embedded.file([{"text": f"{name}{n}", "gold": "ab"[n % 2]} for n in range(30)]) for name in "xyz"
    ]
    whole, sample = (
        embedded.client.submit(files, **OPTIONS, labels=["a", "b"], **more)
        for more in ({"calibrate": "gold"}, {"sample": 20})
    )
    answer_all(embedded, noise)
    compared = embedded.client.compare(whole, sample)
    assert compared["rows"] == 20
    mistakes = embedded.client.evaluate(whole, "gold")["mistakes"]
    page = read_page(embedded.backend, whole, JobOptions(**OPTIONS), RowsWanted(90), {}).rows
    named = [(one["file"], one["line"], one["columns"]["text"]) for one in mistakes + compared["differences"]]
    assert len(mistakes) == 10
    assert len(page) == 90
    for file, line, text in [*named, *((row.file, row.line, row.prompt) for row in page)]:
        assert (file, line) == (str(files["xyz".index(text[0])]), int(text[1:]) + 1)


def test_gold_rows_join_a_sample(embedded):
    rows = [{"text": str(n), "gold": "ab"[n % 2] if n < 4 else ""} for n in range(500)]
    job = embedded.submit(rows, **OPTIONS, labels=["a", "b"], calibrate="gold", sample=5)
    answer_all(embedded, noise)
    numbers = [int(row["request"]["prompt"]) for row in embedded.finish(job)]
    assert numbers[:4] == [0, 1, 2, 3] and len(numbers) == 9


def test_a_fit_is_stored_and_its_own_rows_are_judged_without_it(embedded, monkeypatch):
    confidences = []
    for first in "ab":
        rows = [{"text": str(n), "gold": "ab"[n % 2]} for n in range(1, 12)]
        rows.insert(0, {"text": "0", "gold": first, "only_here": "c"})
        rows.append({"text": "12", "gold": "c"})
        job = embedded.submit(rows, **OPTIONS, labels=["a", "b", "c"], calibrate="gold")
        answer_all(embedded, noise)
        shown = embedded.finish(job)[0]["result"]["choices"][0]["probabilities"]
        with monkeypatch.context() as patch:
            patch.setattr(fitting, "fit", None)
            assert next(embedded.client.results(job))["result"]["choices"][0]["probabilities"] == shown
            [judged] = embedded.client.evaluate(job, "only_here")["calibration"]["bins"]
        confidences.append((shown["a"], judged["confidence"]))
    # The first row's gold label moves its answer in the results, and not the answer by which it is judged.
    assert confidences[0][0] > confidences[1][0] + 0.05
    assert confidences[0][1] == pytest.approx(confidences[1][1])


@pytest.mark.parametrize("form", ["lower case", "class numbers"])
@pytest.mark.parametrize(
    "classes", [["NEGATIVE", "POSITIVE", "NOT_SURE"], None], ids=["known", "of an old job"]
)
def test_a_classifiers_gold_is_matched_to_all_its_classes(embedded, monkeypatch, form, classes):
    names = ["NEGATIVE", "POSITIVE", "NOT_SURE"]
    gold, given = [0, 0, 1, 1, 1, 0, 2, 1], [1, 0, 1, 1, 0, 0, 0, 1]
    spelt = ["negative", "positive", "not sure"]
    table = {"text": list(map(str, given)), "gold": [spelt[one] for one in gold], "stars": gold}
    dataset = datasets.Dataset.from_dict(table)
    if form == "class numbers":
        dataset = dataset.cast_column("gold", datasets.ClassLabel(names=spelt))
    dataset.to_parquet(embedded.folder / "in.parquet")
    job = embedded.client.submit(embedded.folder / "in.parquet", **OPTIONS)
    monkeypatch.setattr("tests.support.answering.PIN", Pin(None, "weights", "float32", classes))
    answer_all(
        embedded,
        lambda one: {"classes": [{"label": names[int(one.input.prompts[0])], "probs": [0.8, 0.1, 0.1]}]},
    )
    found = embedded.client.evaluate(job, "gold")
    assert found["accuracy"] == metrics.accuracy_score(gold, given)
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(gold, given, average="macro"))
    if classes:
        assert set(json.loads(json.dumps(found))["labels"]) == set(names)
        with pytest.raises(Refused, match="'stars' holds '0', '1', '2', and the job's labels are 'NEGATIVE'"):
            embedded.client.evaluate(job, "stars")
