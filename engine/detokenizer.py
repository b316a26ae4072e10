"""One sample's text as it grows, where it ends, and its finished form."""

import codecs

from ..models.tokenizer import Tokenizer
from .input_processor import Prompt
from .requests import Choice, Request, Score, Token
from .sampler import Draw


class Detokenizer:
    def __init__(self, request: Request, prompt: Prompt, tokenizer: Tokenizer, opens_text: bool) -> None:
        self.request, self.prompt, self._tokenizer = request, prompt, tokenizer
        # A chat reply does not continue the prompt's text. But a grammar sees every token with its space.
        self._opens_text = opens_text and not request.grammar
        self._stops = [stop.encode() for stop in request.stop]
        self._text = bytearray()
        self._starts: list[int] = []  # of each token, in bytes
        self.tokens: list[int] = []
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []
        self.embedding: list[float] | None = None
        self.finish_reason = None if prompt.max_tokens else "length"

    @property
    def mean_logprob(self) -> float:
        return sum(logprob for logprob, _ in self.scores) / max(len(self.scores), 1)

    def append(self, draw: Draw) -> None:
        request, before, token, score = self.request, len(self._text), draw.token, draw.score
        # "stop" promises output that fits its grammar, so a stop that comes sooner counts as a cut.
        stopped = "length" if request.grammar else "stop"
        self.tokens.append(token)
        self._starts.append(before)
        if score:
            self.scores.append(score)
        if token in request.stop_token_ids or (
            token in self._tokenizer.end_tokens and not request.ignore_eos
        ):
            self.finish_reason = "stop" if draw.complete and token in self._tokenizer.end_tokens else stopped
            return
        if token not in self._tokenizer.special:
            self._text += self._tokenizer.piece(token, self._opens_text and not before)
        found = [
            at for stop in self._stops if (at := self._text.find(stop, max(before - len(stop) + 1, 0))) >= 0
        ]
        if found:
            del self._text[min(found) :]
            self.finish_reason = stopped
        elif draw.complete:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.prompt.max_tokens:
            self.finish_reason = "length"

    def choice(self) -> Choice:
        request = self.request
        prompt_text, prompt_offsets = (
            self._spell_prompt() if request.echo or request.logprobs is not None else ("", [])
        )
        text = self._text.decode(errors="replace")
        choice = Choice(text=text, finish_reason=self.finish_reason or "length", token_ids=self.tokens)
        if request.logprobs is not None:
            # Tokens that only spell the stop, or end the text, are not part of it.
            kept = (
                sum(start < len(self._text) for start in self._starts)
                if self.finish_reason == "stop"
                else None
            )
            offsets = [len(prompt_text) + offset for offset in _character_offsets(self._text, self._starts)]
            choice["tokens"] = self._describe(self.tokens, offsets, [*self.scores], self._opens_text)[:kept]
        if request.echo:
            choice["text"] = prompt_text + text
            if "tokens" in choice:
                choice["tokens"][:0] = self._describe(
                    self.prompt.tokens, prompt_offsets, [None, *self.prompt_scores], True
                )
        return choice

    def _spell_prompt(self) -> tuple[str, list[int]]:
        if self.prompt.text is not None:
            wanted = self.request.echo and self.request.logprobs is not None
            offsets = self._tokenizer.offsets(self.prompt.text) if wanted else []
            return self.prompt.text, [0] * (len(self.prompt.tokens) - len(offsets)) + offsets
        text, starts = bytearray(), []
        for token in self.prompt.tokens:
            starts.append(len(text))
            text += self._tokenizer.piece(token, not text)
        return text.decode(errors="replace"), _character_offsets(text, starts)

    def _describe(
        self, tokens: list[int], offsets: list[int], scores: list[Score | None], opening: bool
    ) -> list[Token]:
        def piece(token: int) -> str:
            return self._tokenizer.piece(token, opening).decode("latin-1")

        described = []
        for token, offset, score in zip(tokens, offsets, scores, strict=True):
            top = score and [(piece(other), logprob) for other, logprob in score[1]]
            described.append(Token(piece=piece(token), offset=offset, logprob=score and score[0], top=top))
            opening = opening and token in self._tokenizer.special
        return described


def _character_offsets(text: bytearray, starts: list[int]) -> list[int]:
    """For each byte position, the character that it falls in."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    offsets, characters, read = [], 0, 0
    for start in starts:
        characters += len(decoder.decode(text[read:start]))
        read = start
        # The start of a character that this byte does not continue becomes one replacement character.
        broken = bool(decoder.getstate()[0]) and (start >= len(text) or text[start] & 0xC0 != 0x80)
        offsets.append(characters + broken)
    return offsets
