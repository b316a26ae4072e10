"""Which layers each stage of a pipeline gets."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from ..errors import ModelError

# The head runs for every generated token but for few prompt tokens. On SmolLM2-135M it takes 0.2 of the time
# that its size suggests when a job is mostly prompts, and 0.75 when it is mostly output. This share suits both.
HEAD_SHARE = 0.45


@dataclass(frozen=True)
class Footprint:
    """What one rank of a stage computes for a token, in multiplications, and what it holds, in bytes."""

    layers: int
    layer_work: float
    head_work: float
    layer_bytes: float
    table_bytes: float  # the embeddings
    head_bytes: float

    def work(self, stage: range) -> float:
        return len(stage) * self.layer_work + (stage.stop == self.layers) * HEAD_SHARE * self.head_work

    def bytes(self, stage: range) -> float:
        ends = (stage.start == 0) * self.table_bytes + (stage.stop == self.layers) * self.head_bytes
        return len(stage) * self.layer_bytes + ends


@dataclass(frozen=True)
class Seat:
    """What a rank offers its stage."""

    speed: float = 1.0
    memory: float = math.inf  # for weights
    begin: int | None = None
    end: int | None = None  # -1 for the model's own end
    most: int | None = None

    def takes(self, model: Footprint, stage: range) -> bool:
        return (
            self.begin in (None, stage.start)
            and (self.end in (None, stage.stop) or (self.end == -1 and stage.stop == model.layers))
            and (self.most is None or len(stage) <= self.most)
            and model.bytes(stage) <= self.memory
        )


def slowest(model: Footprint, seats: list[list[Seat]], stages: list[range]) -> float:
    return max(
        model.work(stage) / min(seat.speed for seat in own) for own, stage in zip(seats, stages, strict=False)
    )


def place_layers(model: Footprint, seats: list[list[Seat]]) -> list[range]:
    """Given each stage's ranks, the split whose slowest stage is fastest. Stages beyond the last layer get none."""
    pinned_last = [at + 1 for at, own in enumerate(seats) if {-1, model.layers} & {seat.end for seat in own}]
    seats = seats[: min([model.layers, *pinned_last])]
    if stages := _best(model, seats):
        return stages
    if not _best(model, [[replace(seat, memory=math.inf) for seat in own] for own in seats]):
        raise ModelError(
            f"the members' --layers and --max-layers allow no split of its {model.layers} layers"
        )
    needed = model.bytes(range(model.layers)) * len(seats[0])
    at_hand = [seat.memory / 1e9 for own in seats for seat in own]
    each = f" ({', '.join(f'{one:,.1f}' for one in at_hand)} GB on its ranks)" * (len(at_hand) > 1)
    raise ModelError(
        f"it does not fit: its weights need {needed / 1e9:,.1f} GB, and the worker has {sum(at_hand):,.1f} GB "
        f"at hand for them{each}. Use --quantize int8, or a group with more memory"
    )


def _best(model: Footprint, seats: list[list[Seat]]) -> list[range] | None:
    # For each number of layers placed: the slowest stage's time, the sum of squares to break ties, and the cuts.
    reached: dict[int, tuple[float, float, list[int]]] = {0: (0.0, 0.0, [0])}
    for own in seats:
        before, reached, speed = reached, {}, min(seat.speed for seat in own)
        for begin, (worst, squares, cuts) in before.items():
            for end in range(begin + 1, model.layers + 1):
                if all(seat.takes(model, range(begin, end)) for seat in own):
                    time = model.work(range(begin, end)) / speed
                    option = (max(worst, time), squares + time**2, [*cuts, end])
                    reached[end] = min(reached.get(end, option), option)
    return [range(*pair) for pair in pairwise(reached[model.layers][2])] if model.layers in reached else None
