"""The general path: padded batches through transformers' own `generate`, with our sampler."""

import queue
import re
import threading
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..options import EngineOptions
from ..requests import Score
from ..sampler import Sampler, score
from ..scheduler import Sequence
from .padding import Waiting, WholeModel, pad
from .runner import Advance, Settings

SCORED_AT_ONCE = 128  # tokens


class _Abandoned(Exception):
    pass


class _Generation:
    """`generate` owns its loop, so it runs in a thread that stops at each step to be told the tokens."""

    def __init__(self, model: Any, batch: list[Sequence]) -> None:
        self.batch = batch
        self._logits: queue.SimpleQueue[Tensor | BaseException] = queue.SimpleQueue()
        self._tokens: queue.SimpleQueue[list[int] | None] = queue.SimpleQueue()
        self._threads = torch.get_num_threads()
        self._thread = threading.Thread(target=self._generate, args=[model], daemon=True)
        self._thread.start()

    def _generate(self, model: Any) -> None:
        try:
            torch.set_num_threads(self._threads)
            inputs = pad(self.batch, model.device, left=not model.config.is_encoder_decoder)
            steps = max(sequence.max_tokens for sequence in self.batch)
            model.generate(**inputs, max_new_tokens=steps, do_sample=False, logits_processor=[self._exchange])
        except BaseException as error:
            self._logits.put(error)

    def _exchange(self, _ids: Tensor, logits: Tensor) -> Tensor:
        self._logits.put(logits)
        if (tokens := self._tokens.get()) is None:
            raise _Abandoned
        return torch.zeros_like(logits).scatter_(1, torch.tensor(tokens, device=logits.device)[:, None], 1)

    def logits(self) -> Tensor:
        if isinstance(logits := self._logits.get(), BaseException):
            raise logits
        return logits

    def tell(self, tokens: list[int]) -> None:
        self._tokens.put(tokens)

    def close(self) -> None:
        self._tokens.put(None)
        self._thread.join()


class GeneralRunner(WholeModel):
    def __init__(self, model: Any, sampler: Sampler, context: int, options: EngineOptions) -> None:
        # The checkpoint's own sampling settings must not change what a row asks for.
        kept = {
            name: getattr(model.generation_config, name)
            for name in ("decoder_start_token_id", "bos_token_id", "forced_bos_token_id")
        }
        model.generation_config = GenerationConfig(**kept, pad_token_id=0)
        super().__init__(model)
        self._sampler = sampler
        # Padding would flow into a recurrent state.
        recurrent = any(re.search("Conv1d|Rwkv|xLSTM", type(module).__name__) for module in model.modules())
        self._waiting = Waiting(
            options, None if model.config.is_encoder_decoder else context, same_length=recurrent
        )
        self._generations: list[_Generation] = []  # the last one runs, and the others wait for it

    def add(self, sequences: list[tuple[Sequence, Settings]]) -> None:
        for sequence, settings in sequences:
            self._sampler.begin(sequence.id, settings)
        self._waiting.add(sequence for sequence, _ in sequences)

    def finish(self, sequence: Sequence) -> None:
        sequence.done = True
        self._sampler.forget(sequence.id)

    def step(self) -> list[Advance]:
        generations = self._generations
        while generations and all(sequence.done for sequence in generations[-1].batch):
            generations.pop().close()
        if generations and not self._waiting.outranks(generations[-1].batch[0].priority):
            generations[-1].tell([sequence.tokens[-1] for sequence in generations[-1].batch])
        else:
            batch = self._waiting.take()
            if not batch or not batch[0].max_tokens:
                return [Advance(sequence, prompt_scores=self._score(sequence)) for sequence in batch]
            generations.append(_Generation(self._model, batch))
        live = {row: sequence for row, sequence in enumerate(generations[-1].batch) if not sequence.done}
        logits = generations[-1].logits()[list(live)].float()
        _, draws = self._sampler.sample(logits, [sequence.id for sequence in live.values()])
        return [
            Advance(sequence, draw, self._score(sequence))
            for sequence, draw in zip(live.values(), draws(), strict=True)
        ]

    @torch.inference_mode()
    def _score(self, sequence: Sequence) -> list[Score] | None:
        alternatives, sequence.scoring = sequence.scoring, None
        if alternatives is None:
            return None
        logits = self._model(**pad([sequence], self._model.device, left=False), use_cache=False).logits[
            0, :-1
        ]
        scores: list[Score] = []
        for block in logits.split(SCORED_AT_ONCE) if len(logits) else ():
            targets = sequence.tokens[len(scores) + 1 :][: len(block)]
            scores += score(block.float(), targets, [alternatives] * len(block))()
        return scores

    def close(self) -> None:
        while self._generations:
            self._generations.pop().close()
