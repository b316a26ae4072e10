"""A server that the worker starts, and the flags that say how."""

import json
import re
import shlex
import signal
import sys
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from batchline.jobs.protocol.options import JobOptions
from batchline.models.errors import ModelError
from batchline.workers.engine_client import Unloadable
from batchline.workers.remote.fetching import EngineFetcher
from tests.support import scripted_server
from tests.support.other_engine import answers, checkpoint, opened
from tests.support.requests import request_of
from tests.support.servers import until
from tests.support.site import read_rows, texts

KEY = "sk-very-secret"
ROW = request_of(prompts=["x"])
CALIBRATED = JobOptions(template="{{ text }}", labels=["a", "b"], calibrate="blank")
FAILING = """
import os, sys
print("WARNING failed to import a kernel: ImportError: no matter")
print("INFO arguments:", sys.argv[2:], flush=True)
print("Traceback (most recent call last):")
print("\\x1b[36m(EngineCore)\\x1b[0m ERROR ValueError: the cache \\x1b[1mdoes not fit\\x1b[0m.")
print("WARNING an error is likely\\n" * 53, end="")
print({name: os.environ.get(name) for name in ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK")})
sys.exit("RuntimeError: see the root cause above")
"""


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """A worker would look for each model's tokenizer there."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def started(embedded):
    """The command of a server, and a function that lists each start of it: its process, its model, our variables."""
    log = embedded.folder / "starts"
    log.touch()
    command = f"{shlex.join([sys.executable, '-P', scripted_server.__file__])} {{port}} {{model}} {log}"
    return command, lambda: list(map(json.loads, log.read_text().splitlines()))


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_command_starts_for_each_model_and_no_shell_reads_its_name(embedded, started):
    command, starts = started
    models = ["a; touch ran $(touch ran) {port}", "b", "broken", "--help"]
    given = [{"prompt": "x", "model": model} for model in models]
    *good, broken, flag = read_rows(
        embedded.cli("run", embedded.file(given), "--engine-command", command, code=3).stdout
    )
    assert texts(good) == [("x", f"{model}: x") for model in models[:2]]
    assert "it ended with code 1, after saying: no such weights" in broken["error"]["message"]
    assert "would be taken for a flag" in flag["error"]["message"]
    assert not (embedded.folder / "ran").exists()
    assert all(is_gone(pid) and not variables for pid, _, variables in starts())


def test_a_key_in_a_command_is_not_repeated(embedded):
    command = (
        f"{shlex.quote(sys.executable)} -c 'import sys; sys.exit(str(sys.argv))' {{port}} --api-key {KEY}"
    )
    done = embedded.cli(
        "run", embedded.file([{"prompt": "a", "model": "m"}]), "--engine-command", command, code=1
    )
    assert "'--api-key', '[secret]'" in done.stdout and KEY not in done.stdout + done.stderr


def test_a_server_that_dies_starts_again_and_ends_with_its_worker(embedded, started):
    command, starts = started
    job = embedded.submit(
        [
            {"prompt": "poison", "model": "m"},
            *({"prompt": f"row {index}", "model": "m"} for index in range(30)),
        ]
    )
    worker = embedded.start("worker", "--engine-command", command)
    poisoned, *others = embedded.finish(job)
    assert "fails each time" in poisoned["error"]["message"]
    assert texts(others) == [(f"row {index}", f"m: row {index}") for index in range(30)]
    assert all(is_gone(earlier[0]) for earlier, _ in pairwise(starts()))
    embedded.finish(embedded.submit([{"prompt": "a", "model": "m"}]))
    last = starts()[-1][0]
    assert not is_gone(last)
    worker.send_signal(signal.SIGKILL)
    until(lambda: is_gone(last))


def test_a_server_that_cannot_start_leaves_its_whole_output_and_had_no_telemetry(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    command = shlex.join([sys.executable, "-S", "-c", FAILING, "{port}", "--api-key", KEY])
    with opened(command=command, logs=tmp_path) as engine, pytest.raises(Unloadable) as failure:
        answers(engine, "/m", [ROW])
    said, path = str(failure.value).split(". Its whole output is in ")
    assert said.endswith("it ended with code 1, after saying: ValueError: the cache does not fit")
    lines = Path(path).read_text().splitlines()
    assert len(lines) == 59 and "ValueError" in lines[-56]
    assert lines[1] == "INFO arguments: ['--api-key', '[secret]']"
    assert lines[-2] == "{'VLLM_NO_USAGE_STATS': '1', 'DO_NOT_TRACK': '1'}"


def test_a_server_that_is_never_ready_leaves_its_output_too(started, tmp_path):
    with opened(command=started[0], logs=tmp_path, load_seconds=0.01) as engine:
        with pytest.raises(Unloadable, match="it is not ready after") as failure:
            answers(engine, "/slow", [ROW])
        assert Path(re.search(r"output is in (.*)", str(failure.value))[1]).exists()


def test_closing_ends_a_server_that_is_starting_and_no_other_starts(started):
    command, starts = started
    with ThreadPoolExecutor(1) as pool, opened(command=command) as engine:
        meeting = pool.submit(engine.meet, checkpoint("/slow"), True)
        until(starts)
    assert isinstance(meeting.exception(), CancelledError) and is_gone(starts()[0][0])
    with pytest.raises(Unloadable, match="stopping"):
        engine.meet(checkpoint("/slow"), True)


def test_neither_a_second_preload_nor_a_question_about_another_model_stops_a_server(started):
    command, starts = started
    with ThreadPoolExecutor(1) as pool, opened(command=command) as engine:
        engine.preload(checkpoint("/a"))
        until(starts)
        engine.preload(checkpoint("/b"))
        meeting = pool.submit(engine.meet, checkpoint("/c"), True)
        assert meeting.result().why_no_probabilities()
        [result] = answers(engine, "/a", [ROW])
        assert result["choices"][0]["text"] == "/a: x"
    assert [model for _, model, _ in starts()] == ["/a"]


def test_calibration_is_declined_for_each_model_whose_tokenizer_cannot_be_had(embedded, started):
    command, starts = started
    with opened(command=command) as engine:
        fetcher = EngineFetcher(engine, embedded.backend.settings)
        for name in ("/vllm-a", "/vllm-b"):
            with pytest.raises(ModelError, match=f"--calibrate needs .* has no tokenizer for {name}"):
                fetcher.describe(name, CALIBRATED)
        fetcher.describe("/vllm-c", JobOptions())
    assert [model for _, model, _ in starts()] == ["/vllm-a", "/vllm-b"]


@pytest.mark.parametrize("flags", [("--calibrate", "blank"), ("--cascade", "small")], ids=lambda one: one[0])
def test_run_refuses_what_needs_probabilities_before_a_job_exists(embedded, started, flags):
    command, starts = started
    asking = [
        "run",
        embedded.file([{"text": "x"}]),
        "--model",
        "m",
        "--template",
        "{{ text }}",
        "--labels",
        "a,b",
    ]
    said = embedded.cli(*asking, *flags, "--engine-command", command, code=2).stderr
    assert f"{flags[0]} needs each label's probability" in said and not embedded.client.list()
    assert [is_gone(pid) for pid, *_ in starts()] == [True]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--engine", "localhost:8000"], "should be a URL"),
        (["--engine", f"http://me:{KEY}@127.0.0.1:1/v1"], "cannot hold a password"),
        (["--engine", "http://127.0.0.1:1/v1", "--pipeline", 2], "only for batchline's own engine"),
        (["--engine-command", "sh -c 'serve {model} {port}'"], "where no shell can read it"),
    ],
    ids=["no scheme", "password", "pipeline", "shell"],
)
def test_wrong_flags_are_refused(embedded, flags, said):
    stderr = embedded.cli("worker", *flags, code=2).stderr
    assert said in stderr and KEY not in stderr
