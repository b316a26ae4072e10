"""Find out whether this machine can do a worker's work, and what to do if not."""

import platform
import secrets
import shlex
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata

from ...jobs.backend import Backend
from ...jobs.queue.waking import check_broker
from ...storage.errors import BatchlineError

_PACKAGES = ("batchline", "torch", "transformers", "triton", "numba", "llguidance")


@dataclass(frozen=True)
class Finding:
    """Hold one thing that was looked at. It has a remedy only if it has failed."""

    subject: str
    detail: str
    remedy: str | None = None
    is_note: bool = False  # it is no fault, but the user should know of it

    @property
    def verdict(self) -> str:
        return "FAILED" if self.remedy else "note" if self.is_note else "ok"


def versions() -> Finding:
    installed = {one.name.lower(): one.version for one in metadata.distributions() if one.name}
    listed = [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    return Finding("versions", ", ".join([f"Python {platform.python_version()}", *listed]))


def check_services(backend: Backend) -> Iterator[Finding]:
    settings = backend.settings

    def database() -> str:
        backend.database.clock()
        return backend.database.name

    def store() -> str:
        key = f"doctor/{secrets.token_hex(8)}"
        backend.store.put(key, b"test")
        backend.store.get(key)
        backend.store.delete([key])
        return "it can be written, read and cleared"

    def broker() -> str:
        if settings.broker_url:
            check_broker(settings.broker_url)
        return "it answers" if settings.broker_url else "there is none, and workers ask the database"

    yield _try(
        "database",
        database,
        "Start it, or correct the setting database_url. A new one needs `batchline db upgrade`.",
    )
    yield _try(
        "store",
        store,
        "Correct the setting store_url, or the AWS_ variables. `batchline db upgrade` makes a bucket.",
    )
    yield _try("broker", broker, "Start it, or correct the setting broker_url. Workers run without one.")


def check_command(command: str) -> Finding:
    """Look for the program that would start another engine."""

    def program() -> str:
        if not (found := shutil.which(name := shlex.split(command)[0])):
            raise BatchlineError(f"there is no program {name}")
        return found

    return _try("engine", program, "Install it, or give its whole path.")


def _try(subject: str, check: Callable[[], str], remedy: str) -> Finding:
    try:
        return Finding(subject, check())
    except BatchlineError as error:
        return Finding(subject, str(error), remedy)
