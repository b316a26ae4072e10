"""Make a native row from the user's own columns, with a Jinja template that can reach nothing else."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import TemplateError, meta, nodes

from ...engine.requests import Refusal, Span
from ...storage.errors import Refused
from ..protocol.dialects.native import CELL_SPANS
from .image_files import ImageCells
from .records import SKIPPED, Record, Warnings
from .sandbox import OutOfTime, Sandbox, TooMuchWork
from .source_file import SourceFile

MAX_SOURCE = 1 << 20  # characters
MAX_TOKENS = 60_000  # Jinja's: names, marks, and runs of plain text. Compiling one takes kilobytes
MAX_OVERWORKED = 10  # rows, after which a template that is past its limits in most rows refuses the file
MAX_NAME = 1000  # characters. No template uses a column with a longer name.

# Control tokens are spelt with these: <|im_end|>, </s>, [INST].
_MARK = re.compile(r"[<\[|]")
_SINGLY_BRACED = re.compile(r"(?<!\{)\{ ?(\w{1,100}) ?\}(?!\})")


class WantedColumns:
    """Hold the names by which a table's header is found: those that it must have, and those that it may."""

    def __init__(self, needed: Iterable[str], possible: Iterable[str] = ()) -> None:
        self._simplified = {name: simplify(name) for name in needed}
        self._used = {*self._simplified.values(), *map(simplify, possible)}
        self._supplied: set[str] = set()

    def begin_file(self, file: SourceFile) -> None:
        """Get ready for the next file, whose header need not have the columns that its folders give it."""
        self._supplied = set(map(simplify, file.partition))

    def uses(self, column: str) -> bool:
        return simplify(column) in self._used

    def missing(self, columns: Iterable[str]) -> list[str]:
        """List the variables that none of these columns stands for."""
        present = {simplify(column) for column in columns if len(column) <= MAX_NAME} | self._supplied
        return [name for name, simple in self._simplified.items() if simple not in present]

    def explain_missing(self, columns: list[str]) -> str:
        listed = ", ".join(repr(name[:60]) for name in columns[:50]) or "none"
        return f"the template needs the column {self.missing(columns)[0]!r}, and the columns are {listed}."


class Template(WantedColumns):
    """Hold a job's --template, with any --system or --query, compiled. Together they use at least one column."""

    def __init__(
        self,
        prompt: str,
        system: str | None,
        query: str | None = None,
        skip_empty: bool = False,
    ) -> None:
        sources = [source for source in (system, query, prompt) if source is not None]
        self._sources = sources
        self._skip_empty = skip_empty
        self._makes_pairs = query is not None
        if sum(map(len, sources)) > MAX_SOURCE:
            raise Refused(f"the template is over the limit of {MAX_SOURCE:,} characters.")
        self._sandbox = Sandbox()
        self._images = ImageCells()
        self._sandbox.filters["image"] = self._images.filter
        try:
            tokens = (kind for source in sources for _, kind, _ in self._sandbox.lex(source))
            if sum(kind != "whitespace" for kind in tokens) > MAX_TOKENS:
                raise Refused(
                    f"the template is over the limit of {MAX_TOKENS:,} names, marks and runs of text."
                )
            self._templates = [self._sandbox.compile_template(source) for source in sources]
            self._masked = [self._sandbox.compile_template(source, _mask) for source in sources]
            used = [meta.find_undeclared_variables(self._sandbox.parse(source)) for source in sources]
        except (TemplateError, RecursionError, SyntaxError, ValueError) as error:
            advice = "A column called 'My text' is {{ my_text }}."
            raise Refused(f"the template is not valid Jinja: {error}. {advice}") from None
        self._variables: list[str] = sorted(set().union(*used))
        if not self._variables:
            raise Refused(
                "the template uses no column, so every prompt would be the same. Write one as {{ name }}."
            )
        super().__init__(self._variables)
        braced = {name for source in sources for name in _SINGLY_BRACED.findall(source)}
        self._braced = sorted(name for name in braced if not self.uses(name))
        self._columns_of = lru_cache(maxsize=16)(self._find_columns)
        self._rows = 0
        self._overworked = 0

    def begin_file(self, file: SourceFile) -> None:
        super().begin_file(file)
        self.open_images_in(file.image_folder)

    def open_images_in(self, folder: Path | None) -> None:
        self._images.folder = folder

    def doubts_about_braces(self, columns: Collection[str]) -> list[str]:
        """Word a warning for each column that the template names as Python's format would, and so does not show."""
        return [
            f"the template has {{{name}}}, which the model reads as it stands. For the column, write {{{{ {name} }}}}."
            for name in self._braced
            if find_column(name, columns)
        ]

    def blank_row(self) -> dict[str, Any]:
        """Make the row that has "N/A" for every column, or raise Refused."""
        try:
            return self._make_row(Record(0, dict.fromkeys(self._variables, "N/A")), Warnings(""))
        except Refusal as refusal:
            advice = "Calibrate by a gold column instead."
            raise Refused(
                f'--calibrate blank puts "N/A" in every column, and then {refusal} {advice}'
            ) from None

    def fixed_after_varying(self) -> list[str]:
        """List the pieces of fixed text that follow the first column, and so cannot be a shared prefix."""
        outputs = [
            output
            for source in self._sources
            for output in self._sandbox.parse(source).find_all(nodes.Output)
        ]
        parts = dropwhile(
            lambda part: isinstance(part, nodes.TemplateData), chain(*(one.nodes for one in outputs))
        )
        return [part.data for part in parts if isinstance(part, nodes.TemplateData)]

    def apply(self, record: Record, warnings: Warnings) -> Record:
        """Make a record's row. Its columns have their own field, so that one called `model` or `n` is no parameter."""
        kept = {"columns": record.value}
        if record.problem:
            return Record(record.line, kept, record.problem)
        try:
            return Record(record.line, self._make_row(record, warnings) | kept)
        except Refusal as refusal:
            return Record(record.line, kept, refusal)

    def _make_row(self, record: Record, warnings: Warnings) -> dict[str, Any]:
        """Make the row's prompt, or with --system or an image its messages, or with --query its pair of texts."""
        if not isinstance(columns := record.value, dict):
            raise Refusal("the row is not a JSON object.")
        values = {name: columns[column] for name, column in self._columns_of(tuple(columns)).items()}
        for name, value in values.items():
            if value is None or (isinstance(value, str) and not value.strip()):
                if self._skip_empty:
                    raise Refusal(f"{name} is empty.", code=SKIPPED)
                warnings.add(record.line, runs_though_empty(name))
        for doubt in self.doubts_about_braces(columns):
            warnings.add(record.line, doubt)
        self._rows += 1
        try:
            texts = self._render(self._templates, values)
        except Exception as error:  # a template's expressions can raise anything
            raise self._failure(error, list(columns)) from None
        contents = self._images.contents(texts) if self._images.cells else texts
        spans = self._cell_spans(values, texts)
        if len(texts) == 1 and contents is texts:
            row: dict[str, Any] = {"prompt": texts[0]}
        elif self._makes_pairs:
            row = {"text_1": texts[0], "text_2": texts[1]}
        else:
            roles = ("system", "user")[-len(texts) :]
            row = {
                "messages": [
                    {"role": role, "content": one} for role, one in zip(roles, contents, strict=True)
                ]
            }
            if not texts[0]:
                del row["messages"][0], spans[0]
        return row | {CELL_SPANS: spans} if any(spans) else row

    def _render(self, templates: list[jinja2.Template], values: dict[str, Any]) -> list[str]:
        def attempt() -> list[str]:
            self._sandbox.begin_row()
            self._images.cells.clear()
            return [template.render(values) for template in templates]

        with suppress(OutOfTime):
            return attempt()
        return attempt()

    def _failure(self, error: Exception, columns: list[str]) -> Refusal:
        if isinstance(error, TooMuchWork):
            self._overworked += 1
            if self._overworked >= max(MAX_OVERWORKED, self._rows / 2):
                raise Refused(f"the template fails in most rows: {error}.")
        elif any(repr(name) in str(error) for name in self.missing(columns)):
            return Refusal(self.explain_missing(columns))
        return Refusal(f"the template failed: {str(error)[:200]}.")

    def _cell_spans(self, values: dict[str, Any], texts: list[str]) -> list[list[Span]]:
        """Find where, in each text, cells have put characters that could spell a control token.

        Filters and macros may move a cell anywhere, so the row is rendered again without the cells' marks, and those
        that are left are the template's own. Where a filter looks for such marks, that changes more than them. Then it
        is rendered without the marks of the template's plain text, and only those count as its own.
        """
        if not any(map(_MARK.search, texts)) or (masked := _mask(values)) == values:
            return [[] for _ in texts]
        if others := self._render_alike(self._templates, masked, texts):
            own = list(map(_marks_in, others))
        elif others := self._render_alike(self._masked, values, texts):
            own = [_marks_in(text) - _marks_in(other) for text, other in zip(texts, others, strict=True)]
        else:
            own = [set[int]() for _ in texts]
        return list(map(_spans_between, texts, own))

    def _render_alike(
        self, templates: list[jinja2.Template], values: Any, texts: list[str]
    ) -> list[str] | None:
        """Render the texts again from other values, or return None unless they come out as long as these."""
        with suppress(Exception):
            others = self._render(templates, values)
            if list(map(len, others)) == list(map(len, texts)):
                return others
        return None

    def _find_columns(self, columns: tuple[str, ...]) -> dict[str, str]:
        """Return the column that each variable stands for, where there is one."""
        spellings = defaultdict[str, list[str]](list)
        for column in columns:
            if len(column) <= MAX_NAME:
                spellings[simplify(column)].append(column)
        found = {}
        for variable, simple in self._simplified.items():
            matching = [variable] if variable in spellings[simple] else spellings[simple]
            if len(matching) > 1:
                raise Refusal(
                    f"{{{{ {variable} }}}} could be the column {matching[0]!r} or {matching[1]!r}. Rename one."
                )
            if matching:
                found[variable] = matching[0]
        return found


def runs_though_empty(column: str) -> str:
    advice = "Remove any row of totals or units, or pass --skip-empty."
    return f"{column} is empty, and the row runs all the same. {advice}"


def fixed_ends(source: str) -> tuple[str, str]:
    """Return the text that a valid template prints before its first part that varies, and after its last."""
    silent = nodes.Assign | nodes.AssignBlock | nodes.Macro
    statements = [one for one in Sandbox().parse(source).body if not isinstance(one, silent)]
    parts = [part for one in statements for part in (one.nodes if isinstance(one, nodes.Output) else [one])]
    texts = [part.data if isinstance(part, nodes.TemplateData) else "" for part in parts]
    varying = [place for place, part in enumerate(parts) if not isinstance(part, nodes.TemplateData)]
    return ("".join(texts[: varying[0]]), "".join(texts[varying[-1] :])) if varying else ("", "")


def _mask(value: Any) -> Any:
    if isinstance(value, str):
        return _MARK.sub("_", value)
    if isinstance(value, list):
        return [_mask(item) for item in value]
    if isinstance(value, dict):
        return {_mask(name): _mask(item) for name, item in value.items()}
    return value


def _marks_in(text: str) -> set[int]:
    return {mark.start() for mark in _MARK.finditer(text)}


def _spans_between(text: str, own_marks: set[int]) -> list[Span]:
    """List the stretches of a text between the marks that are the template's own, if they hold other marks."""
    own = sorted(own_marks)
    spans = []
    for before, after in zip([-1, *own], [*own, len(text)], strict=True):
        if first := _MARK.search(text, before + 1, after):
            last = max(text.rfind(mark, before + 1, after) for mark in "<[|")
            spans.append((first.start(), last + 1))
    return spans


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """Find the column of that name, or else the only one that a template would call so."""
    columns = list(columns)
    matching = [name] if name in columns else _spellings(name, columns)
    return matching[0] if len(matching) == 1 else None


def _spellings(variable: str, columns: Iterable[str]) -> list[str]:
    return [one for one in columns if len(one) <= MAX_NAME and simplify(one) == simplify(variable)]


@lru_cache(maxsize=4096)
def simplify(column: str) -> str:
    """Spell a column's name as a template does: `Review Text` is `review_text`."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", column).casefold()).strip("_")
