"""Connect to SQLite or Postgres, and hide the few things that the two do differently."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    ColumnElement,
    Connection,
    Double,
    Engine,
    Executable,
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

from . import postgres
from .errors import BatchlineError, Unavailable
from .news import FileNews, News, PostgresNews
from .privacy import create_private, tighten
from .tables import metadata

MIGRATIONS = Path(__file__).parent.parent / "migrations"
DatabaseRow = Row[*tuple[Any, ...]]  # its columns are its attributes
VERSION_TABLE = "batchline_version"
_UPGRADE_LOCK = int.from_bytes(b"batchli")


class Database:
    """Own a pool of connections. An outage is raised as Unavailable."""

    def __init__(self, address: str) -> None:
        url = _parse(address)
        self.embedded = url.get_backend_name() == "sqlite"
        self.name = url.set(query={}).render_as_string()  # without the password
        if self.embedded:
            self._engine = self._reader = _open_sqlite(url)
            self._news: News = FileNews(Path(url.database or ""))
            # A lock taken later would fail at once, and not wait its turn.
            self._begin_write = "BEGIN IMMEDIATE"
            clock = "((julianday('now') - 2440587.5) * 86400)"
        else:
            with _plain_url_errors():
                self._engine = postgres.open_engine(url)
            self._reader = self._engine.execution_options(isolation_level="AUTOCOMMIT")
            self._news = PostgresNews(self._reader)
            self._begin_write = postgres.BEGIN_WRITE
            clock = postgres.CLOCK
        weakref.finalize(self, self._engine.dispose)  # also at exit, so that no connection is left open
        self.now: ColumnElement[float] = literal_column(clock, Double)  # in SQL: seconds since 1970

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Give a connection with no transaction, on which each statement sees all that was committed before it."""
        with self._explained(), self._reader.connect() as connection:
            yield connection

    @contextmanager
    def write(self, in_line_for: str | None = None) -> Iterator[Connection]:
        """Give one transaction. Those that will all lock one busy row should name it, so that they go in turn."""
        begin = self._begin_write
        if in_line_for and not self.embedded:
            begin += f"; {postgres.wait_in_line(in_line_for)}"
        with self._explained(), self._engine.begin() as connection:
            connection.exec_driver_sql(begin)
            yield connection

    def rows(self, query: Executable) -> Sequence[DatabaseRow]:
        with self.read() as connection:
            return connection.execute(query).all()

    def column(self, query: Executable) -> list[Any]:
        return [row[0] for row in self.rows(query)]

    def value(self, query: Executable) -> Any:
        """Return the first cell of a query's first row, or None if it has no row."""
        return next(iter(self.column(query)), None)

    def change(self, statement: Executable) -> None:
        with self.write() as connection:
            connection.execute(statement)

    def announce(self, topic: str) -> None:
        with self._explained():
            self._news.announce(topic)

    def listen(self, hear: Callable[[str | None], None]) -> None:
        """Listen as `News.listen` does."""
        try:
            self._news.listen(hear)
        except (exc.DBAPIError, self._engine.dialect.loaded_dbapi.OperationalError) as error:
            raise self._outage(error) from error

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except exc.IntegrityError:
            raise
        except (exc.DBAPIError, exc.TimeoutError) as error:
            raise self._outage(error) from error

    def _outage(self, error: Exception) -> Unavailable:
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        return Unavailable(f"cannot use the database at {self.name}: {cause}")

    def clock(self) -> float:
        return self.value(select(self.now))

    def upsert(self, table: Table, *replaced: str, added: Sequence[str] = ()) -> Insert:
        """Make an insert that, where the primary key exists, replaces the named columns and adds to those `added`."""
        insert = import_module(f"sqlalchemy.dialects.{self._engine.name}").insert(table)
        changes = {name: insert.excluded[name] for name in replaced}
        changes |= {name: table.c[name] + insert.excluded[name] for name in added}
        return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)

    def is_current(self) -> bool:
        """Read from the migrations' file names, since importing Alembic would slow every command."""
        known = sorted(path.name.partition("_")[0] for path in MIGRATIONS.glob("versions/[0-9]*.py"))
        with self.read() as connection:
            tables = inspect(connection).get_table_names()
            if (name := _version_table(tables)) not in tables:
                return False
            version = connection.scalar(text(f"SELECT version_num FROM {name}"))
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
            tables = inspect(connection).get_table_names()
            version_table = _version_table(tables)
            if version_table not in tables and (taken := sorted(metadata.tables.keys() & tables)):
                raise BatchlineError(
                    f"the database at {self.name} has another program's table {taken[0]!r}, a name that batchline "
                    "needs. Give batchline a database or a schema of its own."
                )
            settings = config.Config(attributes={"connection": connection, "version_table": version_table})
            settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            command.upgrade(settings, "head")

    def close(self) -> None:
        self._engine.dispose()


def timestamp(seconds: float) -> str:
    """Spell a time of the database's clock as users see it."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _version_table(tables: list[str]) -> str:
    """Name the table of the version. The first release used Alembic's default, which another program may have too."""
    first_release = VERSION_TABLE not in tables and {"alembic_version", "job_models", "unfiled"} <= set(
        tables
    )
    return "alembic_version" if first_release else VERSION_TABLE


def _open_sqlite(url: URL) -> Engine:
    if url.database and url.database != ":memory:" and not url.query.get("uri"):
        file = Path(os.path.realpath(url.database))
        create_private(file)
        tighten(Path(f"{file}-journal"))  # a new one gets the database's mode
    # No WAL: SQLite before 3.51.3 can corrupt a database in that mode.
    engine = create_engine(url, connect_args={"timeout": 30, "isolation_level": None})
    event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA foreign_keys = ON"))
    return engine


def _parse(address: str) -> URL:
    hosts = address.partition("?")[0].rpartition("@")[2]
    with _plain_url_errors():
        several_hosts = address.startswith(("postgres://", "postgresql://")) and "," in hosts
        url = postgres.url_from_libpq(address) if several_hosts else make_url(address)
        if url.get_backend_name() not in ("sqlite", "postgres", "postgresql"):
            raise ValueError
        return url


@contextmanager
def _plain_url_errors() -> Iterator[None]:
    try:
        yield
    except (exc.ArgumentError, ValueError):  # their messages may quote the password
        raise BatchlineError("the database URL must look like postgresql://user:password@host/name") from None
