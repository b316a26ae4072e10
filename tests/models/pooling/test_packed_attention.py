"""Each way to attend within the texts of a packed batch, against the formula in float64."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from batchline.models.kernels.cpu.memory import scratch
from batchline.models.pooling.attention import efficient_attention, flash_attention, padded_attention
from batchline.models.pooling.cpu_layers import numba_attention
from batchline.models.pooling.packing import CAUSAL, WHOLE_TEXT, Packing, Window

LENGTHS = [300, 1, 17, 64, 29]
WINDOWS = [WHOLE_TEXT, CAUSAL, Window(20, 20), Window(40, 0)]
SCALE = 0.3


def by_formula(query, key, value, starts, window, scale):
    group = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    mixed = []
    for start, end in pairwise(starts.tolist()):
        own_query, own_key, own_value = (part[start:end].double() for part in (query, key, value))
        ahead = torch.arange(end - start) - torch.arange(end - start)[:, None]
        before, after = (end if side < 0 else side for side in window)
        scores = torch.einsum("qhd,khd->hqk", own_query, own_key) * scale
        weights = scores.masked_fill((ahead < -before) | (ahead > after), -torch.inf).softmax(2)
        mixed.append(torch.einsum("hqk,khd->qhd", weights, own_value))
    return torch.cat(mixed).to(query.dtype)


@pytest.fixture
def gpu_kernels():
    """Stand in for the two CUDA kernels, below torch's own Python and schemas, and list those that are called."""
    called = []

    def check(parts, starts, key_starts, longest, longest_keys, dropout):
        assert all(part.stride(-1) == 1 for part in parts)
        assert starts.dtype == torch.int32
        assert torch.equal(starts, key_starts)
        assert longest == longest_keys == starts.diff().max()
        assert dropout == 0

    def flash(
        query, key, value, starts, key_starts, longest, longest_keys, dropout, causal, _debug, **options
    ):
        called.append("flash")
        check((query, key, value), starts, key_starts, longest, longest_keys, dropout)
        window = (options["window_size_left"], 0 if causal else options["window_size_right"])
        return by_formula(query, key, value, starts, window, options["scale"]), *torch.zeros(4, 1)

    def efficient(
        query, key, value, bias, starts, key_starts, longest, longest_keys, dropout, mask, *_, scale
    ):
        called.append("efficient")
        check((query, key, value), starts, key_starts, longest, longest_keys, dropout)
        assert bias is None
        assert query.shape == key.shape == (1, starts[-1], *value.shape[2:])
        mixed = by_formula(query[0], key[0], value[0], starts, [WHOLE_TEXT, CAUSAL][mask], scale)
        return mixed[None], *torch.zeros(3, 1), longest, longest

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash, "CPU")
        library.impl("_efficient_attention_forward", efficient, "CPU")
        yield called


def assert_follows_formula(attention, window, heads=4, key_heads=2, size=32, lengths=LENGTHS):
    torch.manual_seed(0)
    packing = Packing(lengths, torch.device("cpu"))
    parts = [
        torch.randn(count, size, sum(lengths)).permute(2, 0, 1) for count in (heads, key_heads, key_heads)
    ]
    expected = by_formula(*parts, packing.starts, window, SCALE)
    torch.testing.assert_close(attention(*parts, packing, window, SCALE), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(("heads", "key_heads", "size"), [(3, 3, 8), (4, 2, 32), (2, 1, 88)])
def test_numba_attention_follows_the_formula_whatever_its_buffer_held(window, heads, key_heads, size):
    scratch("attention", 1, 1 << 20)[:] = np.nan
    assert_follows_formula(numba_attention, window, heads, key_heads, size)


@pytest.mark.parametrize("window", WINDOWS)
def test_numba_attention_follows_the_formula_at_every_length(window):
    assert_follows_formula(numba_attention, window, heads=1, key_heads=1, lengths=list(range(1, 200)))


@pytest.mark.parametrize("window", WINDOWS)
def test_padded_attention_follows_the_formula(window):
    assert_follows_formula(padded_attention, window)


@pytest.mark.parametrize("window", WINDOWS)
def test_gpu_kernels_are_asked_for_the_formula(gpu_kernels, window):
    assert_follows_formula(flash_attention, window)
    assert_follows_formula(efficient_attention, window)
    assert gpu_kernels == (["flash", "efficient"] if window.before < 0 else ["flash"])


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("attention", [flash_attention, efficient_attention])
def test_gpu_calls_pass_torchs_checks_of_shapes(attention, window):
    query, key = (
        torch.empty(sum(LENGTHS), count, 64, dtype=torch.bfloat16, device="meta") for count in (8, 2)
    )
    mixed = attention(query, key, key, Packing(LENGTHS, query.device), window, SCALE)
    assert (mixed.shape, mixed.dtype) == (query.shape, query.dtype)
