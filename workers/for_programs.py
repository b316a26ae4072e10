"""Give `Client.run` what it needs beside the foreground runner: engine options, and a progress bar."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import fields
from typing import Any

from tqdm.auto import tqdm

from ..engine.options import DTYPES, KV_CACHE_DTYPES, QUANTISATIONS, EngineOptions
from ..jobs.backend import Backend
from ..jobs.sources.records import Warnings
from ..jobs.watching.status import JobStatus
from ..storage.errors import Refused
from .fetching import Fetcher
from .foreground import Delivered, ForegroundJob, run_here
from .group.replicas import start_engine
from .worker import Worker

_CHOICES = {
    "device": ("auto", "cpu", "cuda", "mps"),
    "dtype": DTYPES,
    "quantize": QUANTISATIONS,
    "kv_cache_dtype": KV_CACHE_DTYPES,
    "kernels": ("auto", "plain"),
}
_COUNTS = ("threads", "replicas", "pipeline", "tensor", "kv_cache", "max_batch_tokens", "max_context")

log = logging.getLogger("batchline")


def take_engine_options(given: dict[str, Any]) -> EngineOptions:
    """Remove the engine's options from those that a program gave, and check them."""
    own = {field.name: given.pop(field.name, None) for field in fields(EngineOptions)}
    own = {name: value for name, value in own.items() if value is not None}
    for name, value in own.items():
        if name in _CHOICES and value not in _CHOICES[name]:
            raise Refused(f"{name} should be one of {', '.join(_CHOICES[name])}.")
        if name in _COUNTS and not (type(value) is int and value > 0):
            raise Refused(f"{name} should be a whole number above 0.")
    return EngineOptions(**own)


def run_in_program(
    backend: Backend,
    job: ForegroundJob,
    engine: EngineOptions,
    progress: bool,
    deliver: Callable[[JobStatus], Delivered],
) -> Delivered:
    settings = backend.settings
    ranks = start_engine(engine, settings.step_seconds, settings.form_seconds)
    with closing(_Bar(progress)) as bar:
        return run_here(backend, ranks, Fetcher(engine.trust_remote_code, settings.home), job, bar, deliver)


class _Bar:
    """Log a job's warnings, and draw its progress with tqdm."""

    def __init__(self, is_shown: bool) -> None:
        self._bar = tqdm(unit=" rows", disable=not is_shown)

    def began(self, status: JobStatus, warnings: Warnings | None) -> None:
        for warning in warnings or ():
            log.warning("%s", warning)
        self._bar.set_description_str(status["name"] or status["id"])

    def went_on(self, status: JobStatus, worker: Worker) -> None:
        self._bar.total = status["rows"]["total"]
        self._bar.n = status["rows"]["succeeded"] + status["rows"]["failed"]
        self._bar.set_postfix_str(worker.activity)

    def close(self) -> None:
        self._bar.set_postfix_str("")
        self._bar.close()
