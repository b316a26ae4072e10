"""The device chooses among a back end's candidates, once, and never takes one that is wrong."""

import time
from dataclasses import replace

import pytest
import torch

from batchline.models.kernels.backends import open_kernels
from batchline.models.kernels.choosing import contests, timings
from batchline.models.kernels.choosing.contests import hold_contests, list_contests
from batchline.models.kernels.cpu.matmul import linear
from batchline.models.kernels.cpu.matmul.matrices import USUAL_BLOCKING, PackedMatrices, blockings
from batchline.models.operations import MatrixShape, Operation, Use
from batchline.models.precision import Precision
from tests.support.kernels import CPU, OneRank
from tests.support.reference import assert_all_greedy, varied_requests

USE = Use(Operation.LINEAR, MatrixShape(100, 1600))
FIRST, SECOND, THIRD, FOURTH = blockings(1600, "float32")


@pytest.fixture(autouse=True)
def new_process(tmp_path, monkeypatch):
    """Starts with an empty cache. Calling it forgets all that is not on disk."""
    monkeypatch.setattr(timings, "cache_folder", lambda *_: tmp_path)
    timings._open.cache_clear()
    yield timings._open.cache_clear
    timings._open.cache_clear()


@pytest.fixture
def candidates(monkeypatch):
    """Map a blocking to what becomes of its product. The clock moves only by `seconds`, and `ran` lists the calls."""
    multiply = PackedMatrices.multiply

    class Candidates(dict):
        now = 0.0

    def watched(matrices, x, out, mode, norm=linear.NO_NORM, blocking=USUAL_BLOCKING):
        made.ran.append(blocking)
        made.now += made.seconds.get(blocking, 1)
        return made.get(blocking, lambda out: out)(multiply(matrices, x, out, mode, norm, blocking))

    made = Candidates()
    made.ran, made.seconds = [], {}
    monkeypatch.setattr(PackedMatrices, "multiply", watched)
    monkeypatch.setattr(time, "perf_counter", lambda: made.now)
    return made


def choose(use=USE, precision=None, progress=None):
    [entry] = list_contests(CPU, precision or Precision(), [use])
    faults = hold_contests(CPU, precision or Precision(), [entry], progress)
    return timings.timings_of(CPU).get(entry.key), faults


def blocking_in_a_step(candidates):
    open_kernels(CPU, Precision()).linear(torch.ones(100, 1600), None)(torch.ones(200, 1600))
    return candidates.ran[-1]


def refuse(_out):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    "precision", [Precision(), Precision("bfloat16"), Precision("float32", "int8")], ids=str
)
def test_a_cpus_real_candidates_all_give_the_same_bits_and_are_timed(precision):
    outcome, faults = choose(Use(Operation.LINEAR, MatrixShape(100, 6600)), precision)
    assert (len(outcome.seconds), outcome.faults, faults) == (4, {}, {})
    assert min(outcome.seconds.values()) > 0


def test_the_fastest_right_candidate_runs_and_later_processes_only_look_it_up(candidates, new_process):
    assert blocking_in_a_step(candidates) == FIRST
    candidates |= {SECOND: lambda out: out.__imul__(1.01), THIRD: refuse}
    candidates.seconds |= {SECOND: 0.1, THIRD: 0.1, FOURTH: 0.5}
    told = []
    outcome, faults = choose(progress=lambda *counts: told.append(counts))
    assert (faults, told) == ({}, [(0, 1), (1, 1)])
    assert "differs" in outcome.faults[str(SECOND)] and "out of shared memory" in outcome.faults[str(THIRD)]
    new_process()
    candidates.ran.clear()
    assert choose()[0] == outcome and not candidates.ran
    assert blocking_in_a_step(candidates) == FOURTH


def test_a_cpu_passes_over_a_faster_candidate_that_rounds_differently(candidates):
    candidates[SECOND] = lambda out: out.__imul__(1 + 1e-6)
    candidates.seconds |= {SECOND: 0.1, THIRD: 0.99}
    assert "same bits" in choose()[0].faults[str(SECOND)]
    assert blocking_in_a_step(candidates) == FIRST  # since a lead of 1% is noise


def test_with_no_time_left_it_stops_at_the_first_right_candidate(candidates, monkeypatch):
    monkeypatch.setattr(contests, "SECONDS", 0)
    candidates[FIRST] = refuse
    assert list(choose()[0].seconds) == [str(SECOND)]
    assert blocking_in_a_step(candidates) == SECOND


def test_a_candidate_that_breaks_the_device_is_passed_over_by_the_next_process(candidates, new_process):
    candidates[SECOND] = refuse
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(contests.Timer, "wait", refuse)
        choose()
    new_process()
    candidates.ran.clear()
    assert len(choose()[0].seconds) == 3 and SECOND not in candidates.ran


def test_a_fault_of_the_machine_is_not_held_against_the_candidates(candidates, new_process):
    candidates |= dict.fromkeys((FIRST, SECOND, THIRD, FOURTH), refuse)
    assert "out of shared memory" in choose()[1]["Numba linear"]
    candidates.clear()
    new_process()
    assert len(choose()[0].seconds) == 4


def test_a_candidate_that_fails_only_as_it_is_timed_is_passed_over(candidates, monkeypatch):
    monkeypatch.setattr(contests, "SECONDS", 0)
    [entry] = list_contests(CPU, Precision(), [USE])
    candidates[FIRST] = lambda out: refuse(out) if len(out) == entry.contest.size else out
    assert list(choose()[0].seconds) == [str(SECOND)]


def test_a_shape_that_was_never_timed_avoids_a_candidate_that_has_failed(candidates):
    candidates[FIRST] = refuse
    choose(Use(Operation.LINEAR, MatrixShape(200, 1600)))
    assert blocking_in_a_step(candidates) == SECOND


def test_a_damaged_cache_is_made_again(tmp_path, new_process):
    choose()
    [file] = tmp_path.iterdir()
    file.write_text("[1")
    new_process()
    assert len(choose()[0].seconds) == 4


def test_each_shape_and_precision_has_its_own_outcome():
    others = [
        (USE, Precision()),
        (USE, Precision("bfloat16")),
        (Use(USE[0], replace(USE[1], outputs=99)), Precision()),
    ]
    assert len({entry.key for use, one in others for entry in list_contests(CPU, one, [use])}) == 3


@pytest.mark.parametrize("all_wrong", [False, True])
def test_a_load_chooses_and_a_back_end_with_no_right_candidate_gives_way(tiny, candidates, all_wrong):
    folder = tiny("llama", num_hidden_layers=1, intermediate_size=1600)
    candidates.seconds[THIRD] = 0.5
    if all_wrong:
        candidates |= dict.fromkeys(
            blockings(1600, "float32"), lambda out: out.__imul__(1 + (len(out) > 250))
        )
    requests = varied_requests(4, longest=100, max_tokens=2)
    rank = OneRank(CPU)
    assert_all_greedy(
        folder, requests, rank.run(folder, requests, faults={"Numba linear"} if all_wrong else set())
    )
    assert ("plain linear" in rank.backends) == all_wrong
    assert all_wrong or candidates.ran.count(THIRD) > 2 + contests.ROUNDS
