"""Keep an engine running between the jobs of a program, and lend it to one worker after another."""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from ...engine.requests import Request, Result
from ...models.checkpoints.files import Checkpoint
from ...storage.errors import BatchlineError
from ..engine_client import Crash, EngineClient, EngineStatus, Unloadable
from ..fetching import Fetcher
from ..rank.messages import Recorded

TEND_SECONDS = 0.5

log = logging.getLogger("batchline")


class WarmEngine:
    """Own an engine from the first loan until `closing` is set, and a thread that polls it while no worker has it.

    An engine that has raised anything but `Crash` or `Unloadable` is closed, and the next loan starts another.
    """

    def __init__(self, start: Callable[[], tuple[EngineClient, Fetcher]]) -> None:
        self.closing = threading.Event()
        self.closed = threading.Event()
        self._start = start
        self._started: tuple[EngineClient, Fetcher] | None = None
        self._loan: _Loan | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._keep, name="warm engine", daemon=True).start()

    def lend(self) -> tuple[EngineClient, Fetcher]:
        """Return the engine as one that has no rows, and that closing only gives back. An earlier loan ends."""
        with self._lock:
            if self.closing.is_set():
                raise BatchlineError("the session is closed. Open another.")
            self._tend()
            engine, fetcher = self._started = self._started or self._start()
            fetcher.keep_only((), ())  # a job that is resumed must not meet its last fetch's failure
            self._loan = _Loan(engine)
            return self._loan, fetcher

    def _keep(self) -> None:
        try:
            while not self.closing.wait(TEND_SECONDS):
                with self._lock:
                    if not self._loan or self._loan.is_over:
                        self._tend()
            with self._lock:
                self._end_loan()
                self._stop()
        finally:
            self.closed.set()

    def _tend(self) -> None:
        """Discard what the engine still says of earlier rows. Polling is also what replaces a rank that has died."""
        self._end_loan()
        try:
            while self._started:
                with suppress(Crash, Unloadable):
                    if not self._started[0].poll(0):
                        return
        except Exception as error:
            log.warning("the engine has failed, and the next job starts it again: %s", error)
            self._stop()

    def _end_loan(self) -> None:
        if self._loan:
            self._loan.close()
            if self._loan.has_failed:
                self._stop()
            self._loan = None

    def _stop(self) -> None:
        started, self._started = self._started, None
        if started:
            started[0].close()


class _Loan(EngineClient):
    """Stand for a warm engine to one worker. Once it is closed, the engine has none of its rows and gets no more."""

    def __init__(self, engine: EngineClient) -> None:
        self.tasks = engine.tasks
        self.max_context = engine.max_context
        self.is_over = False
        self.has_failed = False
        self._engine = engine
        self._rows: set[int] = set()
        self._lock = threading.Lock()  # after an interruption, its worker's thread may still be here

    @property
    def status(self) -> EngineStatus:
        return self._engine.status

    def precision(self, model: Checkpoint) -> str:
        return self._engine.precision(model)

    def add(self, model: Checkpoint, requests: list[Request]) -> None:
        self._rows.update(request.id for request in requests)
        self._pass_on(self._engine.add, model, requests)

    def abort(self, ids: Iterable[int]) -> None:
        self._pass_on(self._engine.abort, ids)

    def poll(self, timeout: float) -> list[Result]:
        with self._lock:
            if self.is_over:
                raise BatchlineError("the session was closed while its job ran.")
            try:
                results = self._engine.poll(timeout)
            except Exception as error:
                self.has_failed |= not isinstance(error, Crash | Unloadable)
                raise
            self._rows.difference_update(result["id"] for result in results)
            return results

    def prepare(self, model: Checkpoint) -> None:
        self._pass_on(self._engine.prepare, model)

    def rebalance(self) -> None:
        self._pass_on(self._engine.rebalance)

    def regrow(self) -> None:
        self._pass_on(self._engine.regrow)

    def set_profile(self, mode: str | None) -> None:
        self._pass_on(self._engine.set_profile, mode)

    def take_recorded(self) -> list[Recorded]:
        return self._engine.take_recorded()

    def close(self) -> None:
        self.is_over = True
        with self._lock:
            if self._rows:
                self._engine.abort(list(self._rows))
                self._rows.clear()

    def _pass_on(self, method: Callable[..., None], *arguments: object) -> None:
        with self._lock:
            if not self.is_over:
                method(*arguments)
