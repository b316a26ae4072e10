"""Compute only those logits of the output head that the sampler will read."""

import numpy as np
import torch
from torch import Tensor

from ....logit_needs import SMALL_HEAD, LogitNeeds, SelectiveHead
from ....operations import MatrixShape
from ....quantised import Matrix
from ...stage_kernels import Kernel, Kernels
from ..jit.formats import MULTIPLIES_PAIRS
from ..jit.matmul import STORE
from ..jit.selecting import MOST_STRIPS
from ..jit.simd import FEATURES, LANES
from ..memory import scratch
from .estimating import LogitEstimator
from .matrices import PackedMatrices

_NO_ERRORS = np.zeros((2, 0), np.float32)


class PackedHead(SelectiveHead, Kernel):
    """Own the head's packed weights and, where int8 is faster than they are, an estimator of its logits.

    Logits are too large to allocate afresh, so each call overwrites the last one's.
    """

    @classmethod
    def supports(cls, shape: MatrixShape, kernels: Kernels) -> bool:
        return not kernels.multiplies_fp8(shape)

    def __init__(self, kernels: Kernels, weight: Matrix, bias: Tensor | None) -> None:
        super().__init__()
        numbers = kernels.numbers
        self.out_features, self.in_features = weight.shape
        self.selected_rows = 0  # so far, that did without the whole head
        self._is_bfloat16 = numbers == "bfloat16"
        self._shared = _shared_row(weight) if isinstance(weight, Tensor) else None
        self._selects = isinstance(weight, Tensor) and weight.numel() > SMALL_HEAD
        self._estimator = None
        if isinstance(weight, Tensor) and self._selects and numbers != "int8" and "avx2" in FEATURES:
            self._estimator = LogitEstimator(weight, bias, self._as_held)
        # Last, since sampling the weight's rows reads in all of its file's pages for a moment.
        self._matrix = PackedMatrices(1, weight, numbers)
        self._matrix.put(0, [(weight, bias)], None if self._shared is None else self._as_held)

    def _as_held(self, rows: Tensor) -> Tensor:
        rows = rows.float() if self._shared is None else rows.float() - self._shared
        return rows.bfloat16().float() if self._is_bfloat16 else rows

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).contiguous().numpy()
        out = scratch("logits", len(rows), self.out_features)
        if self.needs and self._selects:
            self._fill_needed(rows, out, self.needs)
        else:
            self._matrix.multiply(rows, out, STORE)
        logits = torch.from_numpy(out).view(*x.shape[:-1], self.out_features)
        if self._shared is not None:
            logits += (x * self._shared).sum(-1, keepdim=True)  # a matmul would round by the number of rows
        return logits

    def _fill_needed(self, x: np.ndarray, out: np.ndarray, needs: LogitNeeds) -> None:
        masks = np.full(len(x), -1)
        masks[needs.masked_rows] = range(len(needs.masked_rows))
        allowed_strips = np.count_nonzero(needs.allowed.view(np.uint16), axis=1)
        few_allowed = np.zeros(len(x), bool)
        few_allowed[needs.masked_rows] = allowed_strips <= self.out_features / LANES * MOST_STRIPS
        estimated = needs.only_best & ~few_allowed & bool(self._estimator)
        done = np.zeros(len(x), bool)
        for chosen, estimator in ((few_allowed, None), (estimated, self._estimator)):
            if len(rows := np.flatnonzero(chosen & ~needs.every)):
                logits = self._room_for(rows, out)
                done[rows] = self._select(x[rows], logits, masks[rows], needs.allowed, estimator)
                if logits is not out:
                    out[rows] = logits
        self.selected_rows += int(done.sum())
        if len(rows := np.flatnonzero(~done)):
            logits = self._matrix.multiply(x[rows], self._room_for(rows, out), STORE)
            if logits is not out:
                out[rows] = logits

    def _room_for(self, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
        return out if len(rows) == len(out) else scratch("some logits", len(rows), self.out_features)

    def _select(
        self,
        x: np.ndarray,
        logits: np.ndarray,
        masks: np.ndarray,
        allowed: np.ndarray,
        estimator: LogitEstimator | None,
    ) -> np.ndarray:
        if not estimator:
            no_margins = np.full((len(x), 3), np.inf, np.float32)
            return self._matrix.select(x, masks, allowed, _NO_ERRORS, no_margins, logits)
        if self._is_bfloat16 and MULTIPLIES_PAIRS:
            x = torch.from_numpy(x).bfloat16().float().numpy()
        with np.errstate(all="ignore"):  # a row that is not finite gets no margin, and so the whole head
            margins = estimator.estimate(x, logits)
        return self._matrix.select(x, masks, allowed, estimator.errors, margins, logits)


def _shared_row(weight: Tensor) -> Tensor | None:
    """Find a large mean of a head's rows. Summing that apart keeps its rounding out of a softmax, as Pythia needs."""
    sample = weight[:: len(weight) // 1000 + 1].float().numpy()
    mean = sample.mean(0)  # by NumPy, since torch's rounding here varies with its number of threads
    is_large = np.linalg.norm(mean) > np.linalg.norm(sample - mean, axis=1).mean()
    return torch.from_numpy(mean) if is_large else None
