"""A program's jobs on another engine, and on an engine that a session keeps warm."""

import asyncio
import json
import shlex
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from batchline.jobs import BatchlineError, Client, Refused
from batchline.workers.remote.engine import RemoteEngine
from tests.support import scripted_server
from tests.support.scripted_server import ScriptedServer, text_of
from tests.support.servers import until

ASKING = {"template": "{{ text }}", "raw": True, "progress": False}


def table(word, count=3):
    return [{"text": f"{word} {number}"} for number in range(count)]


def outputs(rows):
    return [row["output"] for row in rows]


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture(autouse=True)
def hears_ctrl_c():
    """A shell starts a background job, such as these tests may be, with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def server():
    server = ScriptedServer()
    yield server
    server.stop()


@pytest.fixture
def started(embedded):
    """The command of a server, and a function that lists the process of each start of it."""
    log = embedded.folder / "starts"
    log.touch()
    command = f"{shlex.join([sys.executable, '-P', scripted_server.__file__])} {{port}} {{model}} {log}"
    return command, lambda: [json.loads(line)[0] for line in log.read_text().splitlines()]


def test_run_takes_another_engine_inside_an_event_loop(embedded, server):
    async def cell():
        return embedded.client.run(table("a"), model="m", engine=server.url, max_concurrency=2, **ASKING)

    assert outputs(asyncio.run(cell())) == ["A 0", "A 1", "A 2"]


def test_a_session_starts_its_server_once_and_ends_it(embedded, started):
    command, starts = started
    before = psutil.Process().children(recursive=True)
    with embedded.client.session(engine_command=command, model="m", **ASKING) as session:
        with ThreadPoolExecutor(1) as pool:  # the thread that starts it ends
            assert outputs(pool.submit(session.run, table("a", 1)).result()) == ["m: a 0"]
        with pytest.raises(Refused, match="an option of the engine"):
            session.run(table("a"), replicas=2)
        assert outputs(session.run(table("b", 1), template="{{ text }}!")) == ["m: b 0!"]
        assert len(starts()) == 1
        with pytest.raises(BatchlineError, match="no such weights"):
            session.run(table("c"), model="broken")
        assert outputs(session.run(table("d", 1))) == ["m: d 0"]
    assert set(psutil.Process().children(recursive=True)) <= set(before)
    with pytest.raises(BatchlineError, match="is closed"):
        session.run(table("e"))


def test_a_session_that_is_dropped_ends_its_server(embedded, started):
    command, starts = started
    session = embedded.client.session(engine_command=command, model="m", **ASKING)
    session.run(table("a"))
    [pid] = starts()
    assert psutil.pid_exists(pid)
    del session
    until(lambda: not psutil.pid_exists(pid), 20)


def test_an_interrupted_call_leaves_no_rows_behind_and_resumes(embedded, server):
    released = threading.Event()

    def script(body):
        if text_of(body).startswith("old") and not released.is_set():
            if text_of(body) == "old 0":
                interrupt()
            released.wait(60)

    server.script = script
    with embedded.client.session(engine=server.url, max_concurrency=1, model="m", **ASKING) as session:
        with pytest.raises(KeyboardInterrupt):
            session.run(table("old"))
        released.set()
        assert outputs(session.run(table("new"))) == ["NEW 0", "NEW 1", "NEW 2"]
        rows = [
            text for _, body, _ in server.calls if (text := text_of(body)) != "Hi"
        ]  # which tries the server
        assert rows == ["old 0", "new 0", "new 1", "new 2"]
        assert outputs(session.run(table("old"))) == ["OLD 0", "OLD 1", "OLD 2"]
    assert [job["status"] for job in embedded.client.list()] == ["finished"] * 2


def test_a_result_that_comes_after_its_call_answers_no_other_row(embedded, server, monkeypatch):
    given, add = [], RemoteEngine.add

    def add_after_late_results(engine, model, requests):
        for id in given:
            if id not in {request.id for request in given_now}:
                engine._dispatcher.outbox.put({"id": id, "error": {"code": "late", "message": "late"}})
        given_now.extend(requests)
        add(engine, model, requests)

    monkeypatch.setattr(RemoteEngine, "add", add_after_late_results)
    with embedded.client.session(engine=server.url, model="m", **ASKING) as session:
        given_now = []
        session.run(table("a"))
        given, given_now = [request.id for request in given_now], []
        assert len(given) == 3 and outputs(session.run(table("b"))) == ["B 0", "B 1", "B 2"]


def test_an_engine_that_breaks_is_replaced(embedded, server, monkeypatch):
    with embedded.client.session(engine=server.url, model="m", **ASKING) as session:
        with monkeypatch.context() as patch, pytest.raises(TypeError, match="not callable"):
            patch.setattr(RemoteEngine, "_look", None)
            session.run(table("a"))
        assert outputs(session.run(table("a"))) == ["A 0", "A 1", "A 2"]


def keep_our_ranks_warm(model, log):
    def ranks():
        return [
            one
            for one in psutil.Process().children(recursive=True)
            if one.parent().pid != psutil.Process().pid
        ]

    options = {"model": model, "set": {"max_tokens": 2}, **ASKING}
    with Client().session(threads=1, **options) as session:
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(session.run, table("a")).result()
        assert outputs(session.run(table("b"))) != outputs(first)
        assert Path(log).read_text().count("built") == 1
        [rank] = ranks()
        rank.kill()
        until(lambda: set(ranks()) - {rank}, 20, "a new rank between calls")
        assert session.run(table("a")) == first
    assert psutil.Process().children(recursive=True) == []


def test_our_own_ranks_load_once_are_watched_between_calls_and_all_end(embedded, fake_model):
    """The fork server of this process's ranks is its own, and so the program runs in another."""
    log = str(embedded.folder / "log")
    code = f"from tests.workers.test_session import *\nkeep_our_ranks_warm({str(fake_model())!r}, {log!r})"
    environment = embedded.environment_with({"fake": True, "log": log}, None)
    environment.pop("TEST_TEMPLATES", None)  # so that its ranks are its own descendants
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"engine": "http://127.0.0.1:1/v1", "replicas": 2}, "--replicas is for servers that"),
        ({"engine": "http://127.0.0.1:1/v1", "dtype": "float32"}, "only for batchline's own engine"),
        ({"engine": "http://127.0.0.1:1/v1", "engine_command": "x {port}"}, "not both"),
        ({"engine_command": ["x", "{port}"]}, "should be a string"),
        ({"engine_command": "x {port}", "tokens_per_minute": float("nan")}, "a number above 0"),
        ({"max_concurrency": 8}, "goes with --engine"),
        ({"replicas": 10_000}, "from 1 to 256"),
        ({"modle": "m"}, "modle is neither"),
    ],
)
def test_wrong_options_are_refused_before_anything_starts(embedded, options, said):
    with pytest.raises(Refused, match=said):
        embedded.client.session(**options)
