"""What each rank does with the messages that go round the ring."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.errors import MemberLacks, ModelError, NotPageable, loading
from ...models.splitting.tensor import WHOLE, Share
from ...models.stage import Stage
from ...models.step import Step
from ...models.transfers import Stopwatch, upload
from ..options import Model
from ..sampler import Sampler, score
from .ring import Later, Message, Ring
from .stage_cache import Held, Host, StageCache

_ERRORS = {kind.__name__: kind for kind in (ModelError, NotPageable, MemberLacks)}


class StageRunner:
    """One rank. Ranks beyond a model's last stage only pass its messages on."""

    def __init__(self, ring: Ring, host: Host | None = None, share: Share = WHOLE) -> None:
        self.ring, self.share, self._host = ring, share, host or Host()
        self.stages = StageCache(ring.device, self._host, share)
        self._stopwatch = Stopwatch(ring.device.place)
        self._drawn: Tensor | None = None  # the last step's tokens, for a step that was planned without them

    def follow(self) -> None:
        """The life of every rank but the first."""
        while True:
            self.handle(*self.ring.receive())

    def tell(self, order: str, key: str = "", **details: Any) -> None:
        """For the first rank, with nothing in flight: have all the ranks do something, at the same time."""
        self.handle({"do": order, "model": key, **details})
        self.ring.receive()

    def ask(self, question: str, key: str = "", **details: Any) -> list[Any]:
        """The same, in turn, for each one's answer. Raises the first error that any has met."""
        self.handle({"do": question, "model": key, "answers": [], **details})
        answers = self.ring.receive()[0]["answers"]
        for answer in answers:
            if isinstance(answer, dict) and "error" in answer:
                raise _ERRORS[answer["kind"]](answer["error"])
        return answers

    def handle(self, message: Message, hidden: Tensor | None = None) -> None:
        """Do this rank's part, and send the next rank its own."""
        key = message.get("model", "")
        if message["do"] == "step" and key in self.stages:
            self._step(self.stages[key], message, hidden)
        elif "answers" in message:
            # Ranks that sum with each other must all start before any can end.
            together = message["do"] == "prove" and self.share.index < self.share.count - 1
            if together:
                self.ring.send(message)
            try:
                answer = self._answer(message, key)
            except ModelError as error:
                answer = {"error": str(error), "kind": type(error).__name__}
            if not together:
                self.ring.send(message | {"answers": [*message["answers"], answer]})
        else:
            self.ring.send(message)
            self._obey(message, key)

    def _answer(self, message: Message, key: str) -> Any:
        match message["do"]:
            case "survey":
                memory = self.ring.device.memory(message["held"][self.ring.rank])
                return {"seat": asdict(replace(self._host.seat, memory=memory)), "cache": self._host.cache}
            case "loaded?":
                return self.stages.is_loaded(key)
            case "await" if key in self.stages:
                with self.ring.watchdog.resting():  # a download takes as long as it takes
                    self.stages.await_files(key)
                self.stages[key]
            case "prove" if key in self.stages:
                with loading():
                    self.stages[key].stage.prove(self.stages[key].options.step_tokens)
            case "room" if key in self.stages:  # once all have loaded, since ranks may share their memory
                held = self.stages[key]
                room = held.stage.kernels.room() >> held.options.halvings
                return (held.options.kv_cache or room) // held.stage.page_bytes

    def _obey(self, message: Message, key: str) -> None:
        match message["do"]:
            case "loading":
                self.ring.watchdog.set_loading(message["on"])
            case "load" if (stage := self.ring.rank // self.share.count) < len(message["stages"]):
                self.stages.load(Model.from_json(message["source"]), range(*message["stages"][stage]))
            case "allocate" if key in self.stages:
                self.stages[key].stage.kernels.allocate(message["pages"])
            case "vacate" if key in self.stages:
                self.stages[key].stage.kernels.vacate()
            case "drop":
                self.stages.drop(key)
            case "clear":
                self.ring.device.clear()

    def _step(self, held: Held, message: Message, hidden: Tensor | None) -> None:
        stage, speaks = held.stage, self.share.index == self.share.count - 1
        if not speaks and hidden is None:  # the stage's next rank needs the same input
            self.ring.send(message)
        elif not speaks and hidden is not None:
            self.ring.send_hidden(message, hidden.clone(), "none")
        with self.ring.recorder.computing(message["mark"], tokens=len(message["tokens"])):
            began = self._stopwatch.now()
            step = Step.pack(*(message[name] for name in ("tokens", "chunks", "pages", "wanted", "copies")))
            hidden = stage.forward(step, hidden, self._drawn)
            reply = self._conclude(stage, held.sampler, message, hidden) if stage.has_head else None
            timing = {"seconds": [*message["seconds"], self._stopwatch.since(began)]}
        if reply:
            self.ring.send(lambda: reply() | timing)
        elif speaks:
            self.ring.send_hidden(message | timing, hidden, held.options.compression)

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
