"""Decide which tokens go into each step."""

import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from ...models.cache_sizes import CacheSizes
from ...models.step import PAGE
from ..options import POLICIES, DevicePolicy
from .branching import MAX_BRANCHES, Room, copy_keys, copy_shared_starts, rewind_branches
from .cache.pages import Child, Page, Pages
from .cache.side_pools import Prefix, SidePools
from .pacing import paced_tokens
from .plans import Chunk, Plan, Sequence, pages_for
from .waiting import WaitingQueue

LONG_PROMPT = 1024  # from here on, staying next to the rows that share it matters more than starting early
LONGEST_OUTPUT_SIZE = 64  # more bits than any max_tokens has


@dataclass(slots=True)
class _Draft:
    """Hold the step that is being planned."""

    budget: int  # tokens that it still has room for
    plan: Plan = field(default_factory=Plan)
    origins: dict[int, int] = field(default_factory=dict)  # for each slot that it copies to, the slot read
    # These are pages that running sequences have reserved and not taken, counted once a branch asks.
    promised: int | None = None


class Scheduler:
    """Own one model's sequences and pages. A sequence is running and holds pages, or is waiting and holds none.

    A running one may have branches, which are neither, and which it loses with its pages.

    Pages are shared from the moment that their step is planned. That is sound because every stage runs steps in
    order, and writes all of a step's keys before it reads any.
    """

    def __init__(
        self,
        sizes: CacheSizes,
        max_tokens: int,
        max_sequences: int,
        micro_batches: int = 1,
        window: int = 0,
        policy: DevicePolicy = POLICIES["cpu"],
    ) -> None:
        """Allow `max_tokens` in one step, and `max_sequences` in all the micro-batches together."""
        self._policy = policy
        self._window = window
        self.running: dict[Sequence, None] = {}  # oldest first
        self._max_tokens = max_tokens
        self._max_sequences = max_sequences
        self._micro_batches = micro_batches
        self._waiting = WaitingQueue()
        self._arrivals = 0
        self._free_table_rows: list[int] = []
        self._new_table_rows = itertools.count()
        self.restart(sizes)

    def add(self, sequences: Iterable[Sequence]) -> None:
        self._arrivals += 1
        for sequence in sequences:
            self._enqueue(sequence, self._arrivals)

    def finish(self, sequence: Sequence) -> None:
        sequence.done = True
        self._sides.unregister_waiting(sequence)
        self._release(sequence)

    def plan(self) -> Plan:
        """Plan the next step, which may have no chunks. Pass those to `returned` before appending their tokens."""
        draft = _Draft(self._step_tokens())
        self._sides.begin_step()
        # The most urgent sequences fill the step first, and the others have what room is left.
        may_start = True
        for priority in self._priorities():
            if not self._continue_running(draft, priority):
                may_start = False
            if may_start:
                self._start_waiting(draft, priority)
        # An adapter's tokens are multiplied together, and only neighbours share their passes over a prefix.
        draft.plan.chunks.sort(key=attrgetter("sequence.adapter"))
        return draft.plan

    def returned(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            chunk.sequence.in_flight -= 1

    def restart(self, sizes: CacheSizes) -> None:
        """Begin with an empty cache, so every sequence computes its keys again. Nothing may be in flight."""
        for sequence in list(self.running):
            self._preempt(sequence)
        self.sizes = sizes
        self.pages = Pages(sizes.pages, self._policy.remembered_pages)
        self._sides = SidePools(sizes, self._window, frugal=not self._policy.has_own_memory)
        for sequence in self._waiting:
            self._sides.register_waiting(sequence)

    def _step_tokens(self) -> int:
        if not self._policy.paces_prompts:
            return self._max_tokens
        paced = paced_tokens(self.running, self._waiting.at_most(self._max_sequences), self._micro_batches)
        return min(paced or self._max_tokens, self._max_tokens)

    def _priorities(self) -> list[int]:
        """List the sequences' priorities, the highest first."""
        running = {sequence.priority for sequence in self.running}
        return sorted(running | self._waiting.priorities(), reverse=True)

    def _has_room(self, draft: _Draft) -> bool:
        return draft.budget > 0 and len(draft.plan.chunks) < self._max_sequences

    def _running_at(self, priority: int) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.priority == priority]

    def _continue_running(self, draft: _Draft, priority: int) -> bool:
        """Add the running sequences' next chunks. False if one of them had to wait for a page."""
        active = self._running_at(priority)
        # Each micro-batch takes its share of the decoding sequences, so that the stages have even work.
        decodes = -(-len(active) // self._micro_batches)
        all_have_pages = True
        chunks = draft.plan.chunks
        # This runs for every token that is generated, so its usual case calls nothing.
        for sequence in active:
            if not draft.budget or len(chunks) >= self._max_sequences:
                break
            start = sequence.computed
            left = len(sequence.tokens) - start
            if not left and sequence.decoding.rewinds:
                self._add_paths(draft, sequence)
            if not left or (left == 1 and not decodes):
                continue
            has_page = sequence.prompt_length <= start < sequence.listed * PAGE
            if left == 1 and has_page and not sequence.decoding.rewinds:
                chunks.append(Chunk(sequence, start, start + 1, True))
                sequence.computed += 1
                sequence.in_flight += 1
                draft.budget -= 1
            elif sequence not in self.running:  # an older one has just taken its pages
                continue
            elif self._grow(sequence):
                self._add_chunk(draft, sequence)
            else:
                all_have_pages = False
                continue
            decodes -= left == 1
        return all_have_pages

    def _add_paths(self, draft: _Draft, owner: Sequence) -> None:
        """Add a chunk for each of the decoding's next paths that the step and the sequence's branches have room for."""
        if not owner.decoding.has_paths:
            return
        room = Room(draft.budget, self._max_sequences - len(draft.plan.chunks))
        has_states = bool(self.sizes.states)
        moved = rewind_branches(owner, room, partial(self._open_branch, draft, owner), has_states)
        if not has_states:
            draft.plan.copies += copy_shared_starts(owner, moved)
        for branch in moved:
            self._add_chunk(draft, branch)
            draft.plan.chunks[-1].owner = owner

    def _open_branch(self, draft: _Draft, owner: Sequence) -> Sequence | None:
        """Give a sequence another branch, at the end of its prompt, if there are pages that nobody has reserved."""
        if len(owner.branches) >= MAX_BRANCHES or not self._sides.can_branch():
            return None
        if draft.promised is None:
            draft.promised = _promised_pages(self.running)
        shared = owner.prompt_length // PAGE
        needed = len(owner.pages) - shared
        if needed > self.pages.available - draft.promised:
            return None
        branch = Sequence(
            id=owner.id,
            tokens=owner.tokens[: owner.prompt_length],
            prompt_length=owner.prompt_length,
            max_tokens=0,
            decoding=owner.decoding,
            adapter=owner.adapter,
            pages=owner.pages[:shared] + [self.pages.take() for _ in range(needed)],
            table_row=self._take_table_row(),
            computed=shared * PAGE,
        )
        owner.branches.append(branch)
        self._sides.open_branch(owner, branch)
        draft.plan.copies += copy_keys(owner, branch, owner.prompt_length)
        return branch

    def _take_table_row(self) -> int:
        return self._free_table_rows.pop() if self._free_table_rows else next(self._new_table_rows)

    def _start_waiting(self, draft: _Draft, priority: int) -> None:
        """Admit waiting sequences, for as long as the step and the cache have room."""
        sequence = self._waiting.peek()
        if not sequence or sequence.priority != priority:  # a more urgent one is waiting for room
            return
        active = [sequence for sequence in self.running if sequence.priority >= priority]
        places = self._max_sequences - len(active)
        if places <= 0:
            return
        promised = _promised_pages(active)
        while places > 0 and self._has_room(draft):
            sequence = self._waiting.peek()
            if not sequence or sequence.priority != priority:
                return
            prefix = self._sides.choose_prefix(sequence, self._find_pages(sequence))
            if prefix.forks and not prefix.ready:  # the rows behind it would start without its prefix
                return
            if self._admit(sequence, prefix, room=self.pages.available - promised):
                self._waiting.remove(sequence)
                self._waiting.end_turn(sequence)
                places -= 1
                promised += sequence.reserved_pages - len(sequence.pages)
                draft.plan.copies += self._copy_rest_of_prefix(draft, sequence)
                if sequence.cached is None:  # or it has been preempted, and finds its own pages
                    sequence.cached = sequence.computed
                if prefix.ready:
                    self._add_chunk(draft, sequence)
            elif not self._preempt_less_urgent(priority):
                return

    def _enqueue(self, sequence: Sequence, arrival: int) -> None:
        output_size = sequence.max_tokens.bit_length()
        if sequence.prompt_length >= LONG_PROMPT or sequence.has_siblings:
            output_size = LONGEST_OUTPUT_SIZE
        # Long outputs start first, so that the job does not end on a thin batch. Sorting by tokens then puts each
        # prompt next to the one that it shares most with.
        self._waiting.push(sequence, (arrival, -output_size, sequence.tokens))
        self._sides.register_waiting(sequence)

    def _release(self, sequence: Sequence) -> None:
        while sequence.branches:
            branch = sequence.branches.pop()
            self._free_table_rows.append(branch.table_row)
            self._sides.release(branch)
            self.pages.release(branch.pages[branch.prompt_length // PAGE :])
        if sequence in self.running:
            del self.running[sequence]
            self._free_table_rows.append(sequence.table_row)
            self._sides.release(sequence)
        self.pages.release(sequence.pages)
        sequence.pages = []
        sequence.listed = 0
        sequence.computed = 0

    def _preempt(self, sequence: Sequence) -> None:
        """Take its pages. It starts again before any other of its priority."""
        self._release(sequence)
        self._enqueue(sequence, arrival=0)

    def _preempt_less_urgent(self, priority: int) -> bool:
        """Preempt the youngest sequence below this priority, if there is one."""
        for sequence in reversed(self.running):
            if sequence.priority < priority and not sequence.is_in_flight:
                self._preempt(sequence)
                return True
        return False

    def _grow(self, sequence: Sequence) -> bool:
        """Find a page for the next token, if need be by preempting a less urgent or a younger sequence."""
        if len(sequence.pages) * PAGE >= len(sequence.tokens):
            return True
        while not self.pages.available:
            if self._preempt_less_urgent(sequence.priority):
                continue
            peers = (other for other in reversed(self.running) if other.priority == sequence.priority)
            youngest = next(other for other in peers if other is sequence or not other.is_in_flight)
            if youngest is sequence:
                return False
            self._preempt(youngest)
        sequence.pages.append(self.pages.take())
        return True

    def _admit(self, sequence: Sequence, prefix: Prefix, room: int) -> bool:
        """Give a waiting sequence its pages, unless it would reserve more than `room` of those available."""
        shared = prefix.pages
        already_held = sum(page.holders > 0 for page in shared)
        if sequence.reserved_pages - already_held > room or not self._sides.have_room(sequence, prefix):
            return False
        if prefix.passed_over:  # the pages that this sequence computes will take their place
            self.pages.forget(prefix.passed_over)
        for page in shared:
            self.pages.hold(page)
        needed = pages_for(sequence.longest if sequence.decoding.rewinds else len(sequence.tokens))
        own = [self.pages.take() for _ in range(needed - len(shared))]
        sequence.pages = shared + own
        sequence.computed = len(shared) * PAGE
        sequence.table_row = self._take_table_row()
        self.running[sequence] = None
        self._sides.admit(sequence, prefix)
        return True

    def _find_pages(self, sequence: Sequence) -> list[Page]:
        """Find the published pages that the sequence starts with."""
        shared: list[Page] = []
        for index in range(sequence.shareable_tokens // PAGE):
            page = self.pages.find(_page_key(sequence, shared, index))
            if not page:
                break
            shared.append(page)
        return shared

    def _copy_rest_of_prefix(self, draft: _Draft, sequence: Sequence) -> list[tuple[int, int]]:
        """Copy the rest of a prefix, which seldom ends with a page, from the page that a neighbour has there."""
        index = sequence.computed // PAGE
        if not index or sequence.decoding.scoring is not None or self._sides:
            return []
        neighbour = sequence.pages[index - 1].child
        if not neighbour or not neighbour.page.holders:  # or this very step might give its place away
            return []
        copies = []
        end = min(sequence.shareable_tokens, sequence.computed + PAGE - 1)
        for offset, token in enumerate(sequence.tokens[sequence.computed : end]):
            if token != neighbour.tokens[offset]:
                break
            source = neighbour.page.number * PAGE + offset
            target = sequence.pages[index].number * PAGE + offset
            # The neighbour may itself be copying in this step, and a step's copies have no order.
            draft.origins[target] = draft.origins.get(source, source)
            copies.append((draft.origins[target], target))
        sequence.computed += len(copies)
        return copies

    def _add_chunk(self, draft: _Draft, sequence: Sequence) -> None:
        start = sequence.computed
        end = self._sides.reach(sequence, min(len(sequence.tokens), start + draft.budget))
        sequence.computed = end
        sequence.in_flight += 1
        if start < sequence.prompt_length:
            self._publish_pages(sequence, start, end)
        needed = pages_for(end)
        for place in range(sequence.listed, needed):
            draft.plan.table_edits += (sequence.table_row, place, sequence.pages[place].number)
        sequence.listed = needed
        last = end == len(sequence.tokens) and not sequence.decoding.rewinds
        draft.plan.chunks.append(Chunk(sequence, start, end, last))
        self._sides.add_chunk(draft.plan, draft.plan.chunks[-1])
        draft.budget -= end - start

    def _publish_pages(self, sequence: Sequence, start: int, end: int) -> None:
        """Let other sequences find the pages of the prompt that a chunk fills."""
        known = sequence.prompt_length
        if sequence.decoding.scoring is not None:
            known -= 1  # a scored page's key holds the token after the page, too
        for index in range(start // PAGE, min(end, known) // PAGE):
            page = sequence.pages[index]
            self.pages.publish(page, _page_key(sequence, sequence.pages, index))
            if index:
                tokens = sequence.tokens[index * PAGE : (index + 1) * PAGE]
                sequence.pages[index - 1].child = Child(page, tokens)


def _promised_pages(sequences: Iterable[Sequence]) -> int:
    return sum(sequence.reserved_pages - len(sequence.pages) for sequence in sequences)


def _page_key(sequence: Sequence, pages: list[Page], index: int) -> Hashable:
    return sequence.page_key(pages[index - 1].serial if index else 0, index)
