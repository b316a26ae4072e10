"""A dry run: all that can be known of a job from its rows and its models' tokenizers."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import transformers

from ..engine.input_processor import InputProcessor, Prompt
from ..engine.options import EngineOptions
from ..engine.requests import Refusal
from ..jobs.backend import Backend
from ..jobs.inputs.aliases import resolve_model
from ..jobs.inputs.records import Warnings
from ..jobs.inputs.sharding import MAX_MODELS, WINDOW_ROWS
from ..jobs.inputs.submission import spooled
from ..jobs.inputs.validation import validate_rows
from ..jobs.protocol.options import JobOptions
from ..jobs.protocol.rows import Row
from ..jobs.queue.history import earlier_paces, latest_pin
from ..jobs.queue.shards import cause_of
from ..jobs.results.reuse import answer_key, describe_weights, look_up
from ..models.checkpoints.files import find_checkpoint, find_description, is_folder, reads_the_clock
from ..models.errors import ModelError
from ..models.step import PAGE
from ..storage.errors import Refused

BATCH_ROWS = 256
REMEMBERED_PAGES = 1_000_000


class _ModelCheck:
    def __init__(self, backend: Backend, name: str, options: JobOptions, engine: EngineOptions) -> None:
        self._backend, self._name = backend, name
        self.counts = Counter[str]()
        self.first_prompt: tuple[int, str] | None = None
        self.notes: list[str] = []
        self._pages: set[int] = set()
        self._weights: str | None = None
        try:
            folder = find_description(name, options.revision)
            self._input_processor: InputProcessor | Refusal = InputProcessor(name, folder, engine)
        except ModelError as error:
            self._input_processor = Refusal(f"cannot load {name}: {error}.", "model", "model_not_available")
            return
        if options.reuse and (pin := self._find_pin(folder.name, engine)):
            self._weights = describe_weights(pin.fingerprint, pin.precision, reads_the_clock(folder))

    def _find_pin(self, commit: str, engine: EngineOptions) -> Any:
        """A commit names the hub's weights without fetching them. A folder's are hashed."""
        if not is_folder(self._name):
            return latest_pin(self._backend.database, model=self._name, commit=commit)
        try:
            model = find_checkpoint(
                self._name, None, engine.trust_remote_code, self._backend.settings.home / "hashes"
            )
        except ModelError as error:
            self.notes.append(f"no row of {self._name} is counted as reused: {error}.")
            return None
        return latest_pin(self._backend.database, fingerprint=model.fingerprint)

    def check(self, rows: list[tuple[int, Row]]) -> Iterator[tuple[int, Refusal]]:
        if isinstance(input_processor := self._input_processor, Refusal):
            yield from ((line, input_processor) for line, _ in rows)
            return
        keys = [answer_key(self._weights, row) if self._weights else None for _, row in rows]
        known = look_up(self._backend.database, filter(None, keys))
        for (line, row), key, prompts in zip(
            rows, keys, input_processor.prepare([row.request for _, row in rows]), strict=True
        ):
            if isinstance(prompts, Refusal):
                yield line, prompts
                continue
            if not self.first_prompt:
                self.first_prompt = (
                    line,
                    input_processor.tokenizer.inner.decode(
                        prompts[0].tokens, clean_up_tokenization_spaces=False
                    ),
                )
            self.counts.update(
                rows=1, reused=key in known, prompt=sum(len(prompt.tokens) for prompt in prompts)
            )
            for prompt in () if key in known else prompts:
                shared, most = (
                    self._share(prompt),
                    prompt.max_tokens * max(row.request.n, row.request.best_of),
                )
                self.counts.update(
                    shared=shared,
                    computed=len(prompt.tokens) - shared,
                    most=most,
                    certain=most * row.request.ignore_eos,
                )

    def _share(self, prompt: Prompt) -> int:
        """Whole pages that an earlier prompt has too. A job's rows meet only within a window."""
        if len(self._pages) > REMEMBERED_PAGES or self.counts["rows"] % WINDOW_ROWS == 0:
            self._pages.clear()
        shared = page = 0
        for end in range(PAGE, len(prompt.tokens) + 1, PAGE):
            page = hash((page, *prompt.tokens[end - PAGE : end]))
            shared += PAGE * (page in self._pages and end < len(prompt.tokens))
            self._pages.add(page)
        return shared

    def seconds(self) -> tuple[float, float] | None:
        """From the best pace with outputs as short as they have been, to the worst with all at max_tokens."""
        counts = self.counts
        if not counts["computed"]:
            return 0, 0
        if not (paces := earlier_paces(self._backend.database, self._name)):
            return None
        usual = min(pace.tokens_per_row for pace in paces) * (counts["rows"] - counts["reused"])
        rates = [pace.tokens_per_second for pace in paces]
        least = max(min(usual, counts["most"]), counts["certain"])
        return 0.8 * (counts["computed"] + least) / max(rates), 1.25 * (
            counts["computed"] + counts["most"]
        ) / min(rates)


class _Problems:
    def __init__(self) -> None:
        self.by_cause: dict[str, dict[str, Any]] = {}

    def add(self, line: int, refusal: Refusal) -> None:
        cause = cause_of(str(refusal)) if len(self.by_cause) < 1000 else refusal.error["code"]
        problem = self.by_cause.setdefault(
            cause, {"code": refusal.error["code"], "message": str(refusal), "rows": 0, "lines": []}
        )
        problem["rows"] += 1
        if problem["lines"] and problem["lines"][-1][1] == line - 1:
            problem["lines"][-1][1] = line
        else:
            problem["lines"].append([line, line])


def check_job(backend: Backend, location: str, options: JobOptions, engine: EngineOptions) -> dict[str, Any]:
    transformers.logging.set_verbosity_error()
    models: dict[str, _ModelCheck] = {}
    pending: dict[str, list[tuple[int, Row]]] = defaultdict(list)
    problems = _Problems()

    def flush() -> None:
        while pending:
            name, rows = pending.popitem()
            if name not in models:
                models[name] = _ModelCheck(
                    backend, resolve_model(name, backend.settings.aliases), options, engine
                )
            for line, refusal in models[name].check(rows):
                problems.add(line, refusal)

    total = 0
    with spooled(location) as source:
        warnings = Warnings(source.name)
        for total, (record, row) in enumerate(
            validate_rows(source.file, source.name, options.model_copy(update={"strict": False}), warnings), 1
        ):
            if isinstance(row, Refusal):
                problems.add(record.line, row)
            else:
                pending[row.model].append((record.line, row))
            if len(models) + len(pending) > 2 * MAX_MODELS:
                raise Refused(f"the file names more than {MAX_MODELS:,} models.")
            if total % BATCH_ROWS == 0:
                flush()
    flush()

    counts = sum((model.counts for model in models.values()), Counter[str]())
    found = sorted(problems.by_cause.values(), key=lambda problem: -problem["rows"])
    first = min((model.first_prompt for model in models.values() if model.first_prompt), default=None)
    times = [span for model in models.values() if (span := model.seconds())]
    over = sum(problem["rows"] for problem in found if problem["code"] == "context_length_exceeded")
    return {
        "rows": {
            "total": total,
            "runnable": counts["rows"],
            "bad": total - counts["rows"],
            "over_context": over,
            "reused": counts["reused"],
        },
        "tokens": {"prompt": counts["prompt"], "shared": counts["shared"], "most_completion": counts["most"]},
        "seconds": [round(sum(side), 1) for side in zip(*times, strict=True)]
        if len(times) == len(models)
        else None,
        "first_prompt": first and {"line": first[0], "text": first[1]},
        "problems": found,
        "warnings": [*warnings, *(note for model in models.values() for note in model.notes)],
    }
