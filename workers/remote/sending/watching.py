"""Watch over a server while it has rows, and tell a fault of its own from a fault of one row."""

import asyncio
import logging
import time

from ....engine.requests import Input, Refusal, Request
from ....models.checkpoints.files import Checkpoint
from ...engine_client import Unloadable
from ..connection import Connection
from ..options import RemoteOptions
from ..routes import Route
from .dispatch import Dispatcher, Outage, refused_key, turned_away
from .rows import RemoteRow
from .verdicts import FORBIDDEN, KEY_IS_WRONG, MAX_TURNED_AWAY, is_missing

TRIAL_SECONDS = 1.0  # between trial calls to a server that fails them
_CHAT = Request(Input(messages=[{"role": "user", "content": "Hi"}]))

log = logging.getLogger("batchline")


class Watch:
    """Own the trial calls to a server, on the event loop.

    A server that fails is tried again for `down_seconds`. After that its rows are given back, and none of them fails.
    """

    def __init__(self, dispatcher: Dispatcher, options: RemoteOptions) -> None:
        self._dispatcher = dispatcher
        self._options = options
        self._a_while = options.down_seconds / 6  # after which a wait is looked into
        self._warned_of: float | None = None  # the start of the last outage that was logged
        self._probe: asyncio.Task[None] | None = None

    @property
    def trouble(self) -> str | None:
        """Say what the rows are waiting for, if that has been long. Any thread may read it."""
        dispatcher, now = self._dispatcher, time.monotonic()
        long_ago = now - self._a_while
        if (outage := dispatcher.outage) and dispatcher.queue.rows:
            is_news = outage.since < long_ago or not outage.is_overload
            return f"the engine fails ({outage.cause})" if is_news else None
        if not (flights := list(dispatcher.flights)):
            return None
        if began := [one.began for one in flights if (one.overtaken_at or now) < long_ago]:
            count = "a call" if len(began) == 1 else f"{len(began)} calls"
            return f"it has waited {now - began[0]:.0f} s for {count}, while the engine answers later ones"
        if dispatcher.heard_at < long_ago - self._a_while:
            return "the engine does not answer"
        silence = now - max(dispatcher.worked_at, flights[0].began)
        is_long = silence > self._options.down_seconds
        return f"the engine is up, and has finished no call for {silence:.0f} s" if is_long else None

    async def look(self, connection: Connection, route: Route, row: RemoteRow) -> None:
        """Check on a server once, given the row that is most urgent. Raises Unloadable to give up on its model."""
        dispatcher, patience = self._dispatcher, self._options.down_seconds
        self._hang_up_on_overdue(connection, route, row)
        if dispatcher.flights and time.monotonic() - dispatcher.heard_at > self._a_while:
            # Long rows may take any time. A server that is only busy still answers this.
            if (await connection.request("/models", None, self._a_while)).status:
                dispatcher.heard_at = time.monotonic()
            if time.monotonic() - dispatcher.heard_at > patience:
                raise self._failing(row.model, "it does not answer", dispatcher.heard_at)
        elif (outage := dispatcher.outage) and not outage.is_overload:
            await self._try_server(connection, outage.met_by.row if outage.met_by.is_wanted else row, outage)
        elif outage and not dispatcher.flights and time.monotonic() - outage.since > patience:
            # If it takes a small call, then the rows that it has kept turning away are more than it will ever take.
            if (await connection.send(route.trial(row.request), patience)).status != 200:
                raise self._failing(row.model, outage.cause, outage.since)
            refusal = turned_away(outage.cause, outage.is_rate_limit)
            dispatcher.fail(lambda one: one.turned_away >= MAX_TURNED_AWAY, refusal)

    async def bear_with(self, model: Checkpoint, cause: str, since: float) -> None:
        """Pause before the next trial of a server that fails, and say so once. Raises Unloadable after too long."""
        identity, patience = self._options.identity, self._options.down_seconds
        if time.monotonic() - since > patience:
            raise self._failing(model, cause, since)
        if self._warned_of != since:
            self._warned_of = since
            log.warning("%s fails (%s); trying again for %.0f s", identity, cause, patience)
        await asyncio.sleep(min(TRIAL_SECONDS, self._a_while))

    def close(self) -> None:
        if self._probe:
            self._probe.cancel()

    def _failing(self, model: Checkpoint, cause: str, since: float) -> Unloadable:
        failing = f"{self._options.identity} has been failing for {time.monotonic() - since:.0f} s ({cause})"
        return Unloadable(failing, model, "nothing")

    def _hang_up_on_overdue(self, connection: Connection, route: Route, row: RemoteRow) -> None:
        """End the calls that have taken too long since the server answered a later one. Till then, they may wait."""
        dispatcher, now = self._dispatcher, time.monotonic()
        patience = dispatcher.patience
        for flight in list(dispatcher.flights):
            # Calls that leave together reach the server's queue in any order.
            if not flight.overtaken_at and flight.began + self._a_while < patience.latest_answered:
                flight.overtaken_at = now
            if flight.overtaken_at:
                seconds = patience.seconds_for(flight.call.prompt_tokens, flight.call.output_tokens)
                if now - flight.overtaken_at > seconds and flight.owner.is_wanted:
                    dispatcher.hang_up(flight, seconds)
                continue
            if now - (since := max(flight.began, dispatcher.worked_at)) > self._options.load_seconds:
                raise self._failing(flight.owner.row.model, "it is up, and finishes no call", since)
            if now - flight.began > self._a_while and (not self._probe or self._probe.done()):
                # A job's last calls have none behind them.
                self._probe = asyncio.create_task(self._overtake(connection, route, row))
            return

    async def _overtake(self, connection: Connection, route: Route, row: RemoteRow) -> None:
        began = time.monotonic()
        if (await connection.send(route.trial(row.request), self._options.load_seconds)).status == 200:
            self._dispatcher.patience.answered(began, time.monotonic() - began, 0, 1)
            self._dispatcher.worked_at = time.monotonic()
        await asyncio.sleep(self._a_while)

    async def _try_server(self, connection: Connection, row: RemoteRow, outage: Outage) -> None:
        """Make a trial call during an outage. Rows wait meanwhile, so that none is blamed for a server that is down."""
        dispatcher = self._dispatcher
        if not (route := dispatcher.routes.get(row.model.name)):
            dispatcher.outage = None  # the next call will show whether it still lasts
            return
        trial = route.trial(row.request)
        reply = await connection.send(trial, self._options.down_seconds)
        cause = connection.describe(reply)
        if reply.status in (*KEY_IS_WRONG, FORBIDDEN):
            raise refused_key(cause, row.model)
        if reply.shows_life:
            dispatcher.doubt_routes()
        if is_missing(reply.status) and (row.model.name, trial.path) not in dispatcher.working_routes:
            await self._do_without_route(connection, route, row, cause)
        elif is_missing(reply.status) or not reply.shows_life:
            await self.bear_with(row.model, cause, outage.since)
        elif dispatcher.outage is outage:
            dispatcher.outage = None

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
            raise Unloadable(f"the engine has no such model or route ({cause})", row.model, "worker")
