import datetime
import io

import openpyxl
import pytest

from batchline.jobs import Refused
from batchline.jobs.inputs.reading import read_records
from batchline.jobs.inputs.records import Warnings
from batchline.jobs.protocol.options import JobOptions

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
    return list(read_records(io.BytesIO(content), "in.xlsx", options, warnings)), list(warnings)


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


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (workbook(Data=[["id", "body"]]), "the columns are 'id', 'body'"),
        (workbook()[:999], "not a readable Excel"),
    ],
    ids=["column", "cut"],
)
def test_a_workbook_that_cannot_be_used_is_refused(content, cause):
    with pytest.raises(Refused, match=cause):
        read(content)
