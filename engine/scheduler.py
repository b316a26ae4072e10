"""Which tokens go into each step."""

import heapq
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from ..models.step import PAGE
from .pages import Page, Pages

# A sequence is admitted with room for this many more tokens. Most stop long before their max_tokens, so
# reserving all of it would leave the cache empty; those that outgrow it may be preempted.
RESERVED_TOKENS = 128
LONG_PROMPT = 1024  # from here on, staying next to the rows that share it matters more than starting early


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False, slots=True)
class Sequence:
    """One sample of one prompt."""

    id: int
    tokens: list[int]
    prompt_length: int
    max_tokens: int
    priority: int = 0
    scoring: int | None = None  # the prompt's logprobs are still wanted, with this many alternatives
    pages: list[Page] = field(default_factory=list)
    computed: int = 0  # tokens whose keys are in the cache, or will be when the planned steps have run
    in_flight: int = 0  # planned steps that hold a chunk of it
    cached: int | None = None  # prompt tokens that it did not have to compute
    done: bool = False

    @property
    def reserved_pages(self) -> int:
        longest = self.prompt_length + max(self.max_tokens - 1, 0)  # the last token is never fed back
        return pages_for(min(longest, len(self.tokens) + RESERVED_TOKENS))


@dataclass(frozen=True, slots=True)
class Chunk:
    sequence: Sequence
    start: int
    end: int
    pages: list[Page]
    last: bool  # it reaches the end of the sequence, so the next token follows from it
    scoring: int | None
    copies: list[tuple[int, int]]  # slots whose keys fill the start of its first page: from, to


class Scheduler:
    """Pages are shared from the moment that their step is planned. That is sound because every stage runs
    steps in order, and writes all of a step's keys before it reads any."""

    def __init__(
        self,
        pages: int,
        max_tokens: int,
        max_sequences: int,
        micro_batches: int = 1,
        remembered: int | None = None,
    ) -> None:
        self.pages = Pages(pages, remembered)
        self.max_tokens, self.max_sequences, self.micro_batches = max_tokens, max_sequences, micro_batches
        self.running: dict[Sequence, None] = {}  # oldest first
        self._waiting: list[tuple[int, int, int, list[int], int, Sequence]] = []
        self._arrivals = 0

    def add(self, sequences: Iterable[Sequence]) -> None:
        self._arrivals += 1
        for sequence in sequences:
            self._wait(sequence, self._arrivals)

    def _wait(self, sequence: Sequence, arrival: int) -> None:
        # Long outputs start first, so that the job does not end on a thin batch. Among similar lengths,
        # token order puts each prompt next to the one that it shares most with.
        length = 64 if sequence.prompt_length >= LONG_PROMPT else sequence.max_tokens.bit_length()
        order = (-sequence.priority, arrival, -length, sequence.tokens, sequence.id)
        heapq.heappush(self._waiting, (*order, sequence))

    def finish(self, sequence: Sequence) -> None:
        sequence.done = True
        self._evict(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self.running.pop(sequence, None)
        self.pages.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def plan(self) -> list[Chunk]:
        """The next step. Pass it to `returned` once it has run, before appending its tokens."""
        chunks: list[Chunk] = []
        budget = self.max_tokens
        while self._waiting and self._waiting[0][-1].done:
            heapq.heappop(self._waiting)
        # Only the most urgent sequences run. The others keep their pages, unless those are needed.
        level = max((one.priority for one in (*self.running, *(w[-1] for w in self._waiting[:1]))), default=0)
        active = [sequence for sequence in self.running if sequence.priority == level]
        # Each micro-batch takes its share of the decoding sequences, so that the stages have even work.
        decodes = -(-len(active) // self.micro_batches)
        stalled = False
        for sequence in active:
            left = len(sequence.tokens) - sequence.computed
            if not budget or not left or sequence not in self.running or (left == 1 and not decodes):
                continue
            if not self._grow(sequence):
                stalled = True
                continue
            decodes -= left == 1
            budget -= self._advance(sequence, budget, chunks)

        origins: dict[int, int] = {}
        active = [sequence for sequence in active if sequence in self.running]
        owed = sum(sequence.reserved_pages - len(sequence.pages) for sequence in active)
        while budget and self._waiting and not stalled and len(active) < self.max_sequences:
            sequence = self._waiting[0][-1]
            if not sequence.done:
                if sequence.priority < level:
                    break
                if not self._admit(sequence, self.pages.available - owed):
                    if self._displace(level):
                        continue
                    break
                active.append(sequence)
                owed += sequence.reserved_pages - len(sequence.pages)
                budget -= self._advance(sequence, budget, chunks, self._borrow(sequence, origins))
            heapq.heappop(self._waiting)
        return chunks

    def restart(self) -> None:
        """The cache is gone. With nothing in flight, have every sequence compute its keys again."""
        for sequence in list(self.running):
            self._send_back(sequence)
        self.pages = Pages(self.pages.count, self.pages.remembered)

    def _send_back(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self._wait(sequence, 0)

    def _displace(self, level: int) -> bool:
        """Take the pages of one sequence that is less urgent."""
        victim = next(
            (one for one in reversed(self.running) if one.priority < level and not one.in_flight), None
        )
        if victim:
            self._send_back(victim)
        return bool(victim)

    def returned(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            chunk.sequence.in_flight -= 1

    def _grow(self, sequence: Sequence) -> bool:
        """Find a page for the next token, if need be from a younger sequence, which then starts again."""
        if len(sequence.pages) * PAGE >= len(sequence.tokens):
            return True
        while not self.pages.available:
            if self._displace(sequence.priority):
                continue
            victim = next(
                other for other in reversed(self.running) if other is sequence or not other.in_flight
            )
            if victim is sequence:
                return False
            self._send_back(victim)
        sequence.pages.append(self.pages.take())
        return True

    def _admit(self, sequence: Sequence, room: int) -> bool:
        shared: list[Page] = []
        # The last token is always computed, since its logits are needed.
        while len(shared) < min(len(sequence.tokens) - 1, sequence.prompt_length) // PAGE:
            if not (page := self.pages.find(_key(sequence, shared, len(shared)))):
                break
            shared.append(page)
        if sequence.reserved_pages - sum(page.holders > 0 for page in shared) > room:
            return False
        for page in shared:
            self.pages.hold(page)
        sequence.pages = shared + [
            self.pages.take() for _ in range(pages_for(len(sequence.tokens)) - len(shared))
        ]
        sequence.computed = len(shared) * PAGE
        self.running[sequence] = None
        return True

    def _borrow(self, sequence: Sequence, origins: dict[int, int]) -> list[tuple[int, int]]:
        """A prefix seldom ends with a page. Copy the rest of it from the page that a neighbour has there."""
        index, copies = sequence.computed // PAGE, []
        sibling = sequence.pages[index - 1].child if index and sequence.scoring is None else None
        if sibling and sibling[0].holders:  # so nothing in this step can be given its place
            end = min(len(sequence.tokens) - 1, sequence.prompt_length, sequence.computed + PAGE - 1)
            for offset, token in enumerate(sequence.tokens[sequence.computed : end]):
                if token != sibling[1][offset]:
                    break
                # The neighbour may itself be copying in this step, and a step's copies have no order.
                source, target = (page.number * PAGE + offset for page in (sibling[0], sequence.pages[index]))
                origins[target] = origins.get(source, source)
                copies.append((origins[target], target))
        sequence.computed += len(copies)
        if sequence.cached is None:
            sequence.cached = sequence.computed
        return copies

    def _advance(
        self,
        sequence: Sequence,
        budget: int,
        chunks: list[Chunk],
        copies: list[tuple[int, int]] | None = None,
    ) -> int:
        start, end = sequence.computed, min(len(sequence.tokens), sequence.computed + budget)
        sequence.computed = end
        sequence.in_flight += 1
        known = sequence.prompt_length - (sequence.scoring is not None)
        for index in range(start // PAGE, min(end, known) // PAGE):
            self.pages.publish(sequence.pages[index], _key(sequence, sequence.pages, index))
            if index:
                sequence.pages[index - 1].child = (
                    sequence.pages[index],
                    sequence.tokens[index * PAGE : (index + 1) * PAGE],
                )
        pages = sequence.pages[: pages_for(end)]
        chunks.append(
            Chunk(sequence, start, end, pages, end == len(sequence.tokens), sequence.scoring, copies or [])
        )
        return end - start


def _key(sequence: Sequence, pages: list[Page], index: int) -> Hashable:
    """A page is known by its parent and its tokens. A scored one holds the next token's logprob as well."""
    end = (index + 1) * PAGE + (sequence.scoring is not None)
    return (pages[index - 1].serial if index else 0, sequence.scoring, *sequence.tokens[index * PAGE : end])
