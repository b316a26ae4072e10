"""Spell generated answers and gold ones so that those which mean the same are equal."""

import json
import re
from decimal import Context, Decimal
from typing import Any

from ...storage.errors import Refused
from ..labelling.gold import loosely

FINAL_MARK = "####"  # before the result of a worked answer, as in GSM8K
_NUMBER = re.compile(
    r"""(?P<sign>[-+]?) (?:\\?[$€£¥₹]\s?)? (?P<late_sign>-?)
    (?P<digits> (?: [1-9]\d{0,2}(?:,\d{3})+ | [1-9]\d* | 0 | (?=\.\d) ) (?:\.\d+)? (?:e[-+]?\d{1,2})? )
    (?: \s?/\s? (?P<divisor>[1-9]\d*) )?
    \s? (?:\\?[%$€£¥₹])? [.,]?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_LONGEST_NUMBER = 200  # characters
_EXACT = Context(prec=_LONGEST_NUMBER)


def as_number(text: str) -> str | None:
    """Spell a number in one way, or return None for other text, such as 1,5, which is in doubt, or 007."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if len(text) > _LONGEST_NUMBER or not (match := _NUMBER.fullmatch(text)):
        return None
    size = _EXACT.divide(Decimal(match["digits"].replace(",", "")), Decimal(match["divisor"] or 1))
    sign = "-" if size and "-" in (match["sign"], match["late_sign"]) else ""
    return sign + format(size.normalize(_EXACT), "f")


def text_of(cell: Any) -> str:
    """Return a cell as it was typed, which for a list, an object or a boolean is as JSON."""
    if isinstance(cell, bool | list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return "" if cell is None else str(cell).strip()


def canonical(value: Any) -> str:
    """Spell a value without what does not count: what `loosely` drops, a number's form, and a list's order."""
    if isinstance(value, list):
        return json.dumps(sorted(map(canonical, value)), ensure_ascii=False)
    if isinstance(value, dict):
        stated = {loosely(name): canonical(own) for name, own in value.items() if own is not None}
        return json.dumps(stated, ensure_ascii=False, sort_keys=True)
    text = text_of(value)
    return as_number(text) or loosely(text)


class Extractor:
    """Find the part of an answer that is to be judged, by the user's regular expression if there is one."""

    def __init__(self, pattern: str | None) -> None:
        try:
            self._pattern = re.compile(pattern) if pattern else None
        except (re.error, OverflowError, RecursionError) as error:
            raise Refused(f"--extract is not a valid regular expression: {error}.") from None

    def from_answer(self, text: str) -> str | None:
        """Take the last match, or the first of its groups that took part. Return None if nothing matches."""
        if not self._pattern:
            return text.strip()
        if not (matches := [match for match in self._pattern.finditer(text) if match[0]]):
            return None
        return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()

    def from_gold(self, text: str) -> str:
        """Take the result of a gold answer, which may be worked out as the model's is, or stand alone."""
        _, mark, result = text.rpartition(FINAL_MARK)
        if as_number(result):
            return result.strip()
        if not self._pattern:
            return text
        return self.from_answer(text) or (result.strip() if mark else "") or text
