import itertools
import tempfile

import pyarrow.parquet as pq
import pytest

from batchline.jobs.phases.queries.running import QueryTable, run
from batchline.jobs.settings import Settings


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The folder in which queries make their own."""
    folder = tmp_path / "temporary [1] it's"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def stored(tmp_path):
    """Store a table in files, whose paths look like patterns and partitions, and sort in another order."""
    folder = tmp_path / "n=7" / "it's [a] *"
    folder.mkdir(parents=True)
    numbers = itertools.count(9999, -1)

    def store(table, rows=8192, hidden=()):
        files = []
        for start in range(0, len(table), rows):
            files.append(folder / f"{next(numbers)}.parquet")
            pq.write_table(table.slice(start, rows), files[-1])
        return QueryTable(table.drop_columns(list(hidden)).schema, files)

    return store


@pytest.fixture
def query(temporary):
    def read_all(sql, tables=None, seed=0, **settings):
        try:
            with run(sql, tables or {}, Settings(**{"query_seconds": 30} | settings), seed) as reader:
                return reader.read_all()
        finally:
            assert list(temporary.iterdir()) == []

    return read_all
