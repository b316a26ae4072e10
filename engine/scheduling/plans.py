"""Define sequences, and the steps that the scheduler plans for them."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ...models.step import PAGE
from ..decoding.generate import Decoding
from .cache.pages import Page

# A sequence is admitted with room for this many more tokens. Most stop long before their max_tokens, so
# reserving all of it would leave the cache empty; those that outgrow it may be preempted.
RESERVED_TOKENS = 128


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True, slots=True)
class PlacedImage:
    """Hold one image of a prompt."""

    url: str  # a data URL
    stand_in: int  # a token that no other image has, and no vocabulary
    positions: list[int]  # of the tokens that take its embeddings


@dataclass(eq=False, slots=True)
class Sequence:
    """Hold one sample of one prompt. The engine appends its tokens, and the scheduler keeps the rest up to date."""

    id: int
    tokens: list[int]  # the prompt's, and then those drawn, or its decoding's path
    prompt_length: int
    max_tokens: int
    priority: int = 0
    decoding: Decoding = field(default_factory=Decoding)
    job: int = 0
    token_types: list[int] | None = None  # for a cross-encoder, which text of its pair each token is of
    images: tuple[PlacedImage, ...] = ()
    has_siblings: bool = False  # see `Scheduling`
    adapter: int = 0  # the number of its LoRA adapter. 0 is the model itself
    pages: list[Page] = field(default_factory=list)
    table_row: int = 0  # in the ranks' page tables, while it holds pages
    state: int = 0  # the place of its recurrent state, while it holds pages
    listed: int = 0  # of its pages, that planned steps have put in that row
    computed: int = 0  # tokens whose keys are in the cache, or will be when the planned steps have run
    in_flight: int = 0  # planned steps that hold a chunk of it
    cached: int | None = None  # prompt tokens that it did not have to compute
    done: bool = False
    branches: list["Sequence"] = field(default_factory=list)  # see `branching.py`. Only while it holds pages

    @property
    def is_in_flight(self) -> bool:
        return bool(self.in_flight) or any(branch.in_flight for branch in self.branches)

    @property
    def shareable_tokens(self) -> int:
        """Count the prompt's tokens that may come from the cache. The last is computed, since its logits are needed."""
        if self.decoding.rewinds:
            return self.prompt_length - 1
        return min(len(self.tokens) - 1, self.prompt_length)

    def page_key(self, parent: int, index: int) -> Hashable:
        """Make a page's key from its parent and its tokens. A scored page's also has the token after it."""
        scoring = self.decoding.scoring
        end = (index + 1) * PAGE + (scoring is not None)
        # A first page has its adapter for a parent, so that adapters share nothing.
        return (parent if index else -self.adapter, scoring, *self.tokens[index * PAGE : end])

    @property
    def longest(self) -> int:
        """Count the most tokens that the sequence will have keys for. The last one drawn is never fed back."""
        return self.prompt_length + self.decoding.depth + (self.max_tokens or 1) - 1

    @property
    def reserved_pages(self) -> int:
        longest = self.longest
        soon = len(self.tokens) + RESERVED_TOKENS
        return -(-(soon if soon < longest else longest) // PAGE)


@dataclass(slots=True)
class Chunk:
    """Name one sequence's tokens from `start` up to `end`, in one step. Its size does not grow with the context."""

    sequence: Sequence
    start: int
    end: int
    last: bool  # it reaches the end of the sequence, which does not rewind, so the next token follows
    origin: int | None = None  # the state that it starts from, unless that is its sequence's own. -1 for none
    saves: tuple[tuple[int, int], ...] = ()  # positions, each with the place to save the state after it in
    owner: Sequence | None = None  # of its sequence, if that is a branch


@dataclass(slots=True)
class Plan:
    """Hold one step's chunks, and the changes to the cache that they need."""

    chunks: list[Chunk] = field(default_factory=list)
    # In threes: a row, a place in it, and the page there.
    table_edits: list[int] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # slots whose keys are copied: from, to
    window_edits: list[int] = field(default_factory=list)  # as `table_edits`, for the window pages' table
