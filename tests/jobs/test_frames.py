"""`Client.run` and `Client.check`, with a real model and no worker."""

import json
import subprocess
import sys

import pandas
import polars
import pyarrow
import pytest
from datasets import Dataset

from batchline.jobs import BatchlineError, Refused
from batchline.jobs.frames import with_answers
from tests.support.answering import Answerer

ROWS = [{"id": 3 - n, "text": "The quick brown fox. " * 12 + text} for n, text in enumerate("abc")]
ORDER = {
    "type": "object",
    "properties": {
        "id": {"type": "integer", "minimum": 1, "maximum": 9},
        "to": {"type": "object", "properties": {"paid": {"type": "boolean"}}, "required": ["paid"]},
        "tags": {"type": "array", "items": {"enum": ["x"]}, "maxItems": 0},
    },
    "required": ["id", "to", "tags"],
    "additionalProperties": False,
}
ORDER["properties"]["to"]["additionalProperties"] = False
TABLES = {
    "dicts": lambda: [row | {"mixed": mixed} for row, mixed in zip(ROWS, (1, "a", None), strict=True)],
    "pandas": lambda: pandas.DataFrame(ROWS, index=[7, 7, 2]).assign(mixed=[1, "a", None]),
    "polars": lambda: polars.DataFrame(ROWS),
    "arrow": lambda: pyarrow.Table.from_pylist(ROWS),
    "datasets": lambda: Dataset.from_list(ROWS[::-1]).select([2, 1, 0]),
}


def test_a_task_gives_typed_columns_and_computes_each_rows_text_once(embedded, tiny):
    (embedded.folder / "order.json").write_text(json.dumps(ORDER))
    (embedded.folder / "t.toml").write_text(f"""
        model = "{tiny()}"
        template = "{{{{ id }}}}: {{{{ text }}}}"
        questions.topic = {{ask = "What?", labels = ["fox", "dog"]}}
        questions.order = {{ask = "Which?", schema = "order.json"}}
        questions.why = {{ask = "Why?", max_tokens = 2}}
    """)
    options = {"task": embedded.folder / "t.toml", "set": {"ignore_eos": True}}
    report = embedded.client.check(ROWS, **options)
    assert report["first_prompt"]["text"].endswith("a\n\nWhat?\nAnswer with one of: fox, dog.\n[assistant]")
    found = embedded.client.run(embedded.file(ROWS), device="cpu", threads=1, **options)
    assert {field.name: str(field.type) for field in found.schema} == {
        **{
            "id": "int64",
            "text": "string",
            "topic": "string",
            "topic_confidence": "double",
            "order": "string",
        },
        **{"order_id": "int64", "order_to_paid": "bool", "order_tags": "list<element: string>"},
        **{"why": "string", "error": "string"},
    }
    for row in found.to_pylist():
        assert json.loads(row["order"]) == {
            "id": row["order_id"],
            "to": {"paid": row["order_to_paid"]},
            "tags": [],
        }
        assert row["error"] == "cut off at max_tokens: why."
    tokens = embedded.client.list()[0]["tokens"]
    assert tokens["prompt"] == report["tokens"]["prompt"] and tokens["cached"] > 0.5 * tokens["prompt"]


def test_check_says_what_another_order_of_the_template_would_save(embedded, tiny):
    rules = "Classify this review as positive or negative. " * 9

    def check(template):
        return embedded.client.check(ROWS, model=str(tiny()), template=template, labels="a,b")

    worse, better = check("{{ id }}" + rules), check(rules + "{{ id }}")
    [warning] = worse["warnings"]
    saved = int(warning.split()[-2].replace(",", ""))
    assert saved == pytest.approx(better["tokens"]["shared"] - worse["tokens"]["shared"], abs=32)
    assert better["warnings"] == []


@pytest.fixture
def on_fake_ranks(embedded, monkeypatch):
    """The fork server of this process's ranks is its own, and so the program runs in another."""

    def run(code):
        script = f"from tests.jobs.test_frames import *\nfrom batchline.jobs import Client\n{code}"
        environment = embedded.environment_with({"fake": True}, None)
        done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return run


def every_kind_comes_back(client, model):
    options = {"model": model, "template": "{{ text }}", "labels": ["a", "b"]}
    columns = []
    for make in TABLES.values():
        table = make()
        found = client.run(table, **options)
        assert type(found) is type(table) and len(client.run(table, sample=2, progress=False, **options)) == 2
        rows = found.to_dict("records") if isinstance(found, pandas.DataFrame) else pyarrow_rows(found)
        assert [row["id"] for row in rows] == [3, 2, 1]
        assert "mixed" not in rows[0] or [row["mixed"] for row in rows] == [1, "a", None]
        assert not isinstance(found, pandas.DataFrame) or (list(found.index), "label" in table) == (
            [7, 7, 2],
            False,
        )
        columns.append([(row["label"], row["label_confidence"]) for row in rows])
    assert columns == [columns[0]] * len(TABLES)
    with pytest.raises(BatchlineError, match="no such folder"):
        client.run(ROWS, **options | {"model": f"{model}/gone"})
    with pytest.raises(Refused, match="Give a path"):
        client.run({"text": ["a"]}, **options)


def pyarrow_rows(table):
    for method in ("to_pylist", "to_dicts", "to_list"):
        if hasattr(table, method):
            return getattr(table, method)()
    return table


def test_every_kind_of_table_comes_back_as_itself(on_fake_ranks, fake_model):
    on_fake_ranks(f"every_kind_comes_back(Client(), {str(fake_model())!r})")


@pytest.mark.quick
@pytest.mark.parametrize(
    "make", [pandas.DataFrame, polars.DataFrame, pyarrow.Table.from_pylist, Dataset.from_list, list]
)
def test_an_extracted_integer_keeps_its_digits_beside_an_empty_cell(embedded, make):
    big = 1861234567890123457
    table = make([{"text": json.dumps({"id": big, "ids": [big, None], "ok": True})}, {"text": ""}])
    kinds = {"id": {"type": "integer"}, "ids": {"type": "array", "items": {"type": "integer"}}}
    schema = {"properties": kinds | {"ok": {"type": "boolean"}}}
    options = {"model": "m", "template": "{{ text }}", "skip_empty": True, "set": {"guided_json": schema}}
    job = embedded.client.submit(table, **options)
    Answerer(embedded.backend).drain(text=lambda request: request.input.prompts[0])
    found = with_answers(table, embedded.backend, job)
    if isinstance(found, pandas.DataFrame):
        assert (found["id"].dtype, found["ok"].dtype) == ("Int64", "boolean")
        found = found.to_dict("records")
    first, second = pyarrow_rows(found)
    assert (first["id"], list(first["ids"]), first["ok"], second["id"]) == (big, [big, None], True, None)


@pytest.mark.quick
def test_pandas_own_values_reach_the_prompt_as_they_print(embedded):
    frame = pandas.DataFrame(
        {"month": pandas.PeriodIndex(["2024-02"], freq="M"), "at": pandas.to_datetime([None])}
    )
    for table in (frame, frame.to_dict("records")):
        embedded.client.submit(table, model="m", template="{{ month }}|{{ at }}")
        assert [request.input.prompts for request in Answerer(embedded.backend).drain()] == [["2024-02|"]]
