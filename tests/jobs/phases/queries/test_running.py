"""A query's result is right, the same each time, and fit to store."""

import json
import random
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchline.jobs.phases.queries.running import BadQuery, QueryTable, describe, run, tables_read
from batchline.jobs.settings import Settings
from batchline.storage.errors import Refused, Unavailable


def test_a_filter_keeps_order_values_and_odd_names_and_hides_further_columns(stored, query):
    rows = [
        {
            "N": "hidden",
            "n": n,
            'say "hi"; -- é': f"text\0 {n} 😀",
            "a.b": None,
            "": n / 4,
            "nested": {"tags": ["a", None], "when": date(2020, 1, 1)},
            "price": Decimal("1.50"),
            "at": datetime(2020, 1, 1, 12, tzinfo=UTC),
            "took": timedelta(seconds=90),
            "unnamed": {"a": 1, "": 2},
        }
        for n in random.Random(0).sample(range(500), 500)
    ]
    tables = {'My "rows"': stored(pa.Table.from_pylist(rows), rows=7, hidden=["N"])}
    sql = '/* ; */ FROM "MY ""ROWS""" WHERE n % 3 > 0 AND \';\' = chr(59); -- é;'
    found = query(sql, tables)
    for row in rows:
        row.update(column3=row.pop(""), took="00:01:30", unnamed='{"a":1,"":2}')
        del row["N"]
    assert found.to_pylist() == [row for row in rows if row["n"] % 3]
    assert describe(sql, {name: table.schema for name, table in tables.items()}, Settings()) == found.schema


def test_a_join_a_pivot_and_unnest_agree_with_pandas(stored, query):
    draw = random.Random(0)
    votes = pa.table(
        {"id": draw.choices(range(9), k=300), "label": draw.choices("ab", k=300), "n": range(300)}
    )
    names = pa.table({"ids": [[0, 1, 2], [3, 4], [8]], "name": ["x", "y", "z"]})
    tables = {"votes": stored(votes, 64), "names": stored(names), "none": QueryTable(votes.schema, [])}
    sql = """
        WITH named AS (
            SELECT name, label, n FROM (FROM votes UNION ALL FROM none)
            JOIN (SELECT unnest(ids) AS id, name FROM names) USING (id)
        )
        PIVOT named ON label IN ('a', 'b') USING sum(n) ORDER BY name DESC
    """
    joined = votes.to_pandas().merge(names.to_pandas().explode("ids"), left_on="id", right_on="ids")
    wanted = joined.pivot_table("n", "name", "label", "sum").reset_index()[::-1].to_dict("records")
    assert json.dumps(query(sql, tables).to_pylist()) == json.dumps(wanted)


def test_ties_and_randomness_follow_the_seed_alone(stored, query):
    draw = random.Random(0)
    table = pa.table({"k": draw.choices(range(3000), k=20_000), "v": draw.choices("abcd", k=20_000)})
    sql = """
        SELECT k, mode(v), first(v), list(v), list(DISTINCT v), random(), uuid(),
            (SELECT list(k) FROM (FROM t USING SAMPLE 5 ROWS)) AS few,
            (SELECT sum(k) FROM t USING SAMPLE 10% (reservoir)) AS share
        FROM t GROUP BY k
    """
    tables = {"t": stored(table)}
    first, again, other = (query(sql, tables, seed) for seed in (2**62, 2**62, 2**62 + 1))
    assert first == again
    assert [name for name in first.schema.names if first[name] != other[name]] == first.schema.names[-4:]
    in_order = table.to_pandas().groupby("k")["v"].agg(list).to_dict()
    assert dict(zip(first["k"].to_pylist(), first["list(v)"].to_pylist(), strict=True)) == in_order


def test_every_type_of_result_is_plain_and_survives_parquet(query, tmp_path):
    values = {
        "sum(1)": 1,
        "[{'s': sum(2)}]": [{"s": 2}],
        "MAP {'k': 3::UHUGEINT}": [("k", 3)],
        "MAP {}": [],
        "4::BIGNUM": 4,
        "'b'::ENUM('a', 'b')": "b",
        "INTERVAL 1 MONTH": "1 month",
        "union_value(n := 5)": "5",
        "'101'::BIT": "101",
        "'00000000-0000-0000-0000-000000000001'::UUID": "00000000-0000-0000-0000-000000000001",
        "'12:00:00+02'::TIMETZ": "12:00:00+02",
        "'2020-01-01'::TIMESTAMP_S": datetime(2020, 1, 1),
        "'2020-01-01 12:00:00+02'::TIMESTAMPTZ::VARCHAR": "2020-01-01 10:00:00+00",
        "[NULL::INTEGER[2], [1, 2]]": [None, [1, 2]],
        "(1, NULL)": {"element1": 1, "element2": None},
        "NULL": None,
        "[]": [],
        "struct_pack()": "{}",
        "{'a': 1}::VARIANT": '{"a":1}',
        "json_object('a', 1)": '{"a":1}',
        "{'j': [to_json('x')], 'm': MAP {'k': to_json(1)}}": {"j": ['"x"'], "m": [("k", "1")]},
    }
    sql = "SELECT " + ", ".join(f"{value} AS c{number}" for number, value in enumerate(values))
    found = query(sql)
    assert repr(list(found.to_pylist()[0].values())) == repr(list(values.values()))
    nested = pa.struct({"j": pa.list_(pa.json_()), "m": pa.map_(pa.string(), pa.json_())})
    assert found.schema.types[-4:] == [pa.json_()] * 3 + [nested]
    pq.write_table(found, path := tmp_path / "result.parquet")
    assert pq.read_table(path) == found
    assert query("FROM earlier", {"earlier": QueryTable(found.schema, [path])}) == found


def test_batches_of_long_text_are_small(temporary):
    with run("SELECT repeat('x', 100_000) || range FROM range(500)", {}, Settings(), 0) as reader:
        sizes = [(batch.num_rows, batch.nbytes) for batch in reader]
    assert sum(rows for rows, _ in sizes) == 500
    assert max(size for _, size in sizes) < 17 * 2**20


@pytest.mark.parametrize(
    ("sql", "cause", "is_about_types"),
    [
        ("SELECT lower(n) FROM t", r"lower\(BIGINT\)", True),
        ("SELECT type FROM t", '"type" not found', False),
        ("SELECT n, 1 AS N FROM t", "two columns called 'N'.*AS", False),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("SELECT s > 1 FROM t", "Cannot compare", True),
                ("SELECT s.field FROM t", "not a struct", True),
                ("SELECT unnest(s) FROM t", "UNNEST", True),
                ("SELECT coalesce(n, s) FROM t", "Cannot mix", True),
                ("SELECT t.type FROM t", "type", False),
                ("SELECT * EXCLUDE (type) FROM t", "type", False),
                ("SELECT n, count(*) FROM t", "GROUP BY", False),
                ("SELECT cast_it(n) FROM t", "cast_it", False),
                ("SELECT n FROM t WHERE", "syntax error", False),
                ("SELECT $1", "param", False),
            ]
        ),
    ],
)
def test_describing_finds_a_bad_query(sql, cause, is_about_types):
    with pytest.raises(BadQuery, match=cause) as caught:
        describe(sql, {"t": pa.schema({"n": pa.int64(), "s": pa.string()})}, Settings())
    assert caught.value.is_about_types == is_about_types


def test_a_late_failure_is_raised_by_every_read(temporary):
    sql = "SELECT (range + (range // 900_000)::HUGEINT * 9223372036854775807) AS n FROM range(1_000_000)"
    with run(sql, {}, Settings(), 0) as reader:
        assert reader.read_next_batch()["n"][1].as_py() == 1
        for _ in range(2):
            with pytest.raises(BadQuery, match="over 64 bits"):
                reader.read_all()


@pytest.mark.parametrize(
    "fields", [{"a": pa.int8(), "A": pa.int8()}, {"s": pa.list_(pa.struct({"a": pa.int8(), "A": pa.int8()}))}]
)
def test_names_that_differ_only_in_case_are_refused(fields):
    with pytest.raises(BadQuery, match="'a' and 'A', which SQL cannot tell apart"):
        describe("FROM t", {"t": pa.schema(fields)}, Settings())


def test_tables_read_finds_each_spelling():
    names = ["input", "solve", "vote", "my-phase", 'a"b', "in"]
    assert tables_read('FROM INPUT,"my-phase"JOIN"a""b" ON votes=resolve', names) == [
        "input",
        "my-phase",
        'a"b',
    ]


def test_a_failure_of_the_machine_is_not_the_querys(stored, query, temporary):
    table = stored(pa.table({"n": [1, 2]}), rows=1)
    table.files[1].unlink()
    with pytest.raises(Unavailable, match="temporary files"):
        query("FROM t", {"t": table})
    temporary.rmdir()
    with pytest.raises(Unavailable, match="temporary files"):
        describe("SELECT 1", {}, Settings())


def test_a_missing_duckdb_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(Refused, match=r"pip install '\.\[sql\]'"):
        describe("SELECT 1", {}, Settings())
