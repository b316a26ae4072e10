"""Offer another engine as a worker's own."""

import logging
import queue
import threading
import time
from collections.abc import Iterable
from contextlib import closing, suppress

from ...engine.requests import Input, Refusal, Request, Result
from ...models.checkpoints.files import Checkpoint
from ..engine_client import EngineClient, EngineStatus, Standing, Unloadable
from ..rank.messages import Recorded
from .connection import Connection, HttpReply
from .dispatch import Dispatcher, Outage, refused_key
from .options import RemoteOptions
from .requests import TASKS, check, path_of, trial_call
from .rows import RemoteRow
from .server_process import ServerProcess
from .verdicts import FORBIDDEN, KEY_IS_WRONG, is_missing

LOOK_SECONDS = 0.25
TRIAL_SECONDS = 1.0  # between trial calls to a server that fails them
MAX_FALSE_STARTS = 3
MAX_TURNED_AWAY = 4
# For more results, once one has come. Each turn of the worker's loop has a cost of its own.
GATHER_SECONDS = 0.02

log = logging.getLogger("batchline")


class RemoteEngine(EngineClient):
    """Own the dispatcher, any server that it has started, and the thread that watches over both.

    A server that fails is tried again for `down_seconds`. After that its rows are given back, and none of them fails.
    """

    tasks = TASKS

    def __init__(self, options: RemoteOptions) -> None:
        self._options = options
        self._dispatcher = Dispatcher(options)
        self._model: Checkpoint | None = None  # of the most urgent row, or of the last one
        self._process: ServerProcess | None = None
        self._false_starts = 0  # in a row
        self._preloaded: Checkpoint | None = None
        self._warned_of: float | None = None  # the start of the last outage that was logged
        self._error: Exception | None = None  # for the next `poll` to raise
        self._closed = threading.Event()
        self._process_lock = threading.RLock()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def status(self) -> EngineStatus:
        models = [self._model] if self._model else []
        ready = bool(self._dispatcher.url)
        return EngineStatus(
            standing=Standing(),
            device="remote",
            kernel_work=None,
            model=self._model,
            layers=None,
            loaded=models if ready else [],
            preparing=models if not ready and self._process else [],
            tokens=self._dispatcher.tokens,
        )

    def precision(self, model: Checkpoint) -> str:
        return self._options.identity

    def add(self, model: Checkpoint, requests: list[Request]) -> None:
        dispatcher = self._dispatcher
        rows = []
        for request in requests:
            try:
                check(request)
                rows.append(RemoteRow(model, request))
            except Refusal as refusal:
                dispatcher.outbox.put(Result(id=request.id, error=refusal.error))
        with dispatcher.lock:
            if not dispatcher.queue.rows:
                dispatcher.outage = None  # it may be hours old
            for row in rows:
                dispatcher.queue.add(row)
            if not self._options.command:
                self._model = model
        dispatcher.wake()

    def abort(self, ids: Iterable[int]) -> None:
        self._dispatcher.abort(ids)

    def poll(self, timeout: float) -> list[Result]:
        """Return finished rows. With rows in flight it waits longer than asked, to leave a local server the cores."""
        results: list[Result] = []
        dispatcher = self._dispatcher
        if timeout and dispatcher.in_flight:
            timeout = max(timeout, LOOK_SECONDS)
        with suppress(queue.Empty):
            while not self._error:
                item = dispatcher.outbox.get(timeout=timeout)
                if isinstance(item, Exception):
                    self._error = item
                    break
                results.append(item)
                if timeout and dispatcher.in_flight:
                    time.sleep(GATHER_SECONDS)
                timeout = 0
        if self._error and not results:
            error, self._error = self._error, None
            raise error
        return results

    def preload(self, model: Checkpoint) -> None:
        self._preloaded = self._preloaded or model

    def rest(self) -> None:
        self._stop_server()

    def take_recorded(self) -> list[Recorded]:
        return []

    def close(self) -> None:
        self._closed.set()
        self._dispatcher.close()
        self._stop_server()

    def _watch(self) -> None:
        dispatcher = self._dispatcher
        try:
            while not self._closed.wait(LOOK_SECONDS):
                with dispatcher.lock:
                    row = dispatcher.queue.first() or next(iter(dispatcher.queue.rows.values()), None)
                if self._options.command:
                    self._keep_server(row)
                if row and dispatcher.url and dispatcher.queue.holds(row):
                    self._check_on_server(dispatcher.url, row)
        except Exception as error:  # it must end the worker, and not leave its rows waiting for ever
            dispatcher.outbox.put(error)

    def _check_on_server(self, url: str, row: RemoteRow) -> None:
        dispatcher = self._dispatcher
        patience = self._options.down_seconds
        if dispatcher.in_flight and time.monotonic() - dispatcher.heard_at > patience / 6:
            # Long rows may take any time. A server that is only busy still answers this.
            with closing(Connection(url, self._options.key)) as connection:
                if connection.request("/models", None, patience / 6).status:
                    dispatcher.heard_at = time.monotonic()
            if time.monotonic() - dispatcher.heard_at > patience:
                self._give_up(row.model, "it does not answer", dispatcher.heard_at)
        elif (outage := dispatcher.outage) and not outage.is_overload:
            self._try_server(url, outage.row if dispatcher.queue.holds(outage.row) else row, outage)
        elif outage and not dispatcher.in_flight and time.monotonic() - outage.since > patience:
            # If it takes a small call, then the rows that it has kept turning away are more than it will ever take.
            takes_small = self._trial(url, row.model, row.request, patience).status == 200
            message = f"the engine always turns this row away: {outage.cause}."
            refusal = Refusal(message, code="rate_limit_exceeded")
            if not (takes_small and dispatcher.fail(lambda one: one.turned_away >= MAX_TURNED_AWAY, refusal)):
                self._give_up(row.model, outage.cause, outage.since)

    def _try_server(self, url: str, row: RemoteRow, outage: Outage) -> None:
        """Make a trial call during an outage. Rows wait meanwhile, so that none is blamed for a server that is down."""
        dispatcher = self._dispatcher
        answer = self._trial(url, row.model, row.request, self._options.down_seconds)
        cause = dispatcher.describe(answer)
        if answer.status in (*KEY_IS_WRONG, FORBIDDEN):
            dispatcher.drop(refused_key(cause, row.model))
        elif is_missing(answer.status) and row.route not in dispatcher.working_routes:
            self._do_without_route(url, row, cause)
        elif _answers(answer) and not is_missing(answer.status):
            with dispatcher.lock:
                if dispatcher.outage is outage:
                    dispatcher.outage = None
            dispatcher.wake()
        elif time.monotonic() - outage.since > self._options.down_seconds:
            self._give_up(row.model, cause, outage.since)
        else:
            if self._warned_of != outage.since:
                self._warned_of = outage.since
                name, seconds = self._options.identity, self._options.down_seconds
                log.warning("%s fails (%s); trying again for %.0f s", name, outage.cause, seconds)
            self._closed.wait(TRIAL_SECONDS)

    def _trial(self, url: str, model: Checkpoint, like: Request, timeout: float) -> HttpReply:
        with closing(Connection(url, self._options.key)) as connection:
            return self._dispatcher.send(connection, trial_call(model.name, like), timeout)

    def _do_without_route(self, url: str, row: RemoteRow, cause: str) -> None:
        """Fail the rows that need a missing route if the model answers chats, and otherwise give up the model."""
        path = path_of(row.request)
        chat = Request(Input(messages=[{"role": "user", "content": "Hi"}]))
        takes_chats = self._trial(url, row.model, chat, self._options.down_seconds).status == 200
        if takes_chats and path != path_of(chat):
            refusal = Refusal(f"the engine has no {path}: {cause}.", "url", "unsupported_parameter")
            self._dispatcher.fail(lambda one: one.route == row.route, refusal)
        else:
            problem = f"the engine has no such model or route ({cause})"
            self._dispatcher.drop(Unloadable(problem, row.model, "worker"))

    def _give_up(self, model: Checkpoint, cause: str, since: float) -> None:
        self._stop_server()
        failing = f"{self._options.identity} has been failing for {time.monotonic() - since:.0f} s ({cause})"
        self._dispatcher.drop(Unloadable(failing, model, "nothing"))

    def _keep_server(self, row: RemoteRow | None) -> None:
        """Have a server running for the most urgent row's model. The last model's rows in flight finish first."""
        dispatcher = self._dispatcher
        if self._process and (cause := self._process.why_ended()):
            log.warning("the engine has stopped: %s", cause)
            self._stop_server()
        model = row.model if row else self._preloaded
        self._preloaded = None
        serves_it = self._process and self._model and model and self._model.fingerprint == model.fingerprint
        if not model or serves_it or dispatcher.in_flight:
            return
        try:
            cause = self._start_server(model, row.request if row else Request(Input(["Hi"])))
        except OSError as error:
            cause = f"{error.strerror}: {error.filename}" if error.strerror else str(error)
        self._false_starts = self._false_starts + 1 if cause else 0
        if self._false_starts == MAX_FALSE_STARTS:
            self._false_starts = 0
            dispatcher.drop(Unloadable(f"the engine does not start: {cause}", model, "worker"))

    def _start_server(self, model: Checkpoint, like: Request) -> str | None:
        """Start a server and wait until it is ready. Return the reason if it never is."""
        dispatcher = self._dispatcher
        with self._process_lock:
            self._stop_server()
            if self._closed.is_set():
                return None
            self._model = model
            self._process = process = ServerProcess(self._options, model.name)
        log.info("starting %s for %s", self._options.identity, model.name)
        deadline = time.monotonic() + self._options.load_seconds
        while not _answers(self._trial(process.url, model, like, self._options.load_seconds)):
            cause = process.why_ended() or (time.monotonic() > deadline and "it is not ready in time")
            if self._closed.wait(LOOK_SECONDS) or cause:
                self._stop_server()
                return cause or None
        process.warn_if_exposed()
        with dispatcher.lock:
            dispatcher.url = process.url
            dispatcher.only_model = model
            dispatcher.outage = None
        dispatcher.wake()
        return None

    def _stop_server(self) -> None:
        with self._process_lock:
            if self._process:
                self._dispatcher.url = None
                self._process.stop()
                self._process = None
                self._model = None


def _answers(answer: HttpReply) -> bool:
    """Tell whether a server works. One that refuses a call does, and the rows will then meet that themselves."""
    return 200 <= answer.status < 500
