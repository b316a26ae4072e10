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
from .options import RemoteOptions
from .routes import Route, find_route, tokenizer_folder
from .sending.dispatch import Dispatcher, refused_key
from .sending.rows import RemoteRow
from .sending.verdicts import KEY_IS_WRONG
from .sending.watching import Watch
from .server_process import ServerProcess
from .servers.identifying import identify
from .servers.openai import Server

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
        self._watch = Watch(self._dispatcher, options)
        # The model that the server was started for, or else that of the latest rows.
        self._model: Checkpoint | None = None
        self._known: dict[str, Route] = {}  # by model, as the server at the URL last described itself
        self._process: ServerProcess | None = None
        self._connecting: Connection  # to that process
        self._started_as: Server | None = None  # what the command has turned out to start
        self._preloaded: Checkpoint | None = None
        self._unreachable: str | None = None  # why a server that is being met gives no answer
        self._error: Exception | None = None  # for the next `poll` to raise
        # Held while a server is started or stopped, or a route to it is found.
        self._changing = asyncio.Lock()
        self._is_closed = False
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
            devices=len(self.options.cards.split(",")) if self.options.cards else 1,
            trouble=self._unreachable or self._watch.trouble,
        )

    def precision(self, model: Checkpoint) -> str:
        return self.options.identity

    def meet(self, model: Checkpoint, insists: bool) -> Route | None:
        """Ask the server about a model, and wait. Raises Unloadable. Any thread may call it.

        A command starts a server for this only if it `insists`, and whether the model would give labels their
        probabilities cannot be told otherwise. With None, it is expected to.
        """
        return wait_for(self._meet_for_job(model, insists))

    def add(self, model: Checkpoint, requests: list[Request]) -> None:
        if not self.options.command:
            self._model = model
        self._loop.call_soon_threadsafe(
            self._dispatcher.add, [RemoteRow(model, request) for request in requests]
        )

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
        self._is_closed = True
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
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_SECONDS):
                        await dispatcher.news.wait()
                dispatcher.news.clear()
                try:
                    await self._look()
                except Unloadable as error:
                    await self._give_up(error)
                dispatcher.start_calls()
        except Exception as error:  # it must end the worker, and not leave its rows waiting for ever
            dispatcher.outbox.put(error)

    async def _give_up(self, error: Unloadable) -> None:
        """Give a model's rows back, and stop any server of ours that has failed them."""
        async with self._changing:
            if self._process and self._model and self._model.name == error.model.name:
                error = Unloadable(self._process.note_failure(str(error)), error.model, error.blames)
                self._dispatcher.drop(error)
                await self._end_process()
            else:
                self._dispatcher.drop(error)

    async def _look(self) -> None:
        """See that the most urgent row has a server, and a route to it, and that the server still works."""
        dispatcher = self._dispatcher
        if self._process:
            async with self._changing:  # a server that is being started for a new job may yet be tried again
                if self._process and (cause := self._process.why_ended()):
                    log.warning("the engine has stopped: %s", cause)
                    await self._end_process()
        first = dispatcher.queue.first()
        row = first.row if first else next(iter(dispatcher.queue.rows.values()), None)
        preloaded, self._preloaded = self._preloaded, None
        if not (model := row.model if row else None if self._process else preloaded):
            return
        if model.name not in dispatcher.routes:
            if not self.options.command:
                await self._reach(model, is_new_job=False)
            elif dispatcher.flights:  # the last model's calls finish first
                row = next(iter(dispatcher.flights)).owner.row
            else:
                async with self._changing:
                    await self._start(model)
        if row and (route := dispatcher.routes.get(row.model.name)) and (connection := dispatcher.connection):
            since = time.monotonic()
            while not route.is_ready_for(row.request):
                if failure := await route.ask_what_it_does(
                    connection, row.request, self.options.down_seconds
                ):
                    await self._watch.bear_with(row.model, connection.describe(failure), since)
            await self._watch.look(connection, route, row)

    async def _meet_for_job(self, model: Checkpoint, insists: bool) -> Route | None:
        if self._is_closed:
            raise Unloadable("the worker is stopping", model, "nothing")
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            if not self.options.command:
                return await self._reach(model, is_new_job=True)
            return await self._foresee(model) if insists else None
        finally:
            self._tasks.discard(task)

    async def _foresee(self, model: Checkpoint) -> Route | None:
        """Tell what the command would start for a model. If only a start can show that, wait until no row is left."""
        folder = await asyncio.to_thread(tokenizer_folder, model.name, self.options.trust_remote_code)
        while True:
            async with self._changing:
                if route := self._dispatcher.routes.get(model.name):
                    return route
                if self._started_as and not self._started_as.takes_tokens:
                    return Route(self._started_as, model.name)
                if self._started_as and folder:
                    return None
                if not self._dispatcher.queue.rows:
                    return await self._start(model)
            await asyncio.sleep(LOOK_SECONDS)

    async def _reach(self, model: Checkpoint, is_new_job: bool) -> Route:
        """Find a model's route on the server at the URL. Raises Unloadable if that lacks the model, or stays down."""
        dispatcher, connection = self._dispatcher, self._dispatcher.connection
        assert connection
        try:
            server = await self._await_listing(connection, model)
            if problem := server.why_not_held(model.name):
                raise Unloadable(problem, model, "worker")
        except Unloadable:
            dispatcher.routes.pop(model.name, None)
            self._known.pop(model.name, None)
            raise
        async with self._changing:
            route = self._known.get(model.name)
            # A tokenizer that could not be had is looked for again, for each job.
            if not route or route.server != server or (is_new_job and not route.by_tokens):
                route = self._known[model.name] = await self._find_route(connection, server, model)
        dispatcher.take_route(model.name, route)
        return route

    async def _await_listing(self, connection: Connection, model: Checkpoint) -> Server:
        """Wait until the server says what it is. While it restarts, a proxy's answer must not pass for another kind."""
        known, since = self._known.get(model.name), time.monotonic()
        try:
            while True:
                server = await self._identify(connection, model, self.options.down_seconds)
                if isinstance(server, Server) and (server.cards or not (known and known.server.lists_all)):
                    return server
                cause = connection.describe(server) if isinstance(server, HttpReply) else "it lists no models"
                self._unreachable = f"the engine fails ({cause})"
                await self._watch.bear_with(model, cause, since)
        finally:
            self._unreachable = None

    async def _identify(
        self, connection: Connection, model: Checkpoint, seconds: float
    ) -> Server | HttpReply:
        """Return what a server is, or its failure. One that fails only to list its models is of no known kind."""
        server = await identify(connection, seconds)
        if isinstance(server, Server) or not server.status:
            return server
        trial = await connection.send(Route(Server(), model.name).trial(_HELLO), seconds)
        if trial.status in KEY_IS_WRONG:
            raise refused_key(connection.describe(trial), model)
        if not trial.shows_life or trial.status == 429:
            return server
        again = await identify(connection, seconds)  # it may have become ready in between
        return again if isinstance(again, Server) else Server()

    async def _find_route(self, connection: Connection, server: Server, model: Checkpoint) -> Route:
        options = self.options
        return await find_route(
            connection, server, model.name, options.trust_remote_code, options.down_seconds
        )

    async def _start(self, model: Checkpoint) -> Route:
        """Have a server of ours that holds a model, and find its route. Raises Unloadable. Hold `_changing`."""
        dispatcher = self._dispatcher
        if route := dispatcher.routes.get(model.name):
            return route
        self._refuse_unless_held(model)
        try:
            server = self._started_as = await self._start_process(model)
            self._refuse_unless_held(model)
        except Unloadable:
            await self._end_process()
            raise
        route = await self._find_route(self._connecting, server.started_for(model.name), model)
        dispatcher.connection, dispatcher.outage = self._connecting, None
        dispatcher.take_route(model.name, route)
        return route

    def _refuse_unless_held(self, model: Checkpoint) -> None:
        """Raise Unloadable if the command is known to start a server for another model, whatever the job's is."""
        is_fixed = not self.options.takes_any_model
        if is_fixed and self._started_as and (problem := self._started_as.why_not_held(model.name)):
            raise Unloadable(f"{problem}, since --engine-command has no {{model}}", model, "worker")

    async def _start_process(self, model: Checkpoint) -> Server:
        """Run the command until its server is ready, and return what that is. Raises Unloadable if it never is."""
        cause, seconds = None, self.options.load_seconds
        for _ in range(MAX_FALSE_STARTS):
            await self._end_process()
            try:
                self._process = process = ServerProcess(self.options, model.name)
            except OSError as error:
                cause = f"{error.strerror}: {error.filename}" if error.strerror else str(error)
                continue
            log.info("starting %s for %s", self.options.identity, model.name)
            self._model = model
            self._connecting = Connection(process.url, self.options)
            deadline = time.monotonic() + seconds
            while not (cause := process.why_ended()) and time.monotonic() < deadline:
                if isinstance(server := await self._identify(self._connecting, model, seconds), Server):
                    process.note_ready()
                    return server
                await asyncio.sleep(LOOK_SECONDS)
            cause = cause or process.note_failure(f"it is not ready after {seconds:.0f} s")
        raise Unloadable(f"the engine does not start: {cause}", model, "worker")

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
