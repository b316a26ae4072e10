"""Whatever a server does, no row is lost or repeated, and only a row's own fault fails it."""

import threading
import time
from collections import Counter

import psutil
import pytest

from batchline.engine.requests.tasks import Generate
from tests.support.other_engine import answers, opened, working
from tests.support.requests import request_of
from tests.support.scripted_server import ScriptedServer, completion, text_of
from tests.support.servers import until
from tests.support.site import FAKE, read_rows, texts

KEY = "sk-very-secret"


@pytest.fixture
def server():
    running = ScriptedServer()
    yield running
    running.stop()


def rows(count, **settings):
    return [{"prompt": f"row {index}", "model": "m", **settings} for index in range(count)]


def answered(count):
    return [(f"row {index}", f"ROW {index}") for index in range(count)]


def run(site, server, given, *flags, **options):
    return read_rows(site.cli("run", site.file(given), "--engine", server.url, *flags, **options).stdout)


def error(message):
    return {"error": {"message": message}}


def test_each_row_is_sent_once_and_those_with_a_prefix_together(embedded, server):
    given = [{"prompt": f"{'ab'[index % 2] * 50} {index}", "model": "m"} for index in range(200)]
    results = run(embedded, server, given, "--max-concurrency", 1)
    assert texts(results) == [(row["prompt"], row["prompt"].upper()) for row in given]
    assert [text_of(body)[0] for _, body, _ in server.calls] == ["a"] * 100 + ["b"] * 100
    assert embedded.client.list()[0]["tokens"] == {"prompt": 600, "cached": 0, "completion": 400}


def test_a_rows_own_fault_fails_it_and_no_other(embedded, server):
    tries = Counter()

    def script(body):
        tries[text := text_of(body)] += 1
        return {
            "too long": (400, error("the prompt is too long")),
            "poison": (500, error("index out of range")),
            "flagged": (403, error("the input is flagged")),
            "flaky": (0,) if tries[text] < 3 else None,
            "garbled": (200, b"<html>") if tries[text] == 1 else None,
            "aborted": (200, completion("AB", finish_reason="abort")) if tries[text] == 1 else None,
        }.get(text)

    server.script = script
    odd = [
        {"prompt": text, "model": "m"}
        for text in ("too long", "poison", "flagged", "flaky", "garbled", "aborted")
    ]
    refused, poisoned, flagged, *others = run(embedded, server, odd + rows(100), code=3)
    assert refused["error"]["message"] == "line 1: the engine refused the row: the prompt is too long."
    assert (
        "fails each time that it gets this row: HTTP 500: index out of range" in poisoned["error"]["message"]
    )
    assert "HTTP 403: the input is flagged" in flagged["error"]["message"]
    assert texts(others) == [(row["prompt"], row["prompt"].upper()) for row in odd[3:]] + answered(100)


def test_what_a_server_ignores_is_made_up_for_or_fails_the_row(embedded, server):
    given = [
        {"prompt": ["a", "b"], "n": 2, "temperature": 1},
        {"prompt": "a.b", "stop": "."},
        {"prompt": "7", "guided_json": {"type": "integer"}},
        {"prompt": "x", "guided_json": {"type": "integer"}},
        {"prompt": "x", "guided_choice": ["yes", "no"]},
        {"prompt": "x", "logprobs": 1},
        {"prompt": "x", "echo": True},
        {"prompt": "x", "best_of": 2, "temperature": 1},
    ]
    results = run(embedded, server, given, "--model", "m", code=3)
    assert [[one["text"] for one in row["result"]["choices"]] for row in results[:3]] == [
        [*"AABB"],
        ["A"],
        ["7"],
    ]
    assert len({body["seed"] for _, body, _ in server.calls if "seed" in body}) == 4
    codes = [row["error"]["code"] for row in results[3:]]
    assert codes == ["invalid_output"] * 2 + ["unsupported_parameter"] * 3


def test_logprobs_embeddings_and_openais_newer_name_for_max_tokens(embedded, server):
    def script(body):
        if "input" in body:
            return 200, {"data": [{"index": 1, "embedding": [2.0]}, {"index": 0, "embedding": [1.0]}]}
        if "max_tokens" in body:
            return 400, {"error": {"code": "unsupported_parameter", "message": "Use 'max_completion_tokens'"}}
        listed = {
            "tokens": ["é"],
            "token_logprobs": [-1.5],
            "top_logprobs": [{"é": -1.5, "b": float("-inf")}],
        }
        return 200, completion("é", logprobs=listed)

    server.script = script
    embedding = {"custom_id": "a", "url": "/v1/embeddings", "body": {"model": "m", "input": ["a", "b"]}}
    scored, embedded_row = run(embedded, server, [*rows(1, logprobs=2), embedding])
    assert scored["result"]["choices"][0]["logprobs"] == {
        "tokens": ["é"],
        "token_logprobs": [-1.5],
        "top_logprobs": [{"é": -1.5, "b": -9999.0}],
        "text_offset": [5],
    }
    assert [one["embedding"] for one in embedded_row["response"]["body"]["data"]] == [[1.0], [2.0]]


def test_a_row_that_is_too_large_for_a_limit_holds_up_no_other(embedded, server):
    refusals = {"a lot": (429, error("request too large")), "a million": (400, error("too long"))}
    server.script = lambda body: refusals.get(text_of(body))
    odd = [{"prompt": "a lot", "model": "m"}, {"prompt": "a million", "model": "m", "max_tokens": 10**9}]
    flags = ["--tokens-per-minute", 10**6, "--max-concurrency", 1]
    limited, _, *others = run(
        embedded, server, odd + rows(50), *flags, env={"BATCHLINE_ENGINE_DOWN_SECONDS": "1"}, code=3
    )
    assert "always turns this row away: HTTP 429: request too large" in limited["error"]["message"]
    assert texts(others) == answered(50)


def test_a_missing_route_fails_only_its_rows_and_a_passing_404_none(embedded, server):
    def script(body):
        return (404, b"not found") if "prompt" in body or 20 < len(server.calls) < 24 else None

    server.script = script
    chats = [{"messages": [{"role": "user", "content": row["prompt"]}], "model": "m"} for row in rows(40)]
    missing, *others = run(
        embedded, server, [{"prompt": "a", "model": "m"}, *chats], "--max-concurrency", 1, code=3
    )
    assert "the engine has no /completions" in missing["error"]["message"]
    assert [row["result"]["choices"][0]["text"] for row in others] == [text for _, text in answered(40)]


def test_a_server_that_fails_at_random_gets_more_tries(embedded, server):
    tries = Counter()

    def script(body):
        tries[text := text_of(body)] += 1
        return (
            (502, b"bad gateway") if text != "Hi" and tries[text] <= (7 if text == "row 3" else 1) else None
        )

    server.script = script
    assert texts(run(embedded, server, rows(20))) == answered(20)


def test_a_default_max_tokens_gives_way_to_the_context(embedded, server):
    server.script = lambda body: (400, error("over the maximum context")) if "max_tokens" in body else None
    default, stated = run(embedded, server, [*rows(1), *rows(1, max_tokens=256)], code=3)
    assert texts([default]) == answered(1) and "maximum context" in stated["error"]["message"]


def test_retry_after_is_honoured(embedded, server):
    server.script = lambda _: (
        (429, error("slow down"), {"Retry-After": 2}) if len(server.calls) == 1 else None
    )
    results = run(
        embedded, server, rows(3), "--max-concurrency", 1, env={"BATCHLINE_ENGINE_DOWN_SECONDS": "1"}
    )
    assert texts(results) == answered(3)
    assert server.calls[1][0] - server.calls[0][0] >= 2


def test_a_server_with_few_places_is_not_flooded(embedded, server):
    places = threading.Semaphore(8)

    def script(_):
        if not places.acquire(blocking=False):
            return 503, error("busy")
        time.sleep(0.02)
        places.release()

    server.script = script
    assert texts(run(embedded, server, rows(400))) == answered(400)
    assert 400 < len(server.calls) < 650


@pytest.mark.parametrize(
    "limit", [("--requests-per-minute", 600), ("--tokens-per-minute", 3000)], ids=lambda one: one[0]
)
def test_limits_on_the_rate_are_kept(embedded, server, limit):
    assert texts(run(embedded, server, rows(15, max_tokens=2), *limit)) == answered(15)
    assert server.calls[-1][0] - server.calls[0][0] > 1.2  # each row takes a tenth of a second of either


def test_a_restart_is_ridden_out(embedded, server):
    server.script = lambda _: time.sleep(0.05)
    job = embedded.submit(rows(300))
    worker = embedded.start("worker", "--engine", server.url, "--max-concurrency", 8)
    until(lambda: len(server.calls) > 20)
    server.stop()
    until(lambda: "trying again for 180 s" in worker.output())
    again = ScriptedServer(server.server_port)
    assert texts(embedded.finish(job)) == answered(300)
    assert again.calls and not worker.ranks()
    again.stop()


def test_a_wrong_key_fails_no_row_and_is_never_shown(embedded, server):
    server.script = lambda _: (401, error(f"{KEY} is not a key")) if len(server.calls) > 10 else None
    path = embedded.file(rows(50))
    command = ["run", path, "--engine", f"{server.url}?token={KEY}", "--max-concurrency", 1]
    said = embedded.cli(*command, env={"BATCHLINE_ENGINE_API_KEY": KEY}, code=1).stderr
    assert "the engine refuses this worker (HTTP 401" in said
    [status] = embedded.client.list()
    assert (status["rows"]["succeeded"], status["rows"]["failed"]) == (10, 0)
    assert {header for *_, header in server.calls} == {f"Bearer {KEY}"}
    stored = b"".join(file.read_bytes() for file in (embedded.folder / "home").rglob("*") if file.is_file())
    assert KEY not in said and KEY.encode() not in stored

    server.script = lambda _: None
    assert texts(read_rows(embedded.cli(*command).stdout)) == answered(50)
    assert len(server.calls) == 51


@pytest.mark.parametrize("fault", ["stopped", "frozen", "failing"])
def test_a_worker_whose_server_stays_down_steps_aside(embedded, server, fault):
    {"stopped": server.stop, "frozen": server.thawed.clear, "failing": lambda: None}[fault]()
    server.script = lambda _: (500, error("the engine is dead"))
    job = embedded.submit(rows(20))
    hasty = {"BATCHLINE_ENGINE_DOWN_SECONDS": "1", "BATCHLINE_GIVE_UP_SECONDS": "0.1"}
    worker = embedded.start("worker", "--engine", server.url, env=hasty)
    until(lambda: "has been failing" in str(embedded.client.status(job)["declined"]))
    embedded.stop(worker)
    other = ScriptedServer()
    embedded.start("worker", "--engine", other.url)
    assert texts(embedded.finish(job)) == answered(20)
    other.stop()


def test_a_job_keeps_to_its_engine_and_reuses_only_that_ones_answers(embedded, server, fake_model):
    def reused(*flags, **options):
        embedded.cli("run", path, "--reuse", "--model", fake_model(), *flags, **options)
        return embedded.client.list()[0]["rows"]["reused"]

    path = embedded.file(rows(5))
    engine = ["--engine", server.url]
    assert [reused(*engine), reused(*engine), reused(*engine, "--engine-name", "b"), reused(faults=FAKE)] == [
        0,
        5,
        0,
        0,
    ]

    server.calls.clear()
    server.script = lambda _: (401, error("no")) if len(server.calls) > 2 else None
    embedded.cli("run", path, "--model", fake_model(), *engine, "--max-concurrency", 1, code=1)
    said = embedded.cli("run", path, "--model", fake_model(), faults=FAKE, code=1).stderr
    assert f"the job began in the engine at {server.url}, and this worker runs in float32" in said


def test_cancelling_a_job_hangs_up_on_its_rows(embedded, server):
    ended = threading.Event()
    server.script = lambda _: ended.wait() and None
    job = embedded.submit(rows(5))
    worker = embedded.start("worker", "--engine", server.url)
    until(lambda: len(server.calls) == 5)
    assert len(psutil.Process(worker.pid).net_connections()) == 5
    embedded.client.cancel(job)
    until(lambda: not psutil.Process(worker.pid).net_connections())
    ended.set()


def test_a_task_that_the_engine_cannot_do_fails_only_if_no_worker_can(embedded, server):
    server.script = lambda _: (200, completion("b"))
    given = [{"prompt": "which?", "candidate_labels": ["a", "b"]}, {"prompt": "plain"}]
    with working(embedded, url=server.url) as unable:
        unable.engine.tasks = {Generate}
        job = embedded.submit(given, model="m")
        unable.drain()
        alone, _ = embedded.finish(job)
        assert "cannot score labels" in alone["error"]["message"]
        assert [text_of(body) for _, body, _ in server.calls] == ["plain"]

        with working(embedded, url=server.url) as able:
            embedded.await_idle(2)
            job = embedded.submit(given, model="m")
            unable.drain()
            [declined] = embedded.client.status(job)["declined"]
            assert (declined["reason"], len(server.calls)) == ("its engine cannot score labels", 1)
            able.drain()
        assert texts(embedded.finish(job)) == [("which?", "b"), ("plain", "b")]


def test_a_samples_answers_are_reused_only_if_asked_since_the_weights_may_have_changed(embedded, server):
    def reused(**options):
        job = embedded.client.submit(path, **options)
        worker.drain()
        return embedded.client.wait(job, 10)["rows"]["reused"]

    path = embedded.file(rows(6))
    with working(embedded, url=server.url) as worker:
        assert [reused(sample=4), reused()] == [0, 0] and len(server.calls) == 4 + 6
        assert reused(reuse=True) >= 4


@pytest.mark.quick
@pytest.mark.parametrize("echoed", ["s3/cr+et", "s3%2Fcr%2Bet"])
def test_a_key_in_the_query_is_hidden_when_only_its_value_is_repeated(server, echoed):
    server.script = lambda _: (400, error(f"{echoed} may not ask this"))
    with opened(url=f"{server.url}?v=1&key=s3%2Fcr%2Bet") as engine:
        [result] = answers(engine, "m", [request_of(prompts=["a"])])
    assert result["error"]["message"] == "the engine refused the row: [secret] may not ask this."
    assert server.calls[0][1].path == "/v1/completions?v=1&key=s3%2Fcr%2Bet"
