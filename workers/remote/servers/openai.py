"""Describe a server of which nothing is known but that it speaks OpenAI's API. The known kinds subclass it."""

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from ....engine.requests import Request, Sampling, stated_fields
from ....engine.requests.tasks import Classify, Embed, Generate
from ..calls import Call
from ..responses import parse

_POOLING_NAMES = ("dimensions", "use_activation", "truncate_prompt_tokens", "truncation_side")
SHOWN_MODELS = 5


class ModelCard(BaseModel, frozen=True):
    """Read what a server lists of one model."""

    id: str
    owned_by: str | None = None  # where each known kind of server names itself
    root: str | None = None  # what it was loaded from
    parent: str | None = None  # if it is an adapter
    max_model_len: int | None = Field(
        None,
        validation_alias=AliasChoices("max_model_len", AliasPath("meta", "n_ctx")),  # llama.cpp's
    )
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Server:
    """Hold the models that a server lists, and write the parts of a call in which servers differ."""

    name: ClassVar[str] = "an OpenAI-compatible server"
    # It lists the models that it holds. Others load one when asked, or spell names otherwise.
    lists_all: ClassVar[bool] = False
    has_own_defaults: ClassVar[bool] = False  # for sampling, so every setting must be stated
    takes_tokens: ClassVar[bool] = False
    takes_template_options: ClassVar[bool] = False
    repeats_begun_answer: ClassVar[bool] = False  # in front of what it adds to a chat's last message
    most_stops: ClassVar[int] = 4  # the text is cut at the others afterwards
    draws_one_sample: ClassVar[bool] = False  # in a call
    # The route that says, as `model_path`, what it has loaded, if its list of models does not.
    properties_path: ClassVar[str | None] = None
    tasks_in_order: ClassVar = (Generate, Embed, Classify)  # in which to try a model that may do any of them
    classify_path: ClassVar[str] = "/../classify"

    cards: tuple[ModelCard, ...] = ()

    def card_of(self, model: str) -> ModelCard | None:
        return next((card for card in self.cards if model in (card.id, *card.aliases)), None)

    def why_not_held(self, model: str) -> str | None:
        """Say why a job for a model must be left alone. Some servers would answer it with whichever they hold."""
        if not self.lists_all or self.card_of(model):
            return None
        names = [self._name_of(card)[:200] for card in self.cards[:SHOWN_MODELS]]
        return f"{self.name} holds only {', '.join(names)}"

    def _name_of(self, card: ModelCard) -> str:
        return card.id

    def started_for(self, model: str) -> Self:
        """Return this server as one that holds a model, which its command may have given another name."""
        if not self.lists_all or self.card_of(model):
            return self
        return replace(self, cards=(self.cards[0].model_copy(update={"aliases": (model,)}),))

    def check(self, sampling: Sampling, task: Generate) -> None:
        """Raise a Refusal for what this kind of server is known to refuse or to ignore, in a call with text."""

    def sampling(self, sampling: Sampling) -> dict[str, Any]:
        """Write the settings that go even at our defaults. A hosted API refuses those that it does not know."""
        return {}

    def structure(self, kind: str, shape: Any) -> dict[str, Any]:
        """Ask for structure. OpenAI has no choice or pattern, so those go in every way that a server may know."""
        if kind == "regex":
            return {"structured_outputs": {"regex": shape}, "regex": shape}
        if kind == "choice":
            rule = "root ::= " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in shape)
            return {"structured_outputs": {"choice": shape}, "ebnf": rule, "grammar": rule}
        return {
            "response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": shape}}
        }

    def label_grammar(self, labels: list[str]) -> tuple[str, Any]:
        """Write the grammar that holds an answer to one of some labels. OpenAI takes only an object's schema."""
        properties = {"label": {"type": "string", "enum": labels}}
        return "json", {
            "type": "object",
            "properties": properties,
            "required": ["label"],
            "additionalProperties": False,
        }

    def pooling_calls(self, model: str, request: Request) -> list[Call]:
        """Write the calls that embed, classify or score a request's inputs. Their answers go end to end."""
        prompts, queries = request.input.prompts, request.input.queries
        if len(queries) > 1:
            return [self._pooling_call("/score", model, request, text_1=queries, text_2=prompts)]
        if queries:  # more servers rank than score
            return [self._pooling_call("/rerank", model, request, query=queries[0], documents=prompts)]
        path = "/embeddings" if isinstance(request.task, Embed) else self.classify_path
        return [self._pooling_call(path, model, request, input=prompts)]

    def _pooling_call(self, path: str, model: str, request: Request, **inputs: Any) -> Call:
        stated = stated_fields(request.input, request.task)
        body = {"model": model, **inputs} | {name: stated[name] for name in _POOLING_NAMES if name in stated}
        return Call(path, body, partial(parse, request=request), likely_tokens(request.input.prompts))


def likely_tokens(texts: list[Any]) -> int:
    """Estimate the tokens of some texts or lists of token ids, for a limit on tokens a minute."""
    return sum(len(text) // 3 + 1 if isinstance(text, str) else len(text) for text in texts)


def every_setting(sampling: Sampling) -> dict[str, Any]:
    """State each setting that a server would otherwise take from the checkpoint, under vLLM's names."""
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p or 1.0,
        "top_k": (sampling.top_k or -1)
        if sampling.top_p
        else 1,  # a top_p of 0 keeps one token, and is refused
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
    }
