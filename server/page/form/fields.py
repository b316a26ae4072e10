"""Hold the form's fields, and make a job's options of them. No field can name a file or a folder of the server."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, field_validator

from ....jobs.phases.aliases import resolve_for_caller
from ....jobs.phases.job_options import checked_options, overlaid
from ....jobs.protocol.json_codec import digest
from ....jobs.protocol.options import JobOptions
from ....storage.errors import Refused
from .tasks import options_in

TRIAL_ROWS = 20
# Each of these fields holds the option of its name, as text.
ONE_LINE = ("name", "model", "gold", "embedder", "encoding", "examples_encoding")
SEVERAL_LINES = ("template", "system")
TICKED = ("skip_empty", "raw")
PARAMETERS = ("max_tokens", "temperature")  # which take the place of every row's own
ENCODINGS = {"input": "encoding", "examples": "examples_encoding"}  # the field for each role's file
QUOTING = {"yes": True, "no": False}

_BETWEEN = ",;\t\n\uff0c\u3001\uff1b\u060c"  # with the marks of Chinese, Japanese and Arabic
_QUOTED = r' *["“„]((?:[^"“”„\n]|""){1,2000})["”“] *'
_LABEL = re.compile(rf"{_QUOTED}(?=[{_BETWEEN}]|$)|([^{_BETWEEN}]+)")
_DESCRIBED = re.compile(rf'(?:{_QUOTED}|([^{_BETWEEN}:"“„]+)):(?:[ \t](.*))?')
_PYTHON_LIST = re.compile(r"\s*\[\s*'.*'\s*\]\s*", re.DOTALL)


class JobForm(BaseModel):
    """Hold the form's fields, as they were typed. A box that is not ticked is empty."""

    upload: str = ""  # the id of the input
    examples_upload: str = ""
    name: str = ""
    model: str = ""
    template: str = ""
    system: str = ""
    labels: str = ""
    gold: str = ""
    embedder: str = ""
    task: str = ""
    max_tokens: str = ""
    temperature: str = ""
    encoding: str = ""
    examples_encoding: str = ""
    quoting: str = ""
    skip_empty: str = ""
    raw: str = ""

    @field_validator("*")
    @classmethod
    def _with_plain_line_ends(cls, text: str) -> str:
        return text.replace("\r\n", "\n").replace("\0", "")

    @property
    def fingerprint(self) -> str:
        return digest(self.model_dump()).hex()

    @property
    def uploads(self) -> dict[str, str]:
        """Map the role of each file that has been sent to its id."""
        return {
            role: one for role, one in {"input": self.upload, "examples": self.examples_upload}.items() if one
        }

    def options(
        self, queue: str, aliases: dict[str, str], examples: str | None = None, is_trial: bool = False
    ) -> JobOptions:
        """Make the job's options, or raise Refused or a Refusal. `examples` is the name of that upload.

        A field comes before what the task says.
        """
        labels = read_labels(self.labels)
        stated: dict[str, Any] = {name: getattr(self, name).strip() for name in ONE_LINE}
        stated |= {name: text for name in SEVERAL_LINES if (text := getattr(self, name)).strip()}
        stated |= {name: bool(getattr(self, name)) for name in TICKED}
        stated |= {
            "labels": list(labels),
            "descriptions": {one: text for one, text in labels.items() if text},
        }
        stated |= {"examples": examples and [examples], "set": self._parameters(), "queue": queue}
        stated |= {"sample": TRIAL_ROWS} if is_trial else {}
        stated = {name: value for name, value in stated.items() if value}
        if self.quoting in QUOTING:
            stated["quoting"] = QUOTING[self.quoting]
        options = checked_options(overlaid(options_in(self.task), stated))
        for model in models_named(options):
            resolve_for_caller(model, aliases)
        return options

    def _parameters(self) -> dict[str, float]:
        found: dict[str, float] = {}
        if text := self.max_tokens.strip():
            if not re.fullmatch("[0-9]{1,9}", text):
                raise Refused("“Max tokens” should be a whole number, such as 256.")
            found["max_tokens"] = int(text)
        if text := self.temperature.strip():
            with suppress(ValueError):
                found["temperature"] = float(text.replace(",", "."))
            if not 0 <= found.get("temperature", -1) < math.inf:
                raise Refused("“Temperature” should be a number from 0 up, such as 0.8.")
        return found


def models_named(options: JobOptions) -> list[str]:
    """List every model that a job's options name, those of its phases too."""
    each = [options, *map(options.of_phase, options.phases)]
    named = [name for one in each for name in (*one.models, one.set.get("model"), one.default.get("model"))]
    return list(dict.fromkeys(str(name) for name in named if name))


def read_labels(text: str) -> dict[str, str]:
    """Map each label to its description, which may be empty.

    Labels stand between commas, semicolons, tabs and line ends, in any mix, and quotes keep one together. Among
    several lines, one such as `card: lost or stolen` describes its label.
    """
    if re.match(r'\s*[\[{]\s*"', text):
        return _json_labels(text)
    if _PYTHON_LIST.fullmatch(text):
        raise Refused("“Labels” takes no brackets or single quotes. Write them as in: card, login")
    lines = text.strip().split("\n")
    pairs = [pair for line in lines for pair in _labels_in(line, may_describe=len(lines) > 1)]
    if len(dict(pairs)) < len(pairs):  # as in "Topic: card" and "Topic: loan"
        pairs = _labels_in(text, may_describe=False)
    if len(pairs) == 1:
        raise Refused("“Labels” needs two or more, with commas between them or one on each line.")
    return _distinct(pairs)


def _labels_in(line: str, may_describe: bool) -> list[tuple[str, str]]:
    if may_describe and (described := _DESCRIBED.fullmatch(line)):
        quoted, plain, description = described.groups("")
        if label := (quoted.replace('""', '"') or plain).strip():
            return [(label, description.strip())]
    cells = (quoted.replace('""', '"') or plain for quoted, plain in _LABEL.findall(line))
    return [(cell.strip(), "") for cell in cells if cell.strip()]


def _json_labels(text: str) -> dict[str, str]:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refused(f"“Labels” starts as JSON, and is not valid: {error}.") from None
    pairs = list(given.items()) if isinstance(given, dict) else [(label, "") for label in given]
    if not all(isinstance(one, str) for pair in pairs for one in pair):
        raise Refused("each of the “Labels”, and each description, should be a text in quotes.")
    return _distinct(pairs)


def _distinct(pairs: list[tuple[str, str]]) -> dict[str, str]:
    for label, count in Counter(label for label, _ in pairs).most_common(1):
        if count > 1:
            raise Refused(f"“Labels” holds {label[:60]!r} twice. Remove one.")
    return dict(pairs)


def written_labels(labels: dict[str, str]) -> str:
    """Write labels and their descriptions as one would type them, or as JSON if they would not be read back so."""
    text = "\n".join(f"{label}: {words}" if words else label for label, words in labels.items())
    with suppress(Refused):
        if list(read_labels(text).items()) == list(labels.items()):
            return text
    return json.dumps(labels if any(labels.values()) else list(labels), ensure_ascii=False)
