"""A request's prompts as tokens, checked against the model before any tensor is touched."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..models.checkpoints.config import context_length
from ..models.checkpoints.files import embeds
from ..models.errors import loading
from ..models.families.sentence_transformers import TextRules
from .grammars.guides import compile_grammar
from .grammars.validation import describe
from .model_files import ModelFiles
from .options import EngineOptions
from .requests import OverWorkersLimit, Refusal, Request

# A row's samples together may have this many tokens, counting the prompt in each, and list this many logprobs.
MAX_ROW_TOKENS = 1 << 24
MAX_ROW_LOGPROBS = 1 << 22
BLOCK = 1 << 16  # characters. A row with more is first measured, a block at a time.
MAX_CHARACTERS_PER_TOKEN = 32  # on average, in a prompt of more than a block
CUT_TOKENS = 16  # at most, that cutting a text in two adds


@dataclass(frozen=True, slots=True)
class Prompt:
    """One prompt that the model can run. With `max_tokens` more, it still fits the context."""

    text: str | None  # shielded. None if it came as token ids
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
            self.embedding = TextRules(folder, self.config) if embeds(folder) else None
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
        try:
            self._check_length(request)
            texts = self._plain_texts(request) if request.messages is None else [self._chat_text(request)]
            if request.messages and len(texts[0]) > BLOCK:
                self._check_fits(request, texts[0])  # its other fields and its template may have added much
        except ValueError as error:
            return Refusal(f"{error}.", _prompt_param(request))
        except Refusal as refusal:
            return refusal
        return texts

    def _plain_texts(self, request: Request) -> list[str]:
        texts = [prompt for prompt in request.prompts if isinstance(prompt, str)]
        if request.text_spans:
            texts = list(map(self.tokenizer.controls.shield, texts, request.text_spans))
        return [self.embedding.apply(text) for text in texts] if self.embedding else texts

    def _chat_text(self, request: Request) -> str:
        controls = self.tokenizer.controls
        messages = controls.shield_all(request.messages)
        for message, given, spans in zip(
            messages, request.messages or (), request.text_spans or (), strict=False
        ):
            message["content"] = controls.shield(given["content"], spans)
        return self.tokenizer.chat(messages, controls.shield_all(request.template_options))

    def _check_length(self, request: Request) -> None:
        """Tokenising takes some 250 bytes for each character, so a text that is far too long must not get that far."""
        if messages := request.messages:
            if len(messages) > self._models_context:
                raise self._too_long(request, f"{len(messages):,} messages")
            texts = ["".join(message["content"] for message in messages)]
            if others := [message | {"content": ""} for message in messages if len(message) > 2]:
                size = len(json.dumps(others, ensure_ascii=False))
                if size > max(BLOCK, MAX_CHARACTERS_PER_TOKEN * self._models_context):
                    raise self._too_long(request, f"{size:,} characters beside its messages' content")
        else:
            texts = [prompt for prompt in request.prompts if isinstance(prompt, str)]
        if sum(map(len, texts)) > BLOCK:
            for text in texts:
                self._check_fits(request, text)

    def _check_fits(self, request: Request, text: str) -> None:
        context = self._models_context
        too_long = len(text) > max(BLOCK, MAX_CHARACTERS_PER_TOKEN * context)
        tokens = 0
        for start in range(0, len(text) if len(text) > context else 0, BLOCK):
            if too_long:
                break
            [block] = self.tokenizer.encode([text[start : start + BLOCK]], add_special_tokens=False)
            tokens += len(block) - CUT_TOKENS
            too_long = tokens > context
        if too_long:
            raise self._too_long(request, f"{len(text):,} characters")

    def _refuse_task(self, request: Request) -> Refusal | None:
        """Why this model cannot do what the request asks, whatever its prompts are."""
        name = self.name
        if self.embedding and not request.embed:
            return Refusal(f"{name} only makes embeddings.", "model")
        if request.embed and not self.embedding:
            return Refusal(
                f"{name} makes no embeddings: it is not a sentence-transformers checkpoint.", "model"
            )
        if self.embedding and request.dimensions not in (None, self.embedding.width):
            message = f"dimensions should be {self.embedding.width}, the only size that {name} makes."
            return Refusal(message, "dimensions", "unsupported_parameter")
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
        settings_tokens = len(request.logit_bias)
        if request.grammar:
            described = describe(request.grammar)
            compile_grammar(described)  # refuses one that cannot be enforced
            settings_tokens += len(described) // 4
        self._check_ids("logit_bias", [int(token) for token in request.logit_bias])
        self._check_ids("stop_token_ids", request.stop_token_ids)
        if texts:
            prompts = [
                self._prompt(request, text, tokens) for text, tokens in zip(texts, encoded, strict=True)
            ]
        else:
            prompts = [self._prompt(request, None, one) for one in request.prompts if isinstance(one, list)]
        return _within_row_limits(request, prompts, settings_tokens)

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
            raise self._too_long(request, f"{len(tokens):,} tokens", self._flag if limited else None)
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

    def _too_long(self, request: Request, length: str, flag: str | None = None) -> Refusal:
        size = f"the {'input' if request.embed else 'prompt'} ({length})"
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


def _within_row_limits(request: Request, prompts: list[Prompt], settings_tokens: int) -> list[Prompt]:
    """A default max_tokens shrinks to fit. `settings_tokens` stands for what each sample holds beside its prompt."""
    samples = max(request.n, request.best_of) * len(prompts)
    prompt_tokens = sum(len(prompt.tokens) for prompt in prompts) / len(prompts)
    room = MAX_ROW_TOKENS / samples - prompt_tokens - settings_tokens  # for the output of each sample
    limit = f"{MAX_ROW_TOKENS:,} tokens"
    if request.logprobs is not None:
        listed = MAX_ROW_LOGPROBS / samples / (request.logprobs + 1) - request.echo * prompt_tokens
        room, limit = min((room, limit), (listed, f"{MAX_ROW_LOGPROBS:,} logprobs"))
    if all(prompt.max_tokens <= room for prompt in prompts):
        return prompts
    if room >= 1 and (request.max_tokens is None or request.fit_context):
        return [replace(prompt, max_tokens=min(prompt.max_tokens, int(room))) for prompt in prompts]
    advice = "Split it, or lower n, max_tokens or logprobs."
    raise Refusal(
        f"the row's samples together could be over the limit of {limit}. {advice}", "n", "row_too_large"
    )


def _prompt_param(request: Request) -> str:
    """What the user's row calls its prompt."""
    if request.embed:
        return "input"
    return "prompt" if request.messages is None else "messages"
