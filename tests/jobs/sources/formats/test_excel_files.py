import datetime
import io
import zipfile

import openpyxl
import pytest

from batchline.jobs import Refused
from batchline.jobs.protocol.json_codec import MAX_LINE
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.sources.records import Warnings
from tests.support.reading import source_of

pytestmark = pytest.mark.quick


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def read(content):
    warnings = Warnings("in.xlsx")
    options = JobOptions(template="{{ review_text }}")
    return list(source_of(io.BytesIO(content), "in.xlsx").records(options, warnings)), list(warnings)


def test_the_table_is_found_below_a_title_on_a_later_sheet():
    header = ["id", "Review Text", "when"]
    rows = [
        ["Review text"],
        [],
        header,
        ["007", "a_x000D_\nb", datetime.date(2024, 2, 1)],
        [],
        header,
        [8, 4.5],
    ]
    records, warnings = read(
        workbook(Notes=[["Read me"]], Data=[*rows, [9, "c", None, "stray"]], Old=[header])
    )
    assert [(record.line, record.value["columns"]) for record in records[:2]] == [
        (4, {"id": "007", "Review Text": "a\r\nb", "when": "2024-02-01"}),
        (7, {"id": 8, "Review Text": 4.5, "when": None}),
    ]
    assert "beyond the header's last" in str(records[2].problem)
    assert "not 'Old'" in warnings[0] and "taken as the header" in warnings[1]
    assert warnings[2] == "in.xlsx:6: this row repeats the header, and is left out."


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (workbook(Data=[["id", "body"]]), "the columns are 'id', 'body'"),
        (workbook()[:999], "not a readable Excel"),
        (
            workbook(May=[["review_text"], ["a"]], June=[["review_text"], ["b"]]),
            "'May' and 'June' have the same",
        ),
    ],
    ids=["column", "cut", "two sheets"],
)
def test_a_workbook_that_cannot_be_used_is_refused(content, cause):
    with pytest.raises(Refused, match=cause):
        read(content)


def workbook_of(rows, shared=(), settings=""):
    """An .xlsx file whose one sheet has this XML for its rows, as programs other than openpyxl write them."""
    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    parts = {
        "workbook.xml": f'<workbook xmlns:r="{kind}"><sheets><sheet name="A" r:id="a"/></sheets>{settings}</workbook>',
        "_rels/workbook.xml.rels": f'<Relationships><Relationship Id="a" Type="{kind}/worksheet" Target="a.xml"/>'
        f'<Relationship Id="b" Type="{kind}/sharedStrings" Target="/xl/b.xml"/></Relationships>',
        "a.xml": f"<worksheet><sheetData>{rows}</sheetData></worksheet>",
        "b.xml": f"<sst>{''.join(f'<si>{text}</si>' for text in shared)}</sst>",
    }
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(f"xl/{name}", text)
    return file.getvalue()


def inline(text):
    return f'<c t="inlineStr"><is><t>{text}</t></is></c>'


HEADER = f"<row>{inline('review_text')}{inline('other')}</row>"


def prompts(content):
    return [str(record.problem or record.value["prompt"]) for record in read(content)[0]]


def test_text_is_unescaped_once_whether_it_is_shared_or_not():
    written = {
        "<t>tile_x005F_x1024_y0512.png</t>": "tile_x1024_y0512.png",
        "<t>Thanks _xD83D__xDE00_</t>": "Thanks 😀",
        "<t>x005F_ and_x000D_</t>": "x005F_ and\r",
        "<r><t>東</t></r><r><t>京</t></r><rPh><t>トウキョウ</t></rPh>": "東京",
    }
    shared = "".join(f'<row><c t="s"><v>{index}</v></c></row>' for index in range(len(written)))
    own = "".join(f'<row><c t="inlineStr"><is>{text}</is></c></row>' for text in written)
    assert prompts(workbook_of(HEADER + shared + own, written)) == [*written.values()] * 2


def test_a_formula_with_no_saved_value_fails_the_row_that_needs_it():
    rows = [["review_text", "other"], ['=B2&"!"'], ["typed", "=1+1"], ["#N/A"]]
    (needed, other, error), warnings = read(workbook(Data=rows))
    assert str(needed.problem).startswith('the formula in A2 (=B2&"!") has no saved value')
    assert (other.value["prompt"], error.value["prompt"]) == ("typed", "#N/A")
    assert "B3 (=1+1) has no saved value" in warnings[0] and "is the error #N/A" in warnings[1]


def test_a_formulas_saved_value_is_read_unless_it_only_holds_the_place():
    rows = f'{HEADER}<row><c><f>1-1</f><v>0</v></c></row><row><c t="str"><f>""</f><v/></c>{inline("a")}</row>'
    assert prompts(workbook_of(rows)) == ["0", ""]
    assert "(=1-1) has no saved value" in prompts(workbook_of(rows, (), '<calcPr fullCalcOnLoad="1"/>'))[0]


@pytest.mark.parametrize("epoch", [datetime.datetime(1899, 12, 30), datetime.datetime(1904, 1, 1)])
def test_dates_are_read_in_either_epoch_and_in_east_asian_formats(epoch):
    book = openpyxl.Workbook()
    book.epoch = epoch
    for value in ("review_text", datetime.date(2024, 2, 1), datetime.timedelta(hours=30), datetime.time(9)):
        book.active.append([value])
    book.active["A2"]._style.numFmtId = 31  # yyyy年m月d日
    book.save(file := io.BytesIO())
    assert prompts(file.getvalue()) == ["2024-02-01", "1 day, 6:00:00", "09:00:00"]


def test_rows_and_cells_that_a_sheet_leaves_out_cost_nothing():
    far = f'<row r="2000000000">{inline("far")}<c r="XFD2000000000" s="0"/></row>'
    stray = f'<row>{inline("review_text")}<c r="XFD1"><v>1</v></c></row>'
    [record], _ = read(workbook_of(stray + far))
    assert (record.line, record.value["prompt"]) == (2_000_000_000, "far")
    assert len(record.value["columns"]) < 300


@pytest.mark.parametrize(
    ("rows", "shared", "cause"),
    [
        (lambda: f"<row>{inline('x' * 2 * MAX_LINE)}</row>", (), "a cell is over the limit"),
        (lambda: f'<row spans="{"x" * 2 * MAX_LINE}"/>', (), "a cell is over the limit"),
        (
            lambda: "<row>" + '<c t="s"><v>0</v></c>' * 999 + "</row>",
            [f"<t>{'x' * 99_999}</t>"],
            "a row is over",
        ),
        (lambda: "<row/>" * 100_000, (), "rows that hold nothing"),
    ],
    ids=["text", "attribute", "shared text", "empty rows"],
)
def test_a_small_file_that_would_cost_much_is_refused(rows, shared, cause, monkeypatch):
    monkeypatch.setattr("batchline.jobs.sources.formats.workbooks.MAX_EMPTY_TAGS", 10_000)
    with pytest.raises(Refused, match=cause):
        read(workbook_of(HEADER + rows(), shared))
