"""Find which of a job's prompts come more than once. Only the answers to those need be kept and looked up."""

import sqlite3
from collections.abc import Collection
from hashlib import blake2b

from sqlalchemy import Connection, insert, literal, select

from ...engine.requests import Request
from ...storage.database import Database
from ...storage.errors import Unavailable
from ...storage.tables import repeats

AT_ONCE = 5000


def prompt_hash(request: Request, seeded: bool) -> int | None:
    """Hash a row's prompts, or return None for a row that is meant to come out differently each time."""
    input, is_random = request.input, request.sampling.is_random
    if is_random and not seeded:
        return None
    given = (input.prompts or input.messages, input.queries, input.images, is_random and request.seed)
    return int.from_bytes(blake2b(ascii(given).encode(), digest_size=8).digest(), signed=True)


class RepeatFinder:
    """Hold the hashes of one file's rows. They are in a temporary database, so millions take no memory."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE seen (hash INTEGER)")
        self._pending: list[tuple[int]] = []

    def add(self, hash: int | None) -> None:
        if hash is not None:
            self._pending.append((hash,))
            if len(self._pending) == AT_ONCE:
                self._flush()

    def finish(self, least: int) -> bool:
        """Find those that came at least this often, and say whether there are any."""
        self._flush()
        self._database.execute("CREATE TABLE found (hash INTEGER)")
        find = "INSERT INTO found SELECT hash FROM seen GROUP BY hash HAVING COUNT(*) >= ?"
        return self._run(find, [(least,)]) > 0

    def record(self, connection: Connection, job_id: str) -> None:
        found = self._database.execute("SELECT hash FROM found")
        while some := found.fetchmany(AT_ONCE):
            connection.execute(insert(repeats), [{"job_id": job_id, "prompt_hash": hash} for (hash,) in some])

    def close(self) -> None:
        self._database.close()

    def _flush(self) -> None:
        self._run("INSERT INTO seen VALUES (?)", self._pending)
        self._pending = []

    def _run(self, statement: str, values: list[tuple[int]]) -> int:
        try:
            return self._database.executemany(statement, values).rowcount
        except sqlite3.OperationalError as error:
            raise Unavailable(f"cannot keep the rows' hashes in the temporary folder: {error}") from error


def add_repeats(connection: Connection, job_id: str, hashes: list[int]) -> None:
    """Add to the prompts of a locked job that come more than once."""
    for start in range(0, len(hashes), AT_ONCE):
        some = set(hashes[start : start + AT_ONCE])
        known = select(repeats.c.prompt_hash).where(
            repeats.c.job_id == job_id, repeats.c.prompt_hash.in_(some)
        )
        if new := some.difference(connection.scalars(known)):
            connection.execute(insert(repeats), [{"job_id": job_id, "prompt_hash": hash} for hash in new])


def adopt_repeats(connection: Connection, job_id: str, sample_id: str) -> None:
    """Count a sample's rows as repeats in the job that it is a sample of."""
    own = select(repeats.c.prompt_hash).where(repeats.c.job_id == job_id)
    others = select(repeats.c.prompt_hash).where(repeats.c.job_id == sample_id).except_(own).subquery()
    rows = select(literal(job_id), others.c.prompt_hash)
    connection.execute(insert(repeats).from_select(["job_id", "prompt_hash"], rows))


def repeated_among(database: Database, job_id: str, hashes: Collection[int | None]) -> set[int]:
    query = select(repeats.c.prompt_hash).where(
        repeats.c.job_id == job_id, repeats.c.prompt_hash.in_({hash for hash in hashes if hash is not None})
    )
    return set(database.column(query))
