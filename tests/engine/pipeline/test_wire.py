"""Activations between stages."""

import pytest
import torch

from batchline.engine.pipeline import wire
from tests.support.perplexity import perplexity
from tests.support.ranks import PAGED_PATH, SMOL


@pytest.mark.quick
@pytest.mark.parametrize(
    ("compression", "share", "error"), [("none", 1, 0), ("bfloat16", 0.5, 0.02), ("int8", 0.3, 0.02)]
)
def test_compressed_activations_are_small_and_close(compression, share, error):
    hidden = torch.randn(33, 576, generator=torch.Generator().manual_seed(0))
    hidden[0] = 0
    hidden[:, 5] = 4096  # a real model has such channels
    data = wire.encode(hidden, compression)
    assert len(data) <= share * hidden.nbytes
    assert (wire.decode(data, [33, 576], torch.float32, compression) - hidden).abs().max() <= error


@pytest.mark.long
def test_int8_activations_keep_perplexity(ranks):
    exact = perplexity(ranks(2), SMOL, 1)
    assert 0 < abs(perplexity(ranks(2), SMOL, 1, compression="int8") / exact - 1) < 0.02
    assert (ranks(2).path, len(ranks(2).layers)) == (PAGED_PATH, 2)
    assert ranks(2).precision(SMOL) == "float32+int8 between 2 stages"
