"""`batchline run`, as a user meets it."""

import itertools
import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress
from datetime import date

import psutil
import pytest

from batchline.cli.commands.run import run
from batchline.jobs import Refused
from tests.support.servers import until
from tests.support.site import BATCHLINE, FAKE, read_rows, sampled_rows, texts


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
    assert job["rows"] == {
        "total": 3,
        "succeeded": 2,
        "failed": 1,
        "truncated": 2,
        "reused": 0,
        "repeated": 0,
        "skipped": 0,
    }
    assert job["tokens"]["completion"] == 7
    assert read_rows(embedded.cli("results", job["id"], "--errors", "bad.jsonl").stdout) == [plain, openai]
    assert read_rows((embedded.folder / "bad.jsonl").read_text()) == [bad]

    again = embedded.cli(*command, code=3)
    assert texts(read_rows(again.stdout)[:1]) == texts([plain])
    assert len(embedded.client.list()) == 2


def test_run_resumes_at_once_after_ctrl_c_and_after_kill(embedded, tiny):
    rows, log = sampled_rows(tiny(), 200), embedded.folder / "added"
    command = ["run", embedded.file(rows), "-o", "out.jsonl", "--seed", 5, "--max-batch-tokens", 32]
    saved = []
    for size, number, code in ((2, signal.SIGINT, 130), (1, signal.SIGKILL, -9)):
        process = embedded.start(
            *command, "--pipeline", size, faults={"slow": 0.1}, env={"BATCHLINE_LEASE_SECONDS": "3600"}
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


def test_terminal_gets_progress_bars(embedded, fake_model):
    reader, terminal = pty.openpty()
    command = [BATCHLINE, "run", embedded.file(sampled_rows(fake_model(), 3000)), "-o", os.devnull]
    environment = embedded.environment_with(FAKE | {"slow": 0.01}, {"TERM": "xterm", "COLUMNS": "200"})
    with subprocess.Popen(command, env=environment, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while block := os.read(reader, 65536):
                shown += block
    os.close(reader)
    assert process.returncode == 0
    assert all(word in shown.decode() for word in ("━", "of 3,000 rows", "finished"))


def test_unknown_model_fails_the_job_by_name(embedded):
    done = embedded.cli(
        "run", embedded.file([{"prompt": "a"}]), "--model", "./no-such-folder", code=1, faults=FAKE
    )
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


NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}


def test_cuda_without_a_gpu_is_refused_before_a_job_is_made(embedded, tiny):
    done = embedded.cli("run", embedded.file(sampled_rows(tiny(), 1)), "--device", "cuda", code=2, env=NO_GPU)
    assert "--device cuda needs a GPU" in done.stderr
    assert embedded.client.list() == []


def test_float16_on_a_cpu_says_what_to_use(embedded, tiny):
    rows = embedded.file(sampled_rows(tiny(), 1))
    assert "use bfloat16" in embedded.cli("run", rows, "--dtype", "float16", code=1, env=NO_GPU).stderr


@pytest.mark.quick
def test_run_ends_with_a_summary_and_repeats_no_line(embedded, fake_model):
    rows = [*sampled_rows(fake_model(), 40), "{", "{", {"prompt": "a", "model": "m", "n": 0}]
    command = ["run", embedded.file(rows), "-o", "out.jsonl", "--errors", "bad.jsonl"]
    lines = embedded.cli(*command, code=3, faults=FAKE | {"slow": 0.15}).stderr.splitlines()
    assert len(set(lines)) == len(lines)
    assert any(line.startswith("running: ") for line in lines)
    counts, tokens, speed, _heading, commonest, other, results, errors = lines[-8:]
    assert counts.endswith("finished: 40 of 43 rows succeeded, 3 failed, 40 cut off at max_tokens.")
    generated = int(re.match(r"Speed: (\d+) tokens/s generated", speed)[1])
    seconds = float(re.search(r"([\d.]+) s after the model loaded", tokens)[1])
    assert generated == pytest.approx(40 * 12 / seconds, rel=0.1)
    assert commonest.startswith("  2 rows: line 41: the line is not valid JSON")
    assert other.startswith("  1 row: line 43: n")
    assert (results, errors) == ("Results: out.jsonl", "Failed rows: bad.jsonl")


@pytest.mark.quick
def test_help_opens_with_examples_and_groups_every_option(embedded):
    shown = embedded.cli("run", "--help").stdout
    opening, *sections = re.split(r"(?m)^\w[\w ]*:$", shown)
    assert opening.count("\n    batchline run ") == 2
    flags = [re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", section) for section in sections]
    assert max(map(len, flags)) <= 10
    assert flags[-1] == ["--config", "--help"]
    assert {option.opts[-1] for option in run.params[1:]} <= {flag for group in flags for flag in group}


@pytest.mark.quick
def test_a_job_may_be_named_by_a_unique_start_of_its_id(site):
    path = site.file([{"prompt": "a", "model": "m"}])
    jobs = sorted(site.client.submit(path) for _ in range(17))  # so two share their first digit
    first, second = next(pair for pair in itertools.pairwise(jobs) if pair[0][:5] == pair[1][:5])
    assert f"{first}, {second}" in site.cli("cancel", first[:5], code=2).stderr
    assert site.client.list("cancelled") == []
    site.cli("cancel", first.removeprefix("job_")[:10])
    assert [job["id"] for job in site.client.list("cancelled")] == [first]
    assert site.client.status(second[:-3])["id"] == second
    for nothing in ("job_", "", "job_%"):
        with pytest.raises(Refused, match="there is no job"):
            site.client.status(nothing)


@pytest.mark.parametrize(
    ("has_it", "flags", "hints", "precision"),
    [
        (True, [], 1, "float32"),
        (True, ["--dtype", "fastest"], 0, "bfloat16"),
        (False, [], 0, "float32"),
    ],
    ids=str,
)
@pytest.mark.long
def test_run_says_when_fastest_would_be_much_faster(embedded, tiny, has_it, flags, hints, precision):
    rows = embedded.file(sampled_rows(tiny(), 1, max_tokens=50))
    faults = {"bfloat16": has_it, "slow": 0.05}
    done = embedded.cli("run", rows, "-o", "-", "--device", "cpu", *flags, faults=faults)
    assert done.stderr.count("--dtype fastest would be much faster") == hints
    [status] = embedded.client.list()
    assert [model["precision"] for model in status["models"]] == [precision]


def test_run_fills_placeholders_as_submit_does(embedded, fake_model):
    rows = embedded.file([*sampled_rows(fake_model(), 1), "not json"])
    days = [date.today()]
    embedded.cli(
        "run", rows, "-o", "{date}/{name}.jsonl", "--errors", "{date}/bad.jsonl", faults=FAKE, code=3
    )
    [folder] = {embedded.folder / str(day) for day in (*days, date.today())} & {*embedded.folder.iterdir()}
    assert {path.name: len(read_rows(path.read_text())) for path in folder.iterdir()} == {
        rows.name: 1,
        "bad.jsonl": 1,
    }
