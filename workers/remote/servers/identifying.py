"""Tell servers apart by what they say of themselves, in their lists of models."""

from contextlib import suppress

from pydantic import BaseModel

from ..connection import Connection, HttpReply
from ..sending.verdicts import KEY_IS_WRONG, is_missing
from .llama_cpp import LlamaCpp
from .openai import ModelCard, Server
from .sglang import SGLang
from .vllm import Vllm

# By the `owned_by` of their models.
KINDS: dict[str | None, type[Server]] = {"vllm": Vllm, "sglang": SGLang, "llamacpp": LlamaCpp}


class _Models(BaseModel):
    """Read a server's list of models."""

    data: tuple[ModelCard, ...]


class _Properties(BaseModel):
    """Read what a server of one model says of itself."""

    model_path: str


async def identify(connection: Connection, seconds: float) -> Server | HttpReply:
    """Return what a server is, or else its failure. One that works and lists nothing is of no known kind."""
    reply = await connection.request("/models", None, seconds)
    if reply.status in (429, *KEY_IS_WRONG) or not (reply.shows_life or is_missing(reply.status)):
        return reply
    with suppress(ValueError):
        cards = _Models.model_validate_json(reply.body).data
        # A gateway lists the models of several servers, and passes on only what OpenAI's API has.
        if len({card.owned_by for card in cards}) == 1:
            kind = KINDS.get(cards[0].owned_by, Server)
            if kind.properties_path and len(cards) == 1:
                cards = (await _with_root(cards[0], connection, kind.properties_path, seconds),)
            return kind(cards)
    return Server()


async def _with_root(card: ModelCard, connection: Connection, path: str, seconds: float) -> ModelCard:
    """Add what a model was loaded from, if the server says that on this route."""
    reply = await connection.request(path, None, seconds)
    with suppress(ValueError):
        return card.model_copy(update={"root": _Properties.model_validate_json(reply.body).model_path})
    return card
