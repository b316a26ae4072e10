"""Files as people save and type them give the clean file's rows, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import time

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchline.jobs import Refused
from batchline.jobs.extras import require
from batchline.jobs.phases import validation
from batchline.jobs.phases.validation import validate_rows
from batchline.jobs.protocol.json_codec import MAX_LINE
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.sources.records import Warnings
from tests.support.reading import as_csv, read, source_of

pytestmark = pytest.mark.quick

ROWS = [{"prompt": "café ☕\u2028", "max_tokens": 3}, {"prompt": 'say "x",\nthen y'}, {"prompt": "三"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = [
    ["id", "review", "stars"],
    ["007", "Très bon, really", "1.10"],
    ["8", 'He said "no";\ntwice', ""],
    ["9", "=1+1", "5"],
]
TEMPLATE = "{{ id }}|{{ review }}|{{ stars }}"
PROMPTS = ["|".join(row) for row in TABLE[1:]]


def table(rows=TABLE, **dialect):
    return as_csv(rows, **dialect)


SAVED = {
    "utf-8": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd": lambda text: b"".join(require("zstd").compress(half.encode()) for half in (text[:9], text[9:])),
    "no last newline": lambda text: text.rstrip("\r\n").encode(),
}


@pytest.mark.parametrize("save", SAVED)
@pytest.mark.parametrize(
    "text",
    [
        JSONL,
        JSONL.replace("\n", "\r\n"),
        "\n  \n" + JSONL.replace("\n", "\n\n"),
        JSONL.replace("\n", "\n\ufeff", 1),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2, ensure_ascii=False),
        "\n".join(json.dumps(row, indent=1) for row in ROWS),
    ],
    ids=["clean", "crlf", "blank lines", "joined files", "array", "indented array", "indented rows"],
)
def test_json_variants_give_the_same_rows(text, save):
    assert read(SAVED[save](text)) == ([row["prompt"] for row in ROWS], [])


def test_array_may_be_larger_than_a_block():
    rows = [{"prompt": f"{index} " + "x" * 5000} for index in range(700)]
    assert read(json.dumps(rows, indent=1))[0] == [row["prompt"] for row in rows]


@pytest.mark.parametrize("save", SAVED)
@pytest.mark.parametrize(
    "text",
    [
        table(),
        table(delimiter=";"),
        table(delimiter="\t", lineterminator="\n"),
        table(delimiter="|", quoting=csv.QUOTE_ALL),
        "sep=;\r\n" + table(delimiter=";"),
        f"```csv\n{table()}```\n",
        table([["Review"], [], *TABLE]),
        table([["Reviews, March", "", ""], ["", "", ""], *TABLE]),
        table([[" ID", "Review ", "STARS"], *TABLE[1:]]),
        table([TABLE[0], [], TABLE[1], ["", "", ""], *TABLE[2:], []]),
        table([[*row, ""] for row in TABLE]),
        table([["", *row] for row in TABLE]),
        table(TABLE[:2]) + table([TABLE[0], *TABLE[2:]]),
        'id, review, stars\n007, "Très bon, really", 1.10\n8, "He said ""no"";\ntwice", \n9, =1+1, 5\n',
    ],
    ids=[
        "clean",
        "semicolons",
        "tabs",
        "pipes",
        "sep line",
        "fenced",
        "title",
        "padded title",
        "header case",
        "empty rows",
        "last column empty",
        "first column empty",
        "joined files",
        "typed spaces",
    ],
)
def test_table_variants_give_the_same_rows(text, save):
    assert read(SAVED[save](text), template=TEMPLATE)[0] == PROMPTS


def test_single_column_keeps_its_commas():
    text = 'Review Text\ngood, really\n"quoted, and\nlong"\nbad; awful\n'
    assert read(text, template="{{ review_text }}")[0] == ["good, really", "quoted, and\nlong", "bad; awful"]


def test_own_columns_in_jsonl_and_parquet_stay_as_typed():
    assert read('{"id": "007", "review": null, "stars": 1.10, "n": "mine"}', template=TEMPLATE)[0] == [
        "007||1.10"
    ]
    columns = {"id": ["007"], "review": [datetime.date(2026, 1, 2)], "stars": [float("nan")]}
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    assert read(file.getvalue(), template=TEMPLATE)[0] == ["007|2026-01-02|"]


def test_system_makes_a_chat_and_cells_are_not_templates():
    [messages], _ = read("a,range\n{{ 7 * 7 }},x\n", template="{{ a }}", system="Be {{ range }}")
    assert messages == [{"role": "system", "content": "Be x"}, {"role": "user", "content": "{{ 7 * 7 }}"}]


def test_other_encodings_are_named_not_guessed():
    with pytest.raises(Refused, match="--encoding"):
        read(table().encode("cp1252"), template=TEMPLATE)
    assert read(table().encode("cp1252"), template=TEMPLATE, encoding="cp1252")[0] == PROMPTS
    rows, _ = read('{"prompt": "a"}\n{"prompt": "é"}\n{"prompt": "b"}'.encode("cp1252"))
    assert rows[::2] == ["a", "b"]
    assert rows[1].startswith("2: the line is not utf-8 text")


def test_row_of_totals_earns_a_warning():
    _, [warning] = read("id,review,stars\n1,good,5\nTotal,,5\n", template="{{ review }}")
    assert warning.startswith("input:3: review is empty")


def test_ragged_rows_are_never_misread_silently():
    rows, warnings = read("review,stars\ngood,5\nbad, very bad,1\nshort\nfine,3\n", template="{{ review }}")
    assert (rows[0], rows[3]) == ("good", "fine")
    assert rows[1].startswith("3: the row has 3 cells, and the header has 2")
    assert any(warning.startswith("input:4: the row has 1 cells") for warning in warnings)


@pytest.mark.parametrize(
    ("data", "options", "said"),
    [
        ("", {}, "has no rows"),
        ("\n\n", {"template": TEMPLATE}, "is empty"),
        (table(TABLE[:1]), {"template": TEMPLATE}, "has no rows"),
        (
            '{"custom_id": "a", "query": {"messages": []}}',
            {},
            r"input:1: the row has no prompt.*\n.*OpenAI's Batch format",
        ),
        ('{"id": "a", "instances": {}}', {}, "its fields are 'id', 'instances'"),
        (JSONL + "{\n", {"strict": True}, "input:4: the line is not valid JSON"),
        (json.dumps(ROWS)[:-1], {}, "cut short"),
        ('[\n{"prompt": "a"},\n{"prompt": oops}]', {}, "input:3: the row that starts here"),
        (gzip.compress(JSONL.encode())[:-9], {}, "damaged gzip"),
        (require("zstd").compress(JSONL.encode())[:-9], {}, "damaged zstd"),
        (b"\x28\xb5\x2f\xfd" + b"\xff" * 40, {}, "damaged zstd"),
        (b"PK\x03\x04rest", {}, "is a zip file"),
        (b"PAR1 and no more", {}, "not a readable Parquet file"),
        (
            table(delimiter=";"),
            {"template": "{{ text }}"},
            "needs the column 'text', and the columns are 'id', 'review', 'stars'",
        ),
        ('{"id": 1}', {"template": "{{ text }}"}, "needs the column 'text', and the columns are 'id'"),
        ("a,a\n1,2\n", {"template": "{{ a }}"}, "two columns called 'a'"),
        ('a,b\n"open,1\n2,3\n4,5\n', {"template": "{{ a }}"}, "input:2: a quotation mark is not closed"),
        (table(), {"template": "{{ id"}, "not valid Jinja"),
        (table(), {"template": "Classify: {review}"}, "uses no column"),
        (table(), {"template": "{{ id.__class__.__mro__ }}"}, "unsafe"),
        (table(), {"template": "{{ id * 10 ** 10 }}"}, "too large"),
        (JSONL, {"encoding": "rot13"}, "not a text encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_refusal_names_the_cause(data, options, said):
    with pytest.raises(Refused, match=said):
        read(data, **options)


def openai(custom_id="x", url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


BAD_ROWS = {
    '{"prompt": []}': "prompt: should be a text",
    '{"prompt": 7}': "prompt: should be a text",
    '{"prompt": ["a", [1]]}': "prompt: should hold only texts",
    '{"messages": []}': "messages: should be a list, and should not be empty",
    '{"messages": [{"role": "user", "content": [{"type": "audio"}]}]}': "part 0 is of type 'audio'",
    '{"prompt": "a\\ud800b"}': "prompt holds a lone surrogate",
    '{"prompt": "a", "max_tokens": -1}': "max_tokens: should be greater",
    '{"prompt": "a", "max_tokens": true}': "max_tokens: should be a number",
    '{"prompt": "a", "temperature": Infinity}': "temperature: should be a finite number",
    '{"prompt": "a", "n": 5000}': "n: should be less than or equal to 4096",
    '{"prompt": "a", "use_beam_search": true}': "use_beam_search is not supported",
    '{"prompt": "a", "trust_remote_code": true}': "trust_remote_code is not supported",
    '{"prompt": "a", "request_type": "image-model-inference"}': "request_type 'image-model-inference' is not supported",
    '{"prompt": "a", "chat_template_kwargs": {"chat_template": "x"}}': "cannot set chat_template",
    '{"prompt": "a", "guided_regex": "a", "guided_choice": ["a"]}': "two kinds of structured output",
    '{"prompt": "a", "mine": ' + "[" * 101 + "]" * 101 + "}": "nested more than 100",
    "[" * 100_000: "nested more than 100",
    '{"prompt": "' + "a" * MAX_LINE + '"}': "over the limit",
    "[1, 2]": "not a JSON object",
    "{'prompt': 'a'}": "not valid JSON",
    openai("first", prompt="a"): "custom_id 'first' repeats line 1",
    openai(prompt="a", max_token=3): "'max_token' is not a parameter. Did you mean max_tokens?",
    openai(
        url="/v1/chat/completions", messages=[{"role": "user", "content": "a"}], tools=[{}]
    ): "tools.0.function.name",
    openai(url="/v1/chat/completions", prompt="a"): "messages is missing",
    openai(url="/v1/moderations", input="a"): "url '/v1/moderations' is not supported",
}


@pytest.mark.parametrize(("line", "said"), BAD_ROWS.items(), ids=BAD_ROWS.values())
def test_bad_row_fails_alone_with_its_line_and_cause(line, said):
    (before, bad, after), [warning] = read(
        "\n".join([openai("first", prompt="one"), "", line, '{"prompt": "two"}'])
    )
    assert (before, after) == ("one", "two")
    assert bad.startswith("3: ")
    assert said in bad
    assert warning == f"input:{bad}"


def test_misspelt_parameter_earns_one_warning():
    _, [warning] = read('{"prompt": "a", "max_token": 3, "id": 1, "label": "x", "text": "y"}\n' * 3)
    assert "Did you mean max_tokens? (3 rows like this)" in warning


def test_limits_refuse_without_reading_on(monkeypatch):
    class Endless(io.RawIOBase):
        def __init__(self, line):
            self.line, self.deadline = line, time.monotonic() + 60

        readable = seekable = lambda self: True
        seek = lambda self, *_: 0  # noqa: E731

        def readinto(self, buffer):
            assert time.monotonic() < self.deadline
            buffer[: len(self.line)] = self.line
            return len(self.line)

    monkeypatch.setattr(validation, "MAX_ROWS", 20_000)
    for line, said in ((b'{"text": "a"}\n', "No valid row"), (b'{"prompt": "a"}\n', "more than 20,000 rows")):
        with pytest.raises(Refused, match=said):
            list(
                validate_rows(
                    source_of(io.BufferedReader(Endless(line))), JobOptions(model="m"), Warnings("input")
                )
            )


@pytest.mark.parametrize(
    ("first", "empty", "template"),
    [('{"prompt": "a"}\n', "\n", None), ('[{"prompt": "a"}]', "[]", None), ("a,b\n1,2\n", ",\n", "{{ a }}")],
)
def test_empty_lines_have_a_limit_which_rows_raise(first, empty, template, monkeypatch):
    monkeypatch.setattr("batchline.jobs.sources.records.MAX_EMPTY_LINES", 100)
    assert len(read((first + empty * 4) * 200, template=template)[0]) == 200
    with pytest.raises(Refused, match="over the limit of 100 empty lines"):
        read(first + empty * 200, template=template)


def test_a_template_of_too_many_columns_is_refused():
    with pytest.raises(Refused, match="over the limit of 60,000 names"):
        read("a\n1\n", template="{{a}}" * 20_001)


def read_or_refuse(data, **options):
    try:
        rows, _ = read(data, **options)
    except Refused as refusal:
        assert "input" in str(refusal)
    else:
        assert rows


openings = st.sampled_from(
    [b"", b"[", b"[{", b"{\n", b"\xff\xfe", b"\x1f\x8b", b"PAR1", JSONL.encode(), table().encode()]
)
pieces = st.binary(max_size=20) | st.sampled_from(
    [b'"', b",", b"\t", b"\n", b"\r", b"{", b"}", b"]", b"\0", b"review", b'{"prompt":"a"}']
)


@given(openings, st.lists(pieces, max_size=20), st.sampled_from([None, "{{ review }}"]))
def test_arbitrary_bytes_are_read_or_refused(opening, rest, template):
    read_or_refuse(opening + b"".join(rest), template=template)


def test_row_over_the_limit_refuses_an_array():
    with pytest.raises(Refused, match="input:1: the row is over the limit"):
        read(json.dumps([{"prompt": "a"}, {"prompt": "a" * MAX_LINE}]))


def test_infinity_in_a_column_fails_nothing():
    rows = '[{"a": "x", "b": Infinity}, {"a": -Infinity, "b": 1e999}]'
    assert read(rows, template="{{ a }} {{ b }}") == (["x Infinity", "-Infinity 1e999"], [])
