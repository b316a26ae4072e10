"""Offer another engine as a worker's own."""

import asyncio
import logging
import queue
import resource
import time
from collections.abc import Iterable
from contextlib import suppress

from ...engine.requests import Input, Request, Result
from ...engine.requests.tasks import Classify, Embed, Generate, GenerateOrPool, ScoreLabels, ScorePairs
from ...jobs.http_client import event_loop, wait_for
from ...models.checkpoints.files import Checkpoint
from ..engine_client import EngineClient, EngineStatus, Standing, Unloadable
from ..rank.messages import Recorded
from .connection import Connection, HttpReply
from .dispatch import Dispatcher
from .options import RemoteOptions
from .routes import Route, find_route
from .rows import RemoteRow
from .server_process import ServerProcess
from .servers.identifying import identify
from .servers.openai import Server
from .watching import Watch

LOOK_SECONDS = 0.25
MAX_FALSE_STARTS = 3
# For more results, once one has come. Each turn of the worker's loop has a cost of its own.
GATHER_SECONDS = 0.02
_HELLO = Request(Input(messages=[{"role": "user", "content": "Hi"}]))

log = logging.getLogger("batchline")


class RemoteEngine(EngineClient):
    """Own the dispatcher, any server that it has started, and the task that watches over both.

    The worker's thread only hands things to the event loop, where all of their state changes.
    """

    # A new task is left to other workers until a route knows it.
    tasks = frozenset({Generate, GenerateOrPool, ScoreLabels, Embed, Classify, ScorePairs})

    def __init__(self, options: RemoteOptions) -> None:
        self.options = options
        self._dispatcher = Dispatcher(options)
        self._watch = Watch(self._dispatcher, options, self._stop_server)
        self._model: Checkpoint | None = (
            None  # that the server was started for, or else that of the latest rows
        )
        self._process: ServerProcess | None = None
        self._connecting: Connection  # to that process
        self._started_as: Server | None = None  # what the command has turned out to start
        self._preloaded: Checkpoint | None = None
        self._unreachable: str | None = None  # why a server that is being met gives no answer
        self._error: Exception | None = None  # for the next `poll` to raise
        self._changing = asyncio.Lock()  # held while the server is started or stopped
        self._news = asyncio.Event()
        self._tasks: set[asyncio.Task[object]] = set()
        # Each request in flight is an open file, and many systems start a process with room for only 1,024.
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(allowed + options.max_concurrency, most), most))
        self._loop = event_loop()
        wait_for(self._open())

    @property
    def status(self) -> EngineStatus:
        models = [self._model] if self._model else []
        ready = bool(self._dispatcher.connection)
        return EngineStatus(
            standing=Standing(),
            device="remote",
            kernel_work=None,
            model=self._model,
            layers=None,
            loaded=models if ready else [],
            preparing=models if not ready and self._process else [],
            tokens=self._dispatcher.tokens,
            trouble=self._unreachable or self._watch.trouble,
        )

    def precision(self, model: Checkpoint) -> str:
        return self.options.identity

    def meet(self, model: Checkpoint, insists: bool) -> Route | None:
        """Ask the server about a model, and wait. Raises Unloadable. Any thread may call it.

        With a command it returns None, unless it `insists` and the command is not known to start a token server.
        """
        return wait_for(self._meet_for_job(model, insists))

    def add(self, model: Checkpoint, requests: list[Request]) -> None:
        if not self.options.command:
            self._model = model
        self._loop.call_soon_threadsafe(
            self._dispatcher.add, [RemoteRow(model, request) for request in requests]
        )
        self._loop.call_soon_threadsafe(self._news.set)

    def abort(self, ids: Iterable[int]) -> None:
        self._loop.call_soon_threadsafe(self._dispatcher.abort, list(ids))

    def poll(self, timeout: float) -> list[Result]:
        """Return finished rows. With rows in flight it waits longer than asked, to leave a local server the cores."""
        results: list[Result] = []
        dispatcher = self._dispatcher
        if timeout >= GATHER_SECONDS and dispatcher.flights:
            timeout = max(timeout, LOOK_SECONDS)
        with suppress(queue.Empty):
            while not self._error:
                item = dispatcher.outbox.get(timeout=timeout)
                if isinstance(item, Exception):
                    self._error = item
                    break
                results.append(item)
                if timeout and dispatcher.flights:
                    time.sleep(GATHER_SECONDS)
                timeout = 0
        if self._error and not results:
            error, self._error = self._error, None
            raise error
        return results

    def preload(self, model: Checkpoint) -> None:
        self._preloaded = self._preloaded or model

    def rest(self) -> None:
        wait_for(self._stop_server())

    def take_recorded(self) -> list[Recorded]:
        return []

    def close(self) -> None:
        wait_for(self._close())

    async def _open(self) -> None:
        if self.options.url:
            self._dispatcher.connection = Connection(self.options.url, self.options)
        self._tasks.add(asyncio.create_task(self._keep_watch()))

    async def _close(self) -> None:
        self._watch.close()
        self._dispatcher.abort(list(self._dispatcher.queue.rows))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stop_server()
        if connection := self._dispatcher.connection:
            await connection.close()

    async def _keep_watch(self) -> None:
        dispatcher = self._dispatcher
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS):
                    await self._news.wait()
            self._news.clear()
            try:
                await self._look()
            except Unloadable as error:
                dispatcher.drop(error)
            except Exception as error:  # it must end the worker, and not leave its rows waiting for ever
                dispatcher.outbox.put(error)
                return
            dispatcher.start_calls()

    async def _look(self) -> None:
        """See that the most urgent row has a server, and a route to it, and that the server still works."""
        dispatcher = self._dispatcher
        first = dispatcher.queue.first()
        row = first.row if first else next(iter(dispatcher.queue.rows.values()), None)
        model, self._preloaded = row.model if row else self._preloaded, None
        if self._process and (cause := self._process.why_ended()):
            log.warning("the engine has stopped: %s", cause)
            await self._stop_server()
        if not model:
            return
        if model.name not in dispatcher.routes and not (self.options.command and dispatcher.flights):
            await self._meet(model)  # the last model's rows in flight finish first
        route = dispatcher.routes.get(model.name)
        if not route and dispatcher.flights:
            row = next(iter(dispatcher.flights)).owner.row
            route = dispatcher.routes.get(row.model.name)
        if row and route and (connection := dispatcher.connection):
            since = time.monotonic()
            while not route.is_ready_for(row.request):
                if not await route.ask_what_it_does(connection, row.request, self.options.down_seconds):
                    await self._bear_with(model, "it does not answer", since)
            await self._watch.look(connection, route, row)

    async def _meet_for_job(self, model: Checkpoint, insists: bool) -> Route | None:
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            if not self.options.command or (insists and not self._started_as):
                return await self._meet(model)
            if insists and self._started_as and not self._started_as.takes_tokens:
                return Route(self._started_as, model.name)
            return None
        finally:
            self._tasks.discard(task)

    async def _meet(self, model: Checkpoint) -> Route:
        """Have a server that holds a model, and find its route. Raises Unloadable."""
        options, dispatcher = self.options, self._dispatcher
        async with self._changing:
            known = dispatcher.routes.get(model.name)
            if options.command and known:
                return known
            connection, server = await (self._start(model) if options.command else self._reach(model))
            if known and known.server == server and not known.why_text:
                return known
            route = await find_route(
                connection, server, model.name, options.trust_remote_code, options.down_seconds
            )
            dispatcher.connection, dispatcher.routes[model.name] = connection, route
            return route

    async def _reach(self, model: Checkpoint) -> tuple[Connection, Server]:
        """Wait until the server at the URL says what it is. Raises Unloadable if it lacks the model, or stays down."""
        connection, since = self._dispatcher.connection, time.monotonic()
        assert connection
        try:
            while isinstance(
                server := await self._identify(connection, model, self.options.down_seconds), HttpReply
            ):
                self._unreachable = f"the engine fails ({connection.describe(server)})"
                await self._bear_with(model, connection.describe(server), since)
        finally:
            self._unreachable = None
        if problem := server.why_not_held(model.name):
            self._dispatcher.routes.pop(model.name, None)
            raise Unloadable(problem, model, "worker")
        return connection, server

    async def _bear_with(self, model: Checkpoint, cause: str, since: float) -> None:
        if time.monotonic() - since > self.options.down_seconds:
            raise self._watch.failing(model, cause, since)
        await self._watch.wait_out(cause, since)

    async def _identify(
        self, connection: Connection, model: Checkpoint, seconds: float
    ) -> Server | HttpReply:
        """Return what a server is, or its failure. One that fails only to list its models is of no known kind."""
        server = await identify(connection, seconds)
        if isinstance(server, HttpReply) and server.status:
            trial = await connection.send(Route(Server(), model.name).trial(_HELLO), seconds)
            if trial.shows_life and (
                server.status != 503 or not isinstance(await identify(connection, seconds), Server)
            ):
                return Server()
        return server

    async def _start(self, model: Checkpoint) -> tuple[Connection, Server]:
        """Start a server for a model, and wait until it is ready. Raises Unloadable if it never is."""
        cause = None
        for _ in range(MAX_FALSE_STARTS):
            await self._end_process()
            self._model = model
            try:
                self._process = process = ServerProcess(self.options, model.name)
            except OSError as error:
                cause = f"{error.strerror}: {error.filename}" if error.strerror else str(error)
                continue
            log.info("starting %s for %s", self.options.identity, model.name)
            self._connecting = connection = Connection(process.url, self.options)
            deadline = time.monotonic() + self.options.load_seconds
            while not (cause := process.why_ended()) and time.monotonic() < deadline:
                server = await self._identify(connection, model, self.options.load_seconds)
                if isinstance(server, Server):
                    process.note_ready()
                    self._started_as, self._dispatcher.outage = server, None
                    return connection, server.started_for(model.name)
                await asyncio.sleep(LOOK_SECONDS)
        await self._end_process()
        raise Unloadable(f"the engine does not start: {cause or 'it is not ready in time'}", model, "worker")

    async def _stop_server(self) -> None:
        async with self._changing:
            await self._end_process()

    async def _end_process(self) -> None:
        if process := self._process:
            self._dispatcher.connection = None
            self._dispatcher.routes.clear()
            await self._connecting.close()
            await asyncio.to_thread(process.stop)
            self._process = self._model = None
