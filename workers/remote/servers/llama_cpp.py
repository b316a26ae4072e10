"""Describe llama.cpp's server. Its models' tokenizers are inside their files, so rows go to it as text."""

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
    # It embeds only if it was started to, and may then still write nonsense.
    tasks_in_order = (Embed, Generate)

    def card_of(self, model: str) -> ModelCard | None:
        """Find a model by its name, or by its file's, which is all that some releases list."""
        named = (card for card in self.cards if PurePath(model).name == PurePath(card.id).name)
        return super().card_of(model) or next(named, None)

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
