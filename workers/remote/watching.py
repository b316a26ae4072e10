"""Watch over a server while it has rows, and tell a fault of its own from a fault of one row."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from ...engine.requests import Input, Refusal, Request
from ...models.checkpoints.files import Checkpoint
from ..engine_client import Unloadable
from .connection import Connection, HttpReply
from .dispatch import Dispatcher, Outage, refused_key
from .options import RemoteOptions
from .routes import Route
from .rows import RemoteRow
from .servers.identifying import identify
from .verdicts import FORBIDDEN, KEY_IS_WRONG, is_missing

TRIAL_SECONDS = 1.0  # between trial calls to a server that fails them
MAX_TURNED_AWAY = 4
_CHAT = Request(Input(messages=[{"role": "user", "content": "Hi"}]))

log = logging.getLogger("batchline")


class Watch:
    """Own the trial calls to a server, on the event loop.

    A server that fails is tried again for `down_seconds`. After that its rows are given back, and none of them fails.
    """

    def __init__(
        self, dispatcher: Dispatcher, options: RemoteOptions, stop_server: Callable[[], Awaitable[None]]
    ) -> None:
        self._dispatcher = dispatcher
        self._options = options
        self._stop_server = stop_server
        self._warned_of: float | None = None  # the start of the last outage that was logged
        self._probe: asyncio.Task[None] | None = None

    @property
    def trouble(self) -> str | None:
        """Say what the rows are waiting for, if that has been long. Any thread may read it."""
        long_ago = time.monotonic() - self._options.down_seconds / 6
        if (outage := self._dispatcher.outage) and self._dispatcher.queue.rows:
            return (
                f"the engine answers {outage.cause}"
                if outage.since < long_ago or not outage.is_overload
                else None
            )
        began = [
            one.began for one in list(self._dispatcher.flights) if (one.overtaken_at or long_ago) < long_ago
        ]
        if began:
            count = "a call" if len(began) == 1 else f"{len(began)} calls"
            return f"it has waited {time.monotonic() - began[0]:.0f} s for {count}, while the engine answers later ones"
        return (
            "the engine does not answer"
            if self._dispatcher.flights and self._dispatcher.heard_at < long_ago
            else None
        )

    async def look(self, connection: Connection, route: Route, row: RemoteRow) -> None:
        """Check on a server once, given the row that is most urgent."""
        dispatcher, patience = self._dispatcher, self._options.down_seconds
        self._hang_up_on_overdue(connection, route, row)
        if dispatcher.flights and time.monotonic() - dispatcher.heard_at > patience / 6:
            # Long rows may take any time. A server that is only busy still answers this.
            if (await connection.request("/models", None, patience / 6)).status:
                dispatcher.heard_at = time.monotonic()
            if time.monotonic() - dispatcher.heard_at > patience:
                await self.give_up(row.model, "it does not answer", dispatcher.heard_at)
        elif (outage := dispatcher.outage) and not outage.is_overload:
            await self._try_server(connection, outage.met_by.row if outage.met_by.is_wanted else row, outage)
        elif outage and not dispatcher.flights and time.monotonic() - outage.since > patience:
            # If it takes a small call, then the rows that it has kept turning away are more than it will ever take.
            takes_small = (await connection.send(route.trial(row.request), patience)).status == 200
            code = "rate_limit_exceeded" if outage.is_rate_limit else "server_error"
            refusal = Refusal(f"the engine always turns this row away: {outage.cause}.", code=code)
            if not takes_small:
                await self.give_up(row.model, outage.cause, outage.since)
            elif not dispatcher.fail(lambda one: one.turned_away >= MAX_TURNED_AWAY, refusal):
                dispatcher.outage = None

    async def give_up(self, model: Checkpoint, cause: str, since: float) -> None:
        await self._stop_server()
        self._dispatcher.drop(self.failing(model, cause, since))

    def failing(self, model: Checkpoint, cause: str, since: float) -> Unloadable:
        failing = f"{self._options.identity} has been failing for {time.monotonic() - since:.0f} s ({cause})"
        return Unloadable(failing, model, "nothing")

    async def wait_out(self, cause: str, since: float) -> None:
        """Pause before the next trial of a server that fails, and say so once."""
        if self._warned_of != since:
            self._warned_of = since
            log.warning(
                "%s fails (%s); trying again for %.0f s",
                self._options.identity,
                cause,
                self._options.down_seconds,
            )
        await asyncio.sleep(TRIAL_SECONDS)

    def close(self) -> None:
        if self._probe:
            self._probe.cancel()

    def _hang_up_on_overdue(self, connection: Connection, route: Route, row: RemoteRow) -> None:
        """End the calls that have taken too long since the server answered a later one. Till then, they may wait."""
        dispatcher, now = self._dispatcher, time.monotonic()
        patience = dispatcher.patience
        for flight in list(dispatcher.flights):
            if flight.began < patience.latest_answered:
                flight.overtaken_at = flight.overtaken_at or now
            seconds = patience.seconds_for(flight.call.output_tokens)
            is_overdue = (
                now - (flight.overtaken_at or now) > seconds
                or now - flight.began > self._options.load_seconds
            )
            if is_overdue and flight.owner.is_wanted:
                dispatcher.hang_up(flight, seconds)
            elif not flight.overtaken_at and now - flight.began > self._options.down_seconds / 6:
                if not self._probe or self._probe.done():  # a job's last calls have none behind them
                    self._probe = asyncio.create_task(self._overtake(connection, route, row))
                return

    async def _overtake(self, connection: Connection, route: Route, row: RemoteRow) -> None:
        began = time.monotonic()
        if (await connection.send(route.trial(row.request), self._options.load_seconds)).status == 200:
            self._dispatcher.patience.answered(began, time.monotonic() - began, 1)
        await asyncio.sleep(self._options.down_seconds / 6)

    async def _try_server(self, connection: Connection, row: RemoteRow, outage: Outage) -> None:
        """Make a trial call during an outage. Rows wait meanwhile, so that none is blamed for a server that is down."""
        dispatcher = self._dispatcher
        if not (route := dispatcher.routes.get(row.model.name)):
            return
        trial = route.trial(row.request)
        reply = await connection.send(trial, self._options.down_seconds)
        cause = connection.describe(reply)
        if reply.status in (*KEY_IS_WRONG, FORBIDDEN):
            dispatcher.drop(refused_key(cause, row.model))
        elif is_missing(reply.status) and (row.model.name, trial.path) not in dispatcher.working_routes:
            await self._do_without_route(connection, route, row, cause)
        elif reply.shows_life and not is_missing(reply.status):
            await self._resume(connection, row.model, outage)
        elif time.monotonic() - outage.since > self._options.down_seconds:
            await self.give_up(row.model, cause, outage.since)
        else:
            await self.wait_out(outage.cause, outage.since)

    async def _resume(self, connection: Connection, model: Checkpoint, outage: Outage) -> None:
        """End an outage, unless the server has come back with another model."""
        server = None if self._options.command else await identify(connection, self._options.down_seconds)
        if not isinstance(server, HttpReply) and server and (problem := server.why_not_held(model.name)):
            self._dispatcher.drop(Unloadable(problem, model, "worker"))
        elif self._dispatcher.outage is outage:
            self._dispatcher.outage = None

    async def _do_without_route(
        self, connection: Connection, route: Route, row: RemoteRow, cause: str
    ) -> None:
        """Fail the rows that need a missing route if the model answers chats, and otherwise give up the model."""
        path, chat = route.trial(row.request).path, route.trial(_CHAT)
        takes_chats = (await connection.send(chat, self._options.down_seconds)).status == 200
        if takes_chats and path != chat.path:
            message = f"the engine has no {path.removeprefix('/..')}: {cause}."
            refusal = Refusal(message, "url", "unsupported_parameter")
            self._dispatcher.fail(lambda one: one.route == (row.model.name, path), refusal)
        else:
            problem = f"the engine has no such model or route ({cause})"
            self._dispatcher.drop(Unloadable(problem, row.model, "worker"))
