"""The page and the JSON of a job of phases."""

import csv
import io

import httpx2
import pytest

from batchline.jobs.queue.lifecycle import options_of
from batchline.jobs.watching.history import earlier_paces
from batchline.jobs.watching.metrics import measure
from batchline.jobs.watching.overview import job_detail
from batchline.jobs.watching.result_pages import RowsWanted
from batchline.jobs.watching.table_pages import read_rows as read_page
from tests.support.answering import Answerer, plan
from tests.support.pipelines import prompt_of, shout, submit, work
from tests.support.serving import Api
from tests.support.site import Site, read_rows

MARKUP = "<img src=x>"
ROWS = [{"text": f"t{number}", MARKUP: MARKUP, "items": [number]} for number in range(100)]
FIRST = {"name": "first", "template": "a {{ text }}"}
SECOND = {"name": "second", "template": "b {{ first }}"}
FAILING = {"a t7", "b A T90", *(f"a t{number}" for number in range(32, 64))}  # so one piece has no rows


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("phases")) as site:
        yield Api(site)


@pytest.fixture(scope="module")
def web(api):
    with httpx2.Client(base_url=api.url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def job(api):
    job = submit(api.site, [*ROWS, "[1]"], FIRST, SECOND)
    work(api.site, fail=lambda request: prompt_of(request) in FAILING)
    return job


@pytest.mark.parametrize("phase", [None, "input", "First"])
def test_the_pages_of_a_table_hold_each_row_once_in_either_direction(api, web, job, phase):
    expected = list(api.site.client.results(job, phase=phase))
    for start, side, edge, more in (("", "after", -1, "has_later"), ("end", "before", 0, "has_earlier")):
        pages, cursor = [], start
        while not pages or pages[-1][more]:
            query = {"limit": 23, "phase": phase or "", side: cursor}
            pages.append(web.get(f"/api/jobs/{job}/results", params=query).json())
            cursor = pages[-1]["rows"][edge]["cursor"]
        assert [row["cells"] for page in pages[:: -1 if start else 1] for row in page["rows"]] == expected
    assert read_rows(web.get(f"/jobs/{job}/download", params={"phase": phase or ""}).text) == expected


def test_failed_rows_have_their_phase_and_line(web, job):
    expected = {("input", 101), ("first", 8), ("second", 91), *(("first", line) for line in range(33, 65))}
    rows = web.get(f"/api/jobs/{job}/results?failed=true&limit=100").json()["rows"]
    assert {(row["phase"], row["line"]) for row in rows} == expected
    [row] = web.get(f"/api/jobs/{job}/results?failed=true&phase=second").json()["rows"]
    assert row["prompt"].endswith("b A T90") and "made to fail" in row["error"]
    downloaded = web.get(f"/jobs/{job}/download?failed=true&format=csv").content.decode("utf-8-sig")
    assert {(row["phase"], int(row["line"])) for row in csv.DictReader(io.StringIO(downloaded))} == expected
    assert "b A T90" in web.get(f"/jobs/{job}?failed=true&before=end").text


def test_the_page_shows_phases_and_cells_as_text(web, job):
    page = web.get(f"/jobs/{job}").text
    assert 'id="phase-second"' in page and "B A T0" in page and "loom" not in page
    assert MARKUP not in page and page.count("&lt;img src=x&gt;") == 21
    assert "B A T0" not in web.get(f"/jobs/{job}?phase=first").text
    assert "2 of 2 phases" in web.get("/").text
    for path in ("?phase=third", "?phase=third&failed=true", "/download?phase=third", "/download?phase=%22"):
        assert web.get(f"/jobs/{job}{path}").status_code == 400


def test_a_job_that_ended_before_any_row_can_be_retried_from_its_page(api, web):
    job = submit(api.site, ROWS, FIRST, queue="nobody")
    assert "No row has come through this phase yet" in web.get(f"/jobs/{job}").text
    assert web.get(f"/jobs/{job}/download?format=parquet").status_code == 400
    api.site.client.cancel(job)
    assert 'id="retry"' in web.get(f"/jobs/{job}").text


def test_figures_count_only_the_rows_that_are_known(embedded):
    site = embedded
    job = submit(site, ROWS, FIRST, SECOND)
    plan(site.backend)
    answerer = Answerer(site.backend)
    for _ in range(3):
        answerer.answer(answerer.claim(), shout, lambda request: prompt_of(request) == "a t0")
    held = answerer.claim()
    pace = job_detail(site.backend.database, job).pace
    assert pace.rows_per_second and pace.seconds_left is None
    answerer.answer(held, shout)
    plan(site.backend)
    assert site.client.status(job)["phases"][1]["rows"]["total"]
    site.client.cancel(job)
    site.client.retry(job)
    rows = site.client.status(job)["rows"]
    assert measure(site.backend).queues["default"].rows == rows["total"] - rows["succeeded"]
    answerer.queue.mark_loaded([job])
    work(site)
    wanted = RowsWanted(2, before=f"{10**17}-0")
    page = read_page(site.backend, job, options_of(site.backend.database, job), wanted, {})
    assert [row.cells["text"] for row in page.rows] == ["t98", "t99"]
    answerer.queue.mark_loaded([submit(site, ROWS[:2], FIRST)])
    work(site)
    assert earlier_paces(site.backend.database, "m") == []
