"""Cut a step's chunks into spans, which are what the attention kernel's programs share out. This runs on the host."""

from dataclasses import dataclass

import numpy as np

from ....step import Step

SPAN_TOKENS = 128  # at most. Their queries fill whole tiles, however many query heads a KV head has
FEW_TOKENS = 8  # behind a shared prefix, so few have too little left to do for a prompt's tile

# A span is a row of these: its first token, how many it has (none in padding), the first one's position, where its
# page table starts, the first key that no pass covers, its first token's first part, and the parts of each token.
COLUMNS = 7
FIRST, TOKENS, POSITION, TABLE, BEGIN, PART, PARTS = range(COLUMNS)


@dataclass(frozen=True, slots=True)
class Sharing:
    """Hold a step's passes over shared prefixes. A part is what one pass finds for one token.

    A pass is written as a span. Its tokens are a run of `sharers`, its keys run from BEGIN to POSITION, and it adds
    PART to the part that each sharer names.
    """

    passes: np.ndarray  # [passes, COLUMNS]
    sharers: np.ndarray  # [sharers, 2] a token, and the first of its parts that this prefix's passes write
    covered: np.ndarray  # [chunks] the keys that passes cover
    parts: np.ndarray  # [chunks] of each of its tokens. Parts are numbered in the order of the tokens

    @classmethod
    def none(cls, chunks: int) -> "Sharing":
        nothing = np.zeros(chunks, int)
        return cls(np.zeros((0, COLUMNS), int), np.zeros((0, 2), int), nothing, nothing)


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Return where each of some runs starts, when they lie end to end."""
    return sizes.cumsum() - sizes


def count_off(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each item of some runs, which run it is in and its place there."""
    runs = np.repeat(np.arange(len(sizes)), sizes)
    return runs, np.arange(len(runs)) - starts_of(sizes)[runs]


def cut_spans(step: Step, sharing: Sharing) -> np.ndarray:
    """Return a step's spans. The latest, and so slowest, come first."""
    counts = np.diff(step.starts)
    # Recurrent layers take a step with no `prefills` for decoding alone.
    few = 1 if step.states else FEW_TOKENS
    most = np.where((sharing.parts > 0) & (counts <= few), 1, SPAN_TOKENS)
    chunks, pieces = count_off(-(-counts // most))
    offsets = pieces * most[chunks]
    first = step.starts[chunks] + offsets
    parts = sharing.parts[chunks]
    columns = [
        first,
        np.minimum(counts[chunks] - offsets, most[chunks]),
        step.positions[first],
        step.page_starts[chunks],
        sharing.covered[chunks],
        starts_of(sharing.parts * counts)[chunks] + offsets * parts,
        parts,
    ]
    spans = np.stack(columns, axis=1)
    return spans[np.argsort(spans[:, BEGIN] - spans[:, POSITION], kind="stable")]


def trim_spans(spans: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Start each span at its first wanted token, and drop those that have none."""
    next_wanted = np.append(wanted, np.iinfo(np.int32).max)[np.searchsorted(wanted, spans[:, FIRST])]
    skipped = next_wanted - spans[:, FIRST]
    kept = skipped < spans[:, TOKENS]
    spans, skipped = spans[kept], skipped[kept]
    spans[:, FIRST] += skipped
    spans[:, TOKENS] -= skipped
    spans[:, POSITION] += skipped
    spans[:, PART] += skipped * spans[:, PARTS]
    return spans
