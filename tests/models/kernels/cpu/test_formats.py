"""The instructions that differ by the format of the numbers."""

import numba
import numpy as np
import pytest

from batchline.models.kernels.cpu.jit.formats import KINDS, softmax_exp
from batchline.models.kernels.cpu.jit.simd import LINE, address, load, store


@numba.njit
def exponentiate(cache, scores):
    for at in range(address(scores), address(scores) + scores.nbytes, LINE):
        store(at, softmax_exp(cache, load(at)))
    return scores


@pytest.mark.parametrize(("numbers", "error"), [("float32", 2e-7), ("bfloat16", 1 / 9000)])
def test_a_softmaxs_weights_are_finer_than_the_cache_that_they_multiply(numbers, error):
    cache = np.empty(0, KINDS[numbers])
    scores = np.linspace(-80, 0, 1 << 16, dtype=np.float32)
    weights = exponentiate(cache, scores.copy())
    np.testing.assert_allclose(weights, np.exp(scores.astype(float)), rtol=error)
    edges = exponentiate(cache, np.float32([0, -81, -1e30, -np.inf, np.nan, 0, 0, 0] * 2))
    np.testing.assert_array_equal(edges[:5], [1, 0, 0, 0, np.nan])  # so a masked key counts for nothing
