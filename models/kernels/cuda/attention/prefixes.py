"""Find the prefixes that a step's chunks share, and plan one pass over each for all of them. This runs on the host.

A page's keys follow from all the tokens before it, so chunks that have a page in common share everything up to there.
"""

from dataclasses import dataclass

import numpy as np

from ....step import PAGE, Step
from .spans import SPAN_TOKENS, Sharing, count_off, starts_of

SHARE_PREFIXES = True  # a benchmark turns it off, to measure what it gains
LEVELS = 2  # of prefixes behind each other, such as a job's instructions and then the prompt of some samples

# A pass must be worth its programs, and a step's passes their launch. Reads are chunks times keys.
LEAST_CHUNKS = 4
LEAST_KEYS = 128
LEAST_READS = 2048
LEAST_STEP_READS = 8192
# A chunk gains what its own tiles would leave empty, and pays for the parts of each of its tokens.
MOST_TOKENS = 64
KEYS_A_TOKEN = 16

# With few sharers, a prefix is cut into pieces, until there are tiles enough to fill a large card.
TILE_TOKENS = 32
BUSY_TILES = 32  # for each KV head
PIECE_KEYS = 256  # at least
MOST_PIECES = 16
SPARE_PARTS = BUSY_TILES * TILE_TOKENS  # so a step has at most this many more parts than sharers

_DEPTH_BITS = 24  # hold any count of one chunk's pages


@dataclass(frozen=True, slots=True)
class _Groups:
    """Hold groups of chunks, each with a run of keys that all its members have. A chunk is in one for each level."""

    begins: np.ndarray  # [groups] the first key
    ends: np.ndarray  # [groups]
    tables: np.ndarray  # [groups] where one member's page table starts
    chunks: np.ndarray  # [members] in rising order, and then by level
    groups: np.ndarray  # [members]


def plan_sharing(step: Step) -> Sharing:
    """Plan the passes that pay in a step, which may be none."""
    chunks = _candidates(step)
    if SHARE_PREFIXES and len(chunks):
        found = _find_groups(step, chunks)
        if (found.ends - found.begins)[found.groups].sum() >= LEAST_STEP_READS:
            return _plan_passes(step, found)
    return Sharing.none(len(step.starts) - 1)


def _candidates(step: Step) -> np.ndarray:
    """List the short chunks that share at least the shortest prefix. This looks at only one page of each."""
    counts, positions = np.diff(step.starts), step.positions[step.starts[:-1]]
    is_late = positions >= np.maximum(KEYS_A_TOKEN * counts, LEAST_KEYS)
    chunks = np.flatnonzero(is_late & (counts <= MOST_TOKENS))
    pages = step.pages[step.page_starts[chunks] + LEAST_KEYS // PAGE - 1]
    _, groups, sizes = np.unique(pages, return_inverse=True, return_counts=True)
    return chunks[sizes[groups] >= LEAST_CHUNKS]


def _find_forks(step: Step, chunks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find where these chunks' tables part or end: in which of them, after how many pages, and how many get there.

    Only the pages that lie wholly before a chunk count, since a pass masks no key.
    """
    lengths = step.positions[step.starts[chunks]] // PAGE
    runs = np.zeros((len(step.starts) - 1, 2), int)  # of each table, the pages that count and the others
    runs[chunks, 0] = lengths
    runs[:, 1] = np.diff(step.page_starts) - runs[:, 0]
    pages = step.pages[np.repeat(np.tile([True, False], len(runs)), runs.ravel())].astype(np.intp)
    holders = np.bincount(pages).astype(np.int32).take(pages)
    is_fork = np.append(holders[1:] != holders[:-1], True)
    ends = lengths.cumsum()
    is_fork[ends - 1] = True
    forks = np.flatnonzero(is_fork)
    owners = np.searchsorted(ends, forks, "right")
    return owners, forks + 1 - (ends - lengths)[owners], holders[forks]


def _find_groups(step: Step, chunks: np.ndarray) -> _Groups:
    """Take each chunk on, once for each level, to the fork that saves the most reads."""
    owners, depths, holders = _find_forks(step, chunks)
    first_forks = np.searchsorted(owners, np.arange(len(chunks)))
    tables = step.page_starts[chunks]
    covered = np.zeros(len(chunks), np.int64)  # pages
    levels = []
    for _ in range(LEVELS):
        saved = np.where(
            _pays(holders, depths - covered[owners]), (holders - 1) * (depths - covered[owners]), 0
        )
        best = np.maximum.reduceat(saved << _DEPTH_BITS | depths, first_forks)
        members = np.flatnonzero(best >> _DEPTH_BITS)
        begins, ends = covered[members], best[members] % (1 << _DEPTH_BITS)
        names = step.pages[tables[members] + ends - 1].astype(np.int64) << _DEPTH_BITS | begins
        _, groups, sizes = np.unique(names, return_inverse=True, return_counts=True)
        kept = _pays(sizes[groups], ends - begins)  # some of a fork's holders may have gone further
        covered[members[kept]] = ends[kept]
        levels.append(np.stack([members, names, begins, ends])[:, kept])
    joined = np.concatenate(levels, axis=1)
    members, names, begins, ends = joined[:, np.argsort(joined[0], kind="stable")]
    _, leaders, groups = np.unique(names, return_index=True, return_inverse=True)
    return _Groups(
        begins[leaders] * PAGE, ends[leaders] * PAGE, tables[members[leaders]], chunks[members], groups
    )


def _pays(chunks: np.ndarray, pages: np.ndarray) -> np.ndarray:
    return (chunks >= LEAST_CHUNKS) & (pages * PAGE >= LEAST_KEYS) & (chunks * pages * PAGE >= LEAST_READS)


def _plan_passes(step: Step, found: _Groups) -> Sharing:
    """Cut each group's tokens into spans and its keys into pieces, and number the parts."""
    counts = np.diff(step.starts)
    keys = found.ends - found.begins
    tokens = np.bincount(found.groups, counts[found.chunks]).astype(int)
    work = (-(-tokens // TILE_TOKENS) * keys).sum()
    pieces = np.clip(keys // max(-(-work // BUSY_TILES), PIECE_KEYS), 1, MOST_PIECES)

    def by_chunk(values: np.ndarray) -> np.ndarray:
        return np.bincount(found.chunks, values[found.groups], len(counts)).astype(int)

    parts = by_chunk(pieces)
    earlier_levels = starts_of(pieces[found.groups]) - starts_of(parts)[found.chunks]
    first_parts = starts_of(parts * counts)[found.chunks] + earlier_levels
    by_group = np.argsort(found.groups, kind="stable")
    members, offsets = count_off(counts[found.chunks[by_group]])
    members = by_group[members]
    chunks = found.chunks[members]
    sharers = np.stack(
        [step.starts[chunks] + offsets, first_parts[members] + offsets * parts[chunks]], axis=1
    )

    groups, places = count_off(-(-tokens // SPAN_TOKENS) * pieces)
    spans, piece = np.divmod(places, pieces[groups])

    def edge(index: np.ndarray) -> np.ndarray:
        """Return where pieces start. All but a prefix's last are whole blocks of keys for any tile."""
        inside = found.begins[groups] + keys[groups] * index // pieces[groups] // 128 * 128
        return np.where(index == pieces[groups], found.ends[groups], inside)

    columns = [
        starts_of(tokens)[groups] + spans * SPAN_TOKENS,
        np.minimum(tokens[groups] - spans * SPAN_TOKENS, SPAN_TOKENS),
        edge(piece + 1),
        found.tables[groups],
        edge(piece),
        piece,
        0 * piece,
    ]
    longest_first = np.argsort(edge(piece) - edge(piece + 1), kind="stable")
    return Sharing(np.stack(columns, axis=1)[longest_first], sharers, by_chunk(keys), parts)
