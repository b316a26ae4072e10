"""What the web page shows of jobs, against what the commands say."""

import csv
from collections import Counter

import pytest
from sqlalchemy import select, update

from batchline.engine.requests.tasks import Embed
from batchline.jobs.labelling import counting as label_counting
from batchline.jobs.labelling.counting import LabelCounter, Subject
from batchline.jobs.queue.lifecycle import advance, options_of
from batchline.jobs.watching.overview import JobFilter, job_detail, list_page
from batchline.jobs.watching.result_pages import RowsWanted, read_page
from batchline.storage.tables import events, parts
from tests.support.answering import Answerer, numbered
from tests.support.faults.made_up import made_up_scores
from tests.support.learning import Models, fake_embedder, messages, write_csv
from tests.support.servers import until

pytestmark = pytest.mark.quick
LABELS = ["card", "loan", "other!"]


def page_of(site, job, calibrations=None, **wanted):
    options = options_of(site.backend.database, job)
    return read_page(site.backend, job, options, RowsWanted(**wanted), calibrations or {})


def test_jobs_are_filtered_and_paged(site):
    ids = [site.submit(numbered(1), queue="ab"[index % 2], name=f"Run_{index}") for index in range(27)]
    site.client.cancel(ids[0])
    accented = site.client.submit(site.file(numbered(1)).rename(site.folder / "café.jsonl"))

    def listed(page=1, **wanted):
        return [one.job["id"] for one in list_page(site.backend.database, JobFilter(**wanted), page).jobs]

    assert listed() + listed(2) == [job["id"] for job in site.client.list()]
    assert listed(10**30) == listed(2)
    assert set(listed(queue="a", status="active")) == set(ids[2::2])
    assert listed(status="cancelled") == listed(search="run_0") == listed(search=ids[0][4:16]) == [ids[0]]
    assert listed(search="café") == listed(search="CAFÉ") == listed(search="cafe\u0301") == [accented]
    german = site.submit(numbered(1), name="Überprüfung der Größe")
    assert listed(search="überprüfung") == listed(search="GRÖSSE") == listed(search="uberpruf") == [german]
    assert listed(search="run_") + listed(2, search="run_") == ids[::-1]
    assert listed(search="%") == listed(search="\0") == []


def test_cursors_give_each_row_once_as_rows_arrive_and_in_either_direction(site):
    job = site.submit(numbered(100))
    answerer = Answerer(site.backend)
    seen = []
    while (requests := answerer.claim()) is not None:
        answerer.answer(requests, fail=lambda request: request.input.prompts[0].endswith("7"))
        while rows := page_of(site, job, limit=7, after=seen[-1].cursor if seen else "").rows:
            seen += rows
    expected = [(row["request"]["prompt"], "error" in row) for row in site.client.results(job)]
    assert [(row.prompt, bool(row.error)) for row in sorted(seen, key=lambda row: row.line)] == expected

    page = page_of(site, job, limit=9, before="end")
    backwards = page.rows
    while page.has_earlier:
        page = page_of(site, job, limit=9, before=backwards[0].cursor)
        backwards = page.rows + backwards
    assert backwards == seen
    assert page_of(site, job, limit=99, only_failed=True).rows == [row for row in seen if row.error]


def test_a_page_of_results_reads_only_its_own_part_and_shard(embedded, monkeypatch):
    job = embedded.submit(numbered(400))
    Answerer(embedded.backend).drain()
    store, read = embedded.backend.store, []
    get = store.get
    monkeypatch.setattr(store, "get", lambda key: read.append(key) or get(key))
    assert len(page_of(embedded, job, limit=20, before="end").rows) == 20
    assert len(read) == 2


def test_rows_of_any_dialect_and_endpoint_are_shown_as_text(embedded):
    chat = {"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": "hello"}]}
    openai = {"method": "POST", "url": "/v1/chat/completions", "body": chat}
    embedding = {"method": "POST", "url": "/v1/embeddings", "body": {"model": "m", "input": "text"}}
    rows = [openai | {"custom_id": "a"}, {"custom_id": "b", "params": chat}, embedding | {"custom_id": "c"}]
    job = embedded.submit(rows)
    answerer = Answerer(embedded.backend)
    [*chats, vector] = sorted(answerer.claim(), key=lambda request: isinstance(request.task, Embed))
    answerer.shards.record([{"id": vector.id, "embeddings": [[0.5, 0.25]], "prompt_tokens": 1}])
    answerer.answer(chats, text=lambda _: "hi")
    assert [(row.prompt, row.answers[0].text) for row in page_of(embedded, job, limit=3).rows] == [
        ("user: hello", "hi"),
        ("user: hello", "hi"),
        ("text", "An embedding of 2 numbers"),
    ]


def test_a_row_shows_what_tells_it_from_the_others(embedded):
    system = {"role": "system", "content": "Sort it. " * 600}
    messages = [system, {"role": "user", "content": "my card"}]
    body = {"model": "m", "messages": messages}
    rows = [
        {"custom_id": "r1", "method": "POST", "url": "/v1/chat/completions", "body": body},
        body | {"ticket": 7, "custom_id": "r2", "max_tokens": 3},
        {"model": "m", "prompt": f"{system['content']}my loan"},
    ]
    table = [{"n": 1, "Text": "my fee", "empty": "", "custom_id": "r3"}]
    jobs = [
        embedded.submit(rows),
        embedded.submit(table, model="m", template="Is {{ text }} due?", system=system["content"]),
    ]
    Answerer(embedded.backend).drain(text=lambda _: "")
    shown = [
        row.input
        for job in jobs
        for row in sorted(page_of(embedded, job, limit=3).rows, key=lambda row: row.line)
    ]
    assert [[one.text[-7:] for one in row.own] for row in shown] == [
        ["my card"],
        ["my card"],
        ["my loan"],
        ["my fee"],
    ]
    assert [[(one.name, one.text) for one in row.others] for row in shown] == [
        [("custom_id", "r1")],
        [("custom_id", "r2"), ("ticket", "7")],
        [],
        [("custom_id", "r3"), ("n", "1")],
    ]
    assert [one.name for one in shown[3].prompt] == ["system", "user"] and len(shown[3].prompt[0].text) < 4100


def test_the_rate_is_of_the_last_minute_and_the_chart_holds_every_row(site):
    """Three shards of 20 rows were saved 590, 40 and 20 seconds ago, and each row has three tokens."""
    database = site.backend.database
    job = site.submit(numbered(100))
    answerer = Answerer(site.backend)
    for _ in range(3):
        answerer.answer(answerer.claim())
    with database.write() as connection:
        advance(connection, database, job, "model_loaded")
        connection.execute(update(events).values(at=database.now - 600))
        for part, age in zip(connection.scalars(select(parts.c.id)).all(), (590, 40, 20), strict=True):
            connection.execute(update(parts).where(parts.c.id == part).values(saved_at=database.now - age))
    assert job_detail(database, job).pace.seconds_left is None  # nobody is computing it
    answerer.claim()
    detail = job_detail(database, job)
    pace = detail.pace
    assert (pace.rows_per_second, pace.tokens_per_second, pace.seconds_left) == pytest.approx((2 / 3, 2, 60))
    rows = [round(bar.rows_per_second * bar.seconds) for bar in detail.chart]
    assert (len(rows), sum(rows[:2]), sum(rows[2:50]), sum(rows[50:])) == (60, 20, 0, 40)


def test_a_job_that_is_still_learning_shows_its_steps_and_no_time_left(embedded):
    table, model = write_csv(embedded.folder / "in.csv", messages(90)), fake_embedder(embedded.folder / "e")
    job = embedded.client.submit(table, model=model, template="{{ text }}", gold="topic")
    models = Models(embedded)
    models.answerer.queue.mark_loaded([job])
    assert models.step() and models.answerer.claim()
    detail = job_detail(embedded.backend.database, job)
    assert [(step.kind, step.state) for step in detail.steps] == [
        ("example vectors", "running"),
        ("head", "waiting"),
    ]
    assert detail.pace.rows_per_second and not detail.job["waiting"] and detail.pace.seconds_left is None


def label(answerer, requests):
    for request in requests:
        scores = made_up_scores("weights", request.input.prompts[0], LABELS)
        choice = {"text": max(scores, key=scores.get), "finish_reason": "stop", "label_logprobs": scores}
        answerer.shards.record([{"id": request.id, "choices": [choice | {"token_ids": []}]}])
    answerer.shards.save(now=answerer.shards.held)


@pytest.mark.parametrize("calibrate", [None, "gold"])
def test_label_figures_follow_a_job_and_agree_with_evaluate(site, calibrate, monkeypatch):
    monkeypatch.setattr(label_counting, "PARTS_AT_ONCE", 2)
    with (site.folder / "in.csv").open("w", newline="") as file:
        rows = [[f"row {index}", LABELS[index % 3].title() if index % 10 else ""] for index in range(200)]
        csv.writer(file).writerows([["text", "Gold"], *rows])
    job = site.client.submit(
        site.folder / "in.csv", model="/m", template="{{ text }}", labels=LABELS, calibrate=calibrate
    )
    counter, answerer = LabelCounter(site.backend), Answerer(site.backend)
    options = options_of(site.backend.database, job)

    def counted():
        return until(
            lambda: (found := counter.report(Subject(job, "", None), options)).complete and found, 30
        )

    for _ in range(3):
        label(answerer, answerer.claim())
    assert counted().figures.rows == site.saved(job) == 75

    # A retry drops a damaged part, whose rows must not be counted twice.
    site.client.cancel(job)
    with site.backend.database.read() as connection:
        site.backend.store.put(connection.scalar(select(parts.c.key)), b"damaged")
    site.client.retry(job)
    while (requests := answerer.claim()) is not None:
        label(answerer, requests)

    report, evaluated = counted(), site.client.evaluate(job, "gold")
    figures = report.figures
    assert (figures.gold.confusion, figures.gold.accuracy) == (evaluated["confusion"], evaluated["accuracy"])
    choices = [row["result"]["choices"][0] for row in site.client.results(job)]
    assert Counter(figures.counts) == Counter(choice["text"] for choice in choices)
    confidences = sorted(max(choice["probabilities"].values()) for choice in choices)
    assert [row.confidence for row in figures.least_confident] == pytest.approx(confidences[:10], abs=1e-6)
    tenths = Counter(min(int(confidence * 10), 9) for confidence in confidences)
    assert figures.histogram == [tenths[tenth] for tenth in range(10)]
    shown = sorted(page_of(site, job, report.calibrations, limit=200).rows, key=lambda row: row.line)
    assert [row.answers[0].text for row in shown] == [choice["text"] for choice in choices]


def test_a_gold_column_is_found_though_the_first_rows_lack_it(embedded):
    rows = [
        {"text": f"row {index}"} | ({"Gold": "card", "other": 1} if index > 5 else {}) for index in range(10)
    ]
    job = embedded.submit(rows, model="/m", template="{{ text }}", labels=LABELS)
    answerer = Answerer(embedded.backend)
    while requests := answerer.claim():
        label(answerer, requests)
    counter, options = LabelCounter(embedded.backend), options_of(embedded.backend.database, job)
    figures = until(lambda: counter.report(Subject(job, "", None), options).figures, 30)
    assert (figures.columns, figures.gold_column, figures.gold.rows) == (["text", "Gold", "other"], "Gold", 4)
