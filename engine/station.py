"""What each rank does with the messages that go round the ring."""

import gc
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from ..models.config import load_config
from ..models.devices import make_kernels
from ..models.errors import ModelError, NotPageable, loading
from ..models.split import split_layers
from ..models.stage import Stage
from ..models.step import Step
from ..models.tokenizer import Tokenizer
from .options import EngineOptions
from .ring import Ring
from .sampler import Sampler, score

LOGIT_BYTES = 32 << 20  # computed at a time, so that scoring a long prompt takes bounded memory
KV_MEMORY_SHARE = 0.3  # of the free memory, for all the ranks together


class Station:
    """One rank's stage. Ranks beyond the model's last stage only pass messages on."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self._stage: Stage | None = None
        self._sampler: Sampler | None = None
        self._report: dict[str, Any] = {}

    def follow(self) -> None:
        """The life of every rank but the first."""
        while True:
            self.handle(*self.ring.receive())

    def round(self, message: dict[str, Any]) -> dict[str, Any]:
        """For the first rank, with nothing in flight: send a message all the way round."""
        self.handle(message)
        return self.ring.receive()[0]

    def handle(self, message: dict[str, Any], hidden: Tensor | None = None) -> None:
        """Do this rank's part, and send the next rank its own."""
        match message["do"]:
            case "load":
                self.ring.send(message)  # first, so that all the ranks load at once
                self._load(message["folder"], EngineOptions(**message["options"]))
            case "report":
                self.ring.send(message | {"ranks": [*message["ranks"], self._report]})
            case "allocate" if self._stage:
                self._stage.allocate(message["pages"])
                self.ring.send(message)
            case "step" if self._stage and self._sampler:
                with self.ring.recorder.computing(message["mark"], tokens=len(message["tokens"])):
                    step = Step.pack(
                        *(message[name] for name in ("tokens", "chunks", "pages", "wanted", "copies"))
                    )
                    hidden = self._stage.forward(step, hidden)
                    if self._stage.last:
                        message, hidden = _conclude(self._stage, self._sampler, message, hidden), None
                self.ring.send(message, hidden)
            case _:
                self.ring.send(message)

    def _load(self, folder: str | None, options: EngineOptions) -> None:
        """Drop the stage that this rank holds, and load its share of the model in `folder`, if any."""
        self._stage, self._sampler, self._report = None, None, {}
        gc.collect()
        if folder is None:
            return
        try:
            with loading():
                path, trusted = Path(folder), options.trust_remote_code
                config = load_config(path, trusted)
                stages = split_layers(config, self.ring.size)
                if self.ring.rank < len(stages):
                    kernels = make_kernels(options.dtype, options.quantize)
                    self._stage = Stage(path, config, stages[self.ring.rank], kernels, trusted)
                    self._sampler = Sampler(lambda: Tokenizer(path, config, trusted), self._stage.vocabulary)
        except ModelError as error:
            self._report = {"error": str(error), "pageable": not isinstance(error, NotPageable)}
        if self._stage:
            share = (
                int(psutil.virtual_memory().available * KV_MEMORY_SHARE / self.ring.size) >> options.halvings
            )
            layers = self._stage.layers
            pages = (options.kv_cache or share) // self._stage.page_bytes
            self._report = {"layers": [layers.start, layers.stop], "pages": pages}


def _conclude(stage: Stage, sampler: Sampler, step: dict[str, Any], hidden: Tensor) -> dict[str, Any]:
    for sequence, settings in step["begun"]:
        sampler.begin(sequence, settings)
    # A wanted token is either scored against a known next token, or sampled from for a sequence.
    scoring = torch.tensor(step["scored"], dtype=torch.bool)
    rows = max(LOGIT_BYTES // (4 * stage.vocabulary), 32)
    scores, samples = [], []
    for block in hidden[scoring].split(rows) if step["targets"] else ():
        span = slice(len(scores), len(scores) + len(block))
        scores += score(stage.logits(block), step["targets"][span], step["alternatives"][span])
    for block in hidden[~scoring].split(rows) if step["sampled"] else ():
        samples += sampler.sample(stage.logits(block), step["sampled"][len(samples) :][: len(block)])
    for sequence in step["ended"]:
        sampler.forget(sequence)
    return {"do": "return", "mark": step["mark"], "scores": scores, "samples": samples}
