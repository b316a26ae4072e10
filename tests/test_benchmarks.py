"""The benchmarks' command keeps the performance page whole. What it measures is tried with --smoke, not here."""

import importlib.util
from pathlib import Path

import pytest

from benchmarks.running import SECTIONS, Section, run_all
from benchmarks.tables import NOT_MEASURED, Plan, Table, blocks_of, with_table

TABLE = Table(["Job", "Speed"], [["mixed", r"\1"]], "A note.")
SHOWN = "| Job | Speed |\n|---|---|\n| mixed | \\1 |\n\nA note."


def page_with(**blocks):
    return "".join(
        f"Prose.\n\n<!-- {name} -->\n\n{text}\n\n<!-- /{name} -->\n\n" for name, text in blocks.items()
    )


@pytest.mark.quick
def test_the_page_has_a_place_for_each_section_and_for_no_other():
    page = (Path(__file__).parent.parent / "docs/performance.md").read_text()
    assert list(blocks_of(page)) == ["hardware", *(section.name for section in SECTIONS)]
    assert all(importlib.util.find_spec(section.module) for section in SECTIONS)


@pytest.mark.quick
def test_a_table_changes_nothing_but_its_own_place():
    page = page_with(hardware="Two cores.", one="old", two="kept")
    assert with_table(page, "one", TABLE, "Two cores.") == page_with(
        hardware="Two cores.", one=SHOWN, two="kept"
    )
    with pytest.raises(ValueError, match="<!-- three -->"):
        with_table(page, "three", TABLE, "Two cores.")


@pytest.mark.quick
def test_no_table_of_another_machine_stays_on_the_page():
    page = page_with(hardware="Two cores.", one="old", two="old")
    assert with_table(page, "one", TABLE, "Four cores.") == page_with(
        hardware="Four cores.", one=SHOWN, two=NOT_MEASURED
    )


@pytest.mark.long
def test_the_run_goes_on_past_a_section_that_fails_or_crashes(tmp_path, monkeypatch, capfd):
    bodies = {
        "first": "return Table(['Rows'], [[str(plan.size(9, smoke=1))]])",
        "fails": "raise SystemExit('no such peer')",
        "crashes": "os._exit(1)",
        "last": f"return Table(['The first was written'], [[str('| 1 |' in open({str(tmp_path / 'page')!r}).read())]])",
    }
    for name, body in bodies.items():
        (tmp_path / f"{name}.py").write_text(
            f"import os\nfrom benchmarks.tables import Table\ndef measure(plan): {body}"
        )
    monkeypatch.syspath_prepend(tmp_path)
    page = tmp_path / "page"
    page.write_text(page_with(hardware="", **dict.fromkeys(bodies, "")))

    assert run_all([Section(name, name) for name in bodies], Plan(smoke=True), page) == ["fails", "crashes"]
    blocks = blocks_of(page.read_text())
    assert (blocks["fails"], blocks["last"].splitlines()[-1]) == (NOT_MEASURED, "| True |")
    said = capfd.readouterr()
    assert "== fails: FAILED" in said.out and "no such peer" in said.err
