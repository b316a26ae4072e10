"""Read a job's examples as it is submitted, and keep them with it."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ....engine.requests import Refusal
from ....storage.errors import Damaged, Missing, Refused
from ....storage.objects import ObjectStore
from ...protocol.json_codec import encode
from ...protocol.lessons import Example, Lesson
from ...protocol.options import OTHER_SHEET_COLUMN, SHEET_COLUMN, SHEET_ID_COLUMN, JobOptions, Question
from ...protocol.parameters import MAX_LABEL_LENGTH
from ...protocol.rows import columns_of, parse_row
from ...queue.shards import prefix_of
from ...sources.reading import load_template
from ...sources.records import SKIPPED, Record, Warnings
from ...sources.sampling import Sample
from ...sources.source import Source
from ..gold import GoldColumn, LabelMatcher, listed
from ..prompts import repeated_length
from .texts import own_text, text_key

if TYPE_CHECKING:
    from ...sources.templates import Template

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
EXAMPLES_ENCODING_FLAG = "--examples-encoding"
MAX_EXAMPLES = 20_000  # of one question. Beyond that a sample is used, in which every label stays
MAX_LEARNT_LABELS = 1000
NEAREST = 4  # examples in a row's prompt. More cost more, and made a small model no more accurate
# No more examples than this, with no more characters, are all shown to every row.
SHARED_EXAMPLES, SHARED_CHARACTERS = 24, 3000

Examples = dict[str, list[Example]]  # by question


@dataclass(frozen=True)
class Taught:
    """Hold a job's examples, and its options with all that follows from them."""

    options: JobOptions
    examples: Examples = field(default_factory=dict)


def read_examples(source: Source, options: JobOptions, warnings: Warnings) -> Taught:
    """Read the examples that a job's options name, or raise Refused. Their files must be open, in `source`."""
    if not (taught := options.taught):
        return Taught(options)
    _check_template(options)
    collectors = {name: _Collector(question) for name, question in taught.items()}
    readers: dict[str | None, list[_Collector]] = defaultdict(list)  # by file. None is the input
    for collector in collectors.values():
        for file in collector.question.examples or [None]:
            readers[file].append(collector)
    for file, own in readers.items():
        if file is None:
            _read_file(source, options, own, Warnings(""), is_input=True)  # its rows get their warnings later
        elif file in source.examples:
            table = replace(source.examples[file], encoding_flag=EXAMPLES_ENCODING_FLAG)
            encoded = options.model_copy(update={"encoding": options.examples_encoding})
            _read_file(table, encoded, own, warnings.about(table.name, table.places), is_input=False)
        else:
            raise Refused(f"the examples {file[:100]!r} did not come with the job.")
    examples = {name: collector.finish(warnings) for name, collector in collectors.items()}
    options = options.with_labels({name: collector.labels for name, collector in collectors.items()})
    if options.embedder:
        return Taught(options, examples)
    if all(_are_few(own, repeated_length(taught[name], options)) for name, own in examples.items()):
        # A model favours the labels that it saw last, and files often list one label's examples together.
        shown = {name: random.Random(0).sample(own, len(own)) for name, own in examples.items()}
        return Taught(options.model_copy(update={"lesson": Lesson(shown=shown)}), examples)
    return Taught(options.model_copy(update={"embedder": DEFAULT_EMBEDDER}), examples)


def _are_few(examples: list[Example], wording: int) -> bool:
    characters = sum(wording + len(example.text) + len(example.label) for example in examples)
    return len(examples) <= SHARED_EXAMPLES and characters <= SHARED_CHARACTERS


def _check_template(options: JobOptions) -> None:
    template = load_template(options)
    for question in options.taught.values():
        if template and question.gold and template.uses(question.gold):
            raise Refused(
                f"the template shows the column {question.gold!r}, which holds the answers. Remove it."
            )
    if any(tag in (options.system or "") for tag in ("{{", "{%")):
        raise Refused(
            "with examples, one --system serves them all, so it cannot use a column. Move that to --template."
        )


class _Collector:
    """Collect the examples of one question, from one file or several."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self.labels = question.labels or []  # which `finish` settles
        self._matcher = LabelMatcher(self.labels)
        self._columns: list[GoldColumn] = []  # of the file at hand. The first that is filled in counts
        # Of each label, in the first file that has it.
        self._spellings = defaultdict[str, Counter[str]](Counter)
        self._first_file: dict[str, int] = {}
        self._first_of: dict[str, tuple[str, str]] = {}
        self._others = Sample[tuple[str, str]](MAX_EXAMPLES, 0)  # each a text and its label
        self._seen: set[tuple[int, str]] = set()
        self._strays = Counter[str]()
        self._files: list[str] = []

    @property
    def _place(self) -> str:
        return f"the column {self.question.gold!r} of {' and '.join(self._files)}"

    def begin(self, table: Source, options: JobOptions, may_be_sheet: bool) -> None:
        """Go on to a file. If it is a review sheet, what a person has filled in comes before the question's column."""
        named = GoldColumn(self.question.gold or SHEET_COLUMN, self.labels, options, table.class_names)
        template = load_template(options)
        names = [OTHER_SHEET_COLUMN if template and template.uses(SHEET_COLUMN) else SHEET_COLUMN]
        sheets = [GoldColumn(name, self.labels, options, table.class_names) for name in names]
        self._columns = [*sheets, named] if may_be_sheet else [named]
        self._files.append(table.name)

    def cell_in(self, columns: dict[str, Any]) -> Any:
        """Find the cell with a row's label, or return None if it has none."""
        *sheets, named = self._columns
        own = named.cell_in(columns)
        is_sheet = named.is_missing or SHEET_ID_COLUMN in columns
        cells = [*(one.cell_in(columns) for one in sheets if is_sheet), own]
        return next((cell for cell in cells if self._matcher.read(cell)), None)

    def end(self, name: str, problem: str | None) -> None:
        """Refuse a file that has no column of labels, or whose first problem may be why no example was found."""
        *sheets, named = self._columns
        if named.is_missing and all(one.is_missing for one in sheets):
            try:
                named.refuse_if_missing(name)
            except Refused as error:
                raise Refused(f"{error} Name the one with the examples' labels, with --gold.") from None
        if problem and not self._first_of:
            raise Refused(f"{problem}\nNo usable example was found.")

    def add(self, text: str, cell: Any, place: str) -> None:
        if isinstance(cell, list | dict):
            raise Refused(f"{place}: {self.question.gold} holds several values. Give each example one label.")
        label = self._matcher.read(cell) or ""
        if self.question.labels and label not in self._matcher:
            self._strays[label[:60] if len(self._strays) < 100 else ""] += 1
            return
        if len(self._spellings) >= MAX_LEARNT_LABELS and label not in self._spellings:
            limit = f"{MAX_LEARNT_LABELS:,} different labels, which is the limit"
            raise Refused(f"{self._place} has over {limit}. Is it the column with the labels?")
        if self._first_file.setdefault(label, len(self._files)) == len(self._files):
            self._spellings[label][cell.strip() if isinstance(cell, str) else label] += 1
        if (key := (text_key(text), label)) in self._seen:
            return
        if len(self._seen) < 10 * MAX_EXAMPLES:
            self._seen.add(key)
        if self._first_of.setdefault(label, pair := (text, label)) is not pair:
            self._others.offer(pair)

    def finish(self, warnings: Warnings) -> list[Example]:
        """Settle the labels, each in its commonest spelling, and return the examples."""
        place = self._place
        strays = listed(filter(None, self._strays))
        if not self._first_of:
            found = f"none of the labels, but {strays}" if strays else "no label"
            raise Refused(f"{place} holds {found}. Each example needs its label there.")
        if self.question.labels:
            spelt = {label: label for label in self.labels}
        else:
            spelt = {label: own.most_common(1)[0][0] for label, own in self._spellings.items()}
            self.labels = sorted(spelt.values())
            if unclear := [label for label in self.labels if label.upper() in ("NA", "N/A")]:
                advice = "Empty those cells, or state the labels with --labels."
                raise Refused(f"{place} holds {listed(unclear)}, which could mean no label. {advice}")
        if len(self.labels) < 2:
            raise Refused(f"{place} holds only the label {listed(self.labels)}. Add examples of the others.")
        if len(longest := max(self.labels, key=len)) > MAX_LABEL_LENGTH:
            raise Refused(
                f"{place} holds {longest[:60]!r}…, which is too long for a label. Is it the right column?"
            )
        pairs = [*self._first_of.values(), *self._others.items()]
        examples = [Example(text=text, label=spelt[label]) for text, label in pairs]
        for doubt in self._doubts(examples):
            warnings.add_whole(f"{place}: {doubt}")
        return sorted(examples, key=lambda example: (example.label, text_key(example.text)))

    def _doubts(self, examples: list[Example]) -> Iterator[str]:
        counts = Counter(example.label for example in examples)
        if self._strays:
            strays = listed(filter(None, self._strays))
            yield f"{self._strays.total():,} examples are left out, since they have other labels: {strays}."
        if lacking := [label for label in self.labels if label not in counts]:
            yield f"no example has {listed(lacking)}, so few rows will get that label."
        lone = [label for label, count in counts.items() if count == 1]
        if lone and not self.question.labels and len(examples) >= 4 * len(counts):
            yield f"only one example has {listed(lone)}. If that is a slip, mend it, or state --labels."
        if self._others.offered > MAX_EXAMPLES:
            yield f"a random {len(examples):,} of its examples are used."


def _read_file(
    table: Source, options: JobOptions, collectors: list[_Collector], warnings: Warnings, is_input: bool
) -> None:
    """Give each collector the rows of one file that have a label for it."""
    template = None if options.skip_empty else load_template(options)
    options = options.model_copy(update={"skip_empty": True, "documents": options.documents and is_input})
    for collector in collectors:
        collector.begin(table, options, may_be_sheet=not is_input and len(collectors) == 1)
    problem, has_rows = None, False
    for record in table.records(options, warnings):
        columns = columns_of(record.value, options)
        has_rows |= bool(columns)
        cells = [(one, cell) for one in collectors if columns and (cell := one.cell_in(columns)) is not None]
        if columns and not cells:
            continue
        if template and _is_partly_empty(record, columns, template):  # as a row of the job may be
            record = template.apply(Record(record.line, columns), Warnings(""))
        try:
            text = _text_of(record, options)
            for collector, cell in cells:
                collector.add(text, cell, table.places.spell(record.line, table.name))
        except Refusal as refusal:
            problem = problem or f"{table.places.spell(record.line, table.name)}: {refusal}"
            if options.strict and not is_input and refusal.error["code"] != SKIPPED:
                raise Refused(f"{problem}\nWithout --strict, this example would be left out.") from None
            warnings.add(record.line, f"{refusal} The example is left out.")
    if not has_rows:
        raise Refused(problem or f"{table.name} has no rows.")
    for collector in collectors:
        collector.end(table.name, problem)


def _is_partly_empty(record: Record, columns: dict[str, Any], template: "Template") -> bool:
    if not record.problem or record.problem.error["code"] != SKIPPED:
        return False
    return any(
        template.uses(name) and cell is not None and str(cell).strip() for name, cell in columns.items()
    )


def _text_of(record: Record, options: JobOptions) -> str:
    if record.problem:
        raise record.problem
    return own_text(parse_row(record.value, options).request.input, options.template)


def store_examples(store: ObjectStore, job_id: str, examples: Examples) -> None:
    pairs = {name: [[one.text, one.label] for one in own] for name, own in examples.items()}
    store.put(_key(job_id), encode(pairs))


def load_examples(store: ObjectStore, job_id: str, options: JobOptions) -> Examples:
    if not options.taught:
        return {}
    try:
        pairs = json.loads(store.get(_key(job_id)))
    except (Missing, ValueError):
        raise Damaged(f"{_key(job_id)} is missing from the store, or damaged") from None
    return {name: [Example(text=text, label=label) for text, label in own] for name, own in pairs.items()}


def _key(job_id: str) -> str:
    return f"{prefix_of(job_id)}input/examples"


class ExampleFinder:
    """Tell which of a job's rows were among its examples for one question."""

    def __init__(self, store: ObjectStore, job_id: str, options: JobOptions, question: str) -> None:
        self._options = options
        self._labels = defaultdict[int, list[str]](list)  # by their texts' keys
        for example in load_examples(store, job_id, options).get(question, ()):
            self._labels[text_key(example.text)].append(example.label)

    def labels_of(self, value: object) -> list[str]:
        """List the labels that examples gave to a stored row's text."""
        if not self._labels:
            return []
        try:
            text = own_text(parse_row(value, self._options).request.input, self._options.template)
        except Refusal:
            return []
        return self._labels.get(text_key(text), [])
