"""Work out the columns of each phase's table before anything runs, and refuse a phase that could not."""

from typing import Any

import pyarrow

from ....storage.errors import Refused
from ...extras import require
from ...labelling.gold import calibrating_columns
from ...protocol.options import JobOptions
from ...protocol.pipelines import INPUT, Phase
from ...results.pieces import visible
from ...settings import Settings
from ...sources.reading import load_template
from ...sources.records import Warnings
from ..queries.running import BadQuery, describe
from .answers import AnswerColumns
from .chunking import column_called, with_chunks
from .querying import refuse_hidden, sources_of
from .reducing import grouping_columns, with_text_for


def check_phases(
    schema: Any,
    options: JobOptions,
    settings: Settings,
    warnings: Warnings,
    answer_types: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Map each table's name to its schema, given the input's, or raise Refused.

    `answer_types` says, by phase, what a bare template's model gives. Without that it is taken to be text, and a
    query that does not suit text is let through unchecked, and left out of the result with all that reads it.
    """
    schemas = {INPUT: visible(schema)}
    has_guessed = False
    for phase in options.phases:
        sources = sources_of(phase, options)
        if not schemas.keys() >= set(sources):
            continue
        try:
            if phase.sql:
                schemas[phase.name] = describe(phase.sql, {name: schemas[name] for name in sources}, settings)
                refuse_hidden(schemas[phase.name])
            elif phase.chunk:
                table = schemas[phase.source].empty_table()
                column = column_called(phase.chunk.column, table.schema)
                schemas[phase.name] = with_chunks(table, phase.name, column, []).schema
            else:
                made, untyped = _answered(phase, options, schemas[phase.source], warnings)
                if untyped and (kind := (answer_types or {}).get(phase.name)):
                    made = made.set(made.get_field_index(untyped), pyarrow.field(untyped, kind))
                else:
                    has_guessed |= bool(untyped)
                schemas[phase.name] = made
        except Refused as error:
            if not (has_guessed and isinstance(error, BadQuery) and error.is_about_types):
                raise Refused(f"phase {phase.name}: {error}") from None
    return schemas


def _answered(phase: Phase, options: JobOptions, source: Any, warnings: Warnings) -> tuple[Any, str | None]:
    """Return the schema of a phase that asks a model, and any column of it whose type is only a guess."""
    own = options.of_phase(phase)
    seen = source.names
    for gold in calibrating_columns(own).values():
        column_called(gold.name, source)
    if phase.reduce:
        column_called(phase.reduce.column, source)
        source = pyarrow.schema([source.field(name) for name in grouping_columns(phase.reduce, source)])
        seen = [*source.names, "items"]
        require("sql")
    if (template := load_template(own)) and template.missing(seen):
        raise Refused(template.explain_missing(seen))
    for doubt in template.doubts_about_braces(seen) if template else ():
        warnings.add_whole(f"phase {phase.name}: {doubt}")
    columns = AnswerColumns(phase.name, own, source.names, options.wording)
    return with_text_for(columns.untyped, columns.added_to(source.empty_table(), []).schema), columns.untyped
