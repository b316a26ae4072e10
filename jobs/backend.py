"""The database and the store that the settings name."""

from functools import cached_property

from ..storage.database import Database
from ..storage.errors import BatchlineError, Unavailable
from ..storage.objects import ObjectStore, open_store
from .settings import Settings


class Backend:
    """One installation's database and store. Each is opened at its first use, and the database is then current."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def workers_see_local_files(self) -> bool:
        """Whether a path means the same to every worker. SQLite is for one machine; otherwise the user must say."""
        return self.settings.shared_disk or self.database.embedded

    def _connect(self) -> Database:
        if self.settings.database_url:
            return Database(self.settings.database_url)
        try:
            self.settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise Unavailable(
                f"cannot make {self.settings.home}: {error.strerror}. Set BATCHLINE_HOME."
            ) from error
        return Database(f"sqlite:///{self.settings.home / 'batchline.db'}")

    @cached_property
    def database(self) -> Database:
        database = self._connect()
        if database.embedded:
            database.upgrade()
        elif not database.is_current():  # other machines may still run the older release
            raise BatchlineError(
                f"the database at {database.name} is not up to date. Run `batchline db upgrade`."
            )
        return database

    @cached_property
    def store(self) -> ObjectStore:
        return open_store(self.settings.store_url or str(self.settings.home / "store"))

    def upgrade(self) -> None:
        database = self._connect()
        database.upgrade()
        database.close()
        self.store.create()
