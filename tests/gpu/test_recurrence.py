"""The GPU's convolution and scan against the plain ones, which go token by token."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from batchline.models.kernels.choosing.candidates import Work
from batchline.models.kernels.cuda import chunked_scan, recurrence
from batchline.models.operations import StateShape
from batchline.models.step import StatePlaces, Step
from tests.gpu.test_kernels import GPU, kernels_for, noise
from tests.support.kernels import PLAIN
from tests.support.reference import long_unless

# Each is its first token, its tokens, the state that it starts from and the one that it leaves.
CHUNKS = np.array([[0, 1, 0, 0], [1, 70, -1, 1], [71, 3, 2, 2], [74, 21, 3, 4]], np.int32)
SAVES = {2: 5, 31: 6, 44: 7, 72: 8, 94: 9}
TOKENS = 95


def run(device, shape, pieces, key, decay):
    """The outputs and the states after one step, from states that are already in use."""
    kernels = kernels_for(device, torch.float32)
    kernel = kernels.recurrence(shape)
    for choice in kernels.choices.values():
        choice.insist(Work.PROMPTS, pieces)
    memory = noise(10, kernel.state_bytes // 4, dtype=torch.float32).to(device.place)
    kernel.use(memory.view(torch.uint8).flatten())
    step = Step.pack([0] * TOKENS, [[0, count] for count in CHUNKS[:, 1]], range(9), [])
    saves = np.array([SAVES.get(token, -1) for token in range(TOKENS)], np.int32)
    step = kernels.upload(replace(step, states=StatePlaces(CHUNKS, saves)))

    def given(*size):
        return noise(*size, dtype=torch.float32).to(device.place)

    convolved = kernel.convolve(given(TOKENS, 20), given(4, 20), given(20), step)
    rate = (given(TOKENS, 2) + 3).sigmoid()
    scanned = kernel.scan(
        given(TOKENS, 1, 12), key.to(device.place), given(TOKENS, 2, 20), decay.to(device.place), rate, step
    )
    return [one.cpu() for one in (convolved, scanned, memory)]


@pytest.mark.parametrize(
    ("delta", "keys", "pieces"),
    [
        long_unless(
            GPU or (pieces is recurrence.PIECES[0] and delta == (keys == "repeated")), delta, keys, pieces
        )
        for delta in (True, False)
        for keys in ("random", "repeated")
        for pieces in recurrence.PIECES
    ],
    ids=str,
)
def test_prompts_go_in_pieces_and_leave_the_same_states(device, monkeypatch, delta, keys, pieces):
    launches = []
    monkeypatch.setattr(chunked_scan, "LANES", 2)
    monkeypatch.setattr(
        recurrence, "scan_in_pieces", lambda *given: launches.append(chunked_scan.scan_in_pieces(*given))
    )
    shape = StateShape(20, 4, True, 2, 1, 12, 20, delta)
    key = torch.nn.functional.normalize(
        noise(TOKENS, 1, 12, dtype=torch.float32) + 30 * (keys == "repeated"), dim=2
    )
    decay = (noise(TOKENS, 2, dtype=torch.float32) + 5).sigmoid()
    decay[50] = 1e-26
    torch.testing.assert_close(
        *(run(one, shape, pieces, key, decay) for one in (device, PLAIN)), atol=5e-4, rtol=5e-4
    )
    assert launches


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_one_rows_nan_stays_out_of_its_neighbours(device):
    key, decay = noise(TOKENS, 1, 12, dtype=torch.float32) / 4, torch.full((TOKENS, 2), 0.9)
    key[72] = decay[72] = torch.nan
    _, scanned, _ = run(device, StateShape(20, 4, True, 2, 1, 12, 20, True), recurrence.PIECES[0], key, decay)
    assert scanned.isnan().flatten(1).any(1).nonzero().flatten().tolist() == [72, 73]
