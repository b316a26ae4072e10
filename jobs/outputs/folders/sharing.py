"""Share the writing of a folder among workers.

Whoever leases the output lists its parts, and lets go. Any worker then leases a part and stages it. Once all are
staged, the output is due again, and its holder either has some parts written in a wider schema, or publishes them.
It imports pyarrow, so import it only when it is needed.
"""

from sqlalchemy import Executable, delete, insert, select, update

from ....storage.database import DatabaseRow
from ....storage.tables import output_parts, outputs
from ...backend import Backend
from ...leases import Changes, Lease, is_current
from ...results.kept_input import JobInput
from ..export import OldResultsKept, why_left_alone
from .part_folder import Overtaken, PartFolder, new_part_name
from .parts import JobParts, misfits


def take_turn(backend: Backend, output: DatabaseRow) -> bool:
    """Take the next step with a leased output that has no part to stage, and return whether it is now written."""
    job, own = _parts_of(backend, output), output_parts.c.job_id == output.job_id
    staged = backend.database.rows(select(output_parts).where(own).order_by(output_parts.c.number))
    if not staged:
        if reason := why_left_alone(backend, [job.source], output.location):
            raise OldResultsKept(reason)
        job.folder.check()
        rows = [
            {"job_id": output.job_id, "number": number, "start": span.start, "stop": span.stop}
            for number, span in enumerate(job.spans())
        ]
        _change_if_held(backend, output, insert(output_parts).values(rows))
        return False
    if not all(part.name for part in staged):  # another holder listed them just as we claimed the output
        return False
    layout, numbers = misfits([part.layout for part in staged])
    if numbers:
        again = update(output_parts).where(own, output_parts.c.number.in_(numbers))
        _change_if_held(backend, output, again.values(name=None, layout=layout))
        return False
    try:
        job.folder.publish([part.name for part in staged], lambda: _change_if_held(backend, output))
    except Overtaken:  # as after a holder that died while it published
        _change_if_held(backend, output, delete(output_parts).where(own))
        raise
    _change_if_held(backend, output, delete(output_parts).where(own))
    return True


def stage_part(backend: Backend, output: DatabaseRow, part: DatabaseRow) -> Changes:
    """Write a leased part. Its name is new for each attempt, so a stale worker's file is never published."""
    name = new_part_name(part.number)
    layout = _parts_of(backend, output).stage(name, range(part.start, part.stop), part.layout)
    return {"name": name, "layout": layout}


def _parts_of(backend: Backend, output: DatabaseRow) -> JobParts:
    return JobParts(backend, JobInput.of(backend, output.job_id), PartFolder(output.location))


def _change_if_held(backend: Backend, output: DatabaseRow, *changes: Executable) -> bool:
    """Say whether the output is still ours, and if so make the changes before another can claim it."""
    ours = update(outputs).where(is_current(outputs, [Lease(outputs, output.job_id, output.attempt)]))
    with backend.database.write() as connection:
        is_held = bool(connection.execute(ours.values(attempt=output.attempt)).rowcount)
        for change in changes if is_held else ():
            connection.execute(change)
    return is_held
