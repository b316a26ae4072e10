"""`--engine-command` with `--replicas`, on real processes and made-up GPUs."""

import os
import shlex
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from batchline.workers.engines.servers import share_cards, visible_cards
from tests.support import scripted_server
from tests.support.site import read_rows, texts

# It answers with its cards and the time, and becomes ready only once the others have started too.
SERVER = f"""
import os, sys, time
from pathlib import Path
sys.path.insert(0, {str(Path(scripted_server.__file__).parent)!r})
from scripted_server import ScriptedServer, completion
cards = os.environ["CUDA_VISIBLE_DEVICES"]
Path(f"started-{{cards}}").touch()
while len(list(Path().glob("started-*"))) < 2:
    time.sleep(0.01)
if cards == "13":
    sys.exit("RuntimeError: the card is taken")
ScriptedServer(int(sys.argv[1]), lambda body: (200, completion(f"{{cards}} {{time.monotonic()}}")))
time.sleep(3600)
"""


def run_on(embedded, cards, prompts, *flags):
    (embedded.folder / "server.py").write_text(SERVER)
    rows = embedded.file([{"prompt": prompt, "model": "m"} for prompt in prompts])
    command = f"{shlex.quote(sys.executable)} -S server.py {{port}}"
    flags = ("--engine-command", command, "--replicas", 2, *flags)
    done = embedded.cli("run", rows, *flags, env={"CUDA_VISIBLE_DEVICES": cards})
    return [(prompt, *text.split()) for prompt, text in texts(read_rows(done.stdout))], done.stderr


def test_servers_start_side_by_side_on_their_own_cards_and_each_has_its_own_prefixes(embedded):
    prompts = [f"Document {row % 4}. " * 30 + str(row) for row in range(200)]
    answers, _ = run_on(embedded, "4,5,6,7", prompts)
    assert [prompt for prompt, _, _ in answers] == prompts
    homes = {(prompt[:10], cards) for prompt, cards, _ in answers}
    assert sorted(cards for _, cards in homes) == ["4,5", "4,5", "6,7", "6,7"]


def test_a_server_that_cannot_start_leaves_its_rows_to_the_other(embedded):
    answers, said = run_on(embedded, "13,2", map(str, range(40)))
    assert [cards for _, cards, _ in answers] == ["2"] * 40
    assert "replica 1 of 2 cannot load m" in said and "the card is taken" in said


def test_the_servers_share_the_workers_limit(embedded):
    answers, _ = run_on(embedded, "0,1", map(str, range(12)), "--requests-per-minute", 600)
    for card in "01":
        times = sorted(float(at) for _, cards, at in answers if cards == card)
        assert (
            len(times) == 6 and sum(later - at for at, later in pairwise(times)) > 0.75
        )  # of 1 s, and not 0.5


@pytest.mark.quick
@pytest.mark.parametrize(
    ("cards", "count", "shares", "said"),
    [
        ("0123", 2, ["0,1", "2,3"], ""),
        ("01234", 2, ["0,1", "2,3"], "leave out 4"),
        ("01", 3, ["0", "1", "0"], "in turn"),
        ("", 2, [None, None], "no NVIDIA GPU"),
    ],
)
def test_cards_are_shared_evenly_and_anything_else_is_said(caplog, cards, count, shares, said):
    assert share_cards(list(cards), count) == shares
    assert said in caplog.text and bool(said) == bool(caplog.text)


@pytest.mark.quick
def test_the_variable_comes_before_what_nvidia_smi_lists(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text('#!/bin/sh\nfor n in 0 1; do echo "GPU $n: NVIDIA H100 (UUID: GPU-ab$n)"; done')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_cards() == ["0", "1"]
    for stated, cards in {"3, GPU-ab1": ["3", "GPU-ab1"], "": [], "-1": [], "2,-1,0": ["2"]}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", stated)
        assert visible_cards() == cards


@pytest.mark.long
def test_a_server_that_dies_starts_again_while_the_other_goes_on(embedded):
    log = embedded.folder / "starts"
    command = f"{shlex.join([sys.executable, '-P', '-S', scripted_server.__file__])} {{port}} {{model}} {log}"
    rows = [{"prompt": prompt, "model": "m"} for prompt in ["poison", *(f"row {n}" for n in range(9))]]
    done = embedded.cli("run", embedded.file(rows), "--engine-command", command, "--replicas", 2, code=3)
    poisoned, *others = read_rows(done.stdout)
    assert "fails each time" in poisoned["error"]["message"] and len(log.read_text().splitlines()) > 2
    assert texts(others) == [(f"row {n}", f"m: row {n}") for n in range(9)]
