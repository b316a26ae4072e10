"""Define one request to an engine."""

from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from typing import Any

from .input import Input
from .result import Refusal
from .sampling import Sampling
from .tasks import Classify, Embed, Generate, GenerateOrPool, Task

_GENERATING_ONLY = ("grammar", "echo", "logprobs", "prompt_logprobs", "allowed_token_ids", "n", "best_of")


@dataclass(frozen=True)
class Scheduling:
    """Say when and where a request runs. None of it is part of the key under which an answer is stored."""

    priority: int = 0
    job: int = 0  # rows of different jobs take turns
    has_siblings: bool = False  # other requests of its row share most of its prompt, and should run beside it
    row: int = 0  # in its job, by which its siblings are known
    adapter: int = 0  # the number that the model manager has given the row's LoRA adapter, if it has one


@dataclass(slots=True)
class Request:
    """Say what a model is to read, what it is to do with that, and how urgently.

    The rows of a job share their frozen parts. The names and the defaults of the fields of its input, its sampling and
    its task are a stored format, since they make the key of a stored answer. No two of those may have the same name.
    """

    input: Input = field(default_factory=Input)
    sampling: Sampling = field(default_factory=Sampling)
    task: Task = field(default_factory=Generate)
    scheduling: Scheduling = Scheduling()
    id: int = 0
    seed: int = 0  # of its samples

    @property
    def max_tokens(self) -> int | None:
        """Return the most tokens that a sample may have, or None if only the context limits that."""
        return self.task.max_tokens if isinstance(self.task, Generate) else 0


def adopt_pooling(request: Request, task: GenerateOrPool, model: str, embeds: bool) -> None:
    """Make a request that names no endpoint ask for what its model does, which is to embed or else to classify."""
    only = f"{model} only {'makes embeddings' if embeds else 'classifies'}"
    if request.input.messages is not None:
        raise Refusal(f"{only}, and takes no chat. Leave out --system.", "model")
    stated = stated_fields(request.sampling, task)
    if name := next((name for name in _GENERATING_ONLY if name in stated), None):
        param = "response_format" if name == "grammar" else name
        raise Refusal(f"{only}, so it cannot honour {param}.", param)
    request.task = (Embed if embeds else Classify)(**vars(task.pool))
    request.sampling = Sampling()


def stated_fields(*parts: Any) -> dict[str, Any]:
    """Return, by name, the fields of some parts of a request that differ from their defaults, nested ones too."""
    stated = {}
    for part in parts:
        defaults = _defaults(type(part))
        for name, value in vars(part).items():
            if value != defaults[name]:
                stated |= stated_fields(value) if hasattr(value, "__dataclass_fields__") else {name: value}
    return stated


@cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {
        one.name: one.default if one.default_factory is MISSING else one.default_factory()
        for one in fields(kind)
    }
