"""Which layers each stage of a pipeline gets."""

from itertools import pairwise
from typing import Any

from .errors import NotPageable

# The head runs for every generated token but for few prompt tokens. This share suits both kinds of job.
HEAD_SHARE = 0.65


def split_layers(config: Any, ranks: int) -> list[range]:
    """Stages of nearly equal cost, counting the output head. There are never more stages than layers."""
    if config.is_encoder_decoder:
        raise NotPageable("it has an encoder")
    config = config.get_text_config()
    if not all(isinstance(getattr(config, name, None), int) for name in ("num_hidden_layers", "hidden_size")):
        raise NotPageable("its config does not describe a stack of like layers")
    layers, width = config.num_hidden_layers, config.hidden_size
    stages = min(ranks, layers)
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * width
    head = HEAD_SHARE * config.vocab_size / (3 * width + 3 * inner)  # in layers
    last = max(1, round((layers + head) / stages - head))
    last = min(last, layers - stages + 1) if stages > 1 else layers
    cuts = [(layers - last) * stage // max(stages - 1, 1) for stage in range(stages)]
    return [range(begin, end) for begin, end in pairwise([*cuts, layers])]
