"""Profiling a rank. A step that is to be profiled carries a mark, and one without costs nothing."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

Mark = dict[str, Any]  # the mode, and the step's number

MAX_STEPS = 5000
TORCH_STEPS = (1, 4, 16, 64, 256)  # a few, from prefill to decode, since each holds thousands of events
TORCH_EVENTS = 20_000  # the longest of each step


class Recorder:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.sink: Callable[[list[dict[str, Any]], str | None], None] = lambda _events, _table: None
        self._mode: str | None = None
        self._steps = 0

    def switch(self, mode: str | None) -> None:
        self._mode, self._steps = mode, 0

    @contextmanager
    def muted(self) -> Iterator[None]:
        mode, self._mode = self._mode, None
        try:
            yield
        finally:
            self._mode = mode

    def mark(self) -> Mark | None:
        """For the first rank's next step."""
        if not self._mode or self._steps >= MAX_STEPS:
            return None
        self._steps += 1
        return {"mode": self._mode, "step": self._steps}

    def span(self, name: str, mark: Mark | None, began: float, **details: Any) -> None:
        if mark:
            times = {"ts": round(began * 1e6), "dur": round((time.time() - began) * 1e6)}
            lane = ("compute", "receive", "send").index(name)
            event = {"ph": "X", "cat": "stage", "name": name, "pid": self._rank, "tid": lane, **times}
            self.sink([event | {"args": {"step": mark["step"], **details}}], None)

    @contextmanager
    def computing(self, mark: Mark | None, **details: Any) -> Iterator[None]:
        if mark and mark["mode"] == "torch" and mark["step"] in TORCH_STEPS:
            with self._torch(mark["step"]), self.computing(mark | {"mode": "trace"}, **details):
                yield
            return
        began = time.time()
        yield
        if mark and torch.cuda.is_initialized():  # or the span would show only how long it took to queue
            torch.cuda.current_stream().synchronize()
        self.span("compute", mark, began, **details)

    @contextmanager
    def _torch(self, step: int) -> Iterator[None]:
        from torch.profiler import profile

        # Our kernels are not torch operations, so they show only as Python calls.
        with profile(profile_memory=True, with_stack=True, acc_events=True) as profiler:
            yield
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
            trace = json.loads(Path(folder, "trace.json").read_bytes(), strict=False)
        events = [
            event for event in trace["traceEvents"] if event["ph"] in "Xi" and isinstance(event["tid"], int)
        ]
        events.sort(key=lambda event: -event.get("dur", 20))
        base = trace.get("baseTimeNanoseconds", 0) / 1000
        events = [event | {"pid": self._rank, "ts": event["ts"] + base} for event in events[:TORCH_EVENTS]]
        table = profiler.key_averages().table(sort_by="self_cpu_time_total", row_limit=15)
        self.sink(events, f"rank {self._rank}, step {step}\n{table}")
