"""The scheduler alone, against a cache that records which tokens each slot holds."""

from collections import Counter, deque
from functools import partial
from itertools import accumulate, product
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.engine.decoding.generate import Decoding, WantedLogprobs
from batchline.engine.decoding.labels.search import LabelSearch, LabelTree
from batchline.engine.decoding.labels.walk import LabelWalk
from batchline.engine.decoding.score_prompt import ScorePrompt
from batchline.engine.options import DevicePolicy
from batchline.engine.prompts.images import ImagePlacer, mark_images
from batchline.engine.scheduling.cache.windows import BLOCK, widest_quota
from batchline.engine.scheduling.plans import Sequence, pages_for
from batchline.engine.scheduling.scheduler import Scheduler
from batchline.models.cache_sizes import CacheSizes
from batchline.models.step import PAGE

pytestmark = pytest.mark.quick

# As tokens.
LABELS = [(1,), (1, 1, 0), (1, 1, 2, 2), (1, 1, 1, 0), (1, 2, 0), (2, 2, 1), (0,) * 70, (0,) * 20 + (2, 2)]
IMAGE = 9  # the token that stands for an image, and for each of its 20 parts
rows = st.lists(
    st.fixed_dictionaries(
        {
            "family": st.integers(0, 1),
            "shared": st.integers(0, 170),
            "own": st.lists(st.integers(0, 2), min_size=1, max_size=40),
            "max_tokens": st.sampled_from([0, 1, 5, 40, 150]),
            "decoding": st.sampled_from(["generate", "generate", "score the prompt", "labels", "labels"]),
            "prunes": st.booleans(),
            "labels": st.lists(st.sampled_from(LABELS), min_size=1, unique=True),
            "adapter": st.sampled_from([0, 0, 1]),
            "image": st.sampled_from([None, None, "cat", "dog"]),
            "priority": st.integers(0, 1),
            "arrives": st.integers(0, 20),
            "aborted": st.none() | st.integers(0, 60),
        }
    ),
    min_size=1,
    max_size=10,
)


WINDOW = 20


class Cache:
    """As a stage's: it edits its tables, writes every key of a step, and then reads. A token stands for its prefix."""

    def __init__(self, sizes, prefixes):
        self.sizes = sizes
        self.prefixes = prefixes
        self.tables = {"pages": {}, "window": {}}
        self.keys = {"pages": {}, "window": {}}
        self.states = {}

    def run(self, plan):
        for chunk in plan.chunks:
            sequence, owner = chunk.sequence, chunk.owner or chunk.sequence
            assert sequence.adapter == owner.adapter and chunk.start < chunk.end
            own = self.prefixes.setdefault(sequence, self.prefixes[owner][:])
            known = sequence.prompt_length if sequence.decoding.rewinds else len(own) - 1
            own[known:] = prefixes_of(sequence.tokens[known:], own[known])
        self._attend("pages", plan, plan.table_edits, lambda chunk: {*range(0, chunk.end, 7)})
        if self.sizes.window_pages:
            assert all(page < self.sizes.window_pages for page in plan.window_edits[2::3])
            first = lambda chunk: max(chunk.start - WINDOW + 1, 0) // BLOCK * BLOCK  # noqa: E731
            self._attend("window", plan, plan.window_edits, lambda chunk: {*range(first(chunk), chunk.end)})
        if self.sizes.states:
            self._recur(plan.chunks)

    def _attend(self, pool, plan, edits, positions_read):
        table, keys, prefix = self.tables[pool], self.keys[pool], self._prefix
        table.update(zip(zip(edits[::3], edits[1::3], strict=True), edits[2::3], strict=True))

        def slot(chunk, position):
            return table[chunk.sequence.table_row, position // PAGE], position % PAGE

        written = Counter()
        for chunk in plan.chunks:
            for position in range(chunk.start, chunk.end):
                keys[slot(chunk, position)] = prefix(chunk, position + 1)
                written[slot(chunk, position)] += 1
        copied = {divmod(target, PAGE): keys[divmod(source, PAGE)] for source, target in plan.copies}
        assert len(copied) == len(plan.copies)
        keys |= copied
        written.update(copied.keys())
        assert max(written.values()) == 1
        for chunk in plan.chunks:
            recent = min(chunk.start, chunk.sequence.prompt_length if chunk.owner else chunk.start) - PAGE
            for position in positions_read(chunk) | {*range(max(recent, 0), chunk.end)}:
                assert keys[slot(chunk, position)] == prefix(chunk, position + 1)

    def _recur(self, chunks):
        prefix = self._prefix
        writes = [(chunk.sequence.state, prefix(chunk, chunk.end)) for chunk in chunks]
        writes += [(place, prefix(chunk, at + 1)) for chunk in chunks for at, place in chunk.saves]
        assert len(dict(writes)) == len(writes) and max(dict(writes)) < self.sizes.states
        for chunk in chunks:
            assert all(chunk.start <= at < chunk.end for at, _ in chunk.saves)
            assert chunk.origin not in dict(writes)
            origin = chunk.sequence.state if chunk.origin is None else chunk.origin
            assert (self.states[origin] if origin >= 0 else chunk.sequence.adapter) == prefix(
                chunk, chunk.start
            )
        self.states.update(writes)

    def _prefix(self, chunk, length):
        return self.prefixes[chunk.sequence][length]


def prefixes_of(contents, start):
    """Hash each prefix of some tokens, from the empty one on."""
    return list(accumulate(contents, lambda before, one: hash((before, one)), initial=start))


def sequence_of(index, row):
    """Return a row's sequence, and its prompt's prefixes, which tell apart all that a model would."""
    placer = ImagePlacer("model", Path(), SimpleNamespace(wrapper_type="idefics3"))
    placer.processor = SimpleNamespace(token=IMAGE, tokens=lambda _: [IMAGE] * 20)
    urls = [row["image"]] if row["image"] else []
    prompt, images = placer.place([IMAGE] * len(urls) + [row["family"]] * row["shared"] + row["own"], urls)
    decoding = {
        "generate": Decoding(),
        "score the prompt": ScorePrompt(prompt, 1),
        "labels": LabelWalk(prompt, tree_of(row), row["prunes"]),
    }[row["decoding"]]
    max_tokens = 0 if decoding.rewinds else row["max_tokens"]
    tokens = [*prompt, *decoding.first_path]
    sequence = Sequence(index, tokens, len(prompt), max_tokens, row["priority"], decoding, images=images)
    sequence.adapter = row["adapter"]
    mark_images(sequence)
    return sequence, prefixes_of([row["image"] if one == IMAGE else one for one in prompt], row["adapter"])


def tree_of(row):
    return LabelTree({str(label): label for label in row["labels"]})


def logprobs_after(prefix, tokens):
    return [-1.2 - hash((prefix, token)) % 1000 / 200 for token in tokens]


def serve_decoding(chunk, prefixes):
    """Do as the paged runner does, and return what reads the reply. A token's score is its prefix."""
    sequence, wanted, positions = chunk.sequence, WantedLogprobs(), range(chunk.start, chunk.end)
    read = sequence.decoding.want_logits(wanted, sequence.tokens, positions, chunk.start, sequence.pages)
    logprobs = map(logprobs_after, [prefixes[at + 1] for at in wanted.looked_up], wanted.candidates)
    return partial(read, iter([prefixes[at + 2] for at in wanted.scored]), logprobs)


def check_findings(sequence, row, prefixes):
    decoding, prompt = sequence.decoding, prefixes[: sequence.prompt_length + 1]
    if row["decoding"] == "labels":
        search = LabelSearch(tree_of(row), row["prunes"])
        for node in iter(search.take, None):
            search.record(node, logprobs_after(prefixes_of(node, prompt[-1])[-1], search.tree.branches[node]))
        decoding.fill_in(choice := {})
        assert choice["label_logprobs"] == search.scores()
    else:
        assert decoding.prompt_scores == (prompt[2:] if row["decoding"] == "score the prompt" else [])
        assert len(sequence.tokens) == sequence.prompt_length + sequence.max_tokens


def check_books(scheduler):
    holders = Counter(page for sequence in scheduler.running for page in sequence.pages)
    branches = [branch for sequence in scheduler.running for branch in sequence.branches]
    holders.update(page for branch in branches for page in branch.pages[branch.prompt_length // PAGE :])
    assert len({one.table_row for one in (*scheduler.running, *branches)}) == len(scheduler.running) + len(
        branches
    )
    assert all(page.holders == count for page, count in holders.items())
    assert len({page.number for page in holders}) == len(holders)
    assert scheduler.pages.available == scheduler.pages.count - len(holders)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(rows, st.integers(0, 24), st.sampled_from([3, 16, 50, 500]), st.integers(1, 8), st.integers(1, 3))
@pytest.mark.parametrize("pools", ["pages", "window pages", "states", "window pages and states"])
def test_no_page_is_leaked_or_double_booked_and_every_row_finishes(pools, rows, spare, budget, most, stages):
    prefixes = dict(sequence_of(index, row) for index, row in enumerate(rows))
    sequences = dict(zip(prefixes, rows, strict=True))
    pages = max(pages_for(sequence.longest + 1) for sequence in sequences) + spare
    window_pages = widest_quota(WINDOW, max(sequence.decoding.depth for sequence in sequences)) + spare
    sizes = CacheSizes(pages, window_pages * ("window" in pools), (6 + spare // 3) * ("states" in pools))
    policy = DevicePolicy(remembered_pages=spare, paces_prompts=spare % 2 == 0)
    scheduler = Scheduler(sizes, budget, most, stages, WINDOW, policy)
    cache = Cache(sizes, prefixes)
    in_flight = deque()
    aborted = set()

    for turn in range(20_000):
        scheduler.add(sequence for sequence, row in sequences.items() if row["arrives"] == turn)
        for sequence, row in sequences.items():
            if row["aborted"] is not None and turn == row["arrives"] + row["aborted"] and not sequence.done:
                scheduler.finish(sequence)
                aborted.add(sequence)
        while len(in_flight) < stages and (chunks := (plan := scheduler.plan()).chunks):
            assert sum(chunk.end - chunk.start for chunk in chunks) <= budget
            cache.run(plan)
            assert len(chunks) <= most
            served = [chunk for chunk in chunks if chunk.sequence.decoding.wants_logits]
            in_flight.append((chunks, [serve_decoding(one, prefixes[one.sequence]) for one in served]))
        check_books(scheduler)
        if in_flight:
            chunks, readers = in_flight.popleft()
            scheduler.returned(chunks)
            for read in readers:
                read()
            for sequence in sequences:
                if sequence.decoding.has_ended and not sequence.done:
                    scheduler.finish(sequence)
            for sequence in [chunk.sequence for chunk in chunks if chunk.last and not chunk.sequence.done]:
                if sequence.max_tokens:
                    sequence.tokens.append(sequence.id % 2)
                if len(sequence.tokens) >= sequence.prompt_length + sequence.max_tokens:
                    scheduler.finish(sequence)
        elif turn > 20:
            break

    for sequence in sequences.keys() - aborted:
        assert sequence.done
        check_findings(sequence, sequences[sequence], prefixes[sequence])
    assert scheduler.pages.available == pages
    assert all(pool.places.available == pool.places.count for pool in scheduler._sides._pools)


def computed_tokens(scheduler, prompts):
    """By rows that want one token each, and how many steps that took."""
    scheduler.add(Sequence(index, prompt, len(prompt), 1) for index, prompt in enumerate(prompts))
    tokens = steps = 0
    while chunks := scheduler.plan().chunks:
        tokens += sum(chunk.end - chunk.start for chunk in chunks)
        steps += 1
        scheduler.returned(chunks)
        for chunk in chunks:
            if chunk.last:
                scheduler.finish(chunk.sequence)
    return tokens, steps


SIDE_POOLS = [CacheSizes(1000, states=40), CacheSizes(1000, window_pages=400)]


@pytest.mark.parametrize("sizes", SIDE_POOLS)
def test_each_level_of_a_tree_of_prefixes_is_computed_once(sizes):
    prompts = [[1] * 96 + [text] * 160 + [question] * 5 for text in range(2, 8) for question in range(10, 14)]
    tokens, steps = computed_tokens(Scheduler(sizes, 4000, 100, window=WINDOW), prompts)
    assert tokens == 96 + 6 * 160 + 24 * 5
    assert steps <= 3


@pytest.mark.parametrize("sizes", SIDE_POOLS)
def test_rows_that_come_one_by_one_share_their_prefix_from_the_third_on(sizes):
    scheduler = Scheduler(sizes, 4000, 100, window=WINDOW)
    tokens = [computed_tokens(scheduler, [[1] * 96 + [own] * 50])[0] for own in range(2, 6)]
    assert tokens == [146, 146, 50, 50]


@pytest.mark.parametrize(
    "sizes", [CacheSizes(100), CacheSizes(4), CacheSizes(100, states=40), *SIDE_POOLS[1:]]
)
def test_paths_share_a_step_if_there_is_room_for_branches_and_otherwise_take_turns(sizes):
    row = {"family": 0, "shared": 50, "own": [1], "decoding": "labels", "prunes": False, "max_tokens": 0}
    row |= {"labels": list(product(range(3), repeat=4)), "image": None, "adapter": 0, "priority": 0}
    sequence, prefixes = sequence_of(0, row)
    scheduler, cache = Scheduler(sizes, 500, 100, window=WINDOW), Cache(sizes, {sequence: prefixes})
    scheduler.add([sequence])
    steps = []
    while chunks := (plan := scheduler.plan()).chunks:
        cache.run(plan)
        for read in [serve_decoding(chunk, cache.prefixes[chunk.sequence]) for chunk in chunks]:
            read()
        scheduler.returned(chunks)
        steps.append(sum(chunk.end - chunk.start for chunk in chunks))
    check_findings(sequence, row, prefixes)
    assert len(steps) == (27 if sizes.pages == 4 or sizes.window_pages else 4)
    assert sum(steps) == 51 + (27 * 3 if sizes.states else 3 + 9 + 27)


def test_rows_admitted_in_one_step_compute_their_prefix_once():
    scheduler = Scheduler(CacheSizes(100), max_tokens=1000, max_sequences=100)
    scheduler.add(Sequence(index, [index % 2] * 70 + [index + 2] * 10, 80, 1) for index in range(10))
    assert sum(chunk.end - chunk.start for chunk in scheduler.plan().chunks) == 2 * 70 + 10 * 10


def test_urgent_rows_start_first_and_then_long_ones():
    scheduler = Scheduler(CacheSizes(100), max_tokens=1000, max_sequences=100)
    scheduler.add([Sequence(0, [1], 1, 2), Sequence(1, [2], 1, 100)])
    scheduler.add([Sequence(2, [3], 1, 1, priority=1)])
    assert [chunk.sequence.id for chunk in scheduler.plan().chunks] == [2, 1, 0]


def advance(scheduler):
    """Run one step, and return the ids of its sequences."""
    chunks = scheduler.plan().chunks
    scheduler.returned(chunks)
    for chunk in chunks:
        chunk.sequence.tokens.append(0)
    return [chunk.sequence.id for chunk in chunks]


def test_an_urgent_row_joins_a_full_batch_and_takes_only_one_place():
    scheduler = Scheduler(CacheSizes(100), max_tokens=1000, max_sequences=3)
    scheduler.add(Sequence(index, [index], 1, 50) for index in range(5))
    assert advance(scheduler) == [0, 1, 2]
    scheduler.add([Sequence(9, [9], 1, 50, priority=1)])
    assert [advance(scheduler), advance(scheduler)] == [[9, 0, 1]] * 2


def test_jobs_take_turns_to_start_their_rows():
    scheduler = Scheduler(CacheSizes(100), max_tokens=1000, max_sequences=4)
    scheduler.add(Sequence(index, [index], 1, 50, job=1) for index in range(10))
    scheduler.add(Sequence(index, [index], 1, 50, job=2) for index in (20, 21))
    assert advance(scheduler) == [0, 20, 1, 21]


def test_a_step_tells_the_ranks_only_of_new_pages():
    scheduler = Scheduler(CacheSizes(1000), max_tokens=5000, max_sequences=4)
    sequence = Sequence(0, list(range(2048)), 2048, 100)
    scheduler.add([sequence])
    edits = []
    for _ in range(2 + PAGE):
        edits.append(len((plan := scheduler.plan()).table_edits) // 3)
        scheduler.returned(plan.chunks)
        sequence.tokens.append(0)
    assert edits == [2048 // PAGE, 1, *[0] * (PAGE - 1), 1]
