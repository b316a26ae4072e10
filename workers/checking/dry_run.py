"""Find out all that can be known of a job from its rows and its models' tokenizers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from random import Random
from typing import NotRequired, TypedDict

import transformers

from ...engine.options import EngineOptions
from ...engine.prompts.input_processor import InputProcessor, Prompt
from ...engine.requests import Refusal, Request
from ...engine.requests.tasks import Generate, Pool
from ...jobs.backend import Backend
from ...jobs.labelling.learning.examples import NEAREST, read_examples
from ...jobs.labelling.questions import asks_of
from ...jobs.phases.aliases import resolve_model
from ...jobs.phases.sharding import MAX_MODELS, WINDOW_ROWS
from ...jobs.phases.validation import validate_rows
from ...jobs.places import Places
from ...jobs.protocol.lessons import Lesson
from ...jobs.protocol.options import JobOptions
from ...jobs.protocol.rows import Row
from ...jobs.queue.shards import cause_of
from ...jobs.results.reuse import answer_key, describe_weights, look_up
from ...jobs.sources.reading import load_template
from ...jobs.sources.records import SKIPPED, Warnings
from ...jobs.sources.source import Source
from ...jobs.watching.history import earlier_paces, latest_pin
from ...models.checkpoints.files import find_checkpoint, is_folder
from ...models.errors import ModelError
from ...models.step import PAGE
from ...storage.errors import Refused
from .describing import Describer, Description

BATCH_ROWS = 256  # that are tokenized together
REMEMBERED_PAGES = 1_000_000
LONG_FIXED_TOKENS = 2 * PAGE
MAX_CAUSES = 1000  # after which problems are told apart only by their codes
# An estimate is widened by these, since no run repeats an earlier one's pace exactly.
BEST_CASE_FACTOR = 0.8
WORST_CASE_FACTOR = 1.25


class CheckedRows(TypedDict):
    """Count rows, each as runnable, bad or skipped. Those over the context are bad, and reused ones runnable."""

    total: int
    runnable: int
    bad: int
    skipped: int
    over_context: int
    reused: int


class CheckedTokens(TypedDict):
    """Count the tokens of the runnable rows. Shared ones are part of the prompts'."""

    prompt: int
    shared: int
    most_completion: int


class FirstPrompt(TypedDict):
    """Hold the first prompt that can run, as the model will see it."""

    file: str | None  # in a job of several
    line: int
    text: str


class Problem(TypedDict):
    """Hold the rows that fail for one cause."""

    code: str
    message: str  # of the first
    rows: int
    # These are the first and the last of each run of adjacent lines. A job of several files has none.
    lines: list[list[int]]
    files: dict[str, list[list[int]]]  # in such a job, those runs by file. A document has none


class ModelNeeds(TypedDict):
    """Say how one model would run. The sizes are bytes, and the cache's are None off the paged path."""

    name: str
    path: str
    weights: int
    cache_per_token: int | None
    cache_per_row: int | None


class CheckedPhase(TypedDict):
    """Describe one phase of a pipeline."""

    name: str
    kind: str
    columns: dict[str, str] | None  # of its table, each with its type. None if that depends on a classifier
    is_counted: bool  # its rows are in the report, since they depend on no query and no model's answer


class Report(TypedDict):
    """Hold what `batchline check --json` prints."""

    rows: CheckedRows
    tokens: CheckedTokens
    seconds: list[float] | None  # at best and at worst. None unless every model has run a job before
    models: list[ModelNeeds]
    first_prompt: FirstPrompt | None
    problems: list[Problem]  # the commonest first
    warnings: list[str]
    phases: NotRequired[list[CheckedPhase]]


@dataclass
class _Counts:
    """Count the rows of one model that can run. Only `rows` and `prompt_tokens` include the reused ones."""

    rows: int = 0
    reused: int = 0
    prompt_tokens: int = 0
    shared_tokens: int = 0  # of prompts, that will be found in the cache
    computed_tokens: int = 0  # of prompts, that will not
    most_generated: int = 0
    least_generated: int = 0  # by the rows that ignore the end of the text


def check_input(backend: Backend, source: Source, options: JobOptions, engine: EngineOptions) -> Report:
    transformers.logging.set_verbosity_error()
    warnings = source.new_warnings()
    options = options_to_check(source, options, warnings)
    check = JobCheck(backend, options, engine)
    lenient = options.model_copy(update={"strict": False})
    for record, row in validate_rows(source, lenient, warnings):
        check.add(record.line, row)
    return check.finish(warnings)


def options_to_check(source: Source, options: JobOptions, warnings: Warnings) -> JobOptions:
    """Read a job's examples, and return options under which its rows are asked much as they will be when it runs."""
    taught = read_examples(source, options, warnings)
    options = taught.options
    if options.labels_by_vectors:
        return options.model_copy(update={"lesson": Lesson(embeds=True)})
    if not (options.embedder and taught.examples):
        return options
    warnings.add_whole(
        f"each row will get its own nearest examples. Here, {NEAREST} random ones stand in for them."
    )
    shown = {name: Random(0).sample(own, min(NEAREST, len(own))) for name, own in taught.examples.items()}
    return options.model_copy(update={"lesson": Lesson(shown=shown)})


class JobCheck:
    """Check one input. Each row that was added is counted by its model, or is among the problems, or is pending."""

    def __init__(self, backend: Backend, options: JobOptions, engine: EngineOptions) -> None:
        self._backend = backend
        self._options = options
        self._engine = engine
        self._describer = Describer(engine)
        self._total = 0
        self._skipped = 0
        self._models: dict[str, _ModelCheck] = {}
        self._pending: dict[str, list[tuple[int, Row]]] = defaultdict(list)  # by model, each with its line
        self._problems: dict[str, Problem] = {}  # by cause

    def add(self, line: int, row: Row | Refusal) -> None:
        self._total += 1
        if isinstance(row, Refusal) and row.error["code"] == SKIPPED:
            self._skipped += 1
        elif isinstance(row, Refusal):
            self._add_problem(line, row)
        else:
            self._pending[row.model].append((line, row))
        if len(self._models) + len(self._pending) > 2 * MAX_MODELS:
            raise Refused(f"the file names more than {MAX_MODELS:,} models.")
        if self._total % BATCH_ROWS == 0:
            self._check_pending()

    def finish(self, warnings: Warnings) -> Report:
        self._check_pending()
        models = self._models.values()
        runnable = sum(model.counts.rows for model in models)
        problems = sorted(self._problems.values(), key=lambda problem: -problem["rows"])
        over_context = [problem for problem in problems if problem["code"] == "context_length_exceeded"]
        first_prompts = [model.first_prompt for model in models if model.first_prompt]
        if first := min(first_prompts, key=lambda prompt: (prompt["line"], prompt["text"]), default=None):
            first["file"], first["line"] = warnings.places.of(first["line"])
        return {
            "rows": {
                "total": self._total,
                "runnable": runnable,
                "bad": self._total - runnable - self._skipped,
                "skipped": self._skipped,
                "over_context": sum(problem["rows"] for problem in over_context),
                "reused": sum(model.counts.reused for model in models),
            },
            "tokens": {
                "prompt": sum(model.counts.prompt_tokens for model in models),
                "shared": sum(model.counts.shared_tokens for model in models),
                "most_completion": sum(model.counts.most_generated for model in models),
            },
            "seconds": self._estimate_seconds(),
            "models": sorted(
                (model.needs for model in models if model.needs), key=lambda needs: needs["name"]
            ),
            "first_prompt": first,
            "problems": [_by_file(problem, warnings.places) for problem in problems],
            "warnings": [
                *warnings,
                *(note for model in models for note in (*model.notes, model.order_advice()) if note),
            ],
        }

    def _check_pending(self) -> None:
        for name in self._options.models[1:] if self._pending and not self._models else ():  # of other phases
            try:
                self._describer.describe(resolve_model(name, self._backend.settings.aliases), None)
            except ModelError as error:
                raise Refused(f"cannot load {name}: {error}.") from None
        while self._pending:
            name, rows = self._pending.popitem()
            if name not in self._models:
                model = resolve_model(name, self._backend.settings.aliases)
                self._models[name] = _ModelCheck(
                    self._backend, model, self._options, self._engine, self._describer
                )
            for line, refusal in self._models[name].check(rows):
                self._add_problem(line, refusal)

    def _add_problem(self, line: int, refusal: Refusal) -> None:
        code = refusal.error["code"]
        cause = cause_of(str(refusal)) if len(self._problems) < MAX_CAUSES else code
        problem = self._problems.setdefault(
            cause, Problem(code=code, message=str(refusal), rows=0, lines=[], files={})
        )
        problem["rows"] += 1
        runs = problem["lines"]
        if runs and runs[-1][1] == line - 1:
            runs[-1][1] = line
        else:
            runs.append([line, line])

    def _estimate_seconds(self) -> list[float] | None:
        estimates = [seconds for model in self._models.values() if (seconds := model.estimate_seconds())]
        if len(estimates) < len(self._models):
            return None
        return [round(sum(side), 1) for side in zip(*estimates, strict=True)]


def _by_file(problem: Problem, places: Places) -> Problem:
    """Turn a problem's runs of the job's lines into runs of each file's own."""
    runs, problem["lines"] = problem["lines"], []
    for first, last in runs:
        file, line = places.of(first)
        own = problem["lines"] if file is None else problem["files"].setdefault(file, [])
        if line:
            own.append([line, line + last - first])
    return problem


class _ModelCheck:
    """Own one model's tokenizer, and what its rows add up to. If the model cannot be read, every row is refused."""

    def __init__(
        self, backend: Backend, name: str, options: JobOptions, engine: EngineOptions, describer: Describer
    ) -> None:
        self.counts = _Counts()
        self.first_prompt: FirstPrompt | None = None
        self.needs: ModelNeeds | None = None
        self.notes: list[str] = []
        self._backend = backend
        self._name = name
        self._options = options
        self._seen_pages: set[int] = set()  # a hash of each, and of all that comes before it
        self._weights: str | None = None  # known only if earlier answers could be reused
        try:
            described = describer.describe(name, options.revision)
            self._input_processor: InputProcessor | Refusal = described.input_processor
        except ModelError as error:
            self._input_processor = Refusal(f"cannot load {name}: {error}.", "model", "model_not_available")
            return
        self._chats = described.chats
        self.needs = ModelNeeds(name=name, **asdict(described.needs))
        if options.reuse:
            self._weights = self._describe_last_weights(described, engine)

    def check(self, rows: list[tuple[int, Row]]) -> Iterator[tuple[int, Refusal]]:
        """Count the rows that can run, and yield the others. Each row comes with its line."""
        if isinstance(processor := self._input_processor, Refusal):
            yield from ((line, processor) for line, _ in rows)
            return
        asked = []
        for line, row in list(rows):
            try:
                asked.append(
                    [ask.request for ask in asks_of(row, self._options, self._chats) if not ask.is_blank]
                )
            except Refusal as refusal:
                rows.remove((line, row))
                yield line, refusal
        weights = self._weights
        keys = [
            [answer_key(weights, request, row.seeded) if weights else None for request in requests]
            for (_, row), requests in zip(rows, asked, strict=True)
        ]
        answered = look_up(self._backend.database, filter(None, chain(*keys)))
        prepared = iter(processor.prepare([*chain(*asked)]))
        for (line, _), requests, own_keys in zip(rows, asked, keys, strict=True):
            outcomes = [next(prepared) for _ in requests]
            each_prompts = [one for one in outcomes if not isinstance(one, Refusal)]
            if len(each_prompts) < len(outcomes):
                yield line, next(one for one in outcomes if isinstance(one, Refusal))
                continue
            if not self.first_prompt:
                tokens = each_prompts[0][0].tokens
                text = processor.tokenizer.inner.decode(tokens, clean_up_tokenization_spaces=False)
                self.first_prompt = FirstPrompt(file=None, line=line, text=text)
            self.counts.rows += 1
            self.counts.reused += all(key in answered for key in own_keys)
            for request, key, prompts in zip(requests, own_keys, each_prompts, strict=True):
                self._count(request, prompts, reused=key in answered)

    def order_advice(self) -> str | None:
        """Advise on a template whose varying text comes before a long fixed part."""
        template = load_template(self._options)
        if not template or isinstance(self._input_processor, Refusal) or self._input_processor.pooling:
            return None
        pieces = self._input_processor.tokenizer.encode(
            template.fixed_after_varying(), add_special_tokens=False
        )
        fixed = sum(len(piece) for piece in pieces if len(piece) >= LONG_FIXED_TOKENS)
        saved = fixed * (self.counts.rows - 1)
        if saved <= 0:
            return None
        return (
            f"the template has {fixed:,} fixed tokens after a column, and every row computes them again. "
            f"Put them before its first column, which would save about {saved:,} tokens."
        )

    def estimate_seconds(self) -> tuple[float, float] | None:
        """Estimate a range, from the best pace with outputs as short as before, to the worst with all at max_tokens."""
        counts = self.counts
        if not counts.computed_tokens:
            return 0, 0
        if not (paces := earlier_paces(self._backend.database, self._name)):
            return None
        usual = min(pace.tokens_per_row for pace in paces) * (counts.rows - counts.reused)
        least_generated = max(min(usual, counts.most_generated), counts.least_generated)
        rates = [pace.tokens_per_second for pace in paces]
        best = BEST_CASE_FACTOR * (counts.computed_tokens + least_generated) / max(rates)
        worst = WORST_CASE_FACTOR * (counts.computed_tokens + counts.most_generated) / min(rates)
        return best, worst

    def _describe_last_weights(self, described: Description, engine: EngineOptions) -> str | None:
        """Describe the weights as the latest job ran them. A commit names the hub's, and a folder's are hashed."""
        database = self._backend.database
        if is_folder(self._name):
            hashes = self._backend.settings.home / "hashes"
            try:
                checkpoint = find_checkpoint(self._name, None, engine.trust_remote_code, hashes)
            except ModelError as error:
                self.notes.append(f"no row of {self._name} is counted as reused: {error}.")
                return None
            pin = latest_pin(database, fingerprint=checkpoint.fingerprint)
        else:
            pin = latest_pin(database, model=self._name, commit=described.commit)
        if not pin:
            return None
        return describe_weights(pin.fingerprint, pin.precision, described.dated, described.corrections)

    def _count(self, request: Request, prompts: list[Prompt], reused: bool) -> None:
        counts = self.counts
        counts.prompt_tokens += sum(len(prompt.tokens) for prompt in prompts)
        if reused:
            return
        for prompt in prompts:
            shared = 0 if isinstance(request.task, Pool) else self._count_shared(prompt.tokens)
            generated = prompt.max_tokens * request.sampling.samples
            counts.shared_tokens += shared
            counts.computed_tokens += len(prompt.tokens) - shared + prompt.decoding().extra_tokens
            counts.most_generated += generated
            if isinstance(request.task, Generate) and request.task.ignore_eos:
                counts.least_generated += generated

    def _count_shared(self, tokens: list[int]) -> int:
        """Count the tokens in whole pages that an earlier prompt has too. A job's rows meet only within a window."""
        if len(self._seen_pages) > REMEMBERED_PAGES or self.counts.rows % WINDOW_ROWS == 0:
            self._seen_pages.clear()
        shared = 0
        page = 0
        for end in range(PAGE, len(tokens) + 1, PAGE):
            page = hash((page, *tokens[end - PAGE : end]))
            if page in self._seen_pages and end < len(tokens):  # a prompt's last token is always computed
                shared += PAGE
            self._seen_pages.add(page)
        return shared
