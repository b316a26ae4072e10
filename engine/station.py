"""What each rank does with the messages that go round the ring."""

import gc
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.config import load_config
from ..models.errors import ModelError, NotPageable, loading
from ..models.split import split_layers
from ..models.stage import Stage
from ..models.step import Step
from ..models.tokenizer import Tokenizer
from ..models.transfers import upload
from .options import EngineOptions
from .ring import Later, Message, Ring
from .sampler import Sampler, score


class Station:
    """One rank's stage. Ranks beyond the model's last stage only pass messages on."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self._stage: Stage | None = None
        self._sampler: Sampler | None = None
        self._report: dict[str, Any] = {}
        self._options = EngineOptions()
        self._drawn: Tensor | None = None  # the last step's tokens, for a step that was planned without them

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
            case "room" if self._stage:  # once all have loaded, since ranks may share their memory
                room = self._stage.kernels.room() >> self._options.halvings
                pages = (self._options.kv_cache or room) // self._stage.page_bytes
                self.ring.send(message | {"pages": [*message["pages"], pages]})
            case "allocate" if self._stage:
                self._stage.kernels.allocate(message["pages"])
                self.ring.send(message)
            case "step" if self._stage and self._sampler:
                self._step(self._stage, self._sampler, message, hidden)
            case _:
                self.ring.send(message)

    def _step(self, stage: Stage, sampler: Sampler, message: Message, hidden: Tensor | None) -> None:
        with self.ring.recorder.computing(message["mark"], tokens=len(message["tokens"])):
            step = Step.pack(*(message[name] for name in ("tokens", "chunks", "pages", "wanted", "copies")))
            hidden = stage.forward(step, hidden, self._drawn)
            reply = self._conclude(stage, sampler, message, hidden) if stage.last else None
        if reply:
            self.ring.send(reply)
        else:
            self.ring.send_hidden(message, hidden)

    def _conclude(self, stage: Stage, sampler: Sampler, step: Message, hidden: Tensor) -> Later:
        for sequence, settings in step["begun"]:
            sampler.begin(sequence, settings)
        # A wanted token is either scored against a known next token, or sampled from for a sequence.
        scoring, rows = np.array(step["scored"], bool), stage.logit_rows
        scored, sampled = hidden[:0], hidden
        if step["targets"]:
            scored, sampled = (
                hidden[upload(np.flatnonzero(kind), hidden.device)] for kind in (scoring, ~scoring)
            )
        scores = [
            score(
                stage.logits(scored[at : at + rows]),
                step["targets"][at : at + rows],
                step["alternatives"][at : at + rows],
            )
            for at in range(0, len(scored), rows)
        ]
        samples = [
            sampler.sample(stage.logits(sampled[at : at + rows]), step["sampled"][at : at + rows])
            for at in range(0, len(sampled), rows)
        ]
        self._drawn = torch.cat([tokens for tokens, _ in samples]) if samples else None
        for sequence in step["ended"]:
            sampler.forget(sequence)
        return lambda: {
            "do": "return",
            "mark": step["mark"],
            "scores": [one for block in scores for one in block()],
            "samples": [one for _, block in samples for one in block()],
        }

    def _load(self, folder: str | None, options: EngineOptions) -> None:
        """Drop the stage that this rank holds, and load its share of the model in `folder`, if any."""
        self._stage, self._sampler, self._report = None, None, {}
        gc.collect()
        device = self.ring.device
        device.clear()
        if folder is None:
            return
        try:
            with loading():
                path, trusted = Path(folder), options.trust_remote_code
                config = load_config(path, trusted)
                stages = split_layers(config, self.ring.size)
                if self.ring.rank >= len(stages):
                    return
                kernels = device.kernels(options.dtype, options.quantize, options.graphs)
                stage = Stage(path, config, stages[self.ring.rank], kernels, trusted)
                stage.prove(options.step_tokens)
        except ModelError as error:
            self._report = {"error": str(error), "pageable": not isinstance(error, NotPageable)}
            return
        self._stage, self._options = stage, options
        self._sampler = Sampler(device, lambda: Tokenizer(path, config, trusted), stage.vocabulary)
        self._report = {"layers": [stage.layers.start, stage.layers.stop]}
