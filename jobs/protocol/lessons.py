"""Define what a job learns from examples and hands on to its workers. The names are a stored format."""

from pydantic import BaseModel, ConfigDict


class Example(BaseModel):
    """Hold a text with its gold label. The text is a row's own part of its prompt."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    text: str
    label: str


class StoredHeads(BaseModel, frozen=True):
    """Say where the heads that turn a job's vectors into labels are in the store."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    key: str
    sha256: str


class Lesson(BaseModel):
    """Say how a phase's rows are asked and answered, beyond what the user has stated. Each mapping is by question."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    embeds: bool = False  # the model is asked for the vector of a row's text, whatever the row asks
    heads: StoredHeads | None = None  # which turn that vector into labels
    shown: dict[str, list[Example]] = {}  # in the prompt of every row that does not bring its own
    scales: dict[str, float] = {}  # by which the labels' logprobs are multiplied, to calibrate them
