"""`batchline run`, as a user meets it."""

import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.support.servers import until
from tests.support.site import BATCHLINE, read_rows, sampled_rows, texts


def test_run_writes_every_row_in_order_in_its_own_dialect(embedded, tiny):
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "ignore_eos": True}
    rows = [
        {"prompt": "The quick", "max_tokens": 4, "ignore_eos": True, "mine": [1, 2]},
        "not json",
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat},
    ]
    command = ["run", embedded.file(rows), "--model", tiny(), "--pipeline", 2]
    done = embedded.cli(*command, "-o", "out/results.jsonl", code=3)
    plain, bad, openai = read_rows((embedded.folder / "out/results.jsonl").read_text())
    assert plain["request"] == rows[0]
    assert plain["result"]["usage"]["completion_tokens"] == 4
    assert bad["error"]["message"].startswith("line 2: the line is not valid JSON")
    assert (openai["custom_id"], openai["response"]["body"]["object"]) == ("a", "chat.completion")
    assert "2 of 3 rows succeeded, 1 failed" in done.stderr
    assert done.stdout == ""
    assert "\x1b" not in done.stderr

    [job] = json.loads(embedded.cli("list", "--json").stdout)
    assert job == json.loads(embedded.cli("status", job["id"], "--json").stdout)
    assert [event["status"] for event in job["history"]] == [
        "queued",
        "initialized",
        "model_loaded",
        "finished",
    ]
    assert job["rows"] == {"total": 3, "succeeded": 2, "failed": 1, "truncated": 2, "reused": 0}
    assert job["tokens"]["completion"] == 7
    assert read_rows(embedded.cli("results", job["id"], "--errors", "bad.jsonl").stdout) == [plain, openai]
    assert read_rows((embedded.folder / "bad.jsonl").read_text()) == [bad]

    again = embedded.cli(*command, code=3)
    assert texts(read_rows(again.stdout)[:1]) == texts([plain])
    assert len(embedded.client.list()) == 2


def test_run_resumes_at_once_after_ctrl_c_and_after_kill(embedded, tiny):
    rows, log = sampled_rows(tiny(), 600), embedded.folder / "added"
    command = ["run", embedded.file(rows), "-o", "out.jsonl", "--seed", 5, "--max-batch-tokens", 32]
    saved = []
    for size, number, code in ((2, signal.SIGINT, 130), (1, signal.SIGKILL, -9)):
        process = embedded.start(
            *command, "--pipeline", size, faults={"slow": 0.03}, env={"BATCHLINE_LEASE_SECONDS": "3600"}
        )
        job = until(embedded.client.list)[0]["id"]
        embedded.await_rows(job, len(saved) + 1)
        ranks = process.ranks()
        process.send_signal(number)
        assert process.wait(10) == code
        assert len(ranks) == size
        until(lambda: all(gone(rank) for rank in ranks), 5)  # noqa: B023
        saved = list(embedded.client.results(job))
    assert 0 < len(saved) < len(rows)

    assert "Resuming" in embedded.cli(*command, faults={"log": str(log)}).stderr
    resumed = read_rows((embedded.folder / "out.jsonl").read_text())
    assert sorted(line for line in log.read_text().splitlines() if line.startswith("row")) == sorted(
        {row["prompt"] for row in rows} - {row["request"]["prompt"] for row in saved}
    )
    assert len(embedded.client.list()) == 1
    undisturbed = embedded.cli("run", "-", "--seed", 5, input=command[1].read_text())
    assert texts(resumed) == texts(read_rows(undisturbed.stdout))


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_terminal_gets_progress_bars(embedded, tiny):
    reader, terminal = pty.openpty()
    command = [BATCHLINE, "run", embedded.file(sampled_rows(tiny(), 3000)), "-o", os.devnull]
    with subprocess.Popen(
        command, env=embedded.environment | {"TERM": "xterm", "COLUMNS": "200"}, stderr=terminal
    ) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while block := os.read(reader, 65536):
                shown += block
    os.close(reader)
    assert process.returncode == 0
    assert all(word in shown.decode() for word in ("━", "of 3,000 rows", "finished"))


def test_unknown_model_fails_the_job_by_name(embedded):
    done = embedded.cli("run", embedded.file([{"prompt": "a"}]), "--model", "./no-such-folder", code=1)
    assert "no-such-folder: there is no such folder" in done.stderr
    assert read_rows(done.stdout)[0]["error"]["code"] == "model_not_available"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "nothing.jsonl"], "cannot read nothing.jsonl"),
        (["run", "in.jsonl", "-o", "./in.jsonl"], "would be overwritten"),
        (["run", "in.jsonl", "-o", "."], "is a folder"),
        (["run", "in.jsonl", "--kv-cache", "lots"], "should be a size"),
        (["submit", "in.jsonl", "--set", "max_token=3"], "Did you mean max_tokens?"),
        (["submit", "in.jsonl", "--default", "temperature=hot"], "temperature: should be a valid number"),
        (["submit", "in.jsonl", "--queue", "a b"], "queue"),
        (["status", "job_\x1b[2J"], "there is no job"),
        (["--config", "none.toml", "list"], "cannot read the config file"),
    ],
)
def test_wrong_usage_is_explained_and_leaves_no_job(embedded, arguments, said):
    (embedded.folder / "in.jsonl").write_text('{"prompt": "a", "model": "m"}')
    done = embedded.cli(*arguments, code=2)
    assert said in done.stderr
    assert "\x1b" not in done.stderr
    assert embedded.client.list() == []


def test_users_text_cannot_drive_the_terminal(embedded):
    path = embedded.folder / "\x1b]0;x\x07[bold]a.jsonl"
    path.write_text('{"prompt": "a", "model": "m"}\n{"\\u001b[31m": 1}')
    submitted = embedded.cli("submit", path)
    shown = (
        submitted.stderr
        + embedded.cli("list").stdout
        + embedded.cli("status", submitted.stdout.strip()).stdout
    )
    assert "\x1b" not in shown
    assert shown.count("[bold]a.jsonl") == 3


@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--device", "cuda"], "needs a GPU"), (["--device", "cpu", "--dtype", "float16"], "use bfloat16")],
)
def test_what_needs_a_gpu_says_so(embedded, tiny, flags, said):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    rows = embedded.file([{"prompt": "a"}])
    assert said in embedded.cli("run", rows, "--model", tiny(), *flags, code=1, env=hidden).stderr
