"""Cut an ended job's results into Parquet parts, each of which can be written without the others.

A part first gets the columns and types that its own rows need. If that is not the schema that all need between them,
it is written once more. It imports pyarrow, so import it only when it is needed.
"""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import func, select

from ....storage.tables import pieces, shards
from ...backend import Backend
from ...labelling.calibration import final_outcomes
from ...queue.lifecycle import read_job
from ...queue.phases import result_phase
from ...results.kept_input import JobInput
from ..formats import parquet
from ..formats.layouts import Layout
from ..phase_tables import phase_table, table_of
from .part_folder import PartFolder, new_part_name

PART_ROWS = 32_768  # at least, but for the last part
MOST_PARTS = 64  # since each reads a kept Parquet input from its start

StoredLayout = dict[str, Any]


@dataclass(frozen=True)
class JobParts:
    """Stand for the results of one job, as they are written to a folder."""

    backend: Backend
    source: JobInput
    folder: PartFolder
    phase: str | None = None  # of a pipeline. By default its last
    failed: bool | None = None  # False leaves the failed rows out

    def spans(self) -> list[range]:
        """List each part's windows, or in a pipeline its pieces."""
        job_id = self.source.job_id
        if self.source.options.phases:
            own = pieces.c.phase_id == phase_table(self.backend, job_id, self.phase).phase.id
            query = select(pieces.c.number, pieces.c.rows).where(own).order_by(pieces.c.number)
        else:
            own = (shards.c.job_id == job_id) & (shards.c.phase == result_phase(job_id))
            query = select(shards.c.window, func.sum(shards.c.rows)).where(own)
            query = query.group_by(shards.c.window).order_by(shards.c.window)
        sizes = {number: int(rows) for number, rows in self.backend.database.rows(query)}
        least, last = max(PART_ROWS, sum(sizes.values()) / MOST_PARTS), max(sizes, default=0)
        spans, start, held = [], 0, 0
        for number, rows in sizes.items():
            held += rows
            if held >= least and number < last:
                spans.append(range(start, number + 1))
                start, held = number + 1, 0
        return [*spans, range(start, last + 1)]

    def stage(self, name: str, span: range, layout: StoredLayout | None = None) -> StoredLayout | None:
        """Write a part and return its layout. A pipeline's have none, since its table has one schema already."""
        job_id = self.source.job_id
        with self.folder.staging(name) as file:
            if self.source.options.phases:
                table_of(self.backend, job_id, self.phase, span).write_parquet(file)
                return None
            rows = final_outcomes(self.backend, job_id, self.failed, span)
            return parquet.write(
                rows, self.source, file, Layout.joined([layout]) if layout else None
            ).stored()

    def write_all(self, ended_at: float) -> None:
        """Write and publish every part from this process, unless the job is retried meanwhile."""
        spans = self.spans()
        names = list(map(new_part_name, range(len(spans))))
        try:
            layout, numbers = misfits([self.stage(*part) for part in zip(names, spans, strict=True)])
            for number in numbers:
                self.stage(names[number], spans[number], layout)
            database, job_id = self.backend.database, self.source.job_id
            self.folder.publish(names, lambda: read_job(database, job_id).ended_at == ended_at)
        except BaseException:
            self.folder.discard(names)
            raise


def misfits(layouts: list[StoredLayout | None]) -> tuple[StoredLayout, list[int]]:
    """Return the layout that all parts need between them, and the numbers of those that have another schema."""
    whole = Layout.joined(filter(None, layouts))
    numbers = [n for n, own in enumerate(layouts) if own and not Layout.joined([own]).has_schema_of(whole)]
    return whole.stored(), numbers
