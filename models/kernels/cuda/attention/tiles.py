"""List the tiles that the attention kernel may run with, for the device to choose among."""

from dataclasses import dataclass

import triton

from ....operations import Heads
from ....precision import HOPPER
from ...choosing.candidates import Contest, Work

NO_PASS = "each row by itself"  # in a small step, the L2 cache may share a prefix well enough


@dataclass(frozen=True)
class Tile:
    """Hold what one program takes at a time, and how it is launched. A row is one query head of one token.

    The keys' addresses are themselves loaded, so it takes two more stages to fetch one more block ahead.
    """

    rows: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"Triton, {self.rows} by {self.keys}, {self.warps} warps, {self.stages} stages"


@dataclass(frozen=True)
class _Tiles:
    """Hold the candidates for heads of some width. The first of each kind fits any card's shared memory."""

    decoding: tuple[Tile, ...]
    prompts: tuple[Tile, ...]
    hopper_prompts: tuple[Tile, ...] = ()  # which need more of it


# By the widest head that they are for, in numbers of 16 bits.
_TILES = {
    128: _Tiles(
        (Tile(16, 64, 4, 3), Tile(16, 32, 2, 3), Tile(16, 64, 4, 5)),
        (Tile(64, 64, 4, 3), Tile(128, 64, 8, 3)),
        (Tile(128, 128, 8, 3),),
    ),
    256: _Tiles(
        (Tile(16, 32, 4, 3), Tile(16, 32, 4, 5)),
        (Tile(32, 32, 4, 3), Tile(64, 32, 8, 3)),
        (Tile(128, 32, 8, 3),),
    ),
    512: _Tiles((Tile(16, 16, 4, 3),), (Tile(16, 32, 8, 3),), (Tile(32, 32, 8, 3),)),
}


def width_of(heads: Heads) -> int:
    return max(triton.next_power_of_2(heads.size), 16)


def _tiles_for(width: int, itemsize: int) -> _Tiles:
    """Return the candidates for heads of a width. float32 uses no tensor cores, and gets one small tile."""
    fitting = [tiles for widest, tiles in _TILES.items() if width <= widest and itemsize == 2]
    side = min(max(2048 // width, 16), 64)
    return fitting[0] if fitting else _Tiles((Tile(16, side, 4, 1),), (Tile(side, side, 4, 1),))


def attention_contests(heads: Heads, itemsize: int, capability: int | None) -> list[Contest]:
    """List the contests for some heads. Each size has the same candidates, since each is a compilation."""
    tiles = _tiles_for(width_of(heads), itemsize)
    prompts = tiles.prompts + (tiles.hopper_prompts if capability == HOPPER else ())
    # A pass is long and unmasked, which suits the largest tile.
    passes = (*dict.fromkeys([prompts[0], prompts[-1]]), NO_PASS)
    return [
        *(Contest(Work.DECODING, rows, tiles.decoding) for rows in (32, 256, 1024)),
        *(Contest(Work.PROMPTS, tokens, prompts) for tokens in (512, 4096)),
        *(Contest(Work.SHARED_PREFIX, rows, passes) for rows in (16, 128, 1024) if not heads.window),
    ]
