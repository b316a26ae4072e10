"""A request's prompts as tokens, checked against the model before any tensor is touched."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..models.checkpoints.config import context_length
from ..models.errors import ModelError, loading
from ..models.families.sentence_transformers import TextRules, embeds
from .grammars import compile_grammar
from .model_files import ModelFiles
from .options import EngineOptions
from .requests import OverWorkersLimit, Refusal, Request

_OTHER_TASKS = re.compile("MaskedLM|Classification|Answering|PreTraining")  # in an architecture's name


@dataclass(frozen=True, slots=True)
class Prompt:
    """One prompt that the model can run. With `max_tokens` more, it still fits the context."""

    text: str | None  # None if it came as token ids
    tokens: list[int]
    max_tokens: int
    limited_by: str | None = None  # the flag that holds max_tokens below what the model has room for


class InputProcessor:
    """Owns one model's tokenizer and its limits, and needs no weights. Whatever it lets through, the model can run."""

    def __init__(
        self, name: str, folder: Path, options: EngineOptions, files: ModelFiles | None = None
    ) -> None:
        """Pass `files` if this process has already opened the folder."""
        files = files or ModelFiles(folder, options.trust_remote_code)
        self.name = name
        with loading():
            self.config = files.config()
            self.tokenizer = files.tokenizer()
            self.embedding = TextRules(folder) if embeds(folder) else None
        if not self.embedding and _OTHER_TASKS.search(str(self.config.architectures)):
            raise ModelError("it neither generates text nor is a sentence-transformers checkpoint")
        self.vocabulary: int = self.config.get_text_config().vocab_size
        self.context = context_length(self.config)
        if self.embedding:
            self.context = min(self.context, self.embedding.longest or self.tokenizer.inner.model_max_length)
        self._models_context = self.context
        self._flag: str | None = None  # that holds the context below the model's
        self._limit = ""  # that same limit, in words
        if options.max_context:
            self.restrict(options.max_context, "--max-context", "--max-context")

    def restrict(self, tokens: int, what: str, flag: str) -> None:
        """Lower the context to a limit that `what` sets and `flag` raises, unless it is lower already."""
        if tokens < self.context:
            self.context = tokens
            self._limit = f"{what} of {tokens:,} tokens"
            self._flag = flag

    def prepare(self, requests: list[Request]) -> list[list[Prompt] | Refusal]:
        """Each request's prompts, or why it cannot run. Texts are tokenised together, which is much faster."""
        texts = [self._texts(request) for request in requests]
        plain_tokens = self._encode(requests, texts, chat=False)
        chat_tokens = self._encode(requests, texts, chat=True)
        prepared: list[list[Prompt] | Refusal] = []
        for request, own_texts in zip(requests, texts, strict=True):
            if isinstance(own_texts, Refusal):
                prepared.append(own_texts)
                continue
            encoded = plain_tokens if request.messages is None else chat_tokens
            own_tokens = [next(encoded) for _ in own_texts]
            try:
                prepared.append(self._prompts(request, own_texts, own_tokens))
            except Refusal as refusal:
                prepared.append(refusal)
        return prepared

    def _texts(self, request: Request) -> list[str] | Refusal:
        """What is to be tokenised for a request, which is nothing if it came as token ids."""
        if refusal := self._refuse_task(request):
            return refusal
        if request.messages is None:
            texts = [prompt for prompt in request.prompts if isinstance(prompt, str)]
            return [self.embedding.apply(text) for text in texts] if self.embedding else texts
        try:
            return [self.tokenizer.chat(request.messages, request.template_options)]
        except ValueError as error:
            return Refusal(f"{error}.", "messages")

    def _refuse_task(self, request: Request) -> Refusal | None:
        """Why this model cannot do what the request asks, whatever its prompts are."""
        name = self.name
        if self.embedding and not request.embed:
            return Refusal(f"{name} only makes embeddings.", "model")
        if request.embed and not self.embedding:
            return Refusal(
                f"{name} makes no embeddings: it is not a sentence-transformers checkpoint.", "model"
            )
        if request.echo and request.logprobs is not None and self.config.is_encoder_decoder:
            return Refusal(f"{name} has an encoder, so its prompt has no logprobs to echo.", "echo")
        if request.grammar and not self.tokenizer.follows_grammars:
            return Refusal(
                f"{name}'s tokenizer is of a kind that structured output does not support.", "response_format"
            )
        return None

    def _encode(
        self, requests: list[Request], texts: list[list[str] | Refusal], chat: bool
    ) -> Iterator[list[int]]:
        """The tokens of the chats' texts, or of all the others, in order. A chat has its own special tokens."""
        batch = []
        for request, own_texts in zip(requests, texts, strict=True):
            if isinstance(own_texts, list) and (request.messages is not None) == chat:
                batch += own_texts
        return iter(self.tokenizer.encode(batch, add_special_tokens=not chat))

    def _prompts(self, request: Request, texts: list[str], encoded: list[list[int]]) -> list[Prompt]:
        if request.grammar:
            compile_grammar(json.dumps(request.grammar))  # refuses one that cannot be enforced
        self._check_ids("logit_bias", [int(token) for token in request.logit_bias])
        self._check_ids("stop_token_ids", request.stop_token_ids)
        if texts:
            return [self._prompt(request, text, tokens) for text, tokens in zip(texts, encoded, strict=True)]
        return [self._prompt(request, None, tokens) for tokens in request.prompts if isinstance(tokens, list)]

    def _check_ids(self, param: str, tokens: list[int]) -> None:
        if tokens and (min(tokens) < 0 or max(tokens) >= self.vocabulary):
            wrong = min(tokens) if min(tokens) < 0 else max(tokens)
            raise Refusal(
                f"{param} holds token id {wrong}, and {self.name} has ids 0 to {self.vocabulary - 1}.", param
            )

    def _prompt(self, request: Request, text: str | None, tokens: list[int]) -> Prompt:
        param = _prompt_param(request)
        if not tokens or request.add_bos:
            if not request.add_bos:
                text = None  # the start token is all that there is to echo
            tokens = self._with_start_token(tokens, param)
        self._check_ids(param, tokens)
        max_tokens = self._max_tokens(request, len(tokens), self.context)
        limited = max_tokens != self._max_tokens(request, len(tokens), self._models_context)
        if max_tokens is None:
            raise self._too_long(request, len(tokens), self._flag if limited else None)
        return Prompt(text, tokens, max_tokens, self._flag if limited else None)

    def _with_start_token(self, tokens: list[int], param: str) -> list[int]:
        start = self.tokenizer.inner.bos_token_id
        if start is None:
            cause = "add_bos is set" if tokens else "the prompt is empty"
            raise Refusal(f"{cause}, and {self.name} has no token to start a text with.", param)
        return tokens if tokens[:1] == [start] else [start, *tokens]

    def _max_tokens(self, request: Request, prompt_length: int, context: int) -> int | None:
        """How many tokens may follow a prompt. None if it leaves too little of the context."""
        room = context - prompt_length
        if self.config.is_encoder_decoder and room >= 0:  # its output has a context of its own
            room = context
        wanted = request.max_tokens
        if wanted is None or request.fit_context:
            wanted = max(min(wanted or room, room), 1)
        return wanted if wanted <= room else None

    def _too_long(self, request: Request, prompt_length: int, flag: str | None) -> Refusal:
        size = f"the {'input' if request.embed else 'prompt'} ({prompt_length:,} tokens)"
        wanted = 1 if request.max_tokens is None or request.fit_context else request.max_tokens
        if wanted:
            size += f" plus max_tokens ({wanted:,})"
        param = _prompt_param(request)
        if flag:
            return OverWorkersLimit(
                f"{size} is over {self._limit}. Shorten it, or raise {flag}.", param, flag
            )
        limit = f"{self.name}'s context of {self._models_context:,}"
        message = f"{size} is over {limit}. Shorten it, or use a model with a longer context."
        return Refusal(message, param, "context_length_exceeded")


def _prompt_param(request: Request) -> str:
    """What the user's row calls its prompt."""
    if request.embed:
        return "input"
    return "prompt" if request.messages is None else "messages"
