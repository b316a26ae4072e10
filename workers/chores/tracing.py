"""Gathering what the ranks record for the jobs that asked to be profiled."""

from dataclasses import dataclass, field
from typing import Any

from ...jobs.backend import Backend
from ...jobs.queue.work import Offer
from ...jobs.results.traces import MAX_EVENTS, save_trace
from ..group.group import Group

MAX_TABLES = 40
REMEMBERED_JOBS = 4


@dataclass
class _Trace:
    events: list[dict[str, Any]] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    saved: int = 0


class Tracing:
    def __init__(self, backend: Backend, group: Group, worker_id: str) -> None:
        self._backend, self._group, self._worker_id = backend, group, worker_id
        self._traces: dict[str, _Trace] = {}
        self._running: set[str] = set()

    def follow(self, running: list[Offer]) -> None:
        """Call it before the last rows of a job are committed, so that a job that has ended has its trace."""
        modes = {offer.job_id: offer.options.profile for offer in running if offer.options.profile}
        while self._group.recorded:
            events, table = self._group.recorded.popleft()
            for trace in (self._traces[job_id] for job_id in self._running):
                trace.events += events[: MAX_EVENTS - len(trace.events)]
                trace.tables += [table] if table and len(trace.tables) < MAX_TABLES else []
        for job_id, trace in list(self._traces.items()):
            # While the job runs, each doubling is saved, so that a long one can be looked at early.
            if len(trace.events) > (2 * trace.saved + 100 if job_id in modes else trace.saved):
                save_trace(self._backend, job_id, self._worker_id, trace.events, trace.tables)
                trace.saved = len(trace.events)
            if job_id not in modes and len(self._traces) > REMEMBERED_JOBS:
                del self._traces[job_id]
        self._running = set(modes)
        for job_id in modes:
            self._traces.setdefault(job_id, _Trace())
        self._group.profile = min(modes.values(), default=None)  # "torch" includes "trace"
