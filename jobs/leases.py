"""Lease work, which is the one way in which a process holds a piece of it for a while.

A piece of work is a row of a table that has the columns `owner`, `lease_until` and `attempt`: a shard to compute, an
output or a part of one to write, a tick to submit, a batch's file to read, a webhook to send, or a group to form. Its
holder renews the lease while it works. If the holder dies, the lease runs out on the database's clock and another
process may claim the row. Each claim raises `attempt`, so a holder that was only frozen can no longer change the row.
"""

import logging
import os
import secrets
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, Row, Table, case, select, tuple_, update

from ..storage.database import Database
from ..storage.errors import Unavailable
from ..storage.tables import LEASED
from .backend import Backend

Condition = ColumnElement[bool]
Changes = Mapping[str, Any]  # new values for a row's columns
UNOWNED = {"owner": None, "lease_until": None}
MAX_LAPSES = 6  # of one row's lease, with no progress in between

log = logging.getLogger("batchline")


def new_owner_id() -> str:
    return f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"


def process_id_in(owner: str) -> int:
    return int(owner.rsplit("-", 2)[1])


def renewal_seconds(lease_seconds: float) -> float:
    """Choose how often to renew, so that a lease outlasts a few renewals that fail."""
    return min(lease_seconds / 6, 5)


@dataclass(frozen=True)
class Lease:
    """Stand for one claim of one row. It is current until the row is claimed again."""

    table: Table
    key: int | str
    attempt: int


def is_free(database: Database, table: Table) -> Condition:
    return table.c.lease_until.is_(None) | (table.c.lease_until < database.now)


def lapse_counted(table: Table) -> ColumnElement[int]:
    """Count a failure as a row is claimed, if it still has an owner: that one has died, or lost touch."""
    return table.c.failures + case((table.c.owner.is_(None), 0), else_=1)


def is_current(table: Table, leases: Collection[Lease]) -> Condition:
    """Match the rows of these leases that nobody has claimed since."""
    key = _key_of(table)
    pairs = [(lease.key, lease.attempt) for lease in leases]
    # The first half is implied by the second, but without it SQLite does not use the primary key.
    return key.in_([lease.key for lease in leases]) & tuple_(key, table.c.attempt).in_(pairs)


def expire_leases(connection: Connection, owner: str) -> None:
    """End the leases of an owner that is known to be dead, so that nobody need wait for them to run out."""
    for table in LEASED:
        connection.execute(update(table).where(table.c.owner == owner).values(lease_until=0))


class LeaseHolder:
    """Claim, renew and release leases in one owner's name.

    It remembers nothing. Only the leases that a caller keeps renewing stay held, so one whose claim was never
    answered, or whose release failed, simply runs out.
    """

    def __init__(self, backend: Backend, owner: str) -> None:
        self.owner = owner
        self._database = backend.database
        self._seconds = backend.settings.lease_seconds

    def claim(
        self, connection: Connection, table: Table, wanted: Condition, **changes: Any
    ) -> tuple[Lease, Row[Any]] | None:
        """Take the first free row that is wanted. Returns its lease, and the row as it now stands."""
        key = _key_of(table)
        first_free = (
            select(key)
            .where(wanted, is_free(self._database, table))
            .order_by(key)
            .limit(1)
            .with_for_update(skip_locked=True, of=table)
            .correlate(None)
        )
        take = (
            update(table)
            .where(key == first_free.scalar_subquery())
            .values(owner=self.owner, lease_until=self._expiry(), attempt=table.c.attempt + 1, **changes)
        )
        row = connection.execute(take.returning(table)).first()
        if row is None:
            return None
        return Lease(table, getattr(row, key.name), row.attempt), row

    def renew(self, leases: Collection[Lease], waits: bool = False) -> None:
        """Extend some leases. Only a holder of one may be told that it `waits` for a row that is locked."""
        for table, own in _by_table(leases).items():
            key = _key_of(table)
            # A row that is locked is being committed or claimed. Waiting for it could deadlock.
            unlocked = (
                select(key)
                .where(is_current(table, own), table.c.owner == self.owner)
                .with_for_update(skip_locked=not waits)
                .correlate(None)
            )
            self._database.change(update(table).where(key.in_(unlocked)).values(lease_until=self._expiry()))

    def keep_renewing(self, held: Callable[[], Collection[Lease]]) -> "Renewal":
        """Renew whichever leases `held` returns, until the result is closed."""
        return Renewal(lambda: self.renew(held()), renewal_seconds(self._seconds))

    def release(self, leases: Collection[Lease], **changes: Any) -> None:
        """Give rows back, with any last changes. A row that has been claimed again is left as it is."""
        for table, own in _by_table(leases).items():
            self._database.change(update(table).where(is_current(table, own)).values(**UNOWNED, **changes))

    def work_on(self, lease: Lease, work: Callable[[], Changes]) -> None:
        """Hold a lease while `work` runs, and release it with the changes that `work` returns."""
        with closing(Renewal(lambda: self.renew([lease], waits=True), renewal_seconds(self._seconds))):
            changes = work()
        self.release([lease], **changes)

    def work_through(
        self, table: Table, wanted: Condition, work: Callable[[Row[Any]], Changes], **changes: Any
    ) -> None:
        """Claim in turn each row that is wanted and free just now, with these changes, and work on it."""
        key = _key_of(table)
        for found in self.free_keys(table, wanted):
            with self._database.write() as connection:
                claimed = self.claim(connection, table, wanted & (key == found), **changes)
            if claimed:
                lease, row = claimed
                self.work_on(lease, lambda row=row: work(row))

    def free_keys(self, table: Table, wanted: Condition) -> list[Any]:
        """List the rows that are wanted and free. Looking first spares a write whenever there is nothing to claim."""
        key = _key_of(table)
        return self._database.column(select(key).where(wanted, is_free(self._database, table)).order_by(key))

    def _expiry(self) -> ColumnElement[float]:
        return self._database.now + self._seconds


class Renewal:
    """Own a thread that renews some leases until it is closed."""

    def __init__(self, renew: Callable[[], None], seconds: float) -> None:
        self._closed = threading.Event()
        threading.Thread(target=self._repeat, args=[renew, seconds], daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _repeat(self, renew: Callable[[], None], seconds: float) -> None:
        while not self._closed.wait(seconds):
            try:
                renew()
            except Unavailable:
                pass  # the work itself will meet the outage, and report it
            except Exception:
                log.exception("cannot renew a lease; trying again")


def _key_of(table: Table) -> Column[Any]:
    [key] = table.primary_key
    return key


def _by_table(leases: Collection[Lease]) -> dict[Table, list[Lease]]:
    grouped = defaultdict(list)
    for lease in leases:
        grouped[lease.table].append(lease)
    return grouped
