"""The page's JSON, and what its routes refuse."""

import html

import httpx2
import pytest

from batchline.server.page import access
from tests.support.answering import Answerer, numbered
from tests.support.form import Form
from tests.support.serving import Api, batch_rows, name_models
from tests.support.site import Site, read_rows

KEY = "a-key-for-tests"


@pytest.fixture(scope="module")
def api(tmp_path_factory, tiny):
    with Site(tmp_path_factory.mktemp("page")) as site:
        name_models(site, tiny=tiny())
        site.environment["HF_HUB_OFFLINE"] = "1"
        yield Api(site, "--max-upload", "20MB", key=KEY)


@pytest.fixture
def stranger(api):
    with httpx2.Client(base_url=api.url, timeout=300, trust_env=False) as client:
        yield client


@pytest.fixture
def user(stranger):
    stranger.post("/sign-in", data={"key": KEY})
    return stranger


def test_without_the_key_only_signing_in_is_open(api, stranger, monkeypatch):
    monkeypatch.setattr(access, "SESSION_SECONDS", -1)
    expired = access.new_session(KEY)
    prolonged = f"9{expired}"
    reads = [
        "/",
        "/new",
        "/workers",
        "/schedules",
        "/jobs/a",
        "/jobs/a/download",
        "/api/jobs",
        "/api/workers",
    ]
    actions = [
        "/new",
        f"/new/{'0' * 24}",
        "/jobs/a/all-rows",
        "/jobs/a/cancel",
        "/jobs/a/retry",
        "/schedules/a/run",
        "/schedules/a/pause",
    ]
    for cookie in ("", KEY, expired, prolonged):
        headers = {"Cookie": f"{access.COOKIE}={cookie}"}
        assert {stranger.get(path, headers=headers).status_code for path in reads} == {401}
        assert {stranger.post(path, headers=headers).status_code for path in actions} == {401}
    assert stranger.get("/static/page.css").status_code == 200
    assert stranger.post("/sign-in", data={"key": "k" * 100_000}).status_code == 413
    assert stranger.get("/api/jobs", headers={"Authorization": f"Bearer {KEY}"}).status_code == 200
    for then in ("//example.invalid", "https://example.invalid/", "/\\example.invalid"):
        assert stranger.post("/sign-in", data={"key": KEY, "then": then}).headers["location"] == "/"


def test_the_cookie_opens_only_the_page_and_only_to_its_own_origin(api, user):
    job = api.site.submit(numbered(1), queue="nobody")
    assert "script-src 'self';" in user.get("/").headers["content-security-policy"]
    for method, path in (("GET", "/v1/files"), ("POST", "/v1/batches"), ("PUT", "/api"), ("GET", "/metrics")):
        assert user.request(method, path).status_code == 401
    for headers in ({"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert user.post(f"/jobs/{job}/cancel", headers=headers).status_code == 403
    assert user.get(f"/jobs/{job}/cancel").status_code == 405
    assert api.site.client.status(job)["status"] == "queued"
    assert user.post(f"/jobs/{job}/cancel", headers={"Origin": api.url}).status_code == 303
    assert api.site.client.status(job)["status"] == "cancelled"
    user.post("/sign-out")
    assert user.get("/api/jobs").status_code == 401


def test_without_a_key_the_page_keeps_to_loopback_and_its_empty_states_give_advice(embedded):
    api = Api(embedded)
    advice = {"/": "batchline submit", "/workers": "batchline worker", "/schedules": "batchline schedule add"}
    for path, command in advice.items():
        assert command in api.call("GET", path)[1]
        assert api.call("GET", path, Host="example.com")[0] == 403
    assert api.call("POST", "/jobs/a/cancel", Origin="http://localhost:1")[0] == 403


def test_a_job_has_the_same_json_as_its_status_and_downloads_as_results_does(api, user, tmp_path):
    site = api.site
    job = site.submit([*batch_rows(5, "m"), "{"], queue="json", name="named")
    Answerer(site.backend, queues=["json"]).drain()
    found = user.get("/api/jobs/named").json()
    assert found.items() >= site.client.status(job).items()
    assert [failure["rows"] for failure in found["failures"]] == [1]
    [listed] = user.get("/api/jobs?queue=json").json()["jobs"]
    assert found.items() >= listed.items()
    rows = user.get(f"/api/jobs/{job}/results").json()["rows"]
    assert {(row["prompt"], answer["text"]) for row in rows for answer in row["answers"]} == {
        (f"row {index}", f"ROW {index}") for index in range(5)
    }
    for form in ("jsonl", "csv", "tsv", "parquet"):
        site.client.write_results(job, tmp_path / "expected", format=form)
        assert user.get(f"/jobs/{job}/download?format={form}").content == (tmp_path / "expected").read_bytes()
    assert user.get(f"/jobs/{job}/download?format=xlsx").content.startswith(b"PK")
    assert len(read_rows(user.get(f"/jobs/{job}/download?format=loom").text)) == 6


def test_mistakes_and_damage_are_explained(api, user):
    site = api.site
    job = site.submit(numbered(3), queue="damaged")
    Answerer(site.backend, queues=["damaged"]).drain()
    for path, status, words in (
        ("/jobs/%00", 404, "no job"),
        ("/?page=0", 400, "page"),
        ("/?status=odd", 400, "Use one of"),
        (f"/jobs/{job}?after=x", 400, "not a cursor"),
        (f"/jobs/{job}/download?format=pdf", 400, "Use one of"),
        (f"/api/jobs/{job}/labels", 400, "has no labels"),
    ):
        answer = user.get(path)
        assert answer.status_code == status and words in html.unescape(answer.text), path
        assert ("json" in answer.headers["content-type"]) == path.startswith("/api/")
    assert (
        user.post("/jobs/unknown/cancel").status_code
        == user.post("/new", data={"job": "x"}).status_code
        == 404
    )
    assert "Choose a “File”" in Form(user).problem("check", model="tiny")

    site.backend.store.clear(f"jobs/{job}/parts/")
    shown = user.get(f"/jobs/{job}").text
    assert "results cannot be read" in shown and f"/jobs/{job}/retry" in shown
    assert user.get(f"/jobs/{job}/download").status_code == 503
