"""Decide which replica gets each row, so that loads are level and a prefix is computed on one. It needs no engine."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from ...engine.requests import Request
from ..policy import backlog_tokens

# This is about a page of the KV cache. Prompts are compared in blocks, which grow after the 16th.
BLOCK_CHARACTERS = 64
UNEVENNESS = 0.35  # by which a replica's load may miss the level, to keep a prefix whole
WORTHWHILE_BLOCKS = 3  # that a prefix must have to be worth all of that
REMEMBERED_BLOCKS = 1 << 18
_SEVERAL = -1  # in place of a replica


@dataclass(slots=True)
class _Row:
    """Hold the requests of one row, which are never parted."""

    places: list[int]  # among the requests that are being shared
    tokens: int
    text: str
    blocks: list[int]  # each is a hash of all the text up to its end


class Sharer:
    """Own the memory of which replica has had each prefix."""

    def __init__(self) -> None:
        self._homes: dict[int, int] = {}  # by block

    def share(self, model: str, requests: Sequence[Request], loads: Mapping[int, int]) -> list[int]:
        """Return a replica for each request, given the tokens that each of those to choose from still has to do.

        Rows go where their prefix has been, if there is room. The others are sorted, and cut into one run for each
        replica at places where neighbours have little in common.
        """
        rows = sorted(_rows_of(model, requests), key=lambda row: row.text)
        shares: dict[int, list[_Row]] = {replica: [] for replica in loads}
        loads = dict(loads)
        most = (1 + UNEVENNESS) * (sum(loads.values()) + sum(row.tokens for row in rows)) / len(loads)
        by_prefix: dict[int, list[_Row]] = defaultdict(list)
        for row in rows:
            by_prefix[next((block for block in reversed(row.blocks) if block in self._homes), 0)].append(row)
        homeless = []
        for block, alike in by_prefix.items():
            home, tokens = self._homes.get(block, _SEVERAL), sum(row.tokens for row in alike)
            if home in loads and loads[home] + tokens <= most:
                shares[home] += alike
                loads[home] += tokens
            else:
                homeless += alike
        for replica, run in _cut(sorted(homeless, key=lambda row: row.text), loads).items():
            shares[replica] += run
        self._remember(shares)
        chosen = {place: replica for replica, own in shares.items() for row in own for place in row.places}
        return [chosen[place] for place in range(len(requests))]

    def _remember(self, shares: Mapping[int, list[_Row]]) -> None:
        if len(self._homes) > REMEMBERED_BLOCKS:  # no cache holds the older ones any more
            self._homes.clear()
        for replica, rows in shares.items():
            for block in {block for row in rows for block in row.blocks}:
                self._homes[block] = replica if self._homes.get(block, replica) == replica else _SEVERAL


def _rows_of(model: str, requests: Sequence[Request]) -> list[_Row]:
    rows: dict[object, _Row] = {}
    for place, request in enumerate(requests):
        scheduling, input = request.scheduling, request.input
        key = (scheduling.job, scheduling.row) if scheduling.has_siblings else place
        if key not in rows:
            texts = [*input.queries[:1], *input.prompts[:1]] or [
                one["content"] for one in input.messages or ()
            ]
            text = "\n".join(map(str, texts))
            rows[key] = _Row([], 0, text, _blocks(text, hash((model, *input.images[:1]))))
        rows[key].places.append(place)
        rows[key].tokens += backlog_tokens(request)
    return list(rows.values())


def _blocks(text: str, block: int) -> list[int]:
    blocks, start = [], 0
    while (end := start + max(BLOCK_CHARACTERS, start // 16)) <= len(text):
        blocks.append(block := hash((block, text[start:end])))
        start = end
    return blocks


def _cut(rows: list[_Row], loads: Mapping[int, int]) -> dict[int, list[_Row]]:
    """Cut sorted rows into the runs that level the loads. The replica with the least takes whatever is left."""
    before = [0, *accumulate(row.tokens for row in rows)]  # the tokens before each place for a cut
    severed = [0, *(sum(map(int.__eq__, one.blocks, other.blocks)) for one, other in pairwise(rows)), 0]
    waiting = sorted(loads, key=loads.__getitem__)
    runs, start = {}, 0
    while len(waiting) > 1 and start < len(rows):
        level = (before[-1] - before[start] + sum(loads[one] for one in waiting)) / len(waiting)
        replica = waiting.pop()
        target, leeway = before[start] + level - loads[replica], UNEVENNESS * level
        places = range(
            bisect_left(before, target - leeway, start), bisect_right(before, target + leeway, start)
        )
        above = bisect_left(before, target, start, len(rows))
        end = min(
            places or (max(above - 1, start), above),
            key=lambda place: severed[place] + WORTHWHILE_BLOCKS * abs(before[place] - target) / leeway,
        )
        runs[replica], start = rows[start:end], end
    return runs | {waiting[0]: rows[start:]}
