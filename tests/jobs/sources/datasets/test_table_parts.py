"""Parquet and Arrow files are read as the parts of one table."""

import gzip
import io
from datetime import datetime
from decimal import Decimal

import pandas
import polars
import pyarrow
import pyarrow.dataset
import pyarrow.ipc
import pyarrow.parquet
import pytest

from batchline.jobs import Refused
from batchline.jobs.inputs import Inputs, open_source
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.sources.spooling import spooled
from tests.support.datasets import records_in, results_of, write


def part(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


PARTS = {
    "code=007/part-10.parquet": part(text=["c"], n=pyarrow.array([3], "int32"), late=[True]),
    "code=007/part-2.snappy.parquet": part(n=[1, 2], text=["a", "b"]),
    "code=__HIVE_DEFAULT_PARTITION__/000000_0": part(text=["d"], n=[None]),
    "code=a%2Fb/empty.parquet": part(text=pyarrow.array([], "string")),
    "code=a%2Fb/part-0.parquet": part(text=["e"]),
    "_SUCCESS": b"",
    "_temporary/0/part-0.parquet": part(text=["unfinished"]),
    ".part-2.parquet.crc": b"x",
    "README.md": b"# A table",
}


def test_every_part_is_read_in_order_with_its_partitions(site, fake_model):
    folder = write(f"s3://tests/{site.folder.name}/in" if site.servers else site.folder / "in", PARTS)
    site.fake_worker()
    job = site.client.submit(
        folder, model=str(fake_model()), template="{{ text }}", default={"max_tokens": 1}
    )
    rows = [line["request"]["columns"] for line in site.finish(job)]
    assert [tuple(row[name] for name in ("text", "n", "code", "late")) for row in rows] == [
        ("a", 1, "007", None),
        ("b", 2, "007", None),
        ("c", 3, "007", True),
        ("d", None, None, None),
        ("e", None, "a/b", None),
    ]
    with open_source(None, Inputs([folder])) as first, open_source(None, Inputs([folder])) as again:
        assert first.sha256 == again.sha256  # so that `run` resumes


@pytest.mark.quick
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"_SUCCESS": b""}, "there is no file in"),
        ({"a.parquet": part(text=["a"]), "more.txt": b"{}"}, "its more.txt is in no format of rows"),
        ({"a.parquet": part(text=["a"]), "b.parquet": part(text=["b"])[:-5]}, "b.parquet"),
        ({"a.parquet": part(text=["a"]), "b.parquet": part(text=[1])}, "b.parquet: its columns.*text"),
        ({"a.parquet": part(text=["a"]), "b.parquet": part(Text=["b"])}, "'Text' where they have 'text'"),
        ({"a.parquet": part(text=["a"]), "_delta_log/0.json": b"{}"}, "a table with a log"),
    ],
)
def test_a_folder_that_is_not_one_table_is_refused_with_the_cause(tmp_path, files, cause):
    with pytest.raises(Refused, match=cause):
        records_in(write(tmp_path, files))


@pytest.mark.quick
def test_parts_keep_their_far_dates_and_what_pandas_knows_of_them(embedded):
    (tmp_path := embedded.folder / "in").mkdir()
    ends = pandas.array([datetime(2024, 1, 1), datetime(9999, 12, 31)], "datetime64[us]")
    frame = pandas.DataFrame(
        {"text": ["a", "b"], "n": pandas.array([2**62 + 1, None]), "end": ends},
        pandas.Index([7, 3], name="id"),
    )
    for number in range(2):
        frame[number : number + 1].to_parquet(
            tmp_path / f"{number}.parquet", index=True, use_deprecated_int96_timestamps=True
        )
    pandas.testing.assert_frame_equal(pandas.read_parquet(results_of(embedded, tmp_path))[[*frame]], frame)


@pytest.mark.quick
@pytest.mark.parametrize("sample", [None, 7])
def test_results_hold_what_pyarrows_own_data_set_does(embedded, sample):
    price = pyarrow.array([Decimal("1.50")] * 1500)
    files = {
        "day=1/lang=a%20b/0.parquet": part(text=[f"a{i}" for i in range(1500)], price=price),
        "day=1/lang=c/0.parquet": part(text=["b"], n=pyarrow.array([1], "int8"), box=[{"x": 1}]),
        "day=2/lang=c/0.parquet": part(text=pyarrow.array([], "string")),
        "day=3/lang=c/0.parquet": part(n=[2**40] * 1500, text=[f"c{i}" for i in range(1500)]),
    }
    folder = write(embedded.folder / "in", files)
    keys = pyarrow.schema({"day": "string", "lang": "string"})
    schemas = [pyarrow.parquet.read_schema(folder + name) for name in files]
    schema = pyarrow.unify_schemas([*schemas, keys], promote_options="permissive")
    partitioning = pyarrow.dataset.partitioning(keys, flavor="hive")
    expected = pyarrow.dataset.dataset(folder, schema, partitioning=partitioning).to_table()
    found = pyarrow.parquet.read_table(results_of(embedded, folder, sample=sample))
    rows = (
        [expected["text"].to_pylist().index(text) for text in found["text"].to_pylist()]
        if sample
        else range(3001)
    )
    assert len(found) == (sample or 3001)
    assert found.select(schema.names).equals(expected.take(list(rows)))


def arrow(table, new=pyarrow.ipc.new_stream, **options):
    with new(file := io.BytesIO(), table.schema, options=pyarrow.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 2)
    return file.getvalue()


TYPED = pyarrow.table(
    {
        "text": ["a", "b", "c"],
        "at": pyarrow.array([1, None, 3], pyarrow.timestamp("ns", "Europe/Berlin")),
        "price": [Decimal("1.50"), None, Decimal("2.00")],
        "kind": pyarrow.array(["x", "y", "x"]).dictionary_encode(),
        "list": pyarrow.array([[1.5], [], None], pyarrow.list_(pyarrow.float32())),
    }
)


@pytest.mark.quick
@pytest.mark.parametrize(
    "content", [arrow(TYPED), arrow(TYPED, pyarrow.ipc.new_file, compression="zstd")], ids=["stream", "file"]
)
def test_an_arrow_file_gives_the_rows_and_the_types_that_its_parquet_does(embedded, content):
    folder = write(embedded.folder / "in", {"a.arrow": content, "a.gz": gzip.compress(content)})
    pyarrow.parquet.write_table(TYPED, twin := embedded.folder / "a.parquet")
    for name in ("a.arrow", "a.gz"):
        assert records_in(folder + name) == records_in(twin)
        found = pyarrow.parquet.read_table(results_of(embedded, folder + name)).select(TYPED.column_names)
        assert (found.schema.types, found.to_pylist()) == (TYPED.schema.types, TYPED.to_pylist())


@pytest.mark.quick
def test_arrows_types_that_parquet_lacks_are_read_beside_other_parts(embedded):
    either = pyarrow.UnionArray.from_sparse(
        pyarrow.array([1], "int8"), [pyarrow.array([1]), pyarrow.array(["u"])]
    )
    odd = pyarrow.table(
        {"text": ["b"], "either": either, "run": pyarrow.RunEndEncodedArray.from_arrays([1], [5])}
    )
    folder = write(embedded.folder / "in", {"1.parquet": part(text=["a"]), "2.arrow": arrow(odd)})
    polars.DataFrame({"text": ["c"]}).write_ipc(f"{folder}3.feather")
    found = pyarrow.parquet.read_table(results_of(embedded, folder)).select(odd.column_names)
    assert found.to_pydict() == {"text": ["a", "b", "c"], "either": [None, "u", None], "run": [None, 5, None]}


@pytest.mark.quick
@pytest.mark.parametrize(
    "content",
    [
        arrow(TYPED)[:-30],
        arrow(TYPED) * 2,
        arrow(TYPED, pyarrow.ipc.new_file)[:-3],
        arrow(TYPED).replace(b"ab", b"\xff\xfe"),
    ],
    ids=["cut", "joined", "no footer", "not text"],
)
def test_a_damaged_arrow_file_is_refused(tmp_path, content):
    with pytest.raises(Refused, match=r"a\.arrow is not a readable Arrow file"):
        records_in(write(tmp_path, {"a.arrow": content}))


@pytest.mark.quick
def test_arrow_cannot_be_uploaded():
    with pytest.raises(Refused, match="cannot be uploaded"), spooled("a.jsonl", [arrow(TYPED)]) as source:
        next(source.records(JobOptions(), source.new_warnings()))
