"""The phases of a task read tables and make them, row by row where they can, and never compute a saved row again."""

import csv
import json
import re
import threading
from datetime import date
from decimal import Decimal

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from batchline.jobs.chores import Chores
from batchline.jobs.phases.kinds import PLANNERS
from batchline.jobs.phases.planning import Planning
from batchline.jobs.queue.lifecycle import failures_by_cause
from batchline.storage.errors import Refused
from tests.support.answering import Answerer, plan
from tests.support.pipelines import prompt_of, shout, submit, work
from tests.support.servers import until
from tests.support.site import read_rows

pytestmark = pytest.mark.quick

FIRST = {"name": "first", "template": "a {{ text }}"}
SECOND = {"name": "second", "template": "b {{ first }}"}
SAMPLED = FIRST | {"set": {"temperature": 0.8}}


def texts(count, start=0):
    return [{"id": number, "text": f"t{number}"} for number in range(start, count)]


def failing(*prompts):
    return lambda request: prompt_of(request) in prompts


def states(site, job):
    return [phase["state"] for phase in site.client.status(job)["phases"]]


def test_samples_are_voted_on_judged_and_kept(embedded):
    vote = "SELECT id, count(*) AS votes, max(sample) AS last, mode(solve) AS answer FROM solve GROUP BY id"
    job = submit(
        embedded,
        texts(70),
        {"name": "solve", "template": "{{ text }}", "set": {"n": 3, "temperature": 0.8}},
        {"name": "vote", "sql": vote},
        {"name": "judge", "template": "is {{ answer }}"},
        {
            "name": "kept",
            "sql": "SELECT * FROM judge JOIN input USING (id) WHERE id % 2 = 0 ORDER BY id DESC",
        },
    )
    assert len(work(embedded)) == 140
    assert list(embedded.client.results(job)) == [
        {"id": id, "votes": 3, "last": 3, "answer": f"T{id}", "judge": f"IS T{id}", "text": f"t{id}"}
        for id in range(68, -1, -2)
    ]
    solved = list(embedded.client.results(job, phase="solve"))
    assert solved == [
        row | {"sample": n, "solve": row["text"].upper()} for row in texts(70) for n in (1, 2, 3)
    ]
    status = embedded.client.status(job)
    assert status["status"] == "finished"
    assert [(one["rows"]["succeeded"], one["table_rows"]) for one in status["phases"]] == [
        (70, 210),
        (70, 70),
        (70, 70),
        (35, 35),
    ]


def test_a_phase_begins_on_the_rows_that_are_ready(embedded):
    job = submit(
        embedded, texts(200), FIRST, SECOND | {"model": "other"}, {"name": "all", "sql": "FROM second"}
    )
    plan(embedded.backend)
    answerer = Answerer(embedded.backend)
    for _ in range(4):
        answerer.answer(answerer.claim(), shout)
    plan(embedded.backend)
    first, second, _ = embedded.client.status(job)["phases"]
    assert first["rows"]["succeeded"] < 100 and second["rows"]["total"] == 32
    assert states(embedded, job) == ["running", "running", "waiting"]
    work(embedded)
    assert [row["second"] for row in embedded.client.results(job)] == [f"B A T{n}" for n in range(200)]


def test_a_failed_row_goes_no_further_and_a_retry_computes_only_what_follows_from_it(site, tmp_path):
    phases = (
        SAMPLED,
        SECOND | {"set": {"temperature": 1}},
        {"name": "turned", "sql": "SELECT * FROM second ORDER BY id DESC"},
        {"name": "third", "template": "c {{ second }}", "set": {"temperature": 1}},
    )

    def text(request):
        return f"{prompt_of(request)}/{request.seed % 1000}"

    def fail(request):
        return prompt_of(request) == "a t40" or prompt_of(request).startswith(("b a t3/", "c b a t68/"))

    whole = submit(site, texts(70), *phases, seed=5)
    work(site, text)
    job = submit(site, texts(70), *phases, seed=5)
    work(site, text, fail)
    site.client.write_results(job, tmp_path / "out.jsonl", errors=tmp_path / "errors.jsonl")
    assert len(read_rows((tmp_path / "out.jsonl").read_text())) == 67
    errors = read_rows((tmp_path / "errors.jsonl").read_text())
    assert [(one["phase"], one["line"], one["row"]["id"], one["source"][-6:]) for one in errors] == [
        ("first", 41, 40, ".jsonl"),
        ("second", 4, 3, ".jsonl"),
        ("third", 2, 68, "turned"),
    ]
    assert site.client.retry(job, set={"max_tokens": 7}) == 3
    again = work(site, text)
    assert sorted(prompt_of(one).partition("/")[0] for one in again) == [
        *("a t40", "b a t3", "b a t40", "c b a t3", "c b a t40", "c b a t68")
    ]
    assert {one.max_tokens for one in again} == {7}
    assert list(site.client.results(job)) == list(site.client.results(whole))
    rows = site.client.status(job)["rows"]
    assert (rows["total"], rows["succeeded"], rows["failed"]) == (210, 210, 0)


def test_a_cancelled_job_goes_on_from_its_saved_rows(embedded):
    job = submit(embedded, texts(100), FIRST, SECOND)
    plan(embedded.backend)
    answerer = Answerer(embedded.backend)
    done = []
    for _ in range(5):
        answerer.answer(requests := answerer.claim(), shout)
        done += requests
    plan(embedded.backend)
    embedded.client.cancel(job)
    assert embedded.client.retry(job)
    assert len(done) + len(work(embedded)) == 200
    assert [row["second"] for row in embedded.client.results(job)] == [f"B A T{n}" for n in range(100)]


def test_reuse_computes_only_new_rows_and_changed_phases(embedded):
    options = {"seed": 1, "reuse": True}
    submit(embedded, texts(40), SAMPLED, SECOND, **options)
    assert len(work(embedded)) == 80
    submit(embedded, texts(43, 1)[::-1], SAMPLED, SECOND, **options)
    assert len(work(embedded)) == 6
    submit(embedded, texts(43), SAMPLED, SECOND | {"template": "c {{ first }}"}, **options)
    assert {prompt_of(request)[0] for request in work(embedded)} == {"c"}


def test_equal_rows_are_sampled_apart_and_otherwise_computed_once(embedded):
    submit(embedded, [{"text": "same"}] * 100, SAMPLED, seed=1)
    assert len({request.seed for request in work(embedded)}) == 100
    submit(embedded, [{"text": "same"}] * 100, FIRST)
    assert len(work(embedded)) == 1


def test_a_schemas_fields_are_typed_columns_that_a_query_can_explode(embedded):
    person = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    fields = {"people": {"type": "array", "items": person}, "reasoning": {"type": ["string", "number"]}}
    job = submit(
        embedded,
        texts(2),
        FIRST | {"schema": {"type": "object", "properties": fields}},
        {
            "name": "each",
            "sql": "SELECT id, unnest(first_people, recursive := true), first_reasoning FROM first",
        },
    )
    answer = {"people": [{"name": "A", "age": 4.0}, {"name": "B"}], "reasoning": 7}
    work(embedded, lambda _: json.dumps(answer))
    assert list(embedded.client.results(job)) == [
        {"id": id, "name": name, "age": age, "first_reasoning": "7"}
        for id in (0, 1)
        for name, age in (("A", 4), ("B", None))
    ]


def test_documents_are_chunked_and_reduced_in_as_many_rounds_as_it_takes(embedded):
    documents = {"long": " ".join(f"w{number}" for number in range(3000)), "short": "one two", "empty": ""}
    job = submit(
        embedded,
        [{"path": path, "text": text} for path, text in documents.items()],
        {"name": "cut", "chunk": {"column": "text", "tokens": 20}},
        {"name": "notes", "template": "{{ chunk }} {{ text }}"},
        {
            "name": "whole",
            "reduce": {"by": "path", "column": "notes"},
            "template": "R {{ items | join(' ') }}",
        },
    )

    def add_up(request):
        """Count a chunk's words, or add up the counts. Each answer is padded, so that few fit in a prompt."""
        mark, *words = prompt_of(request).split()
        count = sum(int(one) for one in words if one[0] != ".") if mark == "R" else len(words)
        return str(count) + f" .{request.id}" * 15

    requests = work(embedded, add_up)
    chunks = list(embedded.client.results(job, phase="cut"))
    assert "".join(one["text"] for one in chunks if one["path"] == "long") == documents["long"]
    assert [(one["path"], int(one["whole"].split()[0])) for one in embedded.client.results(job)] == [
        ("long", 3000),
        ("short", 2),
        ("empty", 0),
    ]
    reduced = [len(prompt_of(one).split()) for one in requests if prompt_of(one)[0] == "R"]
    assert 80 < max(reduced) <= 100 and len(reduced) > len(chunks) / 6 + 4


def test_a_group_with_a_failed_prompt_has_no_answer_until_a_retry(embedded):
    rows = [{"group": number % 2, "note": f"n{number} " * 30} for number in range(12)]
    reduce = {
        "name": "all",
        "reduce": {"by": ["group"], "column": "note"},
        "template": "{{ items | join(' ') }}",
    }
    job = submit(embedded, rows, reduce)
    first = work(embedded, lambda one: prompt_of(one).split()[0], lambda one: "n1 " in prompt_of(one))
    assert list(embedded.client.results(job)) == [{"group": 0, "all": "n0"}]
    assert embedded.client.retry(job) == 1
    assert (len(first), len(work(embedded, lambda one: prompt_of(one).split()[0]))) == (5, 2)
    assert list(embedded.client.results(job)) == [{"group": 0, "all": "n0"}, {"group": 1, "all": "n1"}]


def test_columns_keep_their_types_in_every_format(embedded, tmp_path):
    given = pyarrow.table({"day": [date(2026, 1, 2)], "price": [Decimal("1.50")], "text": ["=x"]})
    pyarrow.parquet.write_table(given, tmp_path / "in.parquet")
    chat = "SELECT day + 1 AS day, price, text, [{'role': 'user', 'content': first}] AS messages FROM first"
    phases = [FIRST, {"name": "chat", "sql": chat}]
    job = embedded.client.submit(tmp_path / "in.parquet", model="m", phases=phases)
    work(embedded)
    for suffix in ("jsonl", "parquet", "csv", "xlsx"):
        embedded.client.write_results(job, tmp_path / f"out.{suffix}")
    messages = [{"role": "user", "content": "A =X"}]
    typed = {"day": date(2026, 1, 3), "price": Decimal("1.50"), "text": "=x", "messages": messages}
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist() == [typed]
    assert read_rows((tmp_path / "out.jsonl").read_text()) == [typed | {"day": "2026-01-03", "price": 1.5}]
    [_, cells] = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert cells == ["2026-01-03", "1.50", "'=x", json.dumps(messages)]
    [_, (day, price, text, _)] = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows()
    assert (day.value.date(), price.value, text.value, text.data_type) == (date(2026, 1, 3), 1.5, "=x", "s")


@pytest.mark.parametrize(
    "saved",
    ["Export, 2026\n\nText;Score\nb, c;2\na;1\n", "text\nb, c\na\n", 'text,score\r\n"b, c",2\r\na,1\r\n'],
)
def test_a_query_reads_a_csv_as_it_was_saved(embedded, tmp_path, saved):
    (tmp_path / "in.csv").write_text(saved)
    phases = [{"name": "sorted", "sql": "SELECT text AS text FROM input ORDER BY 1"}]
    job = embedded.client.submit(tmp_path / "in.csv", phases=phases)
    work(embedded)
    assert embedded.client.status(job)["status"] == "finished"
    assert list(embedded.client.results(job)) == [{"text": "a"}, {"text": "b, c"}]


def test_an_unreadable_line_fails_alone_and_an_empty_table_flows_on(embedded, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n{"text": \n[1]\n')
    phases = [{"name": "nothing", "sql": "FROM input WHERE text = 'z'"}, FIRST]
    job = embedded.client.submit(tmp_path / "in.jsonl", model="m", phases=phases)
    assert work(embedded) == []
    embedded.client.write_results(job, tmp_path / "out.csv", errors=tmp_path / "errors.jsonl")
    assert (tmp_path / "out.csv").read_text().split() == ['"text","first"']
    errors = read_rows((tmp_path / "errors.jsonl").read_text())
    assert [(one["phase"], one["line"]) for one in errors] == [("input", 2), ("input", 3)]
    assert embedded.client.status(job)["status"] == "finished"


def test_a_sample_tries_every_phase_on_a_few_rows(embedded):
    job = submit(embedded, texts(60), FIRST, SECOND, sample=5)
    assert len(work(embedded)) == 10
    ids = [row["id"] for row in embedded.client.results(job)]
    assert len(ids) == 5 and ids == sorted(ids) != list(range(5))
    submit(embedded, texts(60), FIRST, SECOND)
    assert len(work(embedded)) == 110


@pytest.mark.parametrize(
    ("phase", "options", "failed", "cause"),
    [
        (SECOND, {"max_failed": "20%"}, ["b A T1", "b A T2"], "phase second: 2 of 10 rows failed"),
        (SECOND, {}, [f"b A T{n}" for n in range(10)], "phase second: no row succeeded"),
        ({"name": "cast", "sql": "SELECT first::INT FROM first"}, {}, [], "phase cast: .*A T0"),
    ],
)
def test_a_phase_that_goes_wrong_fails_its_job_and_keeps_the_old_output(
    embedded, tmp_path, phase, options, failed, cause
):
    job = submit(embedded, texts(10), FIRST, phase, **options)
    work(embedded, fail=failing(*failed))
    status = embedded.client.status(job)
    assert status["status"] == "failed" and re.match(cause, status["error"], re.DOTALL)
    (tmp_path / "out.jsonl").write_text("old")
    with pytest.raises(Refused, match="kept as it was"):
        embedded.client.write_results(job, tmp_path / "out.jsonl")
    assert embedded.client.retry(job)
    assert len(work(embedded)) == len(failed)
    assert embedded.client.status(job)["status"] == ("finished" if failed else "failed")


@pytest.mark.parametrize(
    ("phase", "cause"),
    [
        ({"template": "{{ frist }}"}, "phase late: the template needs the column 'frist'"),
        ({"template": "{{ first }}", "from": "input"}, "needs the column 'first'"),
        ({"template": "{{ first }}", "from": "later"}, "the tables before it are input, first"),
        ({"sql": "SELECT nothing FROM first"}, "(?s)phase late: .*nothing"),
        ({"sql": "FROM first", "model": "m"}, "model does not go with sql"),
        ({"template": "{{ text }}", "name": "text"}, "would add the column text"),
        ({"template": "{{ text }}", "name": "First"}, "as an earlier table is"),
        ({"template": "{{ text }}", "name": "two words"}, "no name that a query could use"),
        ({"template": "{{ text }}", "set": {"n": 2}}, "State a temperature"),
        ({"template": "{{ text }}", "priority": 1}, "is for the whole job"),
        ({"tempalte": "{{ text }}"}, "Did you mean template"),
        ({"chunk": {"column": "body", "tokens": 9}}, "needs the column 'body'"),
        ({"chunk": {"column": "text", "tokens": 9, "overlap": 9}}, "at most half"),
        ({"reduce": {"column": "text"}, "template": "{{ text }}"}, "must use {{ items }}"),
        ({"reduce": {"column": "text"}, "template": "{{ items }} {{ id }}"}, "needs the column 'id'"),
    ],
)
def test_a_mistake_in_any_phase_is_refused_before_anything_runs(embedded, phase, cause):
    with pytest.raises(Refused, match=cause):
        submit(embedded, texts(3), FIRST, {"name": "late"} | phase)
    assert embedded.client.list() == []


def test_only_a_run_opens_the_images_that_cells_name(embedded, tmp_path):
    (tmp_path / "a.png").write_bytes(b"pixels")
    phase = {"name": "seen", "template": "{{ text | image }}"}
    refused = submit(embedded, [{"text": str(tmp_path / "a.png")}], phase)
    assert work(embedded) == [] and "opens no file" in embedded.client.status(refused)["error"]
    submit(embedded, [{"text": "a.png"}], phase)
    Planning(embedded.backend, "run", None, image_folder=tmp_path).plan_due()
    assert [request.input.images for request in work(embedded)] == [["data:image/png;base64,cGl4ZWxz"]]


def test_a_slow_query_holds_up_no_other_jobs_phases(embedded, monkeypatch):
    began, may_end, stop = threading.Event(), threading.Event(), threading.Event()

    def slow(phase):
        began.set()
        may_end.wait(60)
        yield from ()

    monkeypatch.setitem(PLANNERS, "sql", slow)
    submit(embedded, texts(1), {"name": "slow", "sql": "FROM input"})
    Chores(embedded.backend, "worker", "worker", stop, Planning(embedded.backend, "worker", None))
    try:
        assert began.wait(30)
        job = submit(embedded, texts(1), FIRST)
        until(lambda: embedded.client.status(job)["rows"]["total"] == 1, 30)
    finally:
        stop.set()
        may_end.set()


def test_a_submission_warns_of_empty_cells_that_a_prompt_will_show(embedded, caplog):
    rows = [{"text": "a", "note": ""}, {"text": " ", "note": ""}, {"text": None, "note": ""}]
    submit(embedded, rows, FIRST | {"skip_empty": True})
    submit(embedded, rows, {"name": "kept", "sql": "FROM input WHERE text = 'a'"}, FIRST)
    assert not caplog.messages
    submit(embedded, rows, FIRST, SECOND)
    [warning] = caplog.messages
    assert ":2: text is empty" in warning and "(2 rows like this)" in warning


def test_a_column_in_single_braces_is_warned_of(embedded, caplog):
    submit(embedded, texts(2), FIRST, SECOND | {"template": "{{ text }} {first} {text} {other}"})
    embedded.submit(texts(2), model="m", template="{{ text }} {id}")
    in_a_phase, in_a_job = caplog.messages
    assert in_a_phase.startswith("phase second: the template has {first}") and "write {{ id }}" in in_a_job


def test_a_summary_says_what_its_counts_and_its_lines_are_of(embedded):
    turned = {"name": "turned", "sql": "FROM first ORDER BY id DESC"}
    job = submit(embedded, texts(3), FIRST, turned, SECOND)
    work(embedded, fail=failing("b A T2"))
    shown = embedded.cli("status", job).stdout
    assert "5 of 6 rows succeeded, 1 failed, counted over all phases." in shown
    with embedded.backend.database.read() as connection:
        [cause] = failures_by_cause(connection, job)
    assert cause.example.startswith("phase second, in the table turned, line 1:")
