"""Show a row's prompt and its answers as plain text, whatever its dialect and endpoint."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ...engine.requests import IMAGE_MARK, Choice, Input, Refusal, numbers_of
from ..protocol.dialects import native
from ..protocol.endings import Answered, Ending, Skipped
from ..protocol.options import JobOptions
from ..protocol.parameters import NAMES
from ..protocol.rows import dialect_of, parse_row
from .old_parts import UNRANKED
from .outcomes import Outcome

if TYPE_CHECKING:
    from ..sources.templates import Template

SHOWN_CHARACTERS = 4000  # of one text
SHOWN_TEXTS = 40  # of one row's cells, or of its messages


@dataclass(frozen=True)
class ShownAnswer:
    """Hold one choice, vector, class or score of a row, as text."""

    text: str
    question: str | None = None  # of a task
    confidence: float | None = None


@dataclass(frozen=True)
class ShownText:
    """Hold a cell under its column's name, or a message under its role. A bare prompt has no name."""

    name: str
    text: str


@dataclass(frozen=True)
class ShownInput:
    """Hold a row as a reader tells it from the others. Each text is shortened."""

    own: list[ShownText]  # the cells that its template uses, or else its last question
    others: list[ShownText]  # any custom_id, and then its other columns
    prompt: list[ShownText]  # before any chat template


def shortened(text: str, most: int = SHOWN_CHARACTERS) -> str:
    """Cut the middle out of a long text, since rows may differ only at its start or only at its end."""
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[len(text) - most // 2 :]}"


def prompt_of(row: Outcome, options: JobOptions) -> str:
    """Return a row's prompt before any chat template. A row that is no valid request is shown as it came."""
    texts = _prompt(row, _parsed(row, options))
    return "\n\n".join(f"{one.name}: {one.text}" if one.name else one.text for one in texts)


def input_of(row: Outcome, options: JobOptions) -> ShownInput:
    parsed, value = _parsed(row, options), row.input_row()
    prompt = _prompt(row, parsed)
    if options.template:
        columns = value.get("columns") if isinstance(value.get("columns"), dict) else {}
        used = list(filter(_template(options.template, options.system, options.query).uses, columns))
    else:
        columns, used = dialect_of(value).own_columns(value), []
        if dialect_of(value) is native:  # whose parameters stand among the user's own fields
            columns = {name: cell for name, cell in columns.items() if name not in NAMES}
    others = [name for name in columns if name not in used and columns[name] not in (None, "")]
    others.sort(key=lambda name: name != "custom_id")
    questions = [one for one in prompt if one.name not in ("system", "developer", "assistant")] or prompt
    own = _cells(columns, used) or (questions[-1:] if questions[-1:] and questions[-1].name else questions)
    return ShownInput(*map(_shortened_all, (own, _cells(columns, others), prompt)))


@lru_cache(16)
def _template(prompt: str, system: str | None, query: str | None) -> "Template":
    from ..sources.templates import Template  # which loads Jinja

    return Template(prompt, system, query)


def _parsed(row: Outcome, options: JobOptions) -> Input | None:
    try:
        return parse_row(row.input_row(), options).request.input
    except Refusal:
        return None


def _prompt(row: Outcome, input: Input | None) -> list[ShownText]:
    if not input:
        return [] if row.given.json == b"null" else [ShownText("", row.given.json.decode(errors="replace"))]
    texts = [(message["role"], message.get("content") or "") for message in input.messages or ()]
    texts = texts or [("", text) for text in (*input.queries, *input.prompts)]
    return [ShownText(name, str(text).replace(IMAGE_MARK, "[image]")) for name, text in texts]


def _cells(columns: dict[str, Any], names: list[str]) -> list[ShownText]:
    cells = ((name, columns[name]) for name in names[:SHOWN_TEXTS])
    return [
        ShownText(name, cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False))
        for name, cell in cells
    ]


def _shortened_all(texts: list[ShownText]) -> list[ShownText]:
    if (left_out := len(texts) - SHOWN_TEXTS) > 0:
        texts = [texts[0], ShownText("", f"[{left_out:,} more]"), *texts[1 + left_out :]]
    return [ShownText(shortened(one.name, 200), shortened(one.text)) for one in texts]


def answers_of(ending: Ending) -> list[ShownAnswer]:
    """List a row's answers. A row that failed has none."""
    if not isinstance(ending, Answered):
        return [ShownAnswer(f"Skipped: {ending.why}")] if isinstance(ending, Skipped) else []
    result = ending.result
    vectors = map(numbers_of, result.get("embeddings", ()))
    return [
        *map(_from_choice, result.get("choices", ())),
        *(ShownAnswer(f"An embedding of {len(vector):,} numbers") for vector in vectors),
        *(
            ShownAnswer(one["label"] or str(one["probs"]), confidence=max(one["probs"]))
            for one in result.get("classes", ())
        ),
        *(ShownAnswer(f"A score of {score:g}") for score in result.get("scores", ()) if score > UNRANKED),
    ]


def _from_choice(choice: Choice) -> ShownAnswer:
    called = [f"{call['name']}({call['arguments']})" for call in choice.get("tool_calls", ())]
    confidence = max(choice.get("probabilities", {}).values(), default=None)
    return ShownAnswer("\n".join(filter(None, [choice["text"], *called])), choice.get("question"), confidence)
