"""The GPU's sampling kernel against the plain one."""

import numpy as np
import pytest
import torch

from batchline.models.kernels.backends import open_sampling
from batchline.models.kernels.cuda import sampling
from tests.gpu.test_kernels import noise
from tests.support.kernels import PLAIN

SETTINGS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (1.7, 12, 1, 0),
    (1, 0, 0.7, 0),
    (1.2, 0, 1, 0.05),
    (1.3, 40, 0.9, 0.02),
    (1, 0, 0, 0),
]


def test_sampling_draws_what_the_plain_kernel_draws(device):
    settings = np.array(SETTINGS * (1 if device.is_interpreter else 3))
    logits = noise(len(settings), 4500, dtype=torch.float32) * 2
    seeds = np.random.default_rng(0).integers(2**64, size=len(settings), dtype=np.uint64)
    found = open_sampling(device, 4500).choose_tokens(logits.to(device.place), settings, seeds).tolist()
    assert found == open_sampling(PLAIN, 4500).choose_tokens(logits, settings, seeds).tolist()


def test_sampling_reports_a_row_with_no_finite_logit(device):
    logits = torch.tensor(
        [[torch.nan] * 3, [-torch.inf] * 3, [torch.nan, 1, -torch.inf]], device=device.place
    )
    choose_tokens = open_sampling(device, 3).choose_tokens
    assert choose_tokens(logits, np.array([SETTINGS[1]] * 3), np.zeros(3, np.uint64)).tolist() == [-1, -1, 1]


@pytest.mark.parametrize(
    ("spread", "top_k", "top_p", "is_short"),
    [(4, 20, 1, True), (4, 0, 0.9, True), (1, 30, 0.5, True), (1, 300, 0.9, False), (0.1, 0, 0.9, False)],
)
def test_the_search_goes_over_a_short_list_wherever_that_holds_every_kept_token(
    device, monkeypatch, spread, top_k, top_p, is_short
):
    monkeypatch.setattr(sampling, "SHORT", 256)
    searched, floors = [], []
    if device.is_interpreter:  # where a kernel's parts are called from Python
        search = sampling._floor_for

        def watched(*given):
            searched.append(int(np.ravel(getattr(getattr(given[6], "handle", None), "data", given[6]))[0]))
            floors.append(search(*given))
            return floors[-1]

        monkeypatch.setattr(sampling, "_floor_for", watched)
    logits = (noise(1, 700, dtype=torch.float32) * spread * 8).round() / 8  # with ties
    given = (np.array([(1, top_k, top_p, 0)]), np.array([5], np.uint64))
    found = open_sampling(device, 700).choose_tokens(logits.to(device.place), *given)
    assert found.tolist() == open_sampling(PLAIN, 700).choose_tokens(logits, *given).tolist()
    if device.is_interpreter:
        assert (max(searched) <= 256) == is_short
        ranked = (logits[0] - logits.max()).exp().sort(descending=True).values
        ranked = ranked[ranked >= ranked[top_k - 1]]
        least = ranked[(ranked.cumsum(0) < top_p * ranked.sum()).sum()] if top_p < 1 else ranked[-1]
        assert floors[-1].handle.data.item() == pytest.approx(least.item(), rel=1e-5)
