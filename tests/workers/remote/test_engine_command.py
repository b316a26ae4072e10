"""A server that the worker starts, and the flags that say how."""

import json
import shlex
import signal
import sys
from itertools import pairwise

import psutil
import pytest

from tests.support import scripted_server
from tests.support.servers import until
from tests.support.site import read_rows, texts

KEY = "sk-very-secret"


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
