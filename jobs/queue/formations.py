"""Which workers make up each group that spans hosts. A formation stands while all of its members do."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import insert, select, update
from sqlalchemy.exc import IntegrityError

from ...storage.database import Database
from ...storage.tables import formations
from .roster import living


@dataclass(frozen=True)
class View:
    """A group as the database has it."""

    members: dict[str, dict[str, Any]]  # the living ones, by id
    epoch: int
    # Each member's id, ranks and address, and the ticket that is new for each start of its ranks.
    lineup: list[dict[str, Any]]

    @property
    def missing(self) -> list[dict[str, Any]]:
        return [one for one in self.lineup if self.members.get(one["id"], {}).get("ticket") != one["ticket"]]

    @property
    def stands(self) -> bool:
        return bool(self.lineup) and not self.missing


def look(database: Database, group: str) -> View:
    with database.read() as connection:
        # In this order: whoever the formation names was in the roster before it was written.
        row = connection.execute(select(formations).where(formations.c.name == group)).first()
        members = {
            one["id"]: one["member"] | {"id": one["id"], "busy": bool(one["jobs"])}
            for one in living(connection, database)
            if one["group"] == group and "member" in one
        }
    return View(members, row.epoch if row else 0, row.lineup if row else [])


def propose(database: Database, group: str, seen: View, lineup: list[dict[str, Any]]) -> None:
    """Of several members that propose at once, one wins."""
    values = {"epoch": seen.epoch + 1, "lineup": lineup}
    unchanged = (formations.c.name == group) & (formations.c.epoch == seen.epoch)
    change = update(formations).where(unchanged) if seen.epoch else insert(formations).values(name=group)
    try:
        with database.write() as connection:
            connection.execute(change.values(values))
    except IntegrityError:
        return
