"""The CPU's attention kernel, where decoding rows share their passes over a prefix."""

import numpy as np
import pytest
import torch

from batchline.models.cpu.attention import PagedAttention
from batchline.models.kernels import Heads
from batchline.models.step import PAGE, Step

SIZE, GROUP = 24, 4


@pytest.mark.parametrize("window", [None, 100, 400])
def test_rows_with_one_prefix_get_exactly_what_each_gets_alone(window):
    rng, attention = (
        np.random.default_rng(0),
        PagedAttention(Heads(GROUP, 1, SIZE, 0.2, window, None, ()), False),
    )
    attention.allocate(400)
    fresh, prefix = (
        iter(range(40, 400)),
        torch.tensor(rng.normal(size=(40 * PAGE, (GROUP + 2) * SIZE))).float(),
    )
    attention(prefix, Step.pack([0] * len(prefix), [[0, len(prefix)]], [*range(40)], []))
    rows = []
    for shared in [40] * 10 + [33, 32, 20, 16, 15, 0, 16, 40]:
        own = torch.tensor(rng.normal(size=(rng.integers(2, 50), prefix.shape[1]))).float()
        pages = [*range(shared), *(next(fresh) for _ in range(-(-len(own) // PAGE)))]
        alone = attention(own, Step.pack([0] * len(own), [[shared * PAGE, len(own)]], pages, []))[-1]
        rows.append((torch.cat([prefix[: shared * PAGE], own]), pages, alone))

    chunks, pages = [[len(qkv) - 1, 1] for qkv, *_ in rows], [page for _, own, _ in rows for page in own]
    together = attention(
        torch.stack([qkv[-1] for qkv, *_ in rows]), Step.pack([0] * len(rows), chunks, pages, [])
    )
    for (qkv, _, alone), found in zip(rows, together, strict=True):
        assert torch.equal(found, alone)
        queries, keys, values = qkv[-(window or len(qkv)) :].split([GROUP * SIZE, SIZE, SIZE], 1)
        expected = (queries[-1].view(GROUP, SIZE) @ keys.T * 0.2).softmax(1) @ values
        torch.testing.assert_close(found, expected.flatten())
