"""Build one sequence's text as it grows, find where it ends, and give it its finished form."""

import codecs
from collections.abc import Iterable

from ...models.text.control_tokens import unshielded
from ...models.text.tokenizer import Tokenizer
from ..grammars.validation import check_output
from ..prompts.prompt import Prompt
from ..requests import Choice, PromptLogprobs, RankedToken, Score, Token
from ..requests.tasks import Generate
from .sampler import Draw
from .stops import StopFinder


class Detokenizer:
    """Own one sequence's tokens, their text and their scores, and decide when the sequence ends.

    The text is kept as bytes, since a token may be part of a character. It holds no stop string, but for
    those within `min_tokens`.
    """

    def __init__(self, task: Generate, prompt: Prompt, tokenizer: Tokenizer, opens_text: bool) -> None:
        """Start an output. With `opens_text` it does not continue the prompt's text, as a chat's reply does not."""
        self.tokens: list[int] = []
        self.embedding: list[float] | None = None
        self.finish_reason = None if prompt.max_tokens else "length"
        self._task = task
        self._prompt = prompt
        self._tokenizer = tokenizer
        self._opens_text = opens_text and not prompt.grammar  # a grammar sees every token with its space
        self._stop_string: str | None = None
        self._stops = StopFinder(task.stop) if task.stop else None
        # "stop" promises output that fits its grammar, so a stop that comes sooner counts as a cut.
        self._early_reason = "length" if prompt.grammar else "stop"
        self._ending_tokens = {*task.stop_token_ids, *(() if task.ignore_eos else tokenizer.end_tokens)}
        self._text = bytearray()
        self._starts: list[int] = []  # of each token in the text, in bytes
        self._scores: list[Score] = []

    @property
    def mean_logprob(self) -> float:
        return sum(score[0] for score in self._scores) / max(len(self._scores), 1)

    def append(self, draw: Draw) -> None:
        """Add a token, and set `finish_reason` if it is the last."""
        token = draw.token
        text = self._text
        self.tokens.append(token)
        self._starts.append(len(text))
        if draw.score:
            self._scores.append(draw.score)
        if token in self._ending_tokens:
            is_end_token = token in self._tokenizer.end_tokens
            self.finish_reason = "stop" if is_end_token and draw.complete else self._early_reason
            return
        tokenizer = self._tokenizer
        is_opening = self._opens_text and not text
        piece = tokenizer.piece(token, opening=True) if is_opening else tokenizer.pieces[token]
        is_special = token in tokenizer.special
        if not is_special:
            text += piece
        stop_at = self._stops.find(text, piece, is_special) if self._stops else None
        if stop_at is not None and len(self.tokens) > self._task.min_tokens:
            stops = (stop for stop in self._task.stop if text.startswith(stop.encode(), stop_at))
            self._stop_string = next(stops, None)
            del text[stop_at:]
            self.finish_reason = self._early_reason
        elif draw.complete:
            self.finish_reason = "stop"
        elif len(self.tokens) == self._prompt.max_tokens:
            self.finish_reason = "length"

    @property
    def text(self) -> str:
        return self._text.decode(errors="replace")

    def choice(self, prompt_scores: list[Score]) -> Choice:
        """Make the finished sequence's choice. Raises a Refusal if it has stopped, and misses its grammar."""
        task = self._task
        choice = Choice(text=self.text, finish_reason=self.finish_reason or "length", token_ids=self.tokens)
        if self._stop_string and self.finish_reason == "stop":
            choice["stop_string"] = self._stop_string
        if self._prompt.reply:
            self._prompt.reply.fill_in(choice, *self._spell_output())
        elif self._prompt.grammar and self.finish_reason == "stop":
            check_output(self._prompt.grammar, choice["text"])
        if task.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._rank_prompt(prompt_scores, task.prompt_logprobs)
        if not task.echo and task.logprobs is None:
            return choice
        prompt_text, offsets = self._spell_prompt()
        if task.echo:
            choice["text"] = prompt_text + choice["text"]
        if task.logprobs is not None:
            scores = [None, *prompt_scores]
            echoed = self._describe(self._prompt.tokens, offsets, scores, opening=True) if task.echo else []
            choice["tokens"] = echoed + self._describe_output(len(prompt_text))
        return choice

    def _spell_output(self) -> tuple[str, str]:
        """Return the text with its special tokens in their places, and any token that ended it."""
        ended = self.tokens[-1:] if self.tokens and self.tokens[-1] in self._ending_tokens else []
        spelt = bytearray()
        read = 0
        for token, start in zip(self.tokens[: len(self.tokens) - len(ended)], self._starts, strict=False):
            if token in self._tokenizer.special and start <= len(self._text):
                spelt += self._text[read:start] + self._tokenizer.pieces[token]
                read = start
        ending = b"".join(self._tokenizer.pieces[one] for one in ended if one in self._tokenizer.special)
        return (spelt + self._text[read:]).decode(errors="replace"), ending.decode(errors="replace")

    def _rank_prompt(self, scores: list[Score], alternatives: int) -> PromptLogprobs:
        def ranked(token: int, logprob: float, rank: int) -> tuple[str, RankedToken]:
            decoded = self._tokenizer.pieces[token].decode(errors="replace")
            return str(token), RankedToken(logprob=logprob, rank=rank or None, decoded_token=decoded)

        places: PromptLogprobs = [None]
        for token, (logprob, top, rank) in zip(self._prompt.tokens[1:], scores, strict=True):
            others = [ranked(other, value, at) for at, (other, value) in enumerate(top[:alternatives], 1)]
            places.append(dict([ranked(token, logprob, rank), *others]))
        return places

    def _spell_prompt(self) -> tuple[str, list[int]]:
        """Return the prompt's text and, if its tokens are to be listed, where each starts in it."""
        prompt = self._prompt
        if prompt.text is not None:
            listed = self._task.echo and self._task.logprobs is not None
            offsets = self._tokenizer.offsets(prompt.text) if listed else []
            added = len(prompt.tokens) - len(offsets)  # such as a start token, which is not in the text
            return unshielded(prompt.text), [0] * added + offsets
        text = bytearray()
        starts = []
        for token in prompt.tokens:
            starts.append(len(text))
            text += self._tokenizer.piece(token, not text)
        return text.decode(errors="replace"), _character_offsets(text, starts)

    def _describe_output(self, prompt_characters: int) -> list[Token]:
        offsets = [prompt_characters + offset for offset in _character_offsets(self._text, self._starts)]
        described = self._describe(self.tokens, offsets, self._scores, self._opens_text)
        if self.finish_reason != "stop":
            return described
        # Tokens that only spell the stop, or end the text, are not part of it.
        return described[: sum(start < len(self._text) for start in self._starts)]

    def _describe(
        self, tokens: list[int], offsets: list[int], scores: Iterable[Score | None], opening: bool
    ) -> list[Token]:
        """List tokens with their scores. If they are `opening` a text, the first plain one may lose its space."""

        def piece(token: int) -> str:
            return self._tokenizer.piece(token, opening).decode("latin-1")

        described = []
        for token, offset, score in zip(tokens, offsets, scores, strict=True):
            entry = Token(piece=piece(token), offset=offset, logprob=None, top=None)
            if score:
                entry["logprob"] = score[0]
                alternatives = score[1][: self._task.logprobs]  # prompt_logprobs may have asked for more
                entry["top"] = [(piece(other), logprob) for other, logprob in alternatives]
            described.append(entry)
            if token not in self._tokenizer.special:
                opening = False
        return described


def _character_offsets(text: bytearray, starts: list[int]) -> list[int]:
    """Find the character that each byte position falls in."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    offsets = []
    characters = 0
    read = 0
    for start in starts:
        characters += len(decoder.decode(text[read:start]))
        read = start
        pending, _ = decoder.getstate()
        continues = start < len(text) and text[start] & 0xC0 == 0x80
        # The start of a character that this byte does not continue becomes one replacement character.
        offsets.append(characters + 1 if pending and not continues else characters)
    return offsets
