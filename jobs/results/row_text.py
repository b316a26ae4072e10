"""Show a row's prompt and its answers as plain text, whatever its dialect and endpoint."""

from dataclasses import dataclass

from ...engine.requests import IMAGE_MARK, Choice, Refusal, numbers_of
from ..protocol.endings import Answered, Ending, Skipped
from ..protocol.options import JobOptions
from ..protocol.rows import parse_row
from .old_parts import UNRANKED
from .outcomes import Outcome


@dataclass(frozen=True)
class ShownAnswer:
    """Hold one choice, vector, class or score of a row, as text."""

    text: str
    question: str | None = None  # of a task
    confidence: float | None = None


def prompt_of(row: Outcome, options: JobOptions) -> str:
    """Return a row's prompt before any chat template. A row that is no valid request is shown as it came."""
    try:
        input = parse_row(row.input_row(), options).request.input
    except Refusal:
        return "" if row.given.json == b"null" else row.given.json.decode(errors="replace")
    if input.messages:
        texts = [f"{message['role']}: {message.get('content') or ''}" for message in input.messages]
    else:
        texts = [str(text) for text in (*input.queries, *input.prompts)]
    return "\n\n".join(texts).replace(IMAGE_MARK, "[image]")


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
