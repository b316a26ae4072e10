"""Hold a stage's contests: check each candidate against the plain back end, and time the right ones."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...errors import out_of_memory, summary_of
from ...hardware.devices import Device
from ...hardware.timing import Timer
from ...operations import ExpertsShape, MatrixShape, Operation, Use
from ...precision import Precision
from ..backends import open_kernels
from ..checking import difference
from ..stage_kernels import KernelBackend
from .candidates import Candidate, Contest
from .timings import Outcome, key_of, timings_of
from .workloads import TimedTrial, Workload, Workloads

SECONDS = 45.0  # for all of a stage's contests. Nearly all of it goes on compiling
ROUNDS = 5  # in each of which every candidate runs once, so that a passing load does not favour any

Progress = Callable[[int, int], None]  # contests held so far, and in all


@dataclass(frozen=True)
class Entry:
    """Hold one contest, with the use and the back end that it is for."""

    use: Use
    backend: KernelBackend
    contest: Contest
    key: str
    in_fp8: bool  # its arithmetic is


def list_contests(device: Device, precision: Precision, uses: Iterable[Use]) -> list[Entry]:
    """List the contests of the back ends that are chosen for some uses. Uses that are timed alike share theirs."""
    kernels = open_kernels(device, precision)
    entries = {}
    for use in sorted(uses, key=lambda use: (list(Operation).index(use.operation), str(use.shape))):
        backend = kernels.choose(*use)
        matrix = use.shape.opening if isinstance(use.shape, ExpertsShape) else use.shape
        in_fp8 = isinstance(matrix, MatrixShape) and kernels.multiplies_fp8(matrix)
        for contest in backend.kernel.contests(use.shape, kernels):
            key = key_of(backend.kernel, use.shape, precision, contest)
            entries.setdefault(key, Entry(use, backend, contest, key, in_fp8))
    return list(entries.values())


@torch.inference_mode()
def hold_contests(
    device: Device, precision: Precision, entries: list[Entry], progress: Progress | None = None
) -> dict[str, str]:
    """Hold those contests that have no winner in the cache. Say what is wrong with each back end that finds none.

    A contest may take twice its share of the time that is left, since later ones reuse what it compiles. It always goes
    on until one candidate is right. If there is one to hold, this takes a GPU's arena away, so no stage may be in that.
    """
    timings = timings_of(device)
    due = [entry for entry in entries if not timings.get(entry.key).seconds]
    if not due:
        return {}
    # Attention is by far the slowest to compile, so it goes last and gets the time that the others leave.
    due.sort(key=lambda entry: entry.use.operation is Operation.ATTENTION)
    device.clear()
    deadline = time.monotonic() + SECONDS
    faults: dict[str, str] = {}
    judge = None
    for done, entry in enumerate(due):
        if progress:
            progress(done, len(due))
        if entry.backend.name in faults:
            continue
        if not judge or judge.use != entry.use:
            judge = _Judge(device, precision, entry.use)
        outcome = timings.get(entry.key)
        known, now = dict(outcome.faults), time.monotonic()
        try:
            judge.hold(entry.contest, outcome, until=now + (deadline - now) * min(2 / (len(due) - done), 1))
        finally:  # so that a candidate which has broken the device is passed over by the next process
            timings.put(entry.key, outcome)
        if not outcome.seconds:
            faults[entry.backend.name] = outcome.faults[str(entry.contest.candidates[0])]
            # If all fail, the machine may be at fault, as with a full disk. So the next load tries them again.
            timings.put(entry.key, Outcome(faults=known))
    del judge
    device.clear()
    if progress:
        progress(len(due), len(due))
    return faults


class _Judge:
    """Own one use's tuned kernel and its plain one, on the same made-up weights."""

    def __init__(self, device: Device, precision: Precision, use: Use) -> None:
        self.use = use
        self._device = device
        self._precision = precision
        self._kernels = open_kernels(device, precision)
        self._timer = Timer(device.place)

    @cached_property
    def _tuned(self) -> Workloads:
        return TimedTrial(self._kernels, self.use).workloads()

    @cached_property
    def _plain(self) -> Workloads:
        return TimedTrial(
            open_kernels(self._device.with_plain(Operation), self._precision), self.use
        ).workloads()

    def hold(self, contest: Contest, outcome: Outcome, until: float) -> None:
        """Fill in a contest's outcome."""
        while not outcome.seconds and (checked := self._find_right(contest, outcome, until)):
            workload = self._tuned(contest.work, contest.size)
            right: list[Candidate] = []
            for candidate in checked:  # the whole size may need another compilation
                with self._noting_failure(candidate, outcome, is_needed=not right):
                    self._seconds(contest, candidate, workload)
                    right.append(candidate)
            rounds = [[self._seconds(contest, one, workload) for one in right] for _ in range(ROUNDS)]
            outcome.seconds = {str(one): min(own) for one, *own in zip(right, *rounds, strict=True)}
            outcome.operations, outcome.bytes = workload.operations, workload.bytes

    def _find_right(self, contest: Contest, outcome: Outcome, until: float) -> list[Candidate]:
        """Check candidates in their order, on a batch that fills no tile evenly, and note the faults."""
        size = max(contest.size - 3, 1)
        right: dict[Candidate, Tensor] = {}
        expected = workload = None
        for candidate in contest.candidates:
            if str(candidate) in outcome.faults or (right and time.monotonic() > until):
                continue
            if expected is None:
                expected = self._plain(contest.work, size).call()
            with self._noting_failure(candidate, outcome, is_needed=not right):
                workload = workload or self._tuned(contest.work, size)
                self._insist(contest, candidate)
                found = workload.call().clone()
                fault = difference(found, expected, self.use, self._precision)
                if self._device.kind == "cpu" and not all(torch.equal(found, one) for one in right.values()):
                    fault = fault or "it does not give the same bits as the first"
                if fault:
                    outcome.faults[str(candidate)] = fault
                else:
                    right[candidate] = found
        return list(right)

    @contextmanager
    def _noting_failure(self, candidate: Candidate, outcome: Outcome, is_needed: bool) -> Iterator[None]:
        """Note an error as a candidate's fault. It `is_needed` while no other is known to be right."""
        try:
            yield
        except Exception as error:  # a compiler or a library can raise anything
            if out_of_memory(error) and is_needed:  # which says nothing of the candidate
                raise
            outcome.faults[str(candidate)] = f"it failed with {summary_of(error, 200)}"
            self._timer.wait()  # which raises if the device cannot go on

    def _seconds(self, contest: Contest, candidate: Candidate, workload: Workload) -> float:
        self._insist(contest, candidate)
        return self._timer.seconds(workload.call)

    def _insist(self, contest: Contest, candidate: Candidate) -> None:
        for choice in self._kernels.choices.values():
            choice.insist(contest.work, candidate)
