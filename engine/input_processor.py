"""A request's prompts as tokens, checked against the model before any tensor is touched."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from ..models.checkpoints.config import context_length, load_config
from ..models.errors import ModelError, loading
from ..models.families.sentence_transformers import TextRules, embeds
from ..models.tokenizer import Tokenizer
from .grammars import compile_grammar
from .options import EngineOptions
from .requests import Refusal, Request


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str | None  # None if it came as token ids
    tokens: list[int]
    max_tokens: int


class InputProcessor:
    """Needs the model's config and tokenizer, and no weights."""

    def __init__(self, name: str, folder: Path, options: EngineOptions) -> None:
        self.name = name
        with loading():
            self.config = load_config(folder, options.trust_remote_code)
            self.tokenizer = Tokenizer(folder, self.config, options.trust_remote_code)
            self.embedding = TextRules(folder) if embeds(folder) else None
        if not self.embedding and re.search(
            "MaskedLM|Classification|Answering|PreTraining", str(self.config.architectures)
        ):
            raise ModelError("it neither generates text nor is a sentence-transformers checkpoint")
        self.vocabulary: int = self.config.get_text_config().vocab_size
        self.context = context_length(self.config)
        self._limit = f"{name}'s context of {self.context:,}"
        self._remedy = "use a model with a longer context"
        if self.embedding:
            self.context = min(self.context, self.embedding.longest or self.tokenizer.inner.model_max_length)
            self._limit = f"{name}'s context of {self.context:,}"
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
                if request.grammar:
                    compile_grammar(json.dumps(request.grammar))
                self._check_ids("logit_bias", [int(token) for token in request.logit_bias])
                self._check_ids("stop_token_ids", request.stop_token_ids)
                prepared.append([self._prompt(request, text, tokens) for text, tokens in given])
            except Refusal as refusal:
                prepared.append(refusal)
        return prepared

    def _texts(self, request: Request) -> list[str] | Refusal:
        if request.embed != bool(self.embedding):
            can = (
                "only makes embeddings"
                if self.embedding
                else "makes no embeddings: it is not a sentence-transformers checkpoint"
            )
            return Refusal(f"{self.name} {can}.", "model")
        if request.echo and request.logprobs is not None and self.config.is_encoder_decoder:
            return Refusal(f"{self.name} has an encoder, so its prompt has no logprobs to echo.", "echo")
        if request.grammar and not self.tokenizer.follows_grammars:
            return Refusal(
                f"{self.name}'s tokenizer is of a kind that structured output does not support.",
                "response_format",
            )
        if request.messages is None:
            texts = [prompt for prompt in request.prompts if isinstance(prompt, str)]
            return [self.embedding.apply(text) for text in texts] if self.embedding else texts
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
        param = "input" if request.embed else "prompt" if request.messages is None else "messages"
        if not tokens or (request.add_bos and tokens[0] != self.tokenizer.inner.bos_token_id):
            if self.tokenizer.inner.bos_token_id is None:
                cause = "add_bos is set" if tokens else "the prompt is empty"
                raise Refusal(f"{cause}, and {self.name} has no token to start a text with.", param)
            text = text if tokens or request.add_bos else None
            tokens = [self.tokenizer.inner.bos_token_id, *tokens]
        self._check_ids(param, tokens)
        room, wanted = self.context - len(tokens), request.max_tokens
        if self.config.is_encoder_decoder and room >= 0:  # its output has a context of its own
            room = self.context
        if wanted is None or request.fit_context:
            wanted = max(min(wanted or room, room), 1)
        if wanted > room:
            size = f"the {'input' if request.embed else 'prompt'} ({len(tokens):,} tokens)"
            size += f" plus max_tokens ({wanted:,})" if wanted else ""
            raise Refusal(
                f"{size} is over {self._limit}. Shorten it, or {self._remedy}.",
                param,
                "context_length_exceeded",
            )
        return Prompt(text, tokens, wanted)
