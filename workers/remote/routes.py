"""Decide how each row of one model goes to its server: as token ids where that can be done, and else as text."""

import asyncio
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...engine.requests import Request, Result, adopt_pooling
from ...engine.requests.tasks import Classify, Embed, Generate, GenerateOrPool
from ...models.checkpoints.files import find_description
from ...models.errors import ModelError
from . import by_text
from .calls import Call, Exchange
from .connection import Connection, HttpReply
from .sending.verdicts import PASSING
from .servers.openai import Server
from .servers.sglang import SGLang
from .tokens.drawing import TokenServer

if TYPE_CHECKING:
    from .tokens.exchanges import ByTokens

log = logging.getLogger("batchline")


@dataclass
class Route:
    """Hold one model on one server, and what is known of it."""

    server: Server
    model: str  # as the server names it
    by_tokens: "ByTokens | None" = None  # if the server takes token ids, and the model's tokenizer is at hand
    why_text: str | None = None  # if it is not, though the server takes them
    # What it does with a bare template, once the server has been asked.
    does: type[Generate | Embed | Classify] | None = None

    def why_no_probabilities(self) -> str | None:
        if self.by_tokens:
            return None
        return (
            self.why_text or "its server does not give the logprobs of chosen tokens, as vLLM and SGLang do"
        )

    def is_ready_for(self, request: Request) -> bool:
        """Tell whether enough is known of the model to write a request's calls. If not, call `ask_what_it_does`."""
        return bool(self.does or self.by_tokens) or type(request.task) is not GenerateOrPool

    async def ask_what_it_does(
        self, connection: Connection, like: Request, seconds: float
    ) -> HttpReply | None:
        """Find out whether the model generates, embeds or classifies. Returns any failure that leaves this open."""
        failure = None
        for task in self.server.tasks_in_order:
            trial = self.trial(replace(like, task=task()))
            reply = await connection.send(trial, seconds)
            if reply.status == 200 and trial.read(reply.body):
                self.does = task
                return None
            if reply.status in PASSING:  # and a model that generates may well embed too
                return reply
            if task is Generate and not reply.shows_life:
                failure = reply
        if not failure:
            self.does = Generate  # the rows will meet the same refusal, and say what it is
        return failure

    def exchange(self, request: Request) -> Exchange[Result]:
        if self.by_tokens and self.by_tokens.takes(request):
            return (yield from self.by_tokens.exchange(request))
        if isinstance(request.task, GenerateOrPool) and self.does in (Embed, Classify):
            # Nothing showed that the model holds no chats, so a template's text was made the user's turn.
            if len(messages := request.input.messages or ()) == 1:
                request.input = replace(request.input, prompts=[messages[0]["content"]], messages=None)
            adopt_pooling(request, request.task, self.model, embeds=self.does is Embed)
        return (yield from by_text.exchange(self.server, self.model, request))

    def trial(self, like: Request) -> Call:
        """Make the smallest call of the same kind as a request's. A server that fails even this is down."""
        if self.by_tokens and self.by_tokens.takes(like):
            return self.by_tokens.trial(like)
        if isinstance(like.task, GenerateOrPool) and self.does:
            like = replace(like, task=self.does())
        return by_text.trial_call(self.server, self.model, like)


async def find_route(
    connection: Connection, server: Server, name: str, trusted: bool, seconds: float
) -> Route:
    """Work out how a model's rows go to a server that holds it."""
    card = server.card_of(name)
    route = Route(server, card.id if card else name)
    if not isinstance(server, TokenServer) or not card:
        return route
    try:
        folder = await asyncio.to_thread(
            _find_tokenizer, await server.sources(connection, card, seconds), trusted
        )
        by_tokens = await asyncio.to_thread(_open, server, card.id, name, folder, trusted)
        if not await server.tokenises_alike(connection, card, by_tokens.encode, seconds):
            raise ModelError("the server's tokenizer is another")
        route.by_tokens = by_tokens
    except ModelError as error:
        route.why_text = f"the worker has no tokenizer for {name} ({error})"
        log.warning(
            "%s, so its rows go as text, and the server's own template and parsers apply", route.why_text
        )
    return route


def tokenizer_folder(name: str, trusted: bool) -> Path | None:
    """Find the files that a server would take a model's tokenizer from, if it were started on that name."""
    with suppress(ModelError):
        return _find_tokenizer([name], trusted)
    return None


def _find_tokenizer(sources: list[str], trusted: bool) -> Path:
    """Find the first of a model's possible names that is a folder here, or a model on the hub."""
    *earlier, last = (os.path.abspath(one) if os.path.isdir(one) else one for one in sources)
    for source in earlier:
        with suppress(ModelError):
            return find_description(source, None, trusted)
    return find_description(last, None, trusted)


def _open(server: TokenServer, model: str, name: str, folder: Path, trusted: bool) -> "ByTokens":
    # These import torch, as only such a server's worker need.
    from .tokens.exchanges import ByTokens
    from .tokens.raw_outputs import ByRawOutputs

    return (ByRawOutputs if isinstance(server, SGLang) else ByTokens)(server, model, name, folder, trusted)
