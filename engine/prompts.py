"""A request's prompts as tokens, checked against the model before any tensor is touched."""

from dataclasses import dataclass
from pathlib import Path

from ..models.config import context_length, load_config
from ..models.tokenizer import Tokenizer
from .options import EngineOptions
from .requests import Refusal, Request


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str | None  # None if it came as token ids
    tokens: list[int]
    max_tokens: int


class Prompter:
    """Needs the model's config and tokenizer, and no weights."""

    def __init__(self, name: str, folder: Path, options: EngineOptions) -> None:
        self.name = name
        self.config = load_config(folder, options.trust_remote_code)
        self.tokenizer = Tokenizer(folder, self.config, options.trust_remote_code)
        self.vocabulary: int = self.config.get_text_config().vocab_size
        self.context = context_length(self.config)
        self._limit = f"{name}'s context of {self.context:,}"
        self._remedy = "use a model with a longer context"
        if options.max_context:
            self.restrict(options.max_context, "--max-context", "raise --max-context")

    def restrict(self, tokens: int, what: str, remedy: str) -> None:
        if tokens < self.context:
            self.context, self._limit, self._remedy = tokens, f"{what} of {tokens:,} tokens", remedy

    def prepare(self, requests: list[Request]) -> list[list[Prompt] | Refusal]:
        """Each request's prompts, or why it cannot run. Texts are tokenised together, which is much faster."""
        texts = [self._texts(request) for request in requests]
        encoded = {}
        for chat in (False, True):
            pairs = zip(requests, texts, strict=True)
            batch = [
                t for r, ts in pairs if isinstance(ts, list) and (r.messages is not None) == chat for t in ts
            ]
            encoded[chat] = iter(self.tokenizer.encode(batch, add_special_tokens=not chat))

        prepared: list[list[Prompt] | Refusal] = []
        for request, own in zip(requests, texts, strict=True):
            if isinstance(own, Refusal):
                prepared.append(own)
                continue
            given = [(text, next(encoded[request.messages is not None])) for text in own]
            given = given or [(None, tokens) for tokens in request.prompts if isinstance(tokens, list)]
            try:
                self._check_ids("logit_bias", [int(token) for token in request.logit_bias])
                self._check_ids("stop_token_ids", request.stop_token_ids)
                prepared.append([self._prompt(request, text, tokens) for text, tokens in given])
            except Refusal as refusal:
                prepared.append(refusal)
        return prepared

    def _texts(self, request: Request) -> list[str] | Refusal:
        if request.messages is None:
            return [prompt for prompt in request.prompts if isinstance(prompt, str)]
        try:
            return [self.tokenizer.chat(request.messages, request.template_options)]
        except ValueError as error:
            return Refusal(f"{error}.", "messages")

    def _check_ids(self, param: str, tokens: list[int]) -> None:
        if tokens and (min(tokens) < 0 or max(tokens) >= self.vocabulary):
            wrong = min(tokens) if min(tokens) < 0 else max(tokens)
            raise Refusal(
                f"{param} holds token id {wrong}, and {self.name} has ids 0 to {self.vocabulary - 1}.", param
            )

    def _prompt(self, request: Request, text: str | None, tokens: list[int]) -> Prompt:
        param = "prompt" if request.messages is None else "messages"
        if not tokens:
            if self.tokenizer.inner.bos_token_id is None:
                raise Refusal(
                    f"the prompt is empty, and {self.name} has no token to start a text with.", param
                )
            text, tokens = None, [self.tokenizer.inner.bos_token_id]
        self._check_ids(param, tokens)
        room, wanted = self.context - len(tokens), request.max_tokens
        if wanted is None or request.fit_context:
            wanted = max(min(wanted or room, room), 1)
        if wanted > room:
            raise Refusal(
                f"the prompt ({len(tokens):,} tokens) plus max_tokens ({wanted:,}) is over {self._limit}. "
                f"Shorten the prompt, or {self._remedy}.",
                param,
                "context_length_exceeded",
            )
        return Prompt(text, tokens, wanted)
