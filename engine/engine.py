"""Run one model on rank 0: add requests, abort them, and step for results."""

import itertools
import math
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from .options import DevicePolicy
from .prompts.input_processor import InputProcessor, output_of
from .prompts.pooling import Pooling
from .prompts.prompt import Prompt
from .requests import Choice, Input, Refusal, Request, Result
from .requests.tasks import GenerateOrPool
from .runners.runner import Advance, Runner
from .sampling.detokenizer import Detokenizer
from .sampling.sampler import SamplingSettings
from .scheduling.plans import Sequence

FEW_ROWS = 16  # or fewer skip the tokenising thread, so that a direct request does not wait behind a job's
TOKENIZED_AT_ONCE = 128  # rows, by that thread


@dataclass(eq=False, slots=True)
class _Row:
    """Track a request. It has a sequence for each sample of its first prompt, then of its second, and so on."""

    request: Request
    pooling: Pooling | None
    detokenizers: dict[Sequence, Detokenizer] = field(default_factory=dict)
    unfinished: int = 0  # sequences
    started: float | None = None  # when the first step that advanced it began
    limits: dict[Sequence, str] = field(default_factory=dict)  # the flag that lowered a sequence's max_tokens

    @property
    def samples_per_prompt(self) -> int:
        return self.request.sampling.samples

    def result(self, batch_size: int) -> Result:
        first_samples = list(self.detokenizers)[:: self.samples_per_prompt]
        detokenizers = self.detokenizers.values()
        prompt_tokens = sum(sequence.prompt_length for sequence in first_samples)
        if self.pooling:
            vectors = [detokenizer.embedding or [] for detokenizer in detokenizers]
            return self.pooling.result(self.request, vectors, prompt_tokens)
        try:
            choices = self._choices()
        except Refusal as refusal:
            return refusal.result(self.request.id)
        result = Result(
            id=self.request.id,
            choices=choices,
            prompt_tokens=prompt_tokens,
            cached_tokens=sum(sequence.cached or 0 for sequence in first_samples),
            completion_tokens=sum(len(detokenizer.tokens) for detokenizer in detokenizers),
            batch_time=round(time.monotonic() - (self.started or 0), 4),
            batch_size=batch_size,
        )
        for sequence, flag in self.limits.items():
            if self.detokenizers[sequence].finish_reason == "length":
                result["limited_by"] = flag
        return result

    def _choices(self) -> list[Choice]:
        """Finish the `n` likeliest samples of each prompt. Raise a Refusal if one is not a valid answer."""
        sequences = list(self.detokenizers)
        choices = []
        for first in range(0, len(sequences), self.samples_per_prompt):
            samples = sequences[first : first + self.samples_per_prompt]
            if len(samples) > self.request.sampling.n:
                samples.sort(key=lambda sample: -self.detokenizers[sample].mean_logprob)
            for sample in samples[: self.request.sampling.n]:
                choices.append(self.detokenizers[sample].choice(sample.decoding.prompt_scores))
                sample.decoding.fill_in(choices[-1])
        return choices


class Engine:
    """Own one model's rows, turning each into sequences for the runner, and their tokens into a result.

    Every request that is added gives exactly one result, unless it is aborted first.
    """

    def __init__(self, runner: Runner, input_processor: InputProcessor, policy: DevicePolicy) -> None:
        self.runner = runner
        self.generated = 0  # tokens, since the caller last reset this
        self._base = input_processor  # of the model itself
        self.input_processors = {0: input_processor}  # by adapter, since each may have its own tokenizer
        self._rows: dict[int, _Row] = {}  # by request id
        self._row_of: dict[Sequence, _Row] = {}  # for each unfinished sequence
        self._results: list[Result] = []
        # A GPU would stand idle while rows are tokenised, so another thread does that. A CPU has no core to spare.
        self._tokenizing = ThreadPoolExecutor(1) if policy.works_ahead else None
        self._arriving: deque[tuple[list[Request], Future[list[list[Prompt] | Refusal]]]] = deque()
        self._arriving_ids: set[int] = set()  # less those that have been aborted
        self._sequence_ids = itertools.count()
        runner.enter()
        self._warm_up()

    def _warm_up(self) -> None:
        """Run one token through the model, which compiles the kernels and shows that every rank works."""
        input = Input(["a"] if self._base.pooling else [[0]])
        self.run([Request(input, task=GenerateOrPool(max_tokens=1))])
        self.generated = 0
        self.runner.take_load()

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._results or self._arriving)

    def add(self, requests: list[Request]) -> None:
        for adapter, own in itertools.groupby(requests, lambda request: request.scheduling.adapter):
            self._add(list(own), self.input_processors[adapter])

    def _add(self, requests: list[Request], input_processor: InputProcessor) -> None:
        if not self._tokenizing or len(requests) <= FEW_ROWS:
            self._admit(zip(requests, input_processor.prepare(requests), strict=True))
            return
        for start in range(0, len(requests), TOKENIZED_AT_ONCE):
            some = requests[start : start + TOKENIZED_AT_ONCE]
            self._arriving.append((some, self._tokenizing.submit(input_processor.prepare, some)))
        self._arriving_ids.update(request.id for request in requests)

    def _admit(self, prepared: Iterable[tuple[Request, list[Prompt] | Refusal]]) -> None:
        sequences: dict[Sequence, SamplingSettings] = {}
        for request, prompts in prepared:
            if isinstance(prompts, Refusal):
                self._results.append(prompts.result(request.id))
            else:
                sequences |= self._open_row(request, prompts)
        self.runner.add(sequences)

    def _admit_arrived(self) -> None:
        """Admit rows that the other thread has tokenised, waiting for it only if there is nothing to compute."""
        while self._arriving and (not self._rows or self._arriving[0][1].done()):
            requests, prompts = self._arriving.popleft()
            prepared = zip(requests, prompts.result(), strict=True)
            self._admit(pair for pair in prepared if pair[0].id in self._arriving_ids)
            self._arriving_ids.difference_update(request.id for request in requests)

    def abort(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            self._arriving_ids.discard(request_id)
            if row := self._rows.pop(request_id, None):
                for sequence in row.detokenizers:
                    self._finish_sequence(sequence)

    def step(self) -> list[Result]:
        """Run one step, and return the rows that have finished."""
        self._admit_arrived()
        began = time.monotonic()
        return self._absorb(self.runner.step(), began)

    def settle(self) -> list[Result]:
        """Wait for the steps in flight, which leaves the ring empty, and return the rows that have finished."""
        return self._absorb(self.runner.settle(), time.monotonic())

    def run(self, requests: list[Request]) -> list[Result]:
        """Finish some requests, and return their results in the same order."""
        self.add(requests)
        results = {}
        while self.busy:
            results.update((result["id"], result) for result in self.step())
        return [results[request.id] for request in requests]

    def _open_row(self, request: Request, prompts: list[Prompt]) -> dict[Sequence, SamplingSettings]:
        row = _Row(request, self._base.pooling)
        tokenizer = self.input_processors[request.scheduling.adapter].tokenizer
        opens_text = request.input.messages is not None or self._base.config.is_encoder_decoder
        sequences = {}
        for prompt_index, prompt in enumerate(prompts):
            settings = SamplingSettings.of(request, prompt, prompt_index)
            for sample in range(row.samples_per_prompt):
                decoding = prompt.decoding()
                sequence = Sequence(
                    id=next(self._sequence_ids),
                    tokens=[*prompt.tokens, *decoding.first_path],
                    prompt_length=len(prompt.tokens),
                    max_tokens=prompt.max_tokens,
                    priority=request.scheduling.priority,
                    job=request.scheduling.job,
                    adapter=request.scheduling.adapter,
                    token_types=prompt.token_types,
                    images=prompt.images,
                    decoding=decoding,
                    has_siblings=request.scheduling.has_siblings,
                )
                sequences[sequence] = settings.for_sample(sample)
                row.detokenizers[sequence] = Detokenizer(output_of(request), prompt, tokenizer, opens_text)
                self._row_of[sequence] = row
                if prompt.limited_by:
                    row.limits[sequence] = prompt.limited_by
        row.unfinished = len(sequences)
        self._rows[request.id] = row
        return sequences

    def _finish_sequence(self, sequence: Sequence) -> None:
        if row := self._row_of.pop(sequence, None):
            row.unfinished -= 1
            self.runner.finish(sequence)

    def _absorb(self, advances: list[Advance], began: float) -> list[Result]:
        """Apply what a step did, and hand over every result that is ready."""
        for advance in advances:
            sequence = advance.sequence
            row = self._row_of.get(sequence)
            if not row:
                continue  # aborted while its step was in flight
            if row.started is None:
                row.started = began
            detokenizer = row.detokenizers[sequence]
            if draw := advance.draw:
                if draw.error:
                    self._fail_row(row, draw.error)
                    continue
                self.generated += 1
                at = sequence.prompt_length + len(detokenizer.tokens)
                sequence.tokens[at : at + 1] = (draw.token,)  # appends, unless a stand-in holds its place
                detokenizer.append(draw)
            elif advance.embedding:
                if not math.isfinite(sum(advance.embedding)):
                    self._fail_row(row, "the model gave no finite vector for this row.")
                    continue
                detokenizer.embedding = advance.embedding
            if detokenizer.finish_reason:
                self._finish_sequence(sequence)
                if not row.unfinished:
                    del self._rows[row.request.id]
                    self._results.append(row.result(batch_size=len(advances)))
        results = self._results
        self._results = []
        return results

    def _fail_row(self, row: _Row, cause: str) -> None:
        self._results.append(Refusal(cause, code="server_error").result(row.request.id))
        self.abort([row.request.id])
