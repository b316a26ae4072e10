"""Define the kinds of work that a request can ask of a model."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, get_args

from .result import Refusal


class _Task:
    """Hold the words in which a task is refused."""

    action: ClassVar[str]  # to follow "cannot"
    param: ClassVar[str] = "url"  # with which a row asks for it

    def unsupported(self) -> Refusal:
        """Return the refusal for when no worker's engine can do this task."""
        message = f"this engine cannot {self.action}. Use batchline's own."
        return Refusal(message, self.param, "unsupported_parameter")


@dataclass(frozen=True)
class ToolUse:
    """Hold the tools that a chat offers, and which of them the reply may or must call."""

    tools: list[dict[str, Any]] = field(default_factory=list)  # as OpenAI describes them
    tool_choice: str = "auto"  # or "none" or "required"
    allowed_tools: list[str] = field(default_factory=list)  # by name. Empty: all of them
    parallel_tool_calls: bool = True

    @property
    def is_required(self) -> bool:
        return self.tool_choice == "required"

    def callable(self) -> dict[str, dict[str, Any]]:
        """Return the functions that the reply may call, by name."""
        if self.tool_choice == "none":
            return {}
        functions = {tool["function"]["name"]: tool["function"] for tool in self.tools}
        return {name: functions[name] for name in self.allowed_tools or functions}


@dataclass(frozen=True)
class Generate(_Task):
    """Continue each prompt, or answer the chat. With a max_tokens of 0, only score the prompt."""

    action = "generate text"

    max_tokens: int | None = 16  # None: until the context is full
    fit_context: bool = False  # max_tokens is only a default, and shrinks to the room that the prompt leaves
    min_tokens: int = 0
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    echo: bool = False
    logprobs: int | None = None  # how many alternatives to list beside each token's own
    prompt_logprobs: int | None = None  # the same, for each of the prompt's tokens
    grammar: tuple[str, Any] | None = None  # ("json", schema), ("regex", pattern) or ("choice", texts)
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    separate_reasoning: bool | None = None  # None: only from a structured answer
    tool_use: ToolUse = ToolUse()

    @property
    def prompt_alternatives(self) -> int | None:
        """Return how many tokens to score beside each of the prompt's own, or None if the prompt is not scored."""
        counts = (self.logprobs if self.echo else None, self.prompt_logprobs)
        return max((count for count in counts if count is not None), default=None)


@dataclass(frozen=True)
class ScoreLabels(_Task):
    """Find how likely each label is, among the labels, as the answer to each prompt. Nothing is generated."""

    action = "score labels"
    param = "candidate_labels"

    labels: list[str]
    prunes: bool = False  # it may leave out labels that together have next to none of the probability


@dataclass(frozen=True)
class Pool(_Task):
    """Hold the settings of the three tasks that reduce a whole text to one vector."""

    dimensions: int | None = None  # that an embedding should have
    use_activation: bool = True  # a classifier's logits become probabilities


class Embed(Pool):
    """Make each prompt's embedding."""

    action = "make embeddings"


class Classify(Pool):
    """Find the probability of each of the model's own classes, for each prompt."""

    action = "classify"


class ScorePairs(Pool):
    """Score how well each prompt fits its query."""

    action = "score pairs"


@dataclass(frozen=True)
class GenerateOrPool(Generate):
    """Do whatever the model does, for a row that names no endpoint, such as a template's.

    It is a `Generate` to all but an engine that finds that the model only embeds or classifies.
    """

    pool: Pool = Pool()


Task = Generate | GenerateOrPool | ScoreLabels | Embed | Classify | ScorePairs
TASKS: frozenset[type[Task]] = frozenset(get_args(Task))
