"""Splitting a model by tensor and by stage changes no token, and each rank holds only its share."""

import itertools
import random
from contextlib import closing

import psutil
import pytest
import torch
import transformers

from batchline.engine.pipeline import wire
from batchline.engine.requests import Request
from batchline.models.errors import ModelError
from batchline.models.splitting.placement import Footprint, Seat, place_layers, slowest
from tests.support.perplexity import perplexity
from tests.support.ranks import SMOL, Ranks, checkpoint
from tests.support.reference import assert_greedy, tokens_of, varied_requests
from tests.support.tiny import PAGED


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("family", [family for family in PAGED if family != "mixtral"])
def test_every_family_splits_by_tensor(ranks, tiny, family, stages):
    requests = varied_requests(6)
    results = ranks(stages, tensor=2).run(tiny(family), requests, max_batch_tokens=37)
    for request, result in zip(requests, results, strict=True):
        assert_greedy(tiny(family), request, result)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_real_checkpoints_give_one_ranks_tokens(ranks, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(name).folder)
    prompts = tokenizer(["The capital of France is", "def fibonacci(n):\n    if n < 2:"])["input_ids"]
    requests = [Request(prompts=[prompt], max_tokens=12, ignore_eos=True) for prompt in prompts]
    expected = tokens_of(ranks(1).run(name, requests))
    for stages in (1, 2):
        assert tokens_of(ranks(stages, tensor=2).run(name, requests)) == expected


def test_an_impossible_split_names_the_sizes_that_work(ranks, tiny):
    with pytest.raises(ModelError, match=r"These sizes would work: 1, 3, 9$"):
        ranks(1, tensor=2).run(SMOL, varied_requests(4))
    with pytest.raises(ModelError, match="Only --tensor 1 would work"):
        ranks(1, tensor=2).run(tiny("mixtral"), varied_requests(4))


def peak_resident(process):
    with open(f"/proc/{process.pid}/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith("VmHWM"))


def test_each_of_four_stages_loads_only_its_share(tiny):
    """By how much a rank's peak grows from a tiny model to SmolLM2-360M, which counts all that loading takes."""
    known = set(psutil.Process().children(recursive=True))
    with closing((four := Ranks(pipeline=4)).group):
        four.run(tiny(), varied_requests(4))
        started = set(psutil.Process().children(recursive=True)) - known
        before = {one: peak_resident(one) for one in started if not one.children()}
        four.run(SMOL.replace("135M", "360M"), [Request(prompts=["Hello"], max_tokens=2)])
        shares = [(peak_resident(one) - peak) / (361.8e6 * 4) for one, peak in before.items()]
    assert len(shares) == 4
    assert 0.15 < min(shares) <= max(shares) < 0.4


def splits(layers, stages):
    for cuts in itertools.combinations(range(1, layers), stages - 1):
        yield [range(*pair) for pair in itertools.pairwise([0, *cuts, layers])]


def test_no_allowed_split_beats_the_one_chosen():
    rng, refused = random.Random(0), 0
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
            assert (chosen := place_layers(model, seats)) in allowed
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


@pytest.mark.parametrize(
    ("compression", "share", "error"), [("none", 1, 0), ("bfloat16", 0.5, 0.02), ("int8", 0.3, 0.02)]
)
def test_compressed_activations_are_small_and_close(compression, share, error):
    hidden = torch.randn(33, 576, generator=torch.Generator().manual_seed(0))
    hidden[0], hidden[:, 5] = 0, 4096  # a real model has such channels
    data = wire.encode(hidden, compression)
    assert len(data) <= share * hidden.nbytes
    assert (wire.decode(data, [33, 576], torch.float32, compression) - hidden).abs().max() <= error


def test_int8_activations_keep_perplexity(ranks):
    exact = perplexity(ranks(2), SMOL, 4)
    assert 0 < abs(perplexity(ranks(2), SMOL, 4, compression="int8") / exact - 1) < 0.02
    assert ranks(2).group.precision(checkpoint(SMOL)) == "float32+int8 between 2 stages"
