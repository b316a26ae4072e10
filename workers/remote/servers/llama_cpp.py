"""Describe llama.cpp's server. Its models' tokenizers are inside their files, so rows go to it as text."""

import os
from pathlib import PurePath
from typing import Any

from ....engine.requests import Sampling, stated_fields
from ....engine.requests.tasks import Embed, Generate
from ..calls import unsupported
from .openai import ModelCard, Server, every_setting

_IGNORED = ("allowed_token_ids", "bad_words", "min_tokens", "stop_token_ids", "prompt_logprobs", "echo")


class LlamaCpp(Server):
    """Turn off llama.cpp's own filters, and apply a row's in the order that transformers does."""

    name = "llama.cpp"
    lists_all = has_own_defaults = takes_template_options = repeats_begun_answer = True
    most_stops = 64
    draws_one_sample = True  # since it refuses more than it has slots
    properties_path = "/../props"
    # It embeds only if it was started to, and may then still write nonsense.
    tasks_in_order = (Embed, Generate)

    def card_of(self, model: str) -> ModelCard | None:
        """Find a model by its name, or by its file's, which is all that some releases list."""
        named = (card for card in self.cards if PurePath(model).name == PurePath(card.id).name)
        return super().card_of(model) or next(
            (one for one in named if not _is_other_file(model, one.root)), None
        )

    def _name_of(self, card: ModelCard) -> str:
        return card.root if card.root and PurePath(card.root).name == card.id else card.id

    def check(self, sampling: Sampling, task: Generate) -> None:
        stated = stated_fields(sampling, task)
        if name := next((name for name in _IGNORED if name in stated), None):
            raise unsupported(name, f"llama.cpp does not honour {name}")
        if task.grammar and task.grammar[0] == "regex":
            raise unsupported("guided_regex", "llama.cpp does not honour guided_regex")

    def sampling(self, sampling: Sampling) -> dict[str, Any]:
        settings = every_setting(sampling)
        return settings | {
            "top_k": max(settings["top_k"], 0),
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": -1,  # the whole context
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
        }

    def structure(self, kind: str, shape: Any) -> dict[str, Any]:
        """Ask for structure. After a bare prompt, llama.cpp takes a schema only under a name of its own."""
        return super().structure(kind, shape) | ({"json_schema": shape} if kind == "json" else {})

    def label_grammar(self, labels: list[str]) -> tuple[str, Any]:
        return "choice", labels


def _is_other_file(model: str, loaded: str | None) -> bool:
    """Say whether a job's file is known not to be the server's, which in a container has another path."""
    if not loaded or not os.path.isfile(model):
        return False
    if os.path.isabs(loaded):
        return os.path.isfile(loaded) and not os.path.samefile(model, loaded)
    ending = tuple(part for part in PurePath(os.path.normpath(loaded)).parts if part != "..")
    return PurePath(model).parts[-len(ending) :] != ending
