"""Define what comes out of an engine: a request's result, or the reason that it cannot run."""

import base64
import struct
from collections.abc import Sequence
from typing import NotRequired, TypedDict

LOWEST_LOGPROB = -9999.0  # as OpenAI has it; JSON has no infinity
# A token's logprob, the likeliest tokens in its place with theirs, and its rank: 1 for the likeliest, 0 if unknown.
Score = tuple[float, list[tuple[int, float]], int]
# An embedding: its numbers, or those as little-endian float32 in base64, which is far quicker to write and to read.
Vector = list[float] | str


def packed(vector: Vector) -> str:
    """Return an embedding in base64."""
    if isinstance(vector, str):
        return vector
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def numbers_of(vector: Vector) -> list[float]:
    """Return an embedding as numbers."""
    if not isinstance(vector, str):
        return vector
    data = base64.b64decode(vector)
    return list(struct.unpack(f"<{len(data) // 4}f", data))


class Token(TypedDict):
    """Describe one token of a choice, for a request that asks for logprobs."""

    piece: str  # its bytes, one Latin-1 character each, since they may be part of a UTF-8 character
    offset: int  # where it starts in the prompt followed by the completion, in characters
    logprob: float | None
    top: list[tuple[str, float]] | None  # the likeliest pieces in its place, with their logprobs


class RankedToken(TypedDict):
    """Describe a token that stands, or could stand, at some place of a prompt. The keys are vLLM's."""

    logprob: float
    rank: int | None
    decoded_token: str | None


# For each of a prompt's tokens but the first: itself and the likeliest in its place, by their ids.
PromptLogprobs = list[dict[str, RankedToken] | None]


class ToolCall(TypedDict):
    """Hold one call of a function."""

    name: str
    arguments: str  # as JSON


class Classification(TypedDict):
    """Hold what a classifier makes of one text."""

    label: str | None  # the likeliest
    probs: list[float]  # of each label


class Choice(TypedDict):
    """Hold one finished sample of one prompt. The keys are a stored format."""

    text: str
    finish_reason: str
    token_ids: list[int]
    tokens: NotRequired[list[Token]]
    prompt_logprobs: NotRequired[PromptLogprobs]
    # Of each of the request's labels, of which only the differences count. The text is the likeliest. One that was
    # pruned has LOWEST_LOGPROB.
    label_logprobs: NotRequired[dict[str, float]]
    probabilities: NotRequired[dict[str, float]]  # which take the place of those once its row has ended
    question: NotRequired[str]  # of a task, that it answers
    stop_string: NotRequired[str]  # the one of the request's that ended it
    reasoning: NotRequired[str]  # the thinking, if it is not in the text
    tool_calls: NotRequired[list[ToolCall]]
    unfinished_thinking: NotRequired[bool]  # the output ended while the model was still thinking
    unfinished_call: NotRequired[bool]  # the output ended inside a call of a tool


class RowError(TypedDict):
    """Say why a row failed, in the form of OpenAI's errors."""

    code: str
    message: str
    param: str | None


class Result(TypedDict):
    """Hold a request's error, or what it asked for, with counts. The keys are a stored format."""

    id: int
    error: NotRequired[RowError]
    choices: NotRequired[list[Choice]]
    embeddings: NotRequired[Sequence[Vector]]
    classes: NotRequired[list[Classification]]
    scores: NotRequired[list[float]]
    was_cut: NotRequired[bool]  # its one text was embedded as far as the context holds it
    prompt_tokens: NotRequired[int]
    cached_tokens: NotRequired[int]
    completion_tokens: NotRequired[int]
    batch_time: NotRequired[float]
    batch_size: NotRequired[int]
    # The flag that made this worker refuse the row or cut it short, where the model itself would not have.
    limited_by: NotRequired[str]


class Refusal(Exception):
    """Say that one row cannot run. The others are not affected."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.error = RowError(code=code, message=message, param=param)

    def result(self, id: int) -> Result:
        """Make the result of the request that is refused."""
        return Result(id=id, error=self.error)


class OverWorkersLimit(Refusal):
    """Say that the row is too long for this worker, but not for the model."""

    def __init__(self, message: str, param: str, flag: str) -> None:
        super().__init__(message, param, "context_length_exceeded")
        self.flag = flag

    def result(self, id: int) -> Result:
        return Result(id=id, error=self.error, limited_by=self.flag)
