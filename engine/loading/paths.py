"""Work out which path a model takes, and the memory that it needs there, without reading weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...models.checkpoints.pooling_tasks import pooling_task
from ...models.errors import NotPageable, loading
from ...models.loading.sizing import footprint, whole_bytes
from ...models.pooling.tuning import Tuning
from ...models.splitting.placement import Footprint
from ..options import EngineOptions

PAGED_PATH = "the paged path"
_UNQUANTISED = ", with no quantisation"


class _Pools(NotPageable):
    """Say that a model takes the general path because it pools each text into a vector."""


def general_path(reason: NotPageable, options: EngineOptions) -> str:
    unquantised = _UNQUANTISED if options.quantize and not isinstance(reason, _Pools) else ""
    return f"the general path, on one rank, since {reason}{unquantised}"


def describe_tuning(tuning: Tuning, options: EngineOptions) -> str:
    """Say how a pooling model's batches run, as the rest of its path."""
    batches = f", in packed batches with {tuning.attention}" if tuning.attention else ", in padded batches"
    if tuning.layers:
        return f"{batches}, on {tuning.layers}"
    return batches + (_UNQUANTISED if options.quantize else "")


def paged_footprint(folder: Path, config: Any, options: EngineOptions, device: str, tensor: int) -> Footprint:
    """Size a model on the paged path, or raise NotPageable. The options' dtype must not be "auto"."""
    with loading():
        if task := pooling_task(folder, config):
            raise _Pools(f"it {task}")
        return footprint(config, device, options.precision(device), tensor, options.trust_remote_code)


@dataclass(frozen=True)
class Needs:
    """Say what one model would take, in bytes, over all its ranks. The cache is known only on the paged path."""

    path: str
    weights: int
    cache_per_token: int | None = None
    cache_per_row: int | None = None  # for the states of recurrent layers


def foresee(folder: Path, config: Any, options: EngineOptions, device: str) -> Needs:
    """Predict a model's path and memory. A worker may still find, as it loads, that it needs the general path."""
    try:
        sizes = paged_footprint(folder, config, options, device, tensor=1)
    except NotPageable as reason:
        with loading():
            weights = whole_bytes(config, options.dtype, options.trust_remote_code)
        return Needs(general_path(reason, options), weights)
    return Needs(PAGED_PATH, round(sizes.bytes(range(sizes.layers))), sizes.token_bytes, sizes.state_bytes)
