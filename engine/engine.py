"""One model as rank 0 runs it: add requests, abort them, and step for results."""

import itertools
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .detokenizer import Detokenizer
from .input_processor import InputProcessor, Prompt
from .pipeline.recorder import Recorder
from .requests import Refusal, Request, Result
from .runners.paged import PagedRunner
from .runners.runner import Advance, Runner
from .sampler import sampling_settings
from .scheduler import Sequence


@dataclass(eq=False, slots=True)
class _Row:
    request: Request
    samples: dict[Sequence, Detokenizer] = field(default_factory=dict)  # best_of for each prompt in turn
    open: int = 0
    started: float | None = None


class Engine:
    def __init__(self, runner: Runner, input_processor: InputProcessor, recorder: Recorder) -> None:
        self.runner, self._input_processor, self._recorder = runner, input_processor, recorder
        self.generated = 0  # tokens
        self._rows: dict[int, _Row] = {}
        self._row_of: dict[Sequence, _Row] = {}
        self._results: list[Result] = []
        self._sequence_ids = itertools.count()
        embed = bool(input_processor.embedding)
        runner.enter()
        with recorder.muted():  # compiles the kernels, and proves every rank
            self.run([Request(prompts=[[0]], max_tokens=int(not embed), embed=embed)])
        self.generated = 0

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._results)

    def add(self, requests: list[Request]) -> None:
        sequences = []
        for request, prompts in zip(requests, self._input_processor.prepare(requests), strict=True):
            if isinstance(prompts, Refusal):
                self._results.append(Result(id=request.id, error=prompts.error))
            else:
                sequences += self._open(request, prompts)
        self.runner.add(sequences)

    def _open(self, request: Request, prompts: list[Prompt]) -> list[tuple[Sequence, dict[str, Any]]]:
        row = self._rows[request.id] = _Row(request)
        scoring = request.logprobs if request.echo else None
        opens_text = request.messages is not None or self._input_processor.config.is_encoder_decoder
        sequences = []
        for index, prompt in enumerate(prompts):
            for number in range(max(request.n, request.best_of)):
                tokens = list(prompt.tokens)
                sequence = Sequence(
                    next(self._sequence_ids),
                    tokens,
                    len(tokens),
                    prompt.max_tokens,
                    request.priority,
                    scoring,
                )
                row.samples[sequence] = Detokenizer(
                    request, prompt, self._input_processor.tokenizer, opens_text
                )
                self._row_of[sequence] = row
                sequences.append((sequence, sampling_settings(request, tokens, index, number)))
        row.open = len(sequences)
        return sequences

    def abort(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            if row := self._rows.pop(request_id, None):
                for sequence in row.samples:
                    self._close(sequence)

    def _close(self, sequence: Sequence) -> None:
        if row := self._row_of.pop(sequence, None):
            row.open -= 1
            self.runner.finish(sequence)

    def step(self) -> list[Result]:
        """Run one step, and return the rows that have finished."""
        began = time.monotonic()
        # The pipeline's ranks record their own steps.
        with self._recorder.computing(
            None if isinstance(self.runner, PagedRunner) else self._recorder.mark()
        ):
            advances = self.runner.step()
        return self._absorb(advances, began)

    def settle(self) -> list[Result]:
        """Leave the ring empty."""
        return self._absorb(self.runner.settle(), time.monotonic())

    def _absorb(self, advances: list[Advance], began: float) -> list[Result]:
        for advance in advances:
            sequence = advance.sequence
            if not (row := self._row_of.get(sequence)):
                continue  # aborted while its step was in flight
            row.started = row.started or began
            sample = row.samples[sequence]
            if cause := _failure(advance):
                refusal = Refusal(cause, code="server_error")
                self._results.append(Result(id=row.request.id, error=refusal.error))
                self.abort([row.request.id])
                continue
            sample.prompt_scores = advance.prompt_scores or sample.prompt_scores
            sample.embedding = advance.embedding
            if advance.draw:
                self.generated += 1
                at = sequence.prompt_length + len(sample.tokens)
                sequence.tokens[at : at + 1] = [advance.draw.token]  # a stand-in may hold its place
                sample.append(advance.draw)
            if sample.finish_reason:
                self._close(sequence)
            if not row.open:
                self._results.append(_result(self._rows.pop(row.request.id), len(advances)))
        results, self._results = self._results, []
        return results

    def run(self, requests: list[Request]) -> list[Result]:
        """Finish some requests, and return their results in the same order."""
        self.add(requests)
        results = {}
        while self.busy:
            results.update((result["id"], result) for result in self.step())
        return [results[request.id] for request in requests]


def _failure(advance: Advance) -> str | None:
    if advance.embedding and not math.isfinite(sum(advance.embedding)):
        return "the model gave no finite embedding for this row."
    return advance.draw.error if advance.draw else None


def _result(row: _Row, batch_size: int) -> Result:
    request, sequences, samples = row.request, list(row.samples), list(row.samples.values())
    if request.embed:
        tokens = sum(sequence.prompt_length for sequence in sequences)
        return Result(
            id=request.id, embeddings=[sample.embedding or [] for sample in samples], prompt_tokens=tokens
        )
    drawn = max(request.n, request.best_of)
    choices = []
    for first in range(0, len(samples), drawn):
        own = samples[first : first + drawn]
        if drawn > request.n:
            own.sort(key=lambda sample: -sample.mean_logprob)
        choices += [sample.choice() for sample in own[: request.n]]
    return Result(
        id=request.id,
        choices=choices,
        prompt_tokens=sum(sequence.prompt_length for sequence in sequences[::drawn]),
        cached_tokens=sum(sequence.cached or 0 for sequence in sequences[::drawn]),
        completion_tokens=sum(len(sample.tokens) for sample in samples),
        batch_time=round(time.monotonic() - (row.started or 0), 4),
        batch_size=batch_size,
    )
