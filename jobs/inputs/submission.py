"""From an input file to a queued job.

Objects are written first and the job's rows last, in one transaction, so a job exists whole or not at all.
"""

import hashlib
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

from sqlalchemy import Connection, delete, exists, insert, select, update
from sqlalchemy.exc import IntegrityError

from ...storage.database import Database
from ...storage.errors import Missing, Refused, Unavailable
from ...storage.locations import open_input
from ...storage.tables import ACTIVE, events, job_models, jobs, outputs, parts, shards, unfiled
from ..backend import Backend
from ..protocol.json_codec import encode
from ..protocol.options import JobOptions
from ..queue.lifecycle import settle
from ..queue.shards import prefix_of, write_entries
from .aliases import resolve_model
from .records import Warnings
from .sharding import MAX_MODELS, Window, cut_windows
from .validation import screen, warn_of_bad


@dataclass(frozen=True)
class Input:
    name: str
    file: IO[bytes]
    sha256: str


@contextmanager
def spooled(location: str, blocks: Iterable[bytes] | None = None) -> Iterator[Input]:
    """A private copy, which cannot change between being hashed and being read. With blocks, nothing is opened."""
    digest = hashlib.sha256()
    try:
        with tempfile.TemporaryFile() as copy:
            for block in _read(location) if blocks is None else blocks:
                digest.update(block)
                copy.write(block)
            copy.seek(0)
            yield Input("stdin" if location == "-" else location, copy, digest.hexdigest())
    except Missing as error:
        raise Refused(str(error)) from None
    except OSError as error:
        raise Unavailable(f"cannot copy {location} to {tempfile.gettempdir()}: {error.strerror}") from error


def _read(location: str) -> Iterator[bytes]:
    with open_input(location) as source:
        while block := source.read(1 << 20):
            yield block


def _identity(backend: Backend, source: Input, options: JobOptions, output: str | None = None) -> str:
    model = options.model and resolve_model(options.model, backend.settings.aliases)
    return hashlib.sha256(encode([source.sha256, model, options.stored(), output])).hexdigest()


def find_unfinished(backend: Backend, source: Input, options: JobOptions) -> str | None:
    same = (jobs.c.identity == _identity(backend, source, options)) & jobs.c.status.in_(ACTIVE)
    with backend.database.read() as connection:
        return connection.scalar(select(jobs.c.id).where(same).order_by(jobs.c.created_at.desc()).limit(1))


def new_job_id() -> str:
    return f"job_{secrets.token_hex(8)}"


def reserve(connection: Connection, database: Database, name: str) -> None:
    """Before any object is written under a name, so that a sweep finds them if we crash."""
    if not connection.scalar(select(exists().where(unfiled.c.job_id == name))):
        connection.execute(insert(unfiled).values(job_id=name, touched_at=database.now))


def take_reservation(connection: Connection, name: str) -> None:
    """A sweep sets touched_at to zero before it deletes anything."""
    if not connection.execute(
        delete(unfiled).where(unfiled.c.job_id == name, unfiled.c.touched_at > 0)
    ).rowcount:
        raise Unavailable(
            "the submission stalled for so long that its objects were swept away. Submit it again."
        )


def submit(
    backend: Backend,
    source: Input,
    options: JobOptions,
    warnings: Warnings,
    key: str | None = None,
    output: str | None = None,
    *,
    resolve: Callable[[str, dict[str, str]], str] = resolve_model,
    filed: Callable[[Connection], None] = lambda _: None,
    **columns: Any,
) -> str:
    """Returns the job's id. With a key that is taken, that is the earlier job's.

    An `id` among the columns must be reserved already. `filed` runs in the transaction that makes the job.
    """
    job = {
        "id": new_job_id(),
        "name": source.name,
        "key": key and hashlib.sha256(encode(key)).hexdigest(),
        "identity": _identity(backend, source, options, output),
        "options": options.stored(),
        "seed": secrets.randbits(62) if options.seed is None else options.seed,
        "queue": options.queue,
        "priority": options.priority,
    } | columns
    if earlier := _holder_of_key(backend, job):
        return earlier
    if "id" not in columns:
        with backend.database.write() as connection:
            reserve(connection, backend.database, job["id"])
    try:
        stored: list[dict[str, Any]] = []
        named = lru_cache(MAX_MODELS)(lambda name: resolve(name, backend.settings.aliases))
        screened = warn_of_bad(screen(source.file, source.name, options, warnings, named), warnings)
        for window in cut_windows(job["id"], screened, named, urgent=options.priority > 0):
            stored += _store(backend, job["id"], window)
    except (Refused, KeyboardInterrupt):
        discard(backend, job["id"])
        raise
    try:
        with backend.database.write() as connection:
            _file(connection, backend, job, stored)
            if output:
                connection.execute(insert(outputs).values(job_id=job["id"], location=output))
            filed(connection)
    except IntegrityError:
        if not (earlier := _holder_of_key(backend, job)):
            raise
        discard(backend, job["id"])
        return earlier
    return job["id"]


def discard(backend: Backend, job_id: str) -> None:
    """Remove the objects of a job that has no row in the jobs table."""
    backend.store.clear(prefix_of(job_id))
    with backend.database.write() as connection:
        connection.execute(delete(unfiled).where(unfiled.c.job_id == job_id))


def _holder_of_key(backend: Backend, job: dict[str, Any]) -> str | None:
    if not job["key"]:
        return None
    with backend.database.read() as connection:
        earlier = connection.execute(
            select(jobs.c.id, jobs.c.identity).where(jobs.c.key == job["key"])
        ).first()
    if earlier and earlier.identity != job["identity"]:
        raise Refused(
            f"this key belongs to {earlier.id}, which has another input or other options. Use a new key."
        )
    return earlier.id if earlier else None


def _store(backend: Backend, job_id: str, window: Window) -> list[dict[str, Any]]:
    def write(index: int) -> dict[str, Any]:
        model, entries = window.shards[index]
        written = write_entries(store, f"{prefix_of(job_id)}shards/{window.number}-{index}", entries)
        part = window.refused.write(store) if model is None else None
        return written | {"window": window.number, "rows": len(entries), "model": model, "part": part}

    store = backend.store
    with backend.database.write() as connection:
        mine = (unfiled.c.job_id == job_id) & (unfiled.c.touched_at > 0)
        connection.execute(update(unfiled).where(mine).values(touched_at=backend.database.now))
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(write, range(len(window.shards))))


def _file(
    connection: Connection, backend: Backend, job: dict[str, Any], stored: list[dict[str, Any]]
) -> None:
    job_id, now = job["id"], backend.database.now
    take_reservation(connection, job_id)
    total, failed = (
        sum(shard["rows"] for shard in stored),
        sum(shard["rows"] for shard in stored if shard["part"]),
    )
    connection.execute(
        insert(jobs).values(**job, status="queued", total=total, failed=failed, created_at=now)
    )
    connection.execute(insert(events).values(job_id=job_id, status="queued", at=now))
    ids: dict[str, int] = {}
    runnable = []
    for shard in stored:
        model, part = shard.pop("model"), shard.pop("part")
        if part:
            refused = insert(shards).values(**shard, job_id=job_id, open=False, saved=shard["rows"])
            connection.execute(
                insert(parts).values(**part, shard_id=connection.scalar(refused.returning(shards.c.id)))
            )
            continue
        if model not in ids:
            ids[model] = connection.execute(
                insert(job_models).values(job_id=job_id, model=model).returning(job_models.c.id)
            ).scalar_one()
        runnable.append(shard | {"job_id": job_id, "job_model_id": ids[model], "open": True})
    connection.execute(insert(shards), runnable)
    settle(connection, backend.database, job_id)
