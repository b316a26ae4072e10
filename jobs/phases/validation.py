"""Decide which of a file's records are rows that can run."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

from ...engine.requests import Refusal
from ...storage.errors import Refused, Unavailable
from ..labelling.gold import GoldCheck
from ..places import Places
from ..protocol import parameters
from ..protocol.dialects import native
from ..protocol.options import MAX_SAMPLE, JobOptions
from ..protocol.rows import EXPECTED, Row, given_parameters, parse_row
from ..queue.shards import cause_of
from ..sources.records import SKIPPED, Record, Warnings
from ..sources.sampling import Sample
from ..sources.source import Source

MAX_ROWS = 100_000_000
MAX_BAD_AT_START = 10_000  # a file that opens with this many is in some other format

Checked = tuple[Record, Row | Refusal]  # a record, and the row that it makes or the reason that it makes none


def validate_rows(
    source: Source, options: JobOptions, warnings: Warnings, resolve: Callable[[str], str] = str
) -> Iterator[Checked]:
    """Check each record, and raise Refused if none is valid. `resolve` may refuse a row for the model that it names."""
    first_problem = None
    any_valid = False
    name = source.name
    gold = GoldCheck(options, name, source.class_names)
    with closing(_CustomIds(source.places)) as custom_ids:
        records = source.records(options, warnings)
        for count, record in enumerate(_sampled(records, options, gold) if options.sample else records, 1):
            if count > MAX_ROWS:
                raise Refused(f"{name} has more than {MAX_ROWS:,} rows. Split it.")
            try:
                row = record.problem or _parse(record, options, custom_ids, warnings)
                if isinstance(row, Row):
                    resolve(row.model)
                    any_valid = True
                    gold.note(record)
            except Refusal as refusal:
                row = refusal
            if isinstance(row, Refusal):
                first_problem = first_problem or f"{source.places.spell(record.line, name)}: {row}"
                if row.error["code"] == SKIPPED:
                    yield record, row
                    continue
                if options.strict:
                    advice = "Without --strict, this row would fail and the others run."
                    raise Refused(f"{first_problem}\n{advice}")
                if count >= MAX_BAD_AT_START and not any_valid:
                    break
            yield record, row
    if not any_valid:
        problem = f"{first_problem}\nNo valid row was found." if first_problem else f"{name} has no rows."
        raise Refused(problem if options.template else f"{problem} {EXPECTED}")
    gold.finish(warnings)


def _sampled(records: Iterable[Record], options: JobOptions, gold: GoldCheck) -> list[Record]:
    """Draw a --sample, and add the rows that calibrate the job, so that it is labelled as the whole job will be."""
    sample = Sample[tuple[int, Record]](options.sample or 0, options.seed or 0)
    gold_rows = Sample[tuple[int, Record]](MAX_SAMPLE, 0)
    for numbered in enumerate(records):
        sample.offer(numbered)
        if gold.has_gold(numbered[1]):
            gold_rows.offer(numbered)
    chosen = dict([*sample.items(), *gold_rows.items()])
    return [chosen[number] for number in sorted(chosen)]


def warn_of_bad(checked: Iterable[Checked], warnings: Warnings) -> Iterator[Checked]:
    for record, row in checked:
        if isinstance(row, Refusal) and row.error["code"] != SKIPPED:
            warnings.add(record.line, str(row), cause_of(str(row)))
        yield record, row


class _CustomIds:
    """Remember the custom_ids of one input so far. They are in a temporary database, so millions take no memory."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE seen (id BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")

    def add(self, custom_id: str, line: int) -> None:
        """Remember an id, or raise a Refusal if an earlier line has it."""
        key = custom_id.encode(errors="surrogatepass")
        try:
            added = self._database.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (key, line)).rowcount
        except sqlite3.OperationalError as error:
            raise Unavailable(
                f"cannot keep the file's custom_ids in the temporary folder: {error}"
            ) from error
        if not added:
            [first] = self._database.execute("SELECT line FROM seen WHERE id = ?", (key,)).fetchone()
            message = f"custom_id {custom_id[:80]!r} repeats {self._places.of(first)}."
            raise Refusal(message, "custom_id", "duplicate_custom_id")

    def close(self) -> None:
        self._database.close()


def _parse(record: Record, options: JobOptions, custom_ids: _CustomIds, warnings: Warnings) -> Row:
    row = parse_row(record.value, options)
    if row.dialect is not native and "custom_id" in record.value:
        custom_ids.add(str(record.value["custom_id"]), record.line)
    refuse_alike_samples(row, options)
    for field in row.own_fields:
        if near := parameters.nearest(field):
            kept = f"{field[:60]!r} is kept as a field of your own, with no effect."
            warnings.add(record.line, f"{kept} Did you mean {near}?")
    return row


def refuse_alike_samples(row: Row, options: JobOptions) -> None:
    sampling = row.request.sampling
    name = "n" if sampling.n > 1 else "best_of"
    if sampling.samples == 1 or sampling.is_random:
        return
    if "temperature" not in given_parameters(row.value, row.dialect, options):
        problem = f"{name} asks for several samples, and at the default temperature of 0 they would all be the same."
        raise Refusal(f"{problem} State a temperature, as in --set temperature=0.8.", name)
