"""A call that is never answered, or never taken, fails its row alone. One that only waits its turn does not."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchline.workers.engine_client import Unloadable
from tests.support.other_engine import answers, collect, opened, send, working
from tests.support.requests import request_of
from tests.support.scripted_server import ScriptedServer, completion, text_of
from tests.support.servers import until
from tests.support.site import texts


@pytest.fixture
def server():
    running = ScriptedServer()
    running.ended = threading.Event()
    yield running
    running.ended.set()
    running.stop()


def rows(*prompts, **values):
    return [request_of(**{"prompts": [prompt], "max_tokens": 2} | values) for prompt in prompts]


def sent(server):
    return Counter(text_of(body) for _, body, _ in server.calls)


def test_a_row_that_always_gets_503_fails_alone(server):
    server.script = lambda body: (503, b"no room") if text_of(body) == "odd" else None
    with opened(url=server.url, down_seconds=0.5) as engine:
        odd, *others = answers(engine, "m", rows("odd", *"abc"))
    assert odd["error"]["message"] == "the engine always turns this row away: HTTP 503: no room."
    assert [one["choices"][0]["text"] for one in others] == [*"ABC"]


def test_it_fails_too_while_other_rows_keep_coming(server):
    server.script = lambda body: (503, b"no room") if text_of(body) == "odd" else None
    with opened(url=server.url, down_seconds=0.5) as engine:
        [odd] = collect(engine, send(engine, "m", rows("odd")), lambda: send(engine, "m", rows("a")))
    assert "always turns this row away" in odd["error"]["message"]


def test_a_call_that_hangs_fails_its_row_alone_and_status_says_so_meanwhile(embedded, server):
    server.script = lambda body: server.ended.wait() and None if text_of(body) == "hang" else None
    job = embedded.submit([{"prompt": text, "max_tokens": 2} for text in ("hang", "a", "b")], model="m")
    with ThreadPoolExecutor(1) as pool, working(embedded, url=server.url, down_seconds=1.5) as worker:
        pool.submit(worker.drain)
        until(lambda: "for a call, while the engine answers later ones" in str(embedded.client.status(job)))
        hung, *others = embedded.finish(job)
    assert "the engine answers other calls, and never this row's" in hung["error"]["message"]
    assert texts(others) == [("a", "A"), ("b", "B")] and sent(server)["hang"] == 2


def test_a_call_that_waits_in_the_servers_queue_is_never_cut(server):
    def script(body):
        """Take the two that came together in the other order, and all later ones after both."""
        if text_of(body) == "first":
            threading.Timer(1.2, server.ended.set).start()
        if text_of(body) != "second":
            server.ended.wait()

    server.script = script
    troubles = set()
    with opened(url=server.url, down_seconds=0.4) as engine:
        ids = send(engine, "m", rows("first", "second"))
        results = collect(engine, ids, lambda: troubles.add(engine.status.trouble))
    assert all("choices" in one for one in results) and sent(server)["first"] == 1
    assert "the engine is up, and has finished no call for 1 s" in troubles


def test_a_long_answer_is_given_the_time_that_it_needs_while_short_ones_pass_it(server):
    def script(body):
        tokens = min(body["max_tokens"], 1200)
        time.sleep(tokens / 1000)
        return 200, completion("a") | {"usage": {"completion_tokens": tokens}}

    server.script = script
    with opened(url=server.url, down_seconds=0.4) as engine:
        results = answers(engine, "m", [*rows("long", max_tokens=1500), *rows("short", max_tokens=50)])
    assert all("choices" in one for one in results) and sent(server)["long"] == 1 and sent(server)["Hi"]


def test_a_server_that_is_up_and_finishes_nothing_fails_no_row(server):
    server.script = lambda _: server.ended.wait() and None
    with (
        opened(url=server.url, load_seconds=0.3) as engine,
        pytest.raises(Unloadable, match="finishes no call"),
    ):
        answers(engine, "m", rows("a"))
