"""Connections to SQLite or Postgres, and the few things that the two do differently."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    ColumnElement,
    Connection,
    Double,
    Insert,
    Row,
    Table,
    create_engine,
    event,
    exc,
    inspect,
    literal_column,
    make_url,
    select,
    text,
)

from .errors import BatchlineError, Unavailable

MIGRATIONS = Path(__file__).parent.parent / "migrations"
DatabaseRow = Row[*tuple[Any, ...]]  # its columns are its attributes
_UPGRADE_LOCK = int.from_bytes(b"batchli")


class Database:
    """A pool of connections. Every use is one transaction, and an outage is raised as Unavailable."""

    def __init__(self, address: str) -> None:
        url = _parse(address)
        self.embedded = url.get_backend_name() == "sqlite"
        self.name = url.set(query={}).render_as_string()  # without the password
        if self.embedded:
            # No WAL: SQLite before 3.51.3 can corrupt a database in that mode.
            self._engine = create_engine(url, connect_args={"timeout": 30, "isolation_level": None})
            setup = "PRAGMA foreign_keys = ON"
            clock = "((julianday('now') - 2440587.5) * 86400)"
        else:
            limits = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "keepalives_idle": 10}
            self._engine = create_engine(
                url.set(drivername="postgresql+psycopg"), connect_args=limits, pool_pre_ping=True
            )
            # A frozen worker must not keep its locks.
            setup = "SET idle_in_transaction_session_timeout = '10s'"
            # now() would stand still in a transaction.
            clock = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS double precision)"
        self.now: ColumnElement[float] = literal_column(clock, Double)  # in SQL: seconds since 1970

        @event.listens_for(self._engine, "connect")
        def _set_up(connection: Any, _: Any) -> None:
            connection.execute(setup)
            connection.commit()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except exc.IntegrityError:
            raise
        except (exc.DBAPIError, exc.TimeoutError) as error:
            cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            raise Unavailable(f"cannot use the database at {self.name}: {cause}") from error

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self.read() as connection:
            if self.embedded:  # a lock taken later would fail at once, and not wait its turn
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def clock(self) -> float:
        with self.read() as connection:
            return connection.execute(select(self.now)).scalar_one()

    def upsert(self, table: Table, *replaced: str) -> Insert:
        """An insert that, where the primary key exists, replaces the named columns."""
        insert = import_module(f"sqlalchemy.dialects.{self._engine.name}").insert(table)
        changes = {name: insert.excluded[name] for name in replaced}
        return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)

    def is_current(self) -> bool:
        """Read from the migrations' file names, since importing Alembic would slow every command."""
        known = sorted(path.name.partition("_")[0] for path in MIGRATIONS.glob("versions/[0-9]*.py"))
        with self.read() as connection:
            if not inspect(connection).has_table("alembic_version"):
                return False
            version = connection.scalar(text("SELECT version_num FROM alembic_version"))
        if version and version not in known:
            raise BatchlineError(
                f"the database at {self.name} was written by a newer batchline. Upgrade this one."
            )
        return version == known[-1]

    def upgrade(self) -> None:
        if self.is_current():
            return
        from alembic import command, config  # slow to import, and every command opens the database

        with self.write() as connection:
            if not self.embedded:
                connection.execute(text(f"SELECT pg_advisory_xact_lock({_UPGRADE_LOCK})"))
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            command.upgrade(settings, "head")

    def close(self) -> None:
        self._engine.dispose()


def _parse(address: str) -> URL:
    with suppress(exc.ArgumentError, ValueError):
        url = make_url(address)
        if url.get_backend_name() in ("sqlite", "postgres", "postgresql"):
            return url
    raise BatchlineError("the database URL must look like postgresql://user:password@host/name")
