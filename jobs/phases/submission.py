"""Turn an input file into a queued job.

Objects are written first and the job's rows last, in one transaction, so a job exists whole or not at all.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache

from sqlalchemy import ColumnElement, Connection, insert, select, update
from sqlalchemy.exc import IntegrityError

from ...storage.database import Database
from ...storage.errors import Refused
from ...storage.tables import ACTIVE, events, jobs, outputs, phases
from ..backend import Backend
from ..labelling.learning.examples import read_examples, store_examples
from ..places import file_number_of
from ..protocol.json_codec import digest
from ..protocol.options import JobOptions
from ..protocol.rows import Row
from ..queue.lifecycle import settle
from ..queue.repeats import RepeatFinder, adopt_repeats, prompt_hash
from ..queue.reservations import discard, keeping_reserved, new_job_id, reserve, take_reservation
from ..queue.shards import prefix_of
from ..results.kept_input import JobInput
from ..sources.records import Warnings
from ..sources.source import Source
from .aliases import resolve_model
from .filing import PhasePlan, file_plan, store_window
from .kinds import lay_out
from .phase import HELD, NewPhase
from .sharding import MAX_MODELS, cut_windows
from .validation import Checked, validate_rows, warn_of_bad


@dataclass(frozen=True)
class _NewJob:
    """Hold what the jobs table will say of a job, as far as that is known before its file is read."""

    id: str
    name: str
    key: str | None  # hashed
    identity: str
    whole_identity: str  # which it has in common with its samples
    seed: int
    options: JobOptions
    phases: list[NewPhase]
    output: str | None
    schedule_id: int | None
    expires_at: ColumnElement[float] | None
    foreground: bool
    notify: str | None


def find_unfinished(backend: Backend, source: Source, options: JobOptions) -> str | None:
    """Find a job like this that has not ended, or whose `run` was killed before it had written the results."""
    identity = _identity(backend, source, options)
    same = (jobs.c.identity == identity) & (jobs.c.status.in_(ACTIVE) | (jobs.c.run_key == identity))
    return backend.database.value(select(jobs.c.id).where(same).order_by(jobs.c.created_at.desc()).limit(1))


def submit(
    backend: Backend,
    source: Source,
    options: JobOptions,
    warnings: Warnings,
    key: str | None = None,
    output: str | None = None,
    *,
    resolve: Callable[[str, dict[str, str]], str] = resolve_model,
    in_transaction: Callable[[Connection], None] = lambda _: None,
    reserved_id: str | None = None,
    schedule_id: int | None = None,
    expires_at: ColumnElement[float] | None = None,
    foreground: bool = False,
    notify: str | None = None,
) -> str:
    """Make a job and return its id. With a key that is taken, return the earlier job's.

    `in_transaction` runs in the transaction that makes the job, and can refuse it. A job in the `foreground`
    belongs to `run`, and of two such with the same input and options only the first is made.

    The files that the options name as examples must be open, in `source.examples`. An embedding model gives labels
    only if it is also the options' `embedder`, which `check_questions` sees to.
    """
    model_of = lru_cache(MAX_MODELS)(lambda name: resolve(name, backend.settings.aliases))
    taught = read_examples(source, options, warnings)
    job = _NewJob(
        id=reserved_id or new_job_id(),
        name=source.name,
        key=key and digest(key).hex(),
        identity=_identity(backend, source, options, output),
        whole_identity=digest([source.sha256, options.template, options.system, options.query]).hex(),
        seed=secrets.randbits(62) if options.seed is None else options.seed,
        options=taught.options,
        phases=lay_out(taught.options, model_of),
        output=output,
        schedule_id=schedule_id,
        expires_at=expires_at,
        foreground=foreground,
        notify=notify,
    )
    if earlier := _made_already(backend, job):
        return earlier
    if not reserved_id:
        with backend.database.write() as connection:
            reserve(connection, backend.database, job.id)

    with closing(RepeatFinder()) as repeats:
        try:
            with keeping_reserved(backend, job.id):
                if taught.examples:
                    store_examples(backend.store, job.id, taught.examples)
                first = _store_rows(backend, job, source, warnings, model_of, repeats)
                # A sample's rows will come again, in the whole job.
                has_repeats = repeats.finish(least=1 if options.sample else 2)
        except (Refused, KeyboardInterrupt):
            discard(backend, job.id)
            raise
        try:
            with backend.database.write() as connection:
                _file(connection, backend.database, job, first, has_repeats or bool(options.phases))
                repeats.record(connection, job.id)
                _follow_sample(connection, job)
                in_transaction(connection)
        except IntegrityError:
            # The same submission may have been quicker elsewhere, or its schedule may be gone.
            discard(backend, job.id)
            if earlier := _made_already(backend, job):
                return earlier
            if schedule_id:
                raise Refused("its schedule has been removed.") from None
            raise
    return job.id


def _identity(backend: Backend, source: Source, options: JobOptions, output: str | None = None) -> str:
    """Make a hash that is equal for two submissions that ask for the same."""
    model = options.model and resolve_model(options.model, backend.settings.aliases)
    examples = [table.sha256 for table in source.examples.values()]
    return digest([source.sha256, model, options.stored(), output, *examples]).hex()


def _made_already(backend: Backend, job: _NewJob) -> str | None:
    if not job.key and not job.foreground:
        return None
    same = jobs.c.run_key == job.identity if job.foreground else jobs.c.key == job.key
    with backend.database.read() as connection:
        earlier = connection.execute(select(jobs.c.id, jobs.c.identity, jobs.c.notify).where(same)).first()
    if earlier and (earlier.identity != job.identity or (job.key and earlier.notify != job.notify)):
        raise Refused(
            f"this key belongs to {earlier.id}, which has another input or other options. Use a new key."
        )
    return earlier.id if earlier else None


def _store_rows(
    backend: Backend,
    job: _NewJob,
    source: Source,
    warnings: Warnings,
    model_of: Callable[[str], str],
    repeats: RepeatFinder,
) -> PhasePlan:
    """Check every row, and store it in a shard of the job's first phase, or in a pipeline's first table."""
    source.places.store(backend.store, prefix_of(job.id))
    if job.options.phases:
        from .pipelines.input_table import store_input  # which loads pyarrow

        plan = store_input(backend, job.id, source, job.options, warnings)
        JobInput(job.options, backend.store, job.id).keep_style(source)
        return plan
    options = job.options.overlaid(job.phases[0].options)
    used_files = set[int]()

    def checked() -> Iterator[Checked]:
        rows = validate_rows(source, options, warnings, model_of)
        for record, row in warn_of_bad(rows, warnings):
            used_files.add(file_number_of(record.line))
            if isinstance(row, Row):
                repeats.add(prompt_hash(row.request, row.seeded))
            yield record, row

    stored = []
    for number, window in enumerate(cut_windows(job.id, checked(), model_of, options.priority > 0)):
        if job.phases[0].kind == HELD:
            window = [replace(shard, model=None) for shard in window]
        stored += store_window(backend, job.id, number, window)
    JobInput(job.options, backend.store, job.id).keep(source, used_files)
    return PhasePlan(stored)


def _follow_sample(connection: Connection, job: _NewJob) -> None:
    """Have the job use the answers of the latest sample of it, if one has run."""
    samples = select(jobs.c.id).where(jobs.c.sample_of == job.whole_identity, jobs.c.id != job.id)
    if sample_id := connection.scalar(samples.order_by(jobs.c.created_at.desc()).limit(1)):
        adopt_repeats(connection, job.id, sample_id)
        connection.execute(update(jobs).where(jobs.c.id == job.id).values(answers_from=sample_id))


def _file(
    connection: Connection, database: Database, job: _NewJob, first: PhasePlan, has_repeats: bool
) -> None:
    """Enter a job and its shards in the database."""
    take_reservation(connection, job.id)
    connection.execute(
        insert(jobs).values(
            id=job.id,
            name=job.name,
            key=job.key,
            identity=job.identity,
            options=job.options.stored(),
            seed=job.seed,
            queue=job.options.queue,
            priority=job.options.priority,
            schedule_id=job.schedule_id,
            status="queued",
            given_name=job.options.name,
            sample_of=job.whole_identity if job.options.sample else None,
            answers_from=job.id if has_repeats else None,
            created_at=database.now,
            turn_at=database.now,
            run_key=job.identity if job.foreground else None,
            expires_at=job.expires_at,
            notify=job.notify,
        )
    )
    connection.execute(insert(events).values(job_id=job.id, status="queued", at=database.now))
    if job.output:
        connection.execute(insert(outputs).values(job_id=job.id, location=job.output))
    laid_out = [
        {"number": number, "kind": one.kind, "options": one.options or None, "interim": one.interim}
        | {"job_id": job.id, "name": one.name, "state": "waiting"}
        for number, one in enumerate(job.phases)
    ]
    connection.execute(insert(phases), laid_out)
    own = (phases.c.job_id == job.id) & (phases.c.number == 0)
    file_plan(connection, connection.execute(select(phases).where(own)).one(), first)
    settle(connection, database, job.id)
