"""Plan a phase that is a query. Its result is filed in one transaction, so a resume never changes its order."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow.parquet

from ....storage.errors import Refused, Unavailable
from ...protocol.options import JobOptions
from ...protocol.pipelines import INPUT, Phase
from ...results.pieces import KEY, LINE, PhaseTable, visible
from ..filing import PhasePlan
from ..phase import DuePhase
from ..queries.running import QueryTable, run, tables_read
from .writing import TableWriter


def plan(phase: DuePhase) -> Iterator[PhasePlan]:
    names = sources_of(phase.stated, phase.job_options)
    sources = {name: PhaseTable.of(phase.backend, phase.job_id, name) for name in names}
    if not all(table.is_whole for table in sources.values()):
        return
    with copies_of(sources) as files:
        tables = {name: QueryTable(visible(sources[name].schema), files[name]) for name in names}
        with run(phase.stated.sql or "", tables, phase.backend.settings, phase.seed) as result:
            refuse_hidden(result.schema)
            writer = TableWriter(phase.backend.store, phase.job_id)
            pieces = writer.write_whole(result.schema, result, phase.job_options)
    yield PhasePlan([], {"pieces": len(pieces)}, pieces=pieces)


def sources_of(phase: Phase, options: JobOptions) -> list[str]:
    """List the tables that a phase reads."""
    if not phase.sql:
        return [phase.source]
    names = [INPUT, *(one.name for one in options.phases)]
    return tables_read(phase.sql, names[: names.index(phase.name)])


def refuse_hidden(schema: Any) -> None:
    if hidden := {LINE, KEY}.intersection(schema.names):
        raise Refused(f"batchline needs the column name {hidden.pop()}. Choose another.")


@contextmanager
def copies_of(tables: dict[str, PhaseTable]) -> Iterator[dict[str, list[Path]]]:
    """Copy whole tables to this machine, each as one file."""
    try:
        with tempfile.TemporaryDirectory(prefix="batchline-tables-") as folder:
            paths = {name: Path(folder, f"{number}.parquet") for number, name in enumerate(tables)}
            for name, table in tables.items():
                with pyarrow.parquet.ParquetWriter(paths[name], table.schema, compression="zstd") as writer:
                    for piece in table.pieces():
                        writer.write_table(piece)
            yield {name: [path] for name, path in paths.items()}
    except OSError as error:
        raise Unavailable(f"cannot copy a table to {tempfile.gettempdir()}: {error}") from error
