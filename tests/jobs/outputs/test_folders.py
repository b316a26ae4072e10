"""An output that ends in a slash is a folder of Parquet parts, whose marker stands only beside a whole set."""

import io
import itertools
import json
import threading
from contextlib import suppress
from datetime import date, datetime

import duckdb
import pandas
import pyarrow
import pyarrow.dataset
import pyarrow.parquet
import pytest
from sqlalchemy import select, update

from batchline.jobs import Refused
from batchline.jobs.outputs import delivery
from batchline.jobs.outputs.folders import parts, sharing
from batchline.jobs.outputs.folders.part_folder import Overtaken, PartFolder, new_part_name
from batchline.jobs.phases import sharding
from batchline.jobs.schedules import ticks
from batchline.jobs.schedules.finding import inputs_in
from batchline.storage.locations import files_under, open_input
from batchline.storage.objects import FolderStore
from batchline.storage.tables import output_parts, outputs
from tests.support import pipelines
from tests.support.answering import Answerer
from tests.support.pipelines import prompt_of, shout
from tests.support.site import FAKE, sampled_rows, write_rows

ASK = {"model": "m", "template": "{{ text }}"}
TEXTS = [f"row {number}" for number in range(12)]


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(sharding, "WINDOW_ROWS", 4)
    monkeypatch.setattr(parts, "PART_ROWS", 4)


def submit(site, output=None, rows=None):
    return site.submit(rows or [{"text": text} for text in TEXTS], output=output, **ASK)


def answer(site, text=shout, fail=lambda request: False):
    Answerer(site.backend).drain(text=text, fail=fail)


def deliver(site, worker="w"):
    """Deliver as if every lease and every pause had run out."""
    site.backend.database.change(update(outputs).values(lease_until=None, not_before=0))
    site.backend.database.change(update(output_parts).values(lease_until=None))
    delivery.deliver_due(site.backend, worker)


def published(folder):
    """The table of a folder that has a marker, which must list just the parts that are there. Otherwise None."""
    names = sorted(name for name in files_under(folder) if not name.startswith("_batchline/"))
    if "_SUCCESS" not in names:
        return None
    contents = []
    for name in names:
        with open_input(folder + name) as file:
            contents.append(file.read())
    assert json.loads(contents[0])["parts"] == names[1:]
    return pyarrow.concat_tables(pyarrow.parquet.read_table(io.BytesIO(one)) for one in contents[1:])


def answers_in(folder):
    return (table := published(folder)) and table["output"].to_pylist()


def test_parts_with_unlike_rows_read_back_as_the_one_file_does(site):
    rows = [{"text": text, "size": 1, "tags": [], "mixed": 1, "about": {"a": 1}} for text in TEXTS]
    rows[5] |= {"size": 1.5, "tags": [7], "late": True}
    rows[11] |= {"mixed": "one", "about": {"b": "x"}, "output": "mine"}
    folder = f"s3://tests/{site.folder.name}/out/" if site.servers else f"{site.folder}/out/"
    job = submit(site, folder, rows)
    answer(site, fail=lambda request: prompt_of(request) in TEXTS[:4])
    deliver(site)
    site.client.write_results(job, site.folder / "one.parquet")
    site.client.write_results(job, here := f"{site.folder}/here/")

    expected = pyarrow.parquet.read_table(site.folder / "one.parquet")
    assert expected["size"].type == pyarrow.float64() and expected["text"].to_pylist() == TEXTS
    assert site.client.status(job)["output"] == {"location": folder, "state": "written", "error": None}
    assert len(list(files_under(folder))) == 4
    assert published(folder).equals(expected) and pyarrow.dataset.dataset(here).to_table().equals(expected)
    pandas.testing.assert_frame_equal(
        pandas.read_parquet(here), pandas.read_parquet(site.folder / "one.parquet")
    )
    found = duckdb.execute("FROM read_parquet(?)", [f"{here}*.parquet"]).fetchall()
    assert found == [tuple(row.values()) for row in expected.to_pylist()]
    again = site.client.submit(folder, model="m", template="{{ text }} {{ size }}")
    answer(site)
    texts = [row["result"]["choices"][0]["text"] for row in site.client.results(again)]
    assert texts == [f"{row['text']} {float(row['size'])}".upper() for row in rows]


def test_parquet_input_keeps_its_types_and_failed_rows_may_go_to_a_folder_of_their_own(embedded):
    given = pyarrow.table({"text": TEXTS, "day": [date(2026, 1, day + 1) for day in range(12)]})
    pyarrow.parquet.write_table(given, embedded.folder / "in.parquet")
    job = embedded.client.submit(embedded.folder / "in.parquet", **ASK)
    answer(embedded, fail=lambda request: prompt_of(request) in TEXTS[:4])
    embedded.client.write_results(
        job, good := f"{embedded.folder}/good/", errors=(bad := f"{embedded.folder}/bad/")
    )
    assert published(good).select(given.column_names).equals(given[4:])
    assert published(bad).select(given.column_names).equals(given[:4])


def test_job_of_phases_is_written_only_whole(embedded):
    folder, rows = f"{embedded.folder}/out/", [{"text": f"row {number}"} for number in range(100)]
    phase = {"name": "output", "template": "{{ text }}"}
    job = pipelines.submit(embedded, rows, phase, output=folder)
    pipelines.work(embedded)
    deliver(embedded)
    expected = [row["text"].upper() for row in rows]
    assert answers_in(folder) == expected and len(list(files_under(folder))) == 4
    embedded.client.write_results(job, first := f"{embedded.folder}/first/", phase="input")
    assert published(first).to_pylist() == rows

    embedded.client.cancel(cancelled := pipelines.submit(embedded, rows, phase, output=folder))
    deliver(embedded)
    assert "before its table was whole" in embedded.client.status(cancelled)["output"]["error"]
    assert answers_in(folder) == expected


def test_workers_share_the_parts_and_a_stale_one_adds_nothing(site, monkeypatch):
    folder = f"s3://tests/{site.folder.name}/out/" if site.servers else f"{site.folder}/out/"
    job = submit(site, folder)
    answer(site, fail=lambda request: prompt_of(request) == "row 0")
    frozen, thaw, stage = threading.Event(), threading.Event(), sharing.stage_part

    def freeze_the_first(*given):
        if not frozen.is_set():
            frozen.set()
            assert thaw.wait(60)
        return stage(*given)

    monkeypatch.setattr(sharing, "stage_part", freeze_the_first)
    (stale := threading.Thread(target=delivery.deliver_due, args=[site.backend, "stale"])).start()
    try:
        assert frozen.wait(60)
        delivery.deliver_due(site.backend, "other")
        staged = site.backend.database.column(select(output_parts.c.name).order_by(output_parts.c.number))
        assert list(map(bool, staged)) == [False, True, True] and published(folder) is None
        deliver(site)
        assert answers_in(folder) == [None, *map(str.upper, TEXTS[1:])]
        site.client.retry(job)
        answer(site)
        deliver(site)
    finally:
        thaw.set()
        stale.join()
    assert answers_in(folder) == list(map(str.upper, TEXTS))


def interrupt_at(monkeypatch, step, action):
    """Call `action` before one of the changes to a folder. The list that is returned says whether it was reached."""
    steps, landed = itertools.count(), []

    def wrap(method):
        def wrapped(store, *given):
            for one in [[[key]] for key in given[0]] if method.__name__ == "delete" else [given]:
                if next(steps) == step:
                    landed.append(step)
                    action()
                method(store, *one)

        return wrapped

    for name in ("put_file", "move", "delete"):
        monkeypatch.setattr(FolderStore, name, wrap(getattr(FolderStore, name)))
    return landed


def kill():
    raise Killed


def write(folder, value, count):
    names = list(map(new_part_name, range(count)))
    for name in names:
        with PartFolder(folder).staging(name) as file:
            pyarrow.parquet.write_table(pyarrow.table({"output": [value]}), file)
    PartFolder(folder).publish(names)


def test_writer_that_stalls_at_any_step_never_spoils_the_set_of_the_next(tmp_path):
    for step in itertools.count():
        write(folder := f"{tmp_path}/{step}/", "old", 3)
        with pytest.MonkeyPatch.context() as patch, suppress(Overtaken):
            landed = interrupt_at(patch, step, lambda folder=folder: write(folder, "new", 1))
            write(folder, "stale", 2)
        if not landed:
            break
        assert answers_in(folder) == (None if step == 1 else ["new"])  # that step deletes a marker
    assert step > 7


def test_kill_at_any_step_leaves_a_whole_set_or_no_marker_and_the_next_worker_finishes(embedded):
    job, seen = (
        submit(embedded, folder := f"{embedded.folder}/out/", [{"text": one} for one in TEXTS[:5]]),
        [],
    )
    answer(embedded)
    old, new = ["old"] * 3, list(map(str.upper, TEXTS[:5]))
    for step in itertools.count():
        write(folder, "old", 3)
        embedded.backend.database.change(update(outputs).values(state="due", tries=0))
        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            landed = interrupt_at(patch, step, kill)
            deliver(embedded)
        if not landed:
            break
        seen.append(answers_in(folder))
        deliver(embedded)
        deliver(embedded)
        assert answers_in(folder) == new and embedded.client.status(job)["output"]["state"] == "written"
        assert len(list(files_under(folder))) == 3
    assert [one for one, _ in itertools.groupby(seen)] == [old, None, new]


def test_retry_during_the_last_step_keeps_the_old_rows_from_being_published(embedded, monkeypatch):
    job = submit(embedded, folder := f"{embedded.folder}/out/")
    answer(embedded, fail=lambda request: prompt_of(request) == "row 0")
    with monkeypatch.context() as patch:
        landed = interrupt_at(patch, 0, lambda: embedded.client.retry(job))
        deliver(embedded)
    assert landed and published(folder) is None
    answer(embedded)
    deliver(embedded)
    assert answers_in(folder) == list(map(str.upper, TEXTS))


def test_part_that_cannot_be_written_is_tried_again_and_then_fails_the_output(embedded):
    job = submit(embedded, f"{embedded.folder}/out/")
    (embedded.folder / "out").mkdir()
    (embedded.folder / "out/_batchline").write_text("a file in the folder's place")
    answer(embedded)
    states = []
    for _ in range(delivery.MAX_TRIES):
        deliver(embedded)
        states.append(embedded.client.status(job)["output"]["state"])
    assert states == ["due"] * (delivery.MAX_TRIES - 1) + ["failed"]
    assert "cannot write" in embedded.client.status(job)["output"]["error"]


def test_users_files_are_refused_or_kept_and_never_deleted(embedded):
    out, client = embedded.folder / "out", embedded.client
    job = submit(embedded, folder := f"{out}/")
    with pytest.raises(Refused, match="has not ended"):
        client.write_results(job, folder)
    answer(embedded)
    (out / "deep").mkdir(parents=True)
    for name in ("part-00000.parquet", "README.md", "deep/a.csv", "_mine.parquet", "_SUCCESS"):
        (out / name).write_text("")
        with pytest.raises(Refused, match=f"holds {name}"):
            submit(embedded, folder)
        embedded.backend.database.change(update(outputs).values(state="due"))
        deliver(embedded)
        assert f"holds {name}" in client.status(job)["output"]["error"]
        (out / name).unlink()
    (out / "_notes.txt").write_text("mine")
    for _ in range(2):
        client.write_results(job, folder)
    assert (out / "_notes.txt").read_text() == "mine" and len(list(out.glob("*.parquet"))) == 3
    with pytest.raises(Refused, match="holds the input"):
        client.submit(next(out.glob("*.parquet")), output=folder, **ASK)
    with pytest.raises(Refused, match="read as a part"):
        client.write_results(job, folder, errors=out / "errors.jsonl")
    with pytest.raises(Refused, match="name a file"):
        client.write_results(job, folder, format="csv")
    failed = submit(embedded, folder)
    answer(embedded, fail=lambda request: True)
    deliver(embedded)
    assert "kept as it was" in client.status(failed)["output"]["error"]
    assert pandas.read_parquet(out)["output"].tolist() == list(map(str.upper, TEXTS))


@pytest.mark.parametrize(
    "cron, now, yesterday",
    [
        ("30 0 * * *", "2026-03-30T00:30+02:00", "2026-03-29"),  # which had 23 hours
        ("30 23 * * *", "2026-10-25T23:30+01:00", "2026-10-24"),  # at the end of a day of 25 hours
    ],
)
def test_schedule_reads_yesterday_and_never_its_own_parts(embedded, monkeypatch, cron, now, yesterday):
    now = datetime.fromisoformat(now).timestamp()
    (day := embedded.folder / yesterday).mkdir()
    write_rows(day / "a.jsonl", [{"text": "a"}])
    monkeypatch.setattr(embedded.backend.database, "clock", lambda: now - 60)
    pattern = f"{embedded.folder}/{{yesterday}}"
    output = f"{pattern}/out/{{name}}-{{yesterday}}/"
    embedded.client.add_schedule(
        "n", pattern, cron=cron, tz="Europe/Berlin", output=output, check=False, **ASK
    )
    ticks.fire_due(embedded.backend, "w", now)
    answer(embedded)
    deliver(embedded)
    assert answers_in(f"{day}/out/a-{yesterday}/") == ["A"]
    assert inputs_in(str(day), output) == {f"{day}/a.jsonl": "a"}
    assert [(one["group"], one["rows"]) for one in embedded.client.usage("schedule")] == [("n", 1)]


def test_run_writes_a_folder(embedded, fake_model):
    rows = sampled_rows(fake_model(), 3)
    done = embedded.cli("run", embedded.file(rows), "-o", "out/", "--device", "cpu", faults=FAKE)
    assert published(f"{embedded.folder}/out/").num_rows == 3 and "device-seconds" in done.stderr
