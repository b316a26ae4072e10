"""Keep the states of a hybrid model's recurrent layers: one for each running sequence, and one at each fork."""

from dataclasses import dataclass

from ....models.step import PAGE
from ..plans import Chunk, Plan, Sequence
from .pages import Page, Pages

FORKS_AWAITED = 2  # a sequence waits for room to save this many. It saves more only if there is room anyway
SPARE_STATES = 2 + FORKS_AWAITED  # that a sequence may need beside its own, to start
REMEMBERED_STATES = 8  # on a host, of those that no sequence holds


@dataclass(slots=True)
class _Held:
    """Hold the states of one running sequence."""

    own: Page
    origin: Page | None  # the saved state that its first chunk will start from
    after_prompt: Page | None  # from which each path of a sequence that rewinds starts
    unsaved: dict[int, Page]  # for each fork that it has yet to reach, the place to save it in


class States:
    """Own the states, as a `SidePool`. A saved one is published under the serial of the page that it follows.

    A step's chunks run side by side, so no step reads a state that another of its chunks writes.
    """

    def __init__(self, count: int, frugal: bool) -> None:
        self.places = Pages(count, REMEMBERED_STATES if frugal else None)
        self._held: dict[Sequence, _Held] = {}
        self._being_read: list[Page] = []  # by the step that is being planned
        self._being_saved: list[Page] = []

    def begin_step(self) -> None:
        self.places.release(self._being_read + self._being_saved)
        self._being_read = []
        self._being_saved = []

    def can_resume(self, shared: list[Page]) -> bool:
        return self._saved_after(shared) is not None

    def is_ready(self, shared: list[Page]) -> bool:
        return self._saved_after(shared) not in self._being_saved

    def has_room(self, sequence: Sequence, shared: list[Page], forks: list[int]) -> bool:
        origin = self._saved_after(shared)
        is_idle = origin is not None and not origin.holders
        needed = 1 + sequence.decoding.rewinds + is_idle + min(len(forks), FORKS_AWAITED)
        return needed <= self.places.available

    def admit(self, sequence: Sequence, shared: list[Page], forks: list[int]) -> None:
        if origin := self._saved_after(shared):
            self.places.hold(origin)
        own = self.places.take()
        after_prompt = self.places.take() if sequence.decoding.rewinds else None
        unsaved = {fork: self.places.take() for fork in forks[::-1][: self.places.available]}
        self._held[sequence] = _Held(own, origin, after_prompt, unsaved)
        sequence.state = own.number

    def can_branch(self) -> bool:
        return self.places.available > SPARE_STATES

    def open_branch(self, owner: Sequence, branch: Sequence) -> None:
        after_prompt = self._held[owner].after_prompt
        assert after_prompt
        self.places.hold(after_prompt)
        own = self.places.take()
        self._held[branch] = _Held(own, None, after_prompt, {})
        branch.state = own.number

    def reach(self, sequence: Sequence, end: int) -> int:
        return end

    def add_chunk(self, plan: Plan, chunk: Chunk) -> None:
        sequence = chunk.sequence
        held = self._held[sequence]
        if held.origin:
            chunk.origin = held.origin.number
            self._being_read.append(held.origin)
            held.origin = None
        elif not chunk.start:
            chunk.origin = -1
        if held.after_prompt and chunk.start == sequence.prompt_length:
            chunk.origin = held.after_prompt.number
        elif held.after_prompt and chunk.start < sequence.prompt_length <= chunk.end:
            chunk.saves += ((sequence.prompt_length - 1, held.after_prompt.number),)
        for fork in [fork for fork in held.unsaved if fork * PAGE <= chunk.end]:
            place = held.unsaved.pop(fork)
            chunk.saves += ((fork * PAGE - 1, place.number),)
            self.places.publish(place, sequence.pages[fork - 1].serial)
            self._being_saved.append(place)

    def release(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence)
        places = [held.own, *held.unsaved.values(), held.origin, held.after_prompt]
        self.places.release([place for place in places if place])

    def _saved_after(self, shared: list[Page]) -> Page | None:
        return self.places.find(shared[-1].serial) if shared else None
