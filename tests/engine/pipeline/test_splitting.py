"""Splitting a model by tensor and by stage changes no token, and each rank holds only its share."""

import itertools
import random
import re
from contextlib import closing

import psutil
import pytest
import transformers

from batchline.models.errors import ModelError
from batchline.models.splitting.placement import Footprint, Seat, place_layers, slowest
from tests.support.ranks import PAGED_PATH, SMOL, Ranks, checkpoint
from tests.support.reference import assert_all_greedy, long_unless, tokens_of, varied_requests
from tests.support.requests import request_of
from tests.support.tiny import PAGED

# Each splits in a way of its own: a fused layer, one KV head for all, projections that are stored as one matrix,
# transposed ones, ones that are interleaved by head, and a slope for each head.
KEPT_STAGES = {"llama": 2, "gemma": 1, "phi3": 1, "gpt2": 1, "gpt-neox": 1, "bloom": 1}
UNSPLIT = (
    *("mixtral", "qwen3-moe", "gemma4", "gemma4-moe"),
    *("qwen3.5", "qwen3.5-moe", "qwen3-next", "granite4", "nemotron-h", "lfm2"),
)
FAMILY_CASES = [
    long_unless(KEPT_STAGES.get(family) == stages, family, stages)
    for family in PAGED
    if family not in UNSPLIT
    for stages in (1, 2)
]
REAL_CASES = [
    (name, stages) for name in ("openai-community/gpt2", "EleutherAI/pythia-70m") for stages in (1, 2)
]


@pytest.mark.parametrize(("family", "stages"), FAMILY_CASES)
def test_every_family_splits_by_tensor(ranks, tiny, family, stages):
    if family == "gpt-j" and not transformers.GPTJForCausalLM._can_set_attn_implementation():
        pytest.skip("this transformers sends GPT-J down the general path, which does not split")
    split = ranks(stages, tensor=2)
    requests = varied_requests(6)
    results = split.run(tiny(family), requests, max_batch_tokens=37)
    assert (split.path, len(split.layers)) == (PAGED_PATH, stages)
    assert_all_greedy(tiny(family), requests, results)


@pytest.mark.long
@pytest.mark.parametrize("family", UNSPLIT)
def test_mixtures_hybrids_and_gemma_4_refuse_a_tensor_split(ranks, tiny, family):
    with pytest.raises(ModelError, match="Only --tensor 1 would work"):
        ranks(1, tensor=2).run(tiny(family), varied_requests(4))


@pytest.mark.long
@pytest.mark.parametrize(("name", "stages"), REAL_CASES)
def test_real_checkpoints_give_one_ranks_tokens(ranks, name, stages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(name).folder)
    prompts = tokenizer(["The capital of France is", "def fibonacci(n):\n    if n < 2:"])["input_ids"]
    requests = [request_of(prompts=[prompt], max_tokens=12, ignore_eos=True) for prompt in prompts]
    split = ranks(stages, tensor=2)
    assert tokens_of(split.run(name, requests)) == tokens_of(ranks(1).run(name, requests))
    assert (split.path, len(split.layers)) == (PAGED_PATH, stages)


def cache_tokens(pipeline, folder):
    """How many tokens fit when each rank has 64 KiB for its KV cache, as the refusal of a longer row says."""
    [result] = pipeline.run(folder, [request_of(prompts=[[5]], max_tokens=500)], kv_cache=64 << 10)
    return int(re.search(r"the KV cache of (\d+) tokens", result["error"]["message"])[1])


def test_two_ranks_of_a_stage_each_hold_half_of_the_heads(ranks, tiny):
    """The tokens would also be right if each rank computed the whole stage."""
    folder = tiny("llama", head_dim=16)
    token_bytes = 4 * 2 * 2 * 16 * 4  # layers, key and value, heads, their width, float32
    assert cache_tokens(ranks(1), folder) == (64 << 10) // token_bytes
    assert cache_tokens(ranks(1, tensor=2), folder) == 2 * (64 << 10) // token_bytes


def test_an_impossible_split_names_the_sizes_that_work(ranks, tiny):
    with pytest.raises(ModelError, match=r"These sizes would work: 1, 3, 9$"):
        ranks(1, tensor=2).run(SMOL, varied_requests(4))
    with pytest.raises(ModelError, match="Only --tensor 1 would work"):
        ranks(1, tensor=2).run(tiny("mixtral"), varied_requests(4))


def peak_resident(process):
    with open(f"/proc/{process.pid}/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith("VmHWM"))


@pytest.mark.parametrize(
    ("stages", "size", "weights", "least", "most"),
    [  # The weights are in float32, with the head again in int8. The first and the last stage both hold the embeddings.
        (2, "135M", 134.5e6 * 4 + 28.3e6, 0.4, 0.8),
        long_unless(False, 4, "360M", 361.8e6 * 4 + 47.2e6, 0.15, 0.4),
    ],
)
@pytest.mark.long
def test_each_stage_loads_only_its_share(tiny, stages, size, weights, least, most):
    """By how much a rank's peak grows from a tiny model to SmolLM2, which counts all that loading takes."""
    known = set(psutil.Process().children(recursive=True))
    with closing(Ranks(pipeline=stages)) as fresh:
        fresh.run(tiny(), varied_requests(4))
        started = set(psutil.Process().children(recursive=True)) - known
        before = {one: peak_resident(one) for one in started if not one.children()}
        fresh.run(SMOL.replace("135M", size), [request_of(prompts=["Hello"], max_tokens=2)])
        assert (fresh.path, len(fresh.layers)) == (PAGED_PATH, stages)
        shares = [(peak_resident(one) - peak) / weights for one, peak in before.items()]
    assert len(shares) == stages
    assert least < min(shares) <= max(shares) < most


def splits(layers, stages):
    for cuts in itertools.combinations(range(1, layers), stages - 1):
        yield [range(*pair) for pair in itertools.pairwise([0, *cuts, layers])]


@pytest.mark.quick
def test_no_allowed_split_beats_the_one_chosen():
    rng = random.Random(0)
    refused = 0
    for _ in range(300):
        model = Footprint(rng.randint(4, 10), 1, rng.uniform(0, 6), 10, 15, 15)
        seats = [
            [Seat(rng.uniform(1, 4), rng.uniform(20, 120), most=rng.choice([None, None, 3]))]
            for _ in range(rng.randint(1, 4))
        ]
        allowed = [
            stages
            for stages in splits(model.layers, len(seats))
            if all(
                model.bytes(stage) <= seat.memory and len(stage) <= (seat.most or 99)
                for [seat], stage in zip(seats, stages, strict=True)
            )
        ]
        if allowed:
            chosen = place_layers(model, seats)
            assert chosen in allowed
            assert slowest(model, seats, chosen) == min(slowest(model, seats, one) for one in allowed)
        else:
            refused += 1
            with pytest.raises(ModelError):
                place_layers(model, seats)
    assert 20 < refused < 280


def test_a_model_that_cannot_fit_fails_before_any_weight_is_read(ranks, tiny, tmp_path):
    for path in tiny().iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.intermediate_size = 10**10
    config.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"its weights need 23,040\.0 GB, and the worker has [\d.,]+ GB"):
        ranks(1).run(tmp_path, varied_requests(4))
