"""Whole models in bfloat16 and int8."""

import pytest

from tests.support.perplexity import perplexity
from tests.support.ranks import PAGED_PATH, SMOL, checkpoint
from tests.support.reference import assert_all_greedy, long_unless, varied_requests
from tests.support.requests import request_of

PRECISIONS = [{"dtype": "bfloat16"}, {"quantize": "int8"}]


@pytest.mark.parametrize(("passages", "tokens"), [(3, 96), long_unless(False, 6, 256)])
@pytest.mark.long
def test_perplexity_stays_within_two_percent(rank, passages, tokens):
    folder = checkpoint(SMOL).folder
    exact = perplexity(rank, folder, passages, tokens)
    assert 5 < exact < 60
    for options in PRECISIONS:
        assert 1e-6 < abs(perplexity(rank, folder, passages, tokens, **options) / exact - 1) < 0.02
        assert rank.path == PAGED_PATH


@pytest.mark.parametrize("options", PRECISIONS, ids=str)
def test_row_does_not_depend_on_its_neighbours(rank, tiny, options):
    row = request_of(prompts=[[361, *range(9, 60)]], max_tokens=20, logprobs=1, ignore_eos=True)
    [alone] = rank.run(tiny(), [row], **options)
    *_, among = rank.run(tiny(), [*varied_requests(8), row], **options)
    assert rank.path == PAGED_PATH
    assert alone["choices"] == among["choices"]


@pytest.mark.parametrize("options", PRECISIONS, ids=str)
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma2"])
def test_narrow_types_stay_near_transformers(rank, tiny, family, options):
    requests = varied_requests(6)
    results = rank.run(tiny(family), requests, **options)
    assert rank.path == PAGED_PATH
    assert_all_greedy(tiny(family), requests, results, tolerance=0.3)
    with pytest.raises(AssertionError):  # float32 would agree this closely
        assert_all_greedy(tiny(family), requests, results, tolerance=1e-3)
