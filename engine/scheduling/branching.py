"""Put the paths of a decoding that rewinds on several branches, so that one step computes them side by side.

A branch is a sequence with its owner's prompt and decoding. It reads the prompt's whole pages, and has pages of its own
from there on. The owner is a branch too, and can take every path in turn. So the others are opened only if there is
room to spare, and nothing ever waits for one.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...models.step import PAGE
from ..decoding.generate import Path, shared_length
from .plans import Sequence

MAX_BRANCHES = 31  # beside their owner


@dataclass(slots=True)
class Room:
    """Say how much more a step can take."""

    tokens: int
    chunks: int


def rewind_branches(
    owner: Sequence, room: Room, open_branch: Callable[[], Sequence | None], has_states: bool
) -> list[Sequence]:
    """Put branches on the decoding's next paths, and list them in the order in which they must join the step.

    A new path's keys overwrite the old one's, which is sound because every stage runs steps in order. A branch with
    a step in flight stays where it is, since its next path may well go on from there.
    """
    decoding = owner.decoding
    moved: list[Sequence] = []

    def fits(branch: Sequence | None) -> bool:
        # Only the owner keeps its path when it is preempted, so only its path may be split over steps.
        return room.chunks > 0 and room.tokens >= (1 if branch is owner else decoding.depth)

    def move(branch: Sequence, path: Path) -> None:
        old = _path_of(branch)
        kept = shared_length(old, path)
        if has_states and kept < len(old):  # a state is kept only at the end of the prompt, and of each path
            kept = 0
        branch.tokens[branch.prompt_length :] = path
        branch.computed = branch.prompt_length + kept
        room.tokens -= len(path) - kept
        room.chunks -= 1
        moved.append(branch)

    idle = []
    for branch in (owner, *owner.branches):
        if not branch.in_flight and fits(branch):
            if path := decoding.path_near(_path_of(branch)):
                move(branch, path)
            else:
                idle.append(branch)
    while decoding.has_paths and fits(None) and (branch := open_branch()):
        move(branch, decoding.any_path())
    for branch in idle:
        if decoding.has_paths and fits(branch):
            move(branch, decoding.any_path())
    return moved


def copy_shared_starts(owner: Sequence, moved: list[Sequence]) -> list[tuple[int, int]]:
    """Give each moved branch the start of its path from whichever other has the most of it, and list the copies.

    They read only keys that an earlier step has written and this one leaves alone, since copies have no order.
    """
    holders: dict[Path, Sequence] = {}
    for branch in (owner, *owner.branches):
        path = _path_of(branch)
        for length in range(1, branch.computed - branch.prompt_length + 1):
            holders[path[:length]] = branch
    copies: list[tuple[int, int]] = []
    for branch in moved:
        path = _path_of(branch)
        for length in range(len(path) - 1, branch.computed - branch.prompt_length, -1):
            if holder := holders.get(path[:length]):
                copies += copy_keys(holder, branch, branch.prompt_length + length)
                break
    return copies


def copy_keys(source: Sequence, target: Sequence, end: int) -> Iterator[tuple[int, int]]:
    """List the slots to copy so that a branch has its keys up to a position, and count those as computed."""
    positions, target.computed = range(target.computed, end), end
    return ((_slot(source, position), _slot(target, position)) for position in positions)


def _slot(sequence: Sequence, position: int) -> int:
    return sequence.pages[position // PAGE].number * PAGE + position % PAGE


def _path_of(branch: Sequence) -> Path:
    return tuple(branch.tokens[branch.prompt_length :])
