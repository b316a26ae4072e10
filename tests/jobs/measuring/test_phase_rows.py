"""`evaluate` and `compare` measure one phase of a job, against the columns of the table that it reads."""

import pytest
from sklearn.metrics import accuracy_score

from batchline.jobs import Refused
from tests.support.answering import plan
from tests.support.measured import ERROR, answer_all, as_told, read_csv, saying, tickets, write_csv
from tests.support.pipelines import submit

ROWS = [{"text": f"t{number}", "gold": ["yes", "no"][number % 3 == 0]} for number in range(80)]
LABELS = ["yes", "no"]


def phases(wording):
    return (
        {"name": "some", "sql": "SELECT text, gold AS truth FROM input WHERE text <> 't3' ORDER BY text"},
        {"name": "brief", "template": wording + " {{ text }}"},
        {"name": "judge", "template": "{{ brief }}", "labels": LABELS},
        {"name": "more", "template": "{{ text }}", "questions": {"apt": {"ask": "Apt?", "labels": LABELS}}},
        {"name": "last", "sql": "FROM more"},
    )


def test_a_phase_is_measured_as_scikit_learn_measures_its_table(embedded, fake_model):
    client = embedded.client
    options = {"model": str(fake_model()), "set": {"max_tokens": 1}}
    jobs = [submit(embedded, ROWS, *phases(wording), **options) for wording in ("Sum up", "Shorten")]
    embedded.fake_worker()
    one, other = map(embedded.finish, jobs)

    def column(name, rows=one):
        return [row[name] for row in rows]

    assert column("judge") != column("apt")
    for question, name in ((None, "apt"), ("judge", "judge"), ("more", "apt"), ("apt", "apt")):
        found = client.evaluate(jobs[0], "truth", question=question)
        assert (found["rows"], found["accuracy"]) == (79, accuracy_score(column("truth"), column(name)))
    compared = client.compare(*jobs, gold="truth", question="judge")
    assert 1 > compared["agreement"] == pytest.approx(accuracy_score(column("judge"), column("judge", other)))
    client.review(jobs[0], sheet := embedded.folder / "sheet.csv", n=30, question="judge")
    write_csv(sheet, [row | {"gold": row["truth"]} for row in read_csv(sheet)])
    own, others = (client.evaluate(job, sheet, question="judge") for job in jobs)
    assert "79 rows, corrected by 30" in own["shares_note"] and not own["warnings"]
    with pytest.raises(Refused, match="drawn for the question judge, and not apt"):
        client.evaluate(jobs[0], sheet)
    assert others["shares"] and "other answers of an earlier phase" in others["warnings"][0]
    biased = {"name": "judge", "template": "{{ text }}", "labels": ["yes", "no!"], "calibrate": "gold"}
    rows = [row | {"gold": row["gold"].replace("no", "no!")} for row in ROWS]
    embedded.finish(job := submit(embedded, rows, biased, **options))
    assert client.evaluate(job, "gold")["labels"]["yes"]["recall"] > 0.8  # the model itself never says yes
    with pytest.raises(Refused, match="brief, judge, apt"):
        client.evaluate(jobs[0], "truth", question="some")
    with pytest.raises(Refused, match="no column 'gold'"):
        client.evaluate(jobs[0], "gold")
    with pytest.raises(Refused, match="no phase of"):
        client.evaluate(submit(embedded, ROWS, phases("")[0]), "truth")


def test_a_phase_that_many_rows_never_reached_has_no_shares(embedded):
    def answer(request):
        if hasattr(request.task, "labels"):
            return as_told(request)
        return {"error": ERROR} if request.input.prompts[0].startswith("loan") else saying("short")

    brief = {"name": "brief", "template": "{{ text }}"}
    judge = {"name": "judge", "template": "{{ text }}", "labels": ["card", "loan", "login"]}
    job = submit(embedded, tickets(60), brief, judge, model="m", max_failed=1)
    for _ in range(3):
        plan(embedded.backend)
        answer_all(embedded, answer)
    found = embedded.client.evaluate(job, "truth")
    assert found["shares"] is None and "failed in earlier phases" in found["shares_note"]
