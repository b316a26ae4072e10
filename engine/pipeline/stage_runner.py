"""Do one rank's part of each message that goes round the ring."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar, assert_never

import numpy as np
import torch
from torch import Tensor

from ...models.errors import ModelError, loading
from ...models.hardware.transfers import Stopwatch, upload
from ...models.kernels.choosing.contests import Progress
from ...models.logit_needs import LogitNeeds
from ...models.splitting.tensor import WHOLE, Share
from ..options import POLICIES
from ..requests import Score
from ..sampling.sampler import Draws, look_up, score
from ..scheduling.cache.dividing import Room
from . import messages
from .messages import LoadFailure, Message, Order, Question, RunStep, StepReply
from .ring import Ring
from .stage_cache import Host, LoadedStage, StageCache

Q = TypeVar("Q", bound=Question)


class StageRunner:
    """Own one rank's place in the ring, and the stages that it holds.

    It sends on exactly one message for each that it handles, so rank 0 gets back one for each that it starts.
    """

    def __init__(self, ring: Ring, host: Host | None = None, share: Share = WHOLE) -> None:
        self.ring = ring
        self.share = share
        self.policy = POLICIES[ring.device.kind]
        self.progress: Progress = lambda done, total: None  # hears of the choosing of kernels
        self._host = host or Host()
        self.stages = StageCache(ring.device, self._host, share)
        self._ends_stage = share.index == share.count - 1  # it is the last of the ranks that share its stage
        self._stopwatch = Stopwatch(ring.device.place)
        self._drawn: Tensor | None = None  # the last step's tokens, for a step that was planned without them

    def follow(self) -> None:
        """Handle messages for ever, as every rank but the first does."""
        while True:
            self.handle(*self.ring.receive())

    def tell(self, order: Order) -> None:
        """Have all the ranks do something at the same time. For rank 0, with nothing in flight."""
        self.handle(order)
        self.ring.receive()

    def ask(self, question: Q) -> Q:
        """Send a question round the ring, and return it answered. For rank 0, with nothing in flight."""
        self.handle(question)
        answered, _ = self.ring.receive()
        assert isinstance(answered, type(question))
        return answered

    def handle(self, message: Message, hidden: Tensor | None = None) -> None:
        """Do this rank's part, and send the next rank its own."""
        match message:
            case RunStep() if message.key in self.stages:
                self._run_step(message, hidden)
            case RunStep() | StepReply():  # this rank is beyond the model's last stage
                self.ring.send(message)
            case messages.ProveStage() if not self._ends_stage:
                # Ranks that sum with each other must all start before any can end. The last answers for them.
                self.ring.send(message)
                self._answer(message)
            case _:
                if isinstance(message, Question):
                    self.ring.send(self._answer(message))
                else:
                    self.ring.send(message)
                    self._obey(message)

    def _obey(self, order: Order) -> None:
        match order:
            case messages.SetLoading():
                self.ring.watchdog.set_loading(order.loading)
            case messages.LoadStage():
                stage = self.ring.rank // self.share.count
                if stage < len(order.layers):
                    self.stages.load(order.model, range(*order.layers[stage]))
            case messages.DropStage():
                self.stages.drop(order.key)
            case messages.DropAdapters():
                if order.key in self.stages:
                    self.stages.get(order.key).stage.adapters.drop(order.numbers)
            case messages.AllocateCache():
                if order.key in self.stages:
                    self.stages.get(order.key).stage.kernels.allocate(order.sizes)
            case messages.VacateCache():
                if order.key in self.stages:
                    self.stages.get(order.key).stage.kernels.vacate()
            case messages.ClearDevice():
                self.ring.device.clear()
            case _:
                assert_never(order)

    def _answer(self, question: Question) -> Question:
        """Return the question, with this rank's answer added to those of the ranks before it."""
        match question:
            case messages.Survey(held, ranks):
                seat = replace(self._host.seat, memory=self.ring.device.memory(held[self.ring.rank]))
                return messages.Survey(held, [*ranks, messages.RankCapacity(seat, self._host.cache)])
            case _ if question.key not in self.stages:
                return question
            case messages.IsLoaded(key, loaded):
                return messages.IsLoaded(key, loaded and self.stages.is_loaded(key))
            case messages.AwaitStage(key, earlier):
                own = _failure_of(self._await_stage, key)
                return messages.AwaitStage(key, earlier or own)
            case messages.CheckKernels(key, faults, fusing):
                loaded = self.stages.get(key)
                faults = loaded.check_kernels(self.progress) | faults
                return messages.CheckKernels(key, faults, [*fusing, loaded.stage.kernels.fuses])
            case messages.ProveStage(key, earlier):
                own = _failure_of(self._prove_stage, key)
                return messages.ProveStage(key, earlier or own)
            case messages.LoadAdapter():
                return question if question.failure else self._load_adapter(question)
            case messages.MeasureRoom(key, rooms):
                return messages.MeasureRoom(key, [*rooms, self._measure_room(self.stages.get(key))])

    def _measure_room(self, loaded: LoadedStage) -> Room:
        """Measure the cache's room. It is asked once all ranks have loaded, since they may share their memory."""
        free = loaded.stage.kernels.room() >> loaded.model.halvings
        return Room(loaded.model.options.kv_cache or free, loaded.stage.cache_costs)

    def _load_adapter(self, question: messages.LoadAdapter) -> messages.LoadAdapter:
        try:
            with self.ring.watchdog.resting():  # this host may have to download it
                folder = self._host.locate(question.adapter)
            size = self.stages.get(question.key).load_adapter(question.number, folder)
        except ModelError as error:
            return replace(question, failure=LoadFailure.of(error))
        return replace(question, bytes=max(question.bytes, size))

    def _await_stage(self, key: str) -> None:
        with self.ring.watchdog.resting():  # a download may take any time, and is no hang
            self.stages.await_files(key)
        self.stages.get(key)

    def _prove_stage(self, key: str) -> None:
        with loading():
            loaded = self.stages.get(key)
            loaded.stage.prove(loaded.model.step_tokens(self.policy))

    def _run_step(self, step: RunStep, hidden: Tensor | None) -> None:
        loaded = self.stages.get(step.key)
        batch = step.batch
        if not self._ends_stage:
            self._share_input(step, hidden)
        outputs = None
        with self.ring.recorder.computing(step.mark, tokens=len(batch.tokens)):
            began = self._stopwatch.now()
            hidden = loaded.stage.forward(loaded.page_table.pack(batch), hidden, self._drawn)
            if loaded.stage.has_head:
                outputs = self._score_and_sample(loaded, step, hidden)
            if self.policy.works_ahead and loaded.stage.first and loaded.stage.last:
                self._share_drawn(len(step.head.sampled), loaded.stage.has_head)
            seconds = [*step.seconds, self._stopwatch.since(began)]
        if outputs:
            self.ring.send(lambda: StepReply(*outputs(), step.mark, seconds))
        elif self._ends_stage:
            timed = RunStep(step.key, batch, step.head, step.mark, seconds)
            self.ring.send_hidden(timed, hidden, loaded.model.options.compression)

    def _share_drawn(self, count: int, has_head: bool) -> None:
        """Give each rank of the stage the tokens that the last one draws, since the next step is planned ahead."""
        if self.share.count > 1 and count:
            own = self._drawn if has_head else None
            zeros = torch.zeros(count, dtype=torch.int64, device=self.ring.device.place)
            self._drawn = self.share.add_up(zeros if own is None else zeros + own)

    def _share_input(self, step: RunStep, hidden: Tensor | None) -> None:
        """Pass a step's input to the next rank, which computes the same stage alongside this one."""
        if hidden is None:
            self.ring.send(step)
        else:
            self.ring.send_hidden(step, hidden.clone(), "none")

    def _score_and_sample(
        self, loaded: LoadedStage, step: RunStep, hidden: Tensor
    ) -> Callable[[], tuple[list[Score], list[list[float]], list[Draws]]]:
        """Queue the head's work on hidden [wanted, width]. What it returns waits for the device."""
        stage, head, wanted = loaded.stage, step.head, step.head.logprobs
        for sequence, settings in head.begun:
            loaded.sampler.begin(sequence, settings)
        to_score, to_look_up, to_sample = _split_wanted(hidden, step)
        scores = [
            score(stage.logits(to_score[rows]), wanted.targets[rows], wanted.alternatives[rows])
            for rows in _blocks(len(to_score), stage.logit_rows)
        ]
        logprobs = []
        for rows in _blocks(len(to_look_up), stage.logit_rows):
            candidates = wanted.candidates[rows]
            needs = LogitNeeds.of_candidates(candidates, wanted.relative[rows], stage.vocabulary)
            logprobs.append(look_up(stage.logits(to_look_up[rows], needs), candidates))
        sampled = [
            loaded.sampler.sample(partial(stage.logits, to_sample[rows]), head.sampled[rows].tolist())
            for rows in _blocks(len(to_sample), stage.logit_rows)
        ]
        self._drawn = torch.cat([block.tokens for block in sampled]) if sampled else None
        for sequence in head.ended:
            loaded.sampler.forget(sequence)
        return lambda: (
            [one for block in scores for one in block()],
            [one for block in logprobs for one in block()],
            [block.draws() for block in sampled],
        )


def _failure_of(action: Callable[[str], None], key: str) -> LoadFailure | None:
    try:
        action(key)
    except ModelError as error:
        return LoadFailure.of(error)
    return None


def _split_wanted(hidden: Tensor, step: RunStep) -> list[Tensor]:
    """Split hidden [wanted, width] into the rows that are scored, that are looked up, and that are sampled from."""
    logprobs = step.head.logprobs
    if not logprobs.scored and not logprobs.looked_up:
        return [hidden[:0], hidden[:0], hidden]
    kinds = np.full(len(step.batch.tokens), 2)
    kinds[logprobs.scored] = 0
    kinds[logprobs.looked_up] = 1
    kinds = kinds[step.batch.wanted]
    return [hidden[upload(np.flatnonzero(kinds == kind), hidden.device)] for kind in range(3)]


def _blocks(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]
