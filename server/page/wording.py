"""Word numbers, times and statuses for the page. These are the templates' filters."""

import re
import time

from markupsafe import Markup

from ...jobs.labelling.judging import Confusion
from ...jobs.watching.pace import seconds_of

STATUS_WORDS = {"initialized": "starting", "model_loaded": "running"}


def number(value: float) -> str:
    """Write a number with three significant digits at least."""
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float, digits: int = 0) -> str:
    return f"{share:.{digits}%}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    if seconds < 2 * 86_400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86_400:.0f} days"


def from_now(stamp: str) -> str:
    seconds = seconds_of(stamp) - time.time()
    if abs(seconds) < 10:
        return "just now"
    return f"in {duration(seconds)}" if seconds > 0 else f"{duration(-seconds)} ago"


def clock(stamp: str) -> str:
    return f"{stamp[:10]} {stamp[11:19]} UTC"


def status_word(status: str) -> str:
    return STATUS_WORDS.get(status, status).replace("_", " ")


def file_name(location: str) -> str:
    return location.rstrip("/").rpartition("/")[2]


def model_name(name: str) -> str:
    """Shorten a model's name. A folder is known by its last name."""
    return file_name(name) if name.startswith("/") else name


def breakable(label: str) -> Markup:
    """Let a label break after an underscore or a slash, and within a word only if no phone could show it whole."""
    pieces = re.sub(r"[_/]+|[^\s_/]{24}", "\\g<0>\0", label).split("\0")
    return Markup("<wbr>").join(pieces)


def mix_ups(confusion: Confusion) -> list[tuple[str, str, int]]:
    """List a matrix's commonest mistakes, each as a gold label, the label that was given, and its rows."""
    labels = confusion["labels"]
    cells = [
        (gold, given, rows)
        for gold, counts in zip(labels, confusion["counts"], strict=True)
        for given, rows in zip(labels, counts, strict=True)
        if rows and given != gold
    ]
    return sorted(cells, key=lambda cell: -cell[2])[:5]


def sentence(message: str) -> str:
    """Make a sentence of an error that is worded to follow a colon, unless it starts with a name such as a file's."""
    first_word = message.partition(" ")[0]
    return message[0].upper() + message[1:] if first_word.isalpha() else message
