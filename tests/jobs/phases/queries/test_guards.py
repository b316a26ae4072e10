"""A query reads only its tables. Each of the two guards, the check of its syntax and DuckDB's locks, is tried alone."""

import socket

import duckdb
import pyarrow as pa
import pytest

from batchline.jobs.phases.queries.child import _connect
from batchline.jobs.phases.queries.messages import Order
from batchline.jobs.phases.queries.running import BadQuery
from batchline.jobs.phases.queries.statements import NotAllowed, check_statement


@pytest.fixture(scope="module")
def parser():
    with duckdb.connect() as connection:
        yield connection


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("-- nothing", "one query, not 0"),
        ("FROM t; FROM t", "one query, not 2"),
        ("SET threads = 2", "only read"),
        ("PRAGMA version", "only read"),
        ("CALL range(1)", "only read"),
        ("INSTALL httpfs", "only read"),
        ("ATTACH 'a.db'", "only read"),
        ("CREATE TABLE u AS FROM t", "only read"),
        ("EXPLAIN ANALYZE DELETE FROM t", "only read"),
        ("WITH u AS (DELETE FROM t RETURNING *) FROM u", "only read"),
        ("WITH u AS (COPY t TO 'a.csv') FROM u", "only read"),
        ("FROM t USING SAMPLE 10%", "differ each time"),
        ("FROM t TABLESAMPLE 10% (bernoulli)", "differ each time"),
        ("PIVOT t ON label", "List them"),
        ("SELECT (SELECT 1 FROM system.main.\"READ_TEXT\"('a.txt'))", "(?i)cannot use read_text"),
        ("FROM t, LATERAL enable_logging()", "cannot use enable_logging"),
        ("FROM query_table('t')", "cannot use query_table"),
        ("FROM query('FROM t')", "cannot use query"),
        ("FROM duckdb_secrets()", "cannot use duckdb_secrets"),
        ("FROM duckdb_views", "no table 'duckdb_views'"),
        ("FROM 'a.csv'", "no table 'a.csv'"),
        ("FROM a.t", "no table 'a.t'"),
        ("SUMMARIZE 'a.csv'", "no table 'a.csv'"),
        ("SHOW TABLES", "no table"),
        ("FROM (WITH \"a.csv\" AS (FROM t) FROM t), 'a.csv'", "no table 'a.csv'"),
    ],
)
def test_what_is_not_a_query_of_the_tables_is_refused(parser, sql, cause):
    with pytest.raises(NotAllowed, match=cause):
        check_statement(parser, sql, ["t"])


def test_every_shape_of_query_is_allowed(parser):
    for sql in [
        "WITH RECURSIVE U(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM u WHERE n < 3) FROM u, T",
        "SELECT {'type': 'TABLE_FUNCTION', 'cte_map': 1}, lower(copy) FROM t AS query(copy)",
        "FROM t, unnest(t.tags), json_each(t.j), range(3)",
        "UNPIVOT t ON a, b",
        "VALUES (1) EXCEPT SELECT 2",
        "SUMMARIZE t",
        "FROM t USING SAMPLE 10% (bernoulli, 0)",
    ]:
        check_statement(parser, sql, ["t"])


def test_the_database_reaches_no_file_network_extension_setting_or_variable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.csv").write_text("a\n1\n")
    local_frame = pa.table({"a": [1]})  # noqa: F841
    with duckdb.connect() as unlocked:
        assert unlocked.sql("FROM 'private.csv' UNION ALL FROM local_frame").fetchall() == [(1,), (1,)]
    order = Order("", {}, [], binds_only=False, seed=0, memory=10**8, disk=10**8)
    with socket.create_server(("127.0.0.1", 0)) as listener, _connect(order) as connection:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        for sql, cause in {
            "FROM 'private.csv'": "Permission",
            "FROM read_text('spill/../private.csv')": "Permission",
            "FROM glob('*')": "Permission",
            "COPY (SELECT 1) TO 'written.csv'": "Permission",
            f"FROM read_csv('{url}/a.csv')": "Permission",
            f"INSTALL httpfs FROM '{url}'": "Permission",
            "LOAD './private.csv'": "Permission",
            "SET enable_external_access = true": "locked",
            "SET memory_limit = '1TB'": "locked",
            "SELECT getenv('PATH')": "getenv",
            "FROM local_frame": "does not exist",
        }.items():
            with pytest.raises(duckdb.Error, match=cause):
                connection.execute(sql).fetchall()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert [path.name for path in tmp_path.iterdir()] == ["private.csv"]


def test_a_hidden_column_cannot_be_read_from_the_tables_own_file(stored, query):
    table = stored(pa.table({"n": [1], "kept_back": [2]}), hidden=["kept_back"])
    with pytest.raises(BadQuery, match="cannot use read_parquet"):
        query("SELECT kept_back FROM t, read_parquet('table0-0')", {"t": table})
