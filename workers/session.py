"""Run a program's jobs, one after another, on an engine that stays warm."""

import logging
import threading
import weakref
from contextlib import closing
from functools import partial
from typing import Any, Self

from tqdm.auto import tqdm

from ..jobs.backend import Backend
from ..jobs.frames import open_table, with_answers
from ..jobs.phases.job_options import read_options
from ..jobs.protocol.options import JobOptions
from ..jobs.sources.records import Warnings
from ..jobs.watching.status import JobStatus
from ..jobs.webhooks.events import check_notify
from ..storage.errors import BatchlineError, Refused
from .checking.question_check import check_questions
from .engines.choice import ENGINE_OPTIONS, take_engine_choice
from .engines.starting import start_engine
from .engines.warm import WarmEngine
from .foreground import ForegroundJob, run_here
from .group.process import FORK_SERVER
from .worker import Worker

_CALL_OPTIONS = {*JobOptions.model_fields, "task", "progress", "notify"}
_open_engines = weakref.WeakSet[WarmEngine]()

log = logging.getLogger("batchline")


class Session:
    """Own one engine from the first `run` until `close`, and the options that each `run` starts from."""

    def __init__(self, backend: Backend, options: dict[str, Any], more_may_follow: bool = False) -> None:
        """Check the options. If more sessions may follow, closing keeps the fork server, which has imported torch."""
        self._backend = backend
        self._defaults = dict(options)
        choice = take_engine_choice(self._defaults, backend.settings)
        if unknown := self._defaults.keys() - _CALL_OPTIONS:
            hint = 'Parameters go in set, as in set={"max_tokens": 100, "guided_json": schema}.'
            raise Refused(f"{min(unknown)} is neither a job's option nor the engine's. {hint}")
        self._more_may_follow = more_may_follow
        self._one_at_a_time = threading.Lock()
        self._engine = WarmEngine(partial(start_engine, choice, backend.settings))
        _open_engines.add(self._engine)
        # Running a notebook's cell again drops the session that it opened before, and that must free the GPU.
        weakref.finalize(self, self._engine.closing.set)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, table: Any, **options: Any) -> Any:
        """Run a job, and return the table with its answers. Each option takes the place of the session's."""
        if fixed := options.keys() & ENGINE_OPTIONS:
            raise Refused(f"{min(fixed)} is an option of the engine. Give it to client.session().")
        backend, given = self._backend, self._defaults | options
        progress, notify = given.pop("progress", True), given.pop("notify", None)
        check_notify(backend.settings, notify)
        checked = check_questions(read_options(given), backend.settings.aliases)

        def deliver(status: JobStatus) -> Any:
            if status["status"] != "finished":
                raise BatchlineError(f"{status['id']} {status['status']}. {status['error'] or ''}".strip())
            if status["phases"] and (failed := status["rows"]["failed"]):
                advice = f"client.write_results({status['id']!r}, 'out.csv', errors='errors.csv') lists them."
                log.warning("the table lacks the rows that failed (%s). %s", f"{failed:,}", advice)
            return with_answers(table, backend, status["id"])

        job = ForegroundJob(open_table(backend, table, checked, given.get("examples")), checked, notify)
        with self._one_at_a_time, closing(_Bar(progress)) as bar:
            return run_here(backend, *self._engine.lend(), job, bar, deliver)

    def close(self) -> None:
        """Stop the engine, and return once its processes have ended."""
        self._engine.closing.set()
        self._engine.closed.wait()
        if not self._more_may_follow and all(engine.closed.is_set() for engine in list(_open_engines)):
            FORK_SERVER.kill()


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
