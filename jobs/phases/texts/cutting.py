"""Cut texts into chunks of at most so many tokens, at the most natural places."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from .measuring import Ruler

# Some tokenizers drop white space, or make one token of an endless word, so a chunk's characters are bounded too.
MAX_CHARACTERS_PER_TOKEN = 32
ALWAYS_ALLOWED_CHARACTERS = 1 << 15
SHORT_CHARACTERS_PER_TOKEN = 8  # a text with more for each allowed token seldom fits, and is not tried whole
SPARE_TOKENS = 8  # are read beyond a chunk, since the word that a window ends in is tokenised wrongly

_CLOSERS = r"""["'’”»›)\]」』）】》*_]*+"""  # noqa: RUF001
_SPACED_STOP = r"[.!?…؟۔।॥։።፧။។]"  # noqa: RUF001
_BARE_STOP = r"[。！？｡།]"  # noqa: RUF001
_STOP = f"(?:{_SPACED_STOP}|{_BARE_STOP})"
_BLANK = r"[^\S\r\n]"
_NEWLINE = r"(?:\r\n|\r(?!\n)|[\n\x85\u2028])"

# Each match ends where the next piece of text begins.
_PARAGRAPH = re.compile(rf"{_NEWLINE}(?:{_BLANK}*+{_NEWLINE})++|[\f\u2029]")
_SENTENCE_AND_LINE = re.compile(rf"{_STOP}{_CLOSERS}{_BLANK}*+{_NEWLINE}")
_UNWRAPPED_LINE = re.compile(rf"{_NEWLINE}(?![a-z])")  # wrapped prose most often goes on in lower case
_SENTENCE = re.compile(rf"{_SPACED_STOP}{_CLOSERS}\s++|{_BARE_STOP}++{_CLOSERS}\s*+")
_LINE = re.compile(_NEWLINE)
_WORD = re.compile(r"[^\S\xa0\u202f]++|[，、；\u200b]")  # noqa: RUF001
_BEST_FIRST = (_PARAGRAPH, _SENTENCE_AND_LINE, _UNWRAPPED_LINE, _SENTENCE, _LINE, _WORD)
_VISIBLE = re.compile(r"\S")
_JOINER = "\u200d"
_SKIN_TONES = range(0x1F3FB, 0x1F400)


def cut(texts: list[str], ruler: Ruler, tokens: int, overlap: int) -> list[list[str]]:
    """Cut each text into slices that have at most `tokens` tokens, each when it is tokenised by itself.

    Each starts up to `overlap` tokens before the last one ended, so with no overlap they join to exactly the text.
    Only one character that is by itself over `tokens` makes a longer chunk.
    """
    short = [text for text in texts if len(text) <= SHORT_CHARACTERS_PER_TOKEN * tokens]
    fitting = {text for text, count in zip(short, ruler.count(short), strict=True) if count <= tokens}
    return [
        [text] if text in fitting else list(_Cutter(text, ruler, tokens, overlap).chunks()) for text in texts
    ]


@dataclass(frozen=True, slots=True)
class _Span:
    """Hold a slice of a text, tokenised by itself. Every offset is into the whole text."""

    start: int
    end: int
    token_ends: list[int]

    def after(self, tokens: int) -> int:
        """Return where the first so many tokens end."""
        return self.token_ends[tokens - 1] if tokens > 0 else self.start


class _Cutter:
    """Own the cutting of one text. It tokenises little more than a chunk at a time, whatever the text's size."""

    def __init__(self, text: str, ruler: Ruler, tokens: int, overlap: int) -> None:
        self._text = text
        self._ruler = ruler
        self._tokens = tokens
        self._overlap = overlap
        self._max_characters = max(ALWAYS_ALLOWED_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * tokens)
        self._window_characters = 5 * (tokens + SPARE_TOKENS)  # a guess, which each window improves
        self._visible_end = len(text.rstrip())

    def chunks(self) -> Iterator[str]:
        start = done = 0
        while done < len(self._text):
            # An overlap that leaves no room for more text is given up.
            chunk = self._chunk(start, done) or self._chunk(done, done) or self._measure(done, done + 1)
            yield self._text[chunk.start : chunk.end]
            done = chunk.end
            start = self._overlap_start(chunk)

    def _measure(self, start: int, end: int) -> _Span:
        [ends] = self._ruler.token_ends([self._text[start:end]])
        return _Span(start, end, [start + one for one in ends])

    def _window(self, start: int) -> _Span:
        """Tokenise enough text to hold more than a chunk, or else all that a chunk could have."""
        furthest = min(len(self._text), start + self._max_characters)
        wanted = self._tokens + SPARE_TOKENS
        while True:
            window = self._measure(start, min(furthest, start + self._window_characters))
            if len(window.token_ends) >= wanted:
                self._window_characters = (window.after(wanted) - start) * 5 // 4 + 1
                return window
            if window.end == furthest:
                return window
            self._window_characters *= 2

    def _chunk(self, start: int, done: int) -> _Span | None:
        """Find the best chunk from `start` that ends after `done`, or return None if none fits."""
        window = self._window(start)
        ends = window.token_ends
        if len(ends) <= self._tokens and window.end == len(self._text):
            return window
        if len(ends) <= self._tokens:
            latest = window.end
            halfway = (done + latest) // 2
        else:  # one character may be several tokens, which all end where it does
            latest = window.after(bisect_left(ends, ends[self._tokens]))
            halfway = window.after((min(bisect_right(ends, done), self._tokens) + self._tokens) // 2)
        if self._would_strand_blanks(window, done, latest):
            latest = self._visible_end - 1
        latest = max(latest, done + 1)
        while latest > done:
            visible = _VISIBLE.search(self._text, done, latest)
            earliest = max(halfway, visible.end() if visible else done + 1)
            chunk = self._measure(start, self._best_end(done, earliest, latest))
            if len(chunk.token_ends) <= self._tokens:
                return chunk
            latest = min(chunk.end - 1, chunk.after(self._tokens))  # its end is tokenised otherwise alone
        return None

    def _would_strand_blanks(self, window: _Span, done: int, latest: int) -> bool:
        """Say whether a cut at `latest` leaves only white space, and so little that some text could go with it."""
        if window.end < len(self._text) or not done + 1 < self._visible_end <= latest:
            return False
        blanks = len(window.token_ends) - bisect_right(window.token_ends, self._visible_end)
        return blanks <= (self._tokens - self._overlap) // 2

    def _best_end(self, done: int, earliest: int, latest: int) -> int:
        """Return the last of the best kind of break from `earliest` to `latest`, or else cut between characters."""
        for kind in _BEST_FIRST:
            if breaks := self._breaks(kind, done, earliest, latest):
                return breaks[-1]
        return next((end for end in range(latest, done, -1) if self._parts_characters(end)), latest)

    def _overlap_start(self, chunk: _Span) -> int:
        """Return where the next chunk starts: at a sentence if that keeps most of the overlap, or else at a word."""
        count = len(chunk.token_ends)
        shared = min(self._overlap, count - 1) if chunk.end < len(self._text) else 0
        while shared > 0:
            earliest = max(
                chunk.after(count - shared), chunk.start + 1, chunk.end - self._max_characters // 2
            )
            latest = chunk.after(count - shared // 2)
            starts = (
                self._breaks(_SENTENCE, chunk.start, earliest, chunk.after(count - shared * 2 // 3) - 1)
                or self._breaks(_WORD, chunk.start, earliest, min(latest + 1, chunk.end - 1))
                or filter(self._parts_characters, range(earliest, chunk.end))
            )
            start = next(iter(starts), chunk.end)
            [alone] = self._ruler.count([self._text[start : chunk.end]])
            if alone <= self._overlap:
                return start
            shared -= 1
        return chunk.end

    def _breaks(self, kind: re.Pattern[str], start: int, earliest: int, latest: int) -> list[int]:
        """List the breaks of one kind from `earliest` to `latest`, looking from `start`."""
        # One character more is looked at, to see whether a break goes on.
        ends = (match.end() for match in kind.finditer(self._text, start, latest + 1))
        return [end for end in ends if earliest <= end <= latest]

    def _parts_characters(self, offset: int) -> bool:
        """Say whether a cut leaves whole what a reader sees as one character, such as a letter and its accent."""
        before = self._text[offset - 1]
        after = self._text[offset : offset + 1] or " "
        is_modifier = unicodedata.category(after).startswith("M") or ord(after) in _SKIN_TONES
        return not (is_modifier or _JOINER in (before, after) or before + after == "\r\n")
