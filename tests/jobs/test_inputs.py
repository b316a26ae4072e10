"""Several files, folders, patterns, remote files, tables and other jobs' results each make one job."""

import gzip
import hashlib
import io
import json
import os
import sys
import tempfile
import threading
from dataclasses import astuple
from datetime import date, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal
from urllib.parse import unquote

import fsspec
import openpyxl
import pandas
import polars
import pyarrow.parquet
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pydantic import BaseModel

from batchline.jobs import Refused, Unavailable, places
from batchline.jobs.inputs import Inputs, open_source
from batchline.jobs.phases.job_options import read_options
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.queue.lifecycle import failures_by_cause
from tests.support.datasets import records_in, results_of, write
from tests.support.site import FAKE, read_rows

quick = pytest.mark.quick


def parquet(**columns):
    return pandas.DataFrame(columns).to_parquet()


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def hash_of(*locations, documents=False):
    with open_source(None, Inputs(locations, documents)) as source:
        return source.sha256


MIXED = {
    "a.csv": "Export\n\ntext;day\nc1;\n",
    "b.jsonl.gz": gzip.compress(b'\n{"text": "j1"}\n'),
    "c-10.xlsx": workbook(["text", "day"], ["x1", datetime(2026, 1, 2)]),
    "c-2.parquet": parquet(text=["p1", "p2"], day=[date(2026, 1, 1), None]),
    "d.xlsx": workbook(["day", "text"], [None, None], [datetime(2026, 1, 3), "x2"]),
    "empty.csv": "",
    "README.md": "# Notes",
    "~$d.xlsx": "lock",
}


@quick
def test_mixed_files_keep_their_order_places_types_and_style(embedded, monkeypatch, caplog):
    monkeypatch.chdir(embedded.folder)
    monkeypatch.setattr(places, "NAMES_IN_AN_OBJECT", 2)
    write("in", MIXED)
    sheet = pandas.read_csv(results_of(embedded, "in", "out.csv"), sep=";")
    assert list(sheet.text) == ["c1", "j1", "p1", "p2", "x1", "x2"]
    assert [error.partition(": ")[0] for error in sheet.error] == [
        *(
            "in/a.csv:4",
            "in/b.jsonl.gz:2",
            "in/c-2.parquet:1",
            "in/c-2.parquet:2",
            "in/c-10.xlsx:2",
            "in/d.xlsx:3",
        )
    ]
    assert [one.partition(": ")[0] for one in caplog.messages] == ["in/a.csv:3", "in/empty.csv"]
    days = [None, datetime(2026, 1, 1), None, datetime(2026, 1, 2), datetime(2026, 1, 3)]
    book = openpyxl.load_workbook(results_of(embedded, "in/[b-d]*", "out.xlsx"))
    assert [cell.value for cell in book.active["B"]] == ["day", *days]
    assert pyarrow.parquet.read_table(results_of(embedded, "in/[b-d]*"))["day"].to_pylist() == days


@quick
def test_files_come_once_in_the_order_given_with_their_partitions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(
        "t",
        {
            "y=1/a.csv": "text\na\n",
            "y=2/b.jsonl": lines({"text": "b"}),
            "y=3/[c].jsonl": lines({"text": "c", "y": 0}),
        },
    )
    write("t", {"_temporary/unfinished.csv": "text\nz\n"})
    expected = [{"text": "a", "y": "1"}, {"text": "b", "y": "2"}, {"text": "c", "y": 0}]

    def columns(*locations):
        return [row for _, row in records_in(*locations, template="{{ y }} {{ text }}")]

    assert (
        columns("t")
        == columns("t/*")
        == columns("t/*/*")
        == columns("t/y=1", "t/y=2", "t/y=3/[c].jsonl")
        == expected
    )
    assert columns("t/y=2/b.jsonl", "./t") == [expected[1], expected[0], expected[2]]
    for other, said in (("t/*.tsv", "there is no file in"), ("gone", "cannot read gone"), ("-", "only once")):
        with pytest.raises(Refused, match=said):
            columns("t", other)


@quick
def test_a_repeated_custom_id_names_both_files(embedded, monkeypatch):
    monkeypatch.chdir(embedded.folder)
    rows = [
        {"custom_id": one, "url": "/v1/completions", "body": {"model": "m", "prompt": "a"}} for one in "xy"
    ]
    write(".", {"a.jsonl": lines(rows[0]), "b.jsonl": lines(rows[1]), "c.jsonl": lines(*rows)})
    job = embedded.client.submit("*.jsonl")
    with embedded.backend.database.read() as connection:
        [cause] = failures_by_cause(connection, job)
    assert astuple(cause) == (2, "c.jsonl:1: custom_id 'x' repeats a.jsonl:1.")
    with pytest.raises(Refused, match=r"^c\.jsonl:1: custom_id"):
        embedded.client.submit("*.jsonl", strict=True)


@quick
def test_identity_follows_content_and_not_names_or_times(tmp_path):
    one = write(tmp_path / "one", {"a.jsonl": "1", "b.jsonl": "2"})
    assert hash_of(f"{one}a.jsonl") == hashlib.sha256(b"1").hexdigest()  # as in every release
    moved = write(tmp_path / "moved", {"c.jsonl": "1", "d.jsonl": "2"})
    assert hash_of(one) == hash_of(f"{moved}*") == hash_of(f"{one}a.jsonl", f"{one}b.jsonl")
    others = [
        hash_of(f"{one}b.jsonl", f"{one}a.jsonl"),
        hash_of(write(tmp_path / "cut", {"a.jsonl": "12", "b.jsonl": ""})),
        hash_of(write(tmp_path / "keyed", {"k=1/a.jsonl": "1", "k=2/b.jsonl": "2"})),
        hash_of(one, documents=True),
        hash_of(moved, documents=True),
    ]
    assert len({hash_of(one), *others}) == 6


@pytest.mark.parametrize(
    "content", [lines({"text": "a"}, {"text": "b"}), parquet(text=["a", "b"])], ids=["text", "parquet"]
)
@pytest.mark.parametrize("changed", ["1", "2"], ids=["being read", "still to be read"])
def test_a_file_that_changes_is_refused(site, content, changed):
    root = f"s3://tests/{site.folder.name}" if site.servers else site.folder / "in"
    with (
        pytest.raises(Refused, match=f"/{changed} changed while it was read"),
        open_source(None, Inputs([write(root, {"1": content, "2": content})])) as source,
    ):
        records = source.records(JobOptions(), source.new_warnings())
        next(records)
        write(root, {changed: content[:-3]})
        list(records)


@quick
def test_no_file_of_a_data_set_is_copied_to_be_read(tmp_path, monkeypatch):
    folder = write(tmp_path, {"a.parquet": parquet(text=["a"]), "b.jsonl": lines({"text": "b"})})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert len(records_in(folder)) == len(records_in(f"{folder}a.parquet")) + 1 == 2


@pytest.fixture
def bucket(monkeypatch):
    """Files in memory, which gs:// and az:// both lead to."""

    class Bucket(MemoryFileSystem):
        store = {}  # noqa: RUF012
        pseudo_dirs = [""]  # noqa: RUF012

    for scheme in ("gs", "az"):
        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, scheme, Bucket)
    return Bucket()


@quick
@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_bucket_is_read_through_fsspec(embedded, bucket, monkeypatch, scheme):
    texts = [os.urandom(500).hex() for _ in range(1500)]  # over one range
    bucket.pipe(
        {"b/t/k=1/p.parquet": parquet(text=texts), "b/t/k=2/q.csv": b"text\nq\n", "b/t2.csv": b"text\nz\n"}
    )
    root = f"{scheme}://b"
    for location in (f"{root}/t", f"{root}/t/", f"{root}/t/*/*", f"{root}/*/"):
        assert [(row["text"], row["k"]) for _, row in records_in(location)] == [
            *((one, "1") for one in texts),
            ("q", "2"),
        ]
    assert pandas.read_parquet(results_of(embedded, f"{root}/t2.csv")).text.tolist() == ["z"]
    before = hash_of(f"{root}/t2.csv")
    assert hash_of(f"{root}/t2.csv") == before
    bucket.pipe("b/t2.csv", b"text\ny\n")
    assert hash_of(f"{root}/t2.csv") != before
    with pytest.raises(Refused, match="does not exist"):
        records_in(f"{root}/gone.csv")
    with pytest.raises(Refused, match="but not write there"):
        results_of(embedded, f"{root}/t2.csv", output=f"{root}/out.csv")

    def refuse(*_, **__):
        raise RuntimeError("403 for https://host/file?sig=secret")

    monkeypatch.setattr(type(bucket), "_open", refuse)
    with pytest.raises(Unavailable, match=f"^cannot use {root}/t2.csv: 403 for https://host/file$"):
        records_in(f"{root}/t2.csv")


@quick
def test_a_missing_library_names_its_extra(monkeypatch):
    def missing(*_, **__):
        raise ImportError

    monkeypatch.setattr(fsspec, "filesystem", missing)
    with pytest.raises(Refused, match=r"pip install '\.\[gcs\]'"):
        records_in("gs://b/a.csv")


@pytest.fixture
def hub(monkeypatch):
    """A hub on loopback with one data set, org/set, for Hugging Face's own file system to read."""
    files = {
        "README.md": b"# Set",
        "data/test-0.parquet": parquet(text=["t"]),
        "data/train-0.parquet": parquet(text=["a", "b"]),
    }

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(self.path.partition("?")[0])
            if "/org/set" not in path:
                return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            if "/resolve/main/" in path:
                start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                return self.answer(206, files[path.partition("/resolve/main/")[2]][start : end + 1])
            if "/tree/main" not in path:
                return self.answer(200, b'{"id": "org/set"}')
            folder = path.partition("/tree/main")[2].strip("/")
            entries = [{"type": "directory", "path": "data", "oid": "0"}] + [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in files.items()
            ]
            is_recursive = "recursive=true" in self.path.lower()
            found = [
                one
                for one in entries
                if os.path.dirname(one["path"]) == folder or (is_recursive and not folder)
            ]
            self.answer(200, json.dumps(found).encode())

        def answer(self, status, body, headers=()):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **dict(headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": endpoint, "token": False})
        yield
        server.shutdown()


@quick
def test_a_data_set_on_the_hub_is_read_by_hugging_faces_own_file_system(hub):
    def texts(path):
        return [row["text"] for _, row in records_in(f"hf://datasets/org/set{path}")]

    assert texts("") == texts("/data/") == ["t", "a", "b"]
    assert texts("/data/train-*") == texts("/**/train*") == texts("/data/train-0.parquet") == ["a", "b"]
    for wrong, said in (("hf://datasets/org/other", "does not exist"), ("hf://org/set/", "is no data set")):
        with pytest.raises(Refused, match=said):
            records_in(wrong)


def test_run_takes_several_files_and_its_results_feed_another_job(embedded, fake_model):
    files = {
        "a.parquet": parquet(text=["a"], day=[date(2026, 1, 1)]),
        "b.jsonl": lines({"text": "b"}, {"other": 1}),
    }
    write(embedded.folder / "in", files)
    flags = ["--model", fake_model(), "--device", "cpu", "--default", "max_tokens=2", "--template"]
    first = ["in/a.parquet", "in/*.jsonl", "-o", "{name}.csv", "--errors", "bad.jsonl", "--name", "first"]
    said = embedded.cli("run", *first, *flags, "{{ text }}", faults=FAKE, code=3).stderr
    assert "warning: in/b.jsonl:2: the template needs" in said
    [bad] = read_rows((embedded.folder / "bad.jsonl").read_text())
    assert "in/b.jsonl:2: the template needs" in json.dumps(bad)
    outputs = list(pandas.read_csv(embedded.folder / "in.csv", dtype=str).output)

    table = pyarrow.parquet.read_table(results_of(embedded, "job:first", template="{{ output }}"))
    assert table.select(["day", "output"]).to_pydict() == {"day": [date(2026, 1, 1), None], "output": outputs}
    again = {"model": "m", "template": "{{ output }}", "key": "same", "name": "second"}
    assert embedded.client.submit("job:first", **again) == embedded.client.submit("job:first", **again)
    for name, said in (("second", "has not finished"), ("third", "no job")):
        with pytest.raises(Refused, match=said):
            results_of(embedded, f"job:{name}")
    embedded.client.add_schedule("later", "job:first", cron="@yearly", model="m", template="{{ output }}")
    assert embedded.client.status(*embedded.client.run_schedule("later")["jobs"])["rows"]["total"] == 2
    assert "would be read as input" in embedded.cli("run", "in/*", "-o", "in/c.csv", code=2).stderr


@quick
def test_submit_and_a_schedule_make_one_job_with_together(embedded):
    folder = write(embedded.folder / "in", {"a.csv": "text\na\n", "x/b.csv": "text\nb\nc\n"})
    flags = ["--model", "m", "--template", "{{ text }}"]
    for more, rows in (([], [1, 2]), (["--together"], [3]), (["--documents"], [2])):
        jobs = embedded.cli("submit", "in", *flags, *more).stdout.split()
        assert [embedded.client.status(job)["rows"]["total"] for job in jobs] == rows

    write(folder, {"out/2026-01-01.csv": "text\nan earlier result\n"})
    options = {"cron": "@yearly", "model": "m", "template": "{{ text }}", "together": True}
    embedded.client.add_schedule("all", folder, output=f"{folder}out/{{date}}.csv", **options)
    [job] = embedded.client.run_schedule("all")["jobs"]
    assert embedded.client.status(job)["rows"]["total"] == 3
    embedded.client.add_schedule("none", f"{folder}{{date}}/", **options)
    assert embedded.client.run_schedule("none")["outcome"] == "no_input"
    with pytest.raises(Refused, match="needs the column 'body'"):
        embedded.client.add_schedule("wrong", folder, **options | {"template": "{{ body }}"})


def test_check_names_each_file_and_line(embedded, tiny, monkeypatch):
    monkeypatch.chdir(embedded.folder)
    write("in", {"a.jsonl": "x\n" + lines({"prompt": "a"}), "b.jsonl": "\nx\nx\n"})
    report = embedded.client.check(["in/a.jsonl", "in/b.jsonl"], model=str(tiny()))
    [problem] = report["problems"]
    assert (problem["lines"], problem["files"]) == ([], {"in/a.jsonl": [[1, 1]], "in/b.jsonl": [[2, 3]]})
    assert (report["first_prompt"]["file"], report["first_prompt"]["line"]) == ("in/a.jsonl", 2)
    phases = [{"name": "ask", "template": "{{ text }}{{ 1 // (path != 'in/b.jsonl') }}"}]
    [problem] = embedded.client.check("in", documents=True, model=str(tiny()), phases=phases)["problems"]
    assert problem["files"] == {"in/b.jsonl": []}


@quick
@pytest.mark.parametrize("kind", [pandas.DataFrame, polars.DataFrame, pyarrow.Table.from_pylist])
def test_submit_takes_a_data_frame(embedded, kind):
    rows = [{"text": "a", "day": date(2026, 1, 1)}, {"text": "b", "day": None}]
    found = pyarrow.parquet.read_table(results_of(embedded, kind(rows)))
    assert found.select(["text", "day"]).to_pylist() == rows


class Ticket(BaseModel):
    topic: Literal["bug", "bill"]
    urgent: bool


@quick
def test_a_pydantic_class_stands_for_its_schema():
    schema = Ticket.model_json_schema() | {"additionalProperties": False}
    wrapped = {"type": "json_schema", "json_schema": {"name": "Ticket", "schema": schema}}
    assert read_options({"set": {"response_format": Ticket}}).set == {"response_format": wrapped}
    assert read_options({"default": {"guided_json": Ticket}}).default == {"guided_json": schema}
    task = read_options({"template": "{{ text }}", "questions": {"it": {"ask": "What?", "schema": Ticket}}})
    assert task.questions["it"].json_schema == schema


@quick
def test_a_model_may_add_keys_only_to_a_class_that_allows_them():
    class Open(BaseModel, extra="allow"):
        ticket: Ticket

    schema = read_options({"set": {"guided_json": Open}}).set["guided_json"]
    assert schema["additionalProperties"] and not schema["$defs"]["Ticket"]["additionalProperties"]


def phase_input(site, inputs, **options):
    """The table that a job of phases begins with, and its failed rows."""
    phases = [{"name": "next", "template": "{{ text }}"}]
    job = site.client.submit(inputs, model="m", phases=phases, **options)
    site.client.cancel(job)
    table, errors = (site.folder / f"_{job}{suffix}" for suffix in (".parquet", ".jsonl"))
    site.client.write_results(job, table, errors=errors, phase="input")
    return pyarrow.parquet.read_table(table), read_rows(errors.read_text())


@quick
def test_several_files_feed_a_job_of_phases_with_their_types_and_places(embedded, monkeypatch):
    monkeypatch.chdir(embedded.folder)
    day = date(2026, 1, 1)
    files = {
        "k=1/a.jsonl": lines({"text": "a", "n": 0.5, "day": None, "id": "x"}),
        "k=1/b.parquet": parquet(text=["b"], n=[1], day=[day], id=[7]),
        "k=2/c.csv": "text\nc\n",
        "k=2/d.jsonl": "\nnot JSON\n" + lines({"text": "d"}),
    }
    write("in", files)
    polars.DataFrame({"text": ["e"], "day": [day]}).write_ipc("in/k=2/e.arrow")
    table, [error] = phase_input(embedded, "in")
    assert table.to_pydict() == {
        "text": list("abcde"),
        "n": [0.5, 1, None, None, None],
        "day": [None, day, None, None, day],
        "id": ["x", "7", None, None, None],
        "k": list("11222"),
    }
    assert (error["source"], error["line"]) == ("in/k=2/d.jsonl", 2)
    sample, _ = phase_input(embedded, "in", sample=3)
    assert len(sample) == 3
    assert sample.to_pylist() == [row for row in table.to_pylist() if row in sample.to_pylist()]

    table, errors = phase_input(embedded, "in/k=1", documents=True)
    assert table.to_pylist() == [{"path": "in/k=1/a.jsonl", "text": files["k=1/a.jsonl"]}]
    assert [(one["source"], one["line"]) for one in errors] == [("in/k=1/b.parquet", None)]


def test_a_later_phases_error_names_the_file_and_its_results_feed_another_job(embedded, fake_model):
    write(embedded.folder / "in", {"a.csv": "text,n\na,1\n", "b.csv": "text,n\nb,2\nc,0\n"})
    phases = [{"name": "ask", "template": "{{ text }} {{ 2 // (n | int) }}", "max_tokens": 1}]
    options = {
        "model": str(fake_model()),
        "phases": phases,
        "job_name": "first",
        "together": True,
        "cron": "@yearly",
    }
    embedded.client.add_schedule("all", embedded.folder / "in", **options)
    embedded.fake_worker()
    embedded.finish(*embedded.client.run_schedule("all")["jobs"], timeout=60)
    embedded.client.write_results(
        "first", embedded.folder / "out.jsonl", errors=embedded.folder / "bad.jsonl"
    )
    [error] = read_rows((embedded.folder / "bad.jsonl").read_text())
    assert (error["phase"], error["source"], error["line"]) == ("ask", f"{embedded.folder}/in/b.csv", 3)
    table, _ = phase_input(embedded, "job:first", queue="nobody")
    assert table.to_pylist() == read_rows((embedded.folder / "out.jsonl").read_text())
    with pytest.raises(Refused, match="'body'"):
        wrong = options | {"phases": [*phases, {"name": "more", "template": "{{ body }}"}]}
        embedded.client.add_schedule("wrong", embedded.folder / "in", **wrong)


@quick
def test_files_that_spell_a_column_differently_give_a_job_of_phases_one_column(embedded):
    (folder := embedded.folder / "spelt").mkdir()
    (folder / "a.csv").write_text("ID,Text:,cost ($)\n1,a,5\n")
    (folder / "b.jsonl").write_text('{"id": "2", "text": "b", "cost (€)": "6"}\n')
    assert phase_input(embedded, folder)[0].to_pydict() == {
        "ID": ["1", "2"],
        "Text:": ["a", "b"],
        "cost ($)": ["5", None],
        "cost (€)": [None, "6"],
    }
    (folder / "c.csv").write_text("ID,id,text\n3,4,c\n")
    with pytest.raises(Refused, match="spell the column 'ID' as 'id', and others have both"):
        phase_input(embedded, folder)


@quick
def test_parquet_files_that_spell_a_column_differently_are_refused(embedded):
    (folder := embedded.folder / "parts").mkdir()
    for number, name in enumerate(["My Text", "my_text"]):
        pyarrow.parquet.write_table(pyarrow.table({name: ["a"]}), folder / f"{number}.parquet")
    with pytest.raises(Refused, match="it has 'my_text' where they have 'My Text'"):
        embedded.client.submit(folder, model="m", template="{{ my_text }}")
