import csv

import pyarrow.parquet
import pytest

from tests.support.answering import Answerer

pytestmark = pytest.mark.quick

SHEET = 'id;review;output\n007;=HYPERLINK("x");-5\n008;fine;@home\n009;too;many;cells\n'


def finished_sheet(site):
    (site.folder / "sheet.csv").write_text(SHEET)
    job = site.client.submit(site.folder / "sheet.csv", template="{{ review }}", model="m", set={"n": 2})
    Answerer(site.backend).drain()
    return job


def test_csv_puts_columns_beside_the_output_and_runs_no_formula(embedded):
    embedded.cli("results", finished_sheet(embedded), "-o", "out.csv")
    with (embedded.folder / "out.csv").open(newline="") as file:
        header, first, second, third = csv.reader(file)
    added = ["output", "finish_reason", "output_2", "finish_reason_2", "error"]
    assert header == ["id", "review", "output", *(f"batchline_{name}" for name in added)]
    assert first == ["007", '\'=HYPERLINK("x")', "-5", *['\'=HYPERLINK("X")', "stop"] * 2, ""]
    assert second[:4] == ["008", "fine", "'@home", "FINE"]
    assert (third[0], third[-1][:27]) == ("009", "line 4: the row has 4 cells")


def test_parquet_holds_every_cell_as_exact_text(embedded):
    embedded.client.write_results(
        finished_sheet(embedded), embedded.folder / "out", format="parquet", errors=embedded.folder / "bad"
    )
    table = pyarrow.parquet.read_table(embedded.folder / "out").to_pydict()
    assert (table["id"], table["batchline_output"]) == (["007", "008"], ['=HYPERLINK("X")', "FINE"])
    assert "4 cells" in (embedded.folder / "bad").read_text()


def test_rows_of_any_dialect_become_a_table(embedded):
    rows = [{"custom_id": "a", "body": {"prompt": "x"}}, "broken", {"prompt": "y", "tags": ["\ud800"]}]
    job = embedded.submit(rows, model="m")
    Answerer(embedded.backend).drain()
    table = list(csv.DictReader(embedded.cli("results", job, "--format", "csv").stdout.splitlines()))
    assert [(row["custom_id"], row["prompt"], row["output"], bool(row["error"])) for row in table] == [
        ("a", "", "X", False),
        ("", "", "", True),
        ("", "y", "Y", False),
    ]
