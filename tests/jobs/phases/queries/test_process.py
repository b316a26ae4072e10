"""A query's process keeps to its caps, has none of our secrets, and leaves nothing behind."""

import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from batchline.jobs.phases.queries.messages import Order
from batchline.jobs.phases.queries.process import start_query
from batchline.jobs.phases.queries.running import BadQuery, run
from batchline.jobs.settings import Settings
from batchline.storage.errors import Unavailable

ENDLESS = "FROM range(1_000_000_000_000_000)"
GROUPED = """
    SELECT min(n) OVER (PARTITION BY a, b) AS g, n, place, text
    FROM (SELECT *, row_number() OVER () AS n FROM source) ORDER BY g, n
"""


def child_of(pid):
    [child] = [one for one in psutil.Process(pid).children() if "queries.child" in "".join(one.cmdline())]
    return child


def test_the_child_has_no_secret_and_its_death_is_no_end_of_the_rows(temporary, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a secret")
    with run(ENDLESS, {}, Settings(), 0) as reader:
        reader.read_next_batch()
        child = child_of(os.getpid())
        assert child.environ()["TZ"] == "UTC" and "HF_TOKEN" not in child.environ()
        child.kill()
        with pytest.raises(Unavailable, match="status -9"):
            reader.read_all()


def test_leaving_early_ends_the_child(temporary):
    with run(ENDLESS, {}, Settings(), 0) as reader:
        child = child_of(os.getpid())
    assert not child.is_running() and list(temporary.iterdir()) == []
    with pytest.raises(Unavailable, match="stopped"):
        reader.read_all()


def test_a_busy_child_and_its_folder_go_when_the_parent_is_killed(temporary):
    script = f"""
import sys
from batchline.jobs.phases.queries.running import Settings, run
assert "duckdb" not in sys.modules
with run("SELECT max(hash(range)) {ENDLESS}", {{}}, Settings(query_seconds=20), 0) as reader:
    reader.read_all()
"""
    with subprocess.Popen(
        [sys.executable, "-P", "-c", script], env=os.environ | {"TMPDIR": str(temporary)}
    ) as parent:
        try:
            wait_until(
                lambda: any(one.cpu_times().user > 0.8 for one in psutil.Process(parent.pid).children())
            )
            child = child_of(parent.pid)
            assert list(temporary.iterdir())
        finally:
            parent.kill()
    try:
        wait_until(lambda: not is_alive(child) and not list(temporary.iterdir()))
    finally:
        if is_alive(child):
            child.kill()


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("sql", "setting", "value"),
    [
        (f"SELECT max(hash(range)) {ENDLESS}", "query_seconds", 1),
        ("SELECT len(repeat('x', 600_000_000 + range)) FROM range(1)", "query_memory", "400MB"),
        (ENDLESS, "query_disk", "1MB"),
    ],
)
def test_a_query_is_stopped_at_each_cap(query, sql, setting, value):
    with pytest.raises(BadQuery, match=f"raise the setting {setting}"):
        query(sql, **{setting: value})


def test_a_disk_that_takes_no_spill_is_not_the_querys_fault(temporary):
    (temporary / "spill").touch()
    sql = "SELECT hash(range) AS h FROM range(10_000_000) ORDER BY h"
    order = Order(sql, {}, [], binds_only=False, seed=0, memory=20 * 10**6, disk=10**9)
    with pytest.raises(Unavailable, match="IO Error"), start_query(order, temporary, Settings()) as reader:
        reader.read_all()


@pytest.mark.long
def test_numbered_groups_spill_and_keep_the_tables_order(stored, query, temporary):
    count = 1_000_000
    keys = np.random.default_rng(0).integers(0, 300, (2, count))
    text = pc.utf8_lpad(pa.array(np.arange(count)).cast(pa.string()), 250, "x")
    table = pa.table({"a": keys[0], "b": keys[1].astype(str), "place": np.arange(count), "text": text})
    tables = {"source": stored(table)}
    with run(GROUPED, tables, Settings(query_memory="400MB"), 0) as reader:
        first = reader.read_next_batch()
        assert list(temporary.glob("*/spill/*"))
        found = pa.Table.from_batches([batch.drop_columns("text") for batch in [first, *reader]]).to_pandas()
    groups = table.drop_columns("text").to_pandas().groupby(["a", "b"])["place"].transform("min")
    assert (found["place"] == np.argsort(groups.to_numpy(), kind="stable")).all()
    assert (found["n"] == found["place"] + 1).all()
    with pytest.raises(BadQuery, match="raise the setting query_disk"):
        query(
            f"SELECT max(text) FROM ({GROUPED}) WHERE g > 0", tables, query_memory="400MB", query_disk="1MB"
        )
