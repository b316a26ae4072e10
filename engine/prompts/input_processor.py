"""Turn a request's prompts into tokens, and check them against the model before any tensor is touched."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

from ...models.checkpoints.config import context_length
from ...models.checkpoints.pooling_tasks import pooling_task
from ...models.errors import loading
from ...models.text.chat_template import IMAGE_PLACE
from ..decoding.generate import Decoding
from ..decoding.labels.spelling import LabelSpeller
from ..decoding.labels.walk import LabelWalk
from ..decoding.score_prompt import ScorePrompt
from ..grammars.guides import compile_grammar
from ..grammars.validation import describe
from ..options import EngineOptions
from ..replies.formats import ReplyFormat
from ..requests import IMAGE_MARK, OverWorkersLimit, Refusal, Request, adopt_pooling
from ..requests.tasks import Embed, Generate, GenerateOrPool, Pool, ScoreLabels, ScorePairs
from ..sampling.steering import Rules, Thinking
from ..scheduling.plans import PlacedImage
from .generation_config import GenerationConfig
from .images import ImagePlacer
from .model_files import ModelFiles
from .pooling import Pooling
from .prompt import Prompt
from .row_limits import within_row_limits
from .truncation import CUT_TOKENS, Frame, Truncation

BLOCK = 1 << 16  # characters. A row with more is first measured, a block at a time.
MAX_CHARACTERS_PER_TOKEN = 32  # on average, in a prompt of more than a block
_NOTHING = Generate(max_tokens=0)


class InputProcessor:
    """Own one model's tokenizer and its limits, with no weights. Whatever it lets through, the model can run."""

    def __init__(
        self, name: str, folder: Path, options: EngineOptions, files: ModelFiles | None = None
    ) -> None:
        """Read a model's config and tokenizer, from `files` if this process has already opened the folder."""
        files = files or ModelFiles(folder, options.trust_remote_code)
        self.name = name
        with loading():
            self.config = files.config()
            self.tokenizer = files.tokenizer()
            task = pooling_task(folder, self.config)
            self.pooling = Pooling(name, task, folder, self.config, self.tokenizer) if task else None
            self._generation_config = GenerationConfig(folder)
            self._replies = ReplyFormat(name, self.tokenizer)
        self._spell_bad_words = lru_cache(maxsize=16)(self._spellings)
        self.images = ImagePlacer(name, folder, self.config)
        self._labels = LabelSpeller(name, self.tokenizer, self.config.is_encoder_decoder, self._replies.marks)
        self.vocabulary: int = self.config.get_text_config().vocab_size
        self.context = context_length(self.config)
        if self.pooling:
            self.context = self.pooling.longest = min(self.context, self.pooling.longest)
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
        """Return each request's prompts, or why it cannot run. Texts are tokenised together, which is much faster.

        Whatever a request leaves to its model is filled in, in the request itself.
        """
        texts = [self._texts(request) for request in requests]
        plain_tokens = self._encode(requests, texts, chat=False)
        chat_tokens = self._encode(requests, texts, chat=True)
        prepared: list[list[Prompt] | Refusal] = []
        for request, own_texts in zip(requests, texts, strict=True):
            if isinstance(own_texts, Refusal):
                prepared.append(own_texts)
                continue
            encoded = plain_tokens if request.input.messages is None else chat_tokens
            own_tokens = [next(encoded) for _ in own_texts]
            try:
                prepared.append(self._prompts(request, own_texts, own_tokens))
            except Refusal as refusal:
                prepared.append(refusal)
        return prepared

    def _texts(self, request: Request) -> list[str] | Refusal:
        """Return what is to be tokenised for a request, which is nothing if it came as token ids."""
        try:
            self._settle_task(request)
            self._check_length(request)
            if request.input.messages is None:
                return self._plain_texts(request)
            texts = [self._labels.up_to_label(request, self._chat_text(request))]
            if truncation := self._truncation(request):
                return [truncation.clip(texts[0])]
            if len(texts[0]) > BLOCK:
                self._check_fits(request, texts[0])  # its other fields and its template may have added much
        except ValueError as error:
            return Refusal(f"{error}.", _prompt_param(request))
        except Refusal as refusal:
            return refusal
        return texts

    def _plain_texts(self, request: Request) -> list[str]:
        texts = _given_texts(request)
        if request.input.text_spans:
            texts = list(map(self.tokenizer.controls.shield, texts, request.input.text_spans))
        texts = [self._labels.up_to_label(request, text) for text in texts]
        if truncation := self._truncation(request):
            texts = list(map(truncation.clip, texts))
        return self.pooling.texts(request.input, texts) if self.pooling else texts

    def _chat_text(self, request: Request) -> str:
        controls, input = self.tokenizer.controls, request.input
        messages = controls.shield_all(input.messages)
        for message, own, spans in zip(messages, input.messages or (), input.text_spans or (), strict=False):
            message["content"] = controls.shield(own["content"], spans)
        if request.input.images:
            for message in messages:
                message["content"] = message["content"].replace(IMAGE_MARK, IMAGE_PLACE)
        return self._replies.chat(output_of(request), messages, controls.shield_all(input.template_options))

    def _check_length(self, request: Request) -> None:
        """Refuse a text that is far too long before it is tokenised, which takes some 250 bytes for each character."""
        if messages := request.input.messages:
            if len(messages) > self._models_context:
                raise self._too_long(request, f"{len(messages):,} messages")
            texts = ["".join(message["content"] for message in messages)]
            if others := [message | {"content": ""} for message in messages if len(message) > 2]:
                size = len(json.dumps(others, ensure_ascii=False))
                if size > max(BLOCK, MAX_CHARACTERS_PER_TOKEN * self._models_context):
                    raise self._too_long(request, f"{size:,} characters beside its messages' content")
        else:
            texts = _given_texts(request)
        if sum(map(len, texts)) > BLOCK and not request.input.truncate_prompt_tokens:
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

    def _settle_task(self, request: Request) -> None:
        """Fill in what a request leaves to the model, or raise a Refusal if this model cannot do its task."""
        name = self.name
        if request.input.images:
            self.images.check()
        task = request.task
        if self.pooling:
            if isinstance(task, ScoreLabels):
                message = f"{name} writes no text, so it cannot score labels."
                advice = (
                    "Name it with both --model and --embedder" if self.pooling.embeds else "Leave them out"
                )
                message = f"{message} {advice}."
                raise Refusal(message, task.param)
            if isinstance(task, GenerateOrPool):
                adopt_pooling(request, task, name, self.pooling.embeds)
            self.pooling.check(request.input, request.task)
            return
        pool = task.pool if isinstance(task, GenerateOrPool) else task
        if isinstance(task, Embed) or (isinstance(pool, Pool) and pool.dimensions):
            param = "model" if isinstance(task, Embed) else "dimensions"
            raise Refusal(f"{name} makes no embeddings: it is not a sentence-transformers checkpoint.", param)
        if isinstance(task, Pool):
            message = f"{name} generates text. Use a classifier or a cross-encoder for this row."
            raise Refusal(message, "model")
        if not isinstance(task, Generate):
            return
        if self.config.is_encoder_decoder and task.prompt_alternatives is not None:
            if task.prompt_logprobs is not None:
                raise Refusal(f"{name} has an encoder, so its prompt has no logprobs.", "prompt_logprobs")
            raise Refusal(f"{name} has an encoder, so its prompt has no logprobs to echo.", "echo")
        if (task.grammar or task.tool_use.is_required) and not self.tokenizer.follows_grammars:
            param = "response_format" if task.grammar else "tool_choice"
            raise Refusal(f"{name}'s tokenizer is of a kind that structured output does not support.", param)
        self._generation_config.fill_in(request, task)

    def _encode(
        self, requests: list[Request], texts: list[list[str] | Refusal], chat: bool
    ) -> Iterator[list[int]]:
        """Tokenise the chats' texts, or all the others, in order. A chat has its own special tokens,
        and a text that is pooled gets its frame later."""
        batch = []
        for request, own_texts in zip(requests, texts, strict=True):
            if isinstance(own_texts, list) and (request.input.messages is not None) == chat:
                batch += [self._labels.to_tokenise(request, text) for text in own_texts]
        return iter(self.tokenizer.encode(batch, add_special_tokens=not chat and not self.pooling))

    def _prompts(self, request: Request, texts: list[str], encoded: list[list[int]]) -> list[Prompt]:
        self._check_ids("logit_bias", [int(token) for token in request.sampling.logit_bias])
        self._check_ids("stop_token_ids", output_of(request).stop_token_ids)
        self._check_ids("allowed_token_ids", request.sampling.allowed_token_ids or [])
        truncation = self._truncation(request)
        if truncation and any(map(truncation.clipped_too_much, texts, encoded)):
            raise self._too_long(request, f"{truncation.characters:,} characters or more")
        if self.pooling and texts:
            inputs = self.pooling.inputs(request.input, encoded, truncation)
            prompts = [self._prompt(request, None, tokens, types) for tokens, types in inputs]
        elif texts:
            prompts = [self._prompt(request, text, own) for text, own in zip(texts, encoded, strict=True)]
        else:
            given = request.input.prompts
            prompts = [self._prompt(request, None, tokens) for tokens in given if isinstance(tokens, list)]
        return within_row_limits(request.sampling, output_of(request), prompts)

    def _truncation(self, request: Request) -> Truncation | None:
        """Decide how a request's prompts are cut. It goes by the model's own context, so every worker cuts alike."""
        if not (tokens := request.input.truncate_prompt_tokens):
            return None
        if tokens == -1:
            output = 0 if self.config.is_encoder_decoder else _least_output(request)
            tokens = max(self._models_context - output, 1)
        characters = max(BLOCK, MAX_CHARACTERS_PER_TOKEN * min(tokens, self._models_context))
        side = self.tokenizer.inner.truncation_side if self.pooling else "left"
        return Truncation(tokens, characters, request.input.truncation_side or side)

    @cached_property
    def _frame(self) -> Frame:
        return Frame.of(self.tokenizer.inner, 1)

    def _rules(self, request: Request, thinking: Thinking | None) -> Rules | None:
        task, sampling = output_of(request), request.sampling
        if not (thinking or task.min_tokens or sampling.allowed_token_ids or sampling.bad_words):
            return None
        ending = [one for one in {*self.tokenizer.end_tokens, *task.stop_token_ids} if one < self.vocabulary]
        bad_words = self._spell_bad_words(tuple(sampling.bad_words))
        return Rules(task.min_tokens, ending, sampling.allowed_token_ids, bad_words, thinking)

    def _spellings(self, words: tuple[str, ...]) -> list[list[int]]:
        """Tokenise each word as it is at the start of a text, and after a space."""
        texts = [space + (word.lstrip() or word) for word in words for space in ("", " ")]
        return [tokens for tokens in self.tokenizer.encode(texts, add_special_tokens=False) if tokens]

    def _check_ids(self, param: str, tokens: list[int]) -> None:
        if tokens and (min(tokens) < 0 or max(tokens) >= self.vocabulary):
            wrong = min(tokens) if min(tokens) < 0 else max(tokens)
            message = f"{param} holds token id {wrong}, and {self.name} has ids 0 to {self.vocabulary - 1}."
            raise Refusal(message, param)

    def _prompt(
        self, request: Request, text: str | None, tokens: list[int], token_types: list[int] | None = None
    ) -> Prompt:
        param = _prompt_param(request)
        labels, prunes = None, False
        if isinstance(request.task, ScoreLabels):  # which need room in the context as an output would
            labels, prunes = self._labels.tree(request, request.task, text), request.task.prunes
            request = replace(request, task=Generate(labels.depth + 1))
        task = output_of(request)
        if not tokens or request.input.add_bos:
            if not request.input.add_bos:
                text = None  # the start token is all that there is to echo
            tokens = self._with_start_token(tokens, param)
        images: tuple[PlacedImage, ...] = ()
        if request.input.images:
            tokens, images = self.images.place(tokens, request.input.images)
            text = None
        if (truncation := self._truncation(request)) and len(tokens) > truncation.tokens:
            if images:
                message = "a prompt with images cannot be truncated. Shorten its text."
                raise Refusal(message, "truncate_prompt_tokens")
            needs_frame = text is not None and self.config.is_encoder_decoder  # for its end token
            tokens = truncation.cut(tokens, self._frame if needs_frame else None)
            text = None
        self._check_ids(param, tokens)
        max_tokens = self._max_tokens(request, len(tokens), self.context)
        limited = max_tokens != self._max_tokens(request, len(tokens), self._models_context)
        flag = self._flag if limited else None
        if max_tokens is None:
            raise self._too_long(request, f"{len(tokens):,} tokens", flag)
        if labels:
            return Prompt(
                text,
                tokens,
                0,
                images=images,
                decoding=partial(LabelWalk, tokens, labels, prunes),
                labels=labels,
            )
        if max_tokens < task.min_tokens:
            message = f"min_tokens is over the default max_tokens of {max_tokens:,}. State both."
            raise Refusal(message, "min_tokens")
        reply = None if self.pooling else self._replies.plan(request.input, task, tokens)
        grammar = reply.grammar if reply else task.grammar and describe(task.grammar)
        if grammar:
            compile_grammar(grammar)  # refuses one that cannot be enforced
        rules = self._rules(request, reply.thinking if reply else None)
        alternatives = task.prompt_alternatives
        decoding = Decoding if alternatives is None else partial(ScorePrompt, tokens, alternatives)
        return Prompt(text, tokens, max_tokens, flag, token_types, grammar, rules, reply, images, decoding)

    def _with_start_token(self, tokens: list[int], param: str) -> list[int]:
        start = self.tokenizer.inner.bos_token_id
        if start is None:
            cause = "add_bos is set" if tokens else "the prompt is empty"
            raise Refusal(f"{cause}, and {self.name} has no token to start a text with.", param)
        return tokens if tokens[:1] == [start] else [start, *tokens]

    def _max_tokens(self, request: Request, prompt_length: int, context: int) -> int | None:
        """Return how many tokens may follow a prompt. None if it leaves too little of the context."""
        room = context - prompt_length
        if self.config.is_encoder_decoder and room >= 0:  # its output has a context of its own
            room = context
        task = output_of(request)
        wanted = task.max_tokens
        if wanted is None or task.fit_context:
            wanted = max(min(wanted or room, room), 1)
        return wanted if max(wanted, task.min_tokens) <= room else None

    def _too_long(self, request: Request, length: str, flag: str | None = None) -> Refusal:
        size = f"the {'input' if isinstance(request.task, Pool) else 'prompt'} ({length})"
        if wanted := _least_output(request):
            size += f" plus max_tokens ({wanted:,})"
        param = _prompt_param(request)
        advice = "Shorten it or lower max_tokens" if wanted > 1 else "Shorten it"
        if flag:
            message = f"{size} is over {self._limit}. {advice}, or raise {flag}."
            return OverWorkersLimit(message, param, flag)
        limit = f"{self.name}'s context of {self._models_context:,}"
        message = f"{size} is over {limit}. {advice}, or use a model with a longer context."
        return Refusal(message, param, "context_length_exceeded")


def output_of(request: Request) -> Generate:
    """Return what a request generates, which for most tasks is nothing."""
    return request.task if isinstance(request.task, Generate) else _NOTHING


def _least_output(request: Request) -> int:
    """Return the room that a prompt must leave in the context."""
    task = output_of(request)
    if task.max_tokens is None or task.fit_context:
        return max(task.min_tokens, 1)
    return task.max_tokens


def _given_texts(request: Request) -> list[str]:
    return request.input.queries + [prompt for prompt in request.input.prompts if isinstance(prompt, str)]


def _prompt_param(request: Request) -> str:
    """Return what the user's row calls its prompt."""
    if isinstance(request.task, Pool):
        return "documents" if isinstance(request.task, ScorePairs) else "input"
    return "prompt" if request.input.messages is None else "messages"
