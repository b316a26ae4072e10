"""Check a job of phases. Every phase's columns and model are checked, and the rows of those that need no answer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow

from ...engine.options import EngineOptions
from ...engine.requests import Refusal
from ...jobs.backend import Backend
from ...jobs.phases.aliases import resolve_model
from ...jobs.phases.pipelines.checking import check_phases
from ...jobs.phases.pipelines.chunking import chunked
from ...jobs.phases.pipelines.definition import needs_seeds
from ...jobs.phases.pipelines.input_table import read_input
from ...jobs.phases.pipelines.queueing import seed_of_row
from ...jobs.phases.pipelines.writing import with_keys
from ...jobs.phases.texts.measuring import Ruler
from ...jobs.protocol.options import JobOptions
from ...jobs.protocol.pipelines import INPUT, Phase
from ...jobs.protocol.rows import Row, parse_row
from ...jobs.results.pieces import KEY, LINE, records_of, visible
from ...jobs.sources.reading import load_template
from ...jobs.sources.records import Record, Warnings
from ...jobs.sources.source import Source
from ...models.errors import ModelError
from ...storage.errors import Refused
from ..fetching import Fetcher
from ..texts.rulers import rulers
from .describing import Describer
from .dry_run import CheckedPhase, JobCheck, Report


def check_pipeline(backend: Backend, source: Source, options: JobOptions, engine: EngineOptions) -> Report:
    warnings = source.new_warnings()
    lenient = options.model_copy(update={"strict": False})
    unreadable = JobCheck(backend, JobOptions(), engine)
    with read_input(source, lenient, Warnings(""), lambda row, why: unreadable.add(row.line, why)) as table:
        schemas = check_phases(
            table.schema, options, backend.settings, warnings, _answer_types(backend, options, engine)
        )
        rows = _RowCheck(backend, options, engine, warnings, source.image_folder)
        for piece in with_keys(map(pyarrow.table, table.batches), options):
            rows.add(piece)
    reports = {INPUT: unreadable.finish(warnings)}
    reports |= {name: check.finish(source.new_warnings()) for name, check in rows.checks.items()}
    phases = [
        CheckedPhase(
            name=phase.name,
            kind=phase.kind,
            columns={one.name: str(one.type) for one in schemas[phase.name]}
            if phase.name in schemas
            else None,
            is_counted=phase.name in reports,
        )
        for phase in options.phases
    ]
    is_whole = all(phase.name in reports for phase in options.phases if phase.asks_a_model)
    return {**_joined(reports, is_whole), "phases": phases}


def _answer_types(backend: Backend, options: JobOptions, engine: EngineOptions) -> dict[str, Any]:
    """Find what each phase's model answers a bare template with, and refuse a model that cannot be loaded."""
    describer = Describer(engine)
    types = {}
    for phase in options.phases:
        if phase.asks_a_model:
            own = options.of_phase(phase)
            name = resolve_model(own.model or "", backend.settings.aliases)
            try:
                pooling = describer.describe(name, own.revision).input_processor.pooling
            except ModelError as error:
                raise Refused(f"phase {phase.name}: cannot load {name}: {error}.") from None
            if own.query:
                types[phase.name] = pyarrow.float64()
            elif not pooling or pooling.embeds:  # a classifier gives a label, or with one class a score
                types[phase.name] = pyarrow.list_(pyarrow.float64()) if pooling else pyarrow.string()
    return types


class _RowCheck:
    """Own the checks of the phases that ask about the input's rows, or about chunks of them."""

    def __init__(
        self,
        backend: Backend,
        options: JobOptions,
        engine: EngineOptions,
        warnings: Warnings,
        image_folder: Path | None,
    ) -> None:
        self.checks: dict[str, JobCheck] = {}
        self._image_folder = image_folder
        self._options = options
        self._warnings = warnings
        self._rulers: dict[str, Ruler] = {}
        ruler_of = rulers(Fetcher(engine.trust_remote_code, backend.settings.home))
        for phase in options.phases:
            own = options.of_phase(phase)
            if phase.source != INPUT and phase.source not in self._rulers:
                continue
            if phase.chunk:
                model = resolve_model(own.model or "", backend.settings.aliases)
                self._rulers[phase.name] = ruler_of(model, own.revision)
            elif phase.kind == "ask":
                self.checks[phase.name] = JobCheck(backend, own, engine)

    def add(self, rows: Any) -> None:
        tables = {INPUT: rows}
        for phase in self._options.phases:
            if phase.chunk and phase.name in self._rulers:
                tables[phase.name] = chunked(tables[phase.source], phase, self._rulers[phase.name])
            elif check := self.checks.get(phase.name):
                for line, row in self._rows(phase, tables[phase.source]):
                    check.add(line, row)

    def _rows(self, phase: Phase, table: Any) -> Iterator[tuple[int, Row | Refusal]]:
        own = self._options.of_phase(phase)
        template = load_template(own)
        assert template
        template.open_images_in(self._image_folder)
        used = [name for name in visible(table.schema).names if template.uses(name)]
        keys = table[KEY].to_pylist() if needs_seeds(own) else [None] * len(table)
        for line, cells, key in zip(table[LINE].to_pylist(), records_of(table, used), keys, strict=True):
            made = template.apply(Record(line, cells), self._warnings)
            if key is not None and own.seed is not None:  # so that it is found among the answers to reuse
                made.value["seed"] = seed_of_row(own.seed, phase.name, key)
            try:
                yield line, made.problem or parse_row(made.value, own)
            except Refusal as refusal:
                yield line, refusal


def _joined(reports: dict[str, Report], is_whole: bool) -> Report:
    """Add the phases' reports up. There is a time only if they are of all the phases that ask a model."""
    every = list(reports.values())

    def sums(part: str) -> Any:
        counts: list[Any] = [report.get(part) for report in every]
        return {name: sum(one[name] for one in counts) for name in counts[0]}

    times = [seconds for report in every if (seconds := report["seconds"])]
    is_timed = is_whole and times and len(times) >= len(every) - 1
    return {
        "rows": sums("rows"),
        "tokens": sums("tokens"),
        "seconds": [round(sum(side), 1) for side in zip(*times, strict=True)] if is_timed else None,
        "models": list({model["name"]: model for report in every for model in report["models"]}.values()),
        "first_prompt": next((report["first_prompt"] for report in every if report["first_prompt"]), None),
        "problems": [
            {**problem, "message": f"phase {name}: {problem['message']}"}
            for name, report in reports.items()
            for problem in report["problems"]
        ],
        "warnings": [warning for report in every for warning in report["warnings"]],
    }
