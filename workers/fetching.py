"""Get checkpoints in the background, so that a download never holds up rows or signals."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..models.checkpoints.contents import Progress
from ..models.checkpoints.files import Checkpoint, find_checkpoint, find_description, is_folder, refuse_base
from ..models.checkpoints.vetting import vet
from ..models.errors import ModelError, WorkerLacks

if TYPE_CHECKING:  # a group of ranks must load without the database's libraries
    from ..jobs.protocol.options import JobOptions
    from ..jobs.queue.offers import Offer

HUB_SECONDS = 300  # for which a branch on the hub is taken not to have moved
SLOW_SECONDS = 3  # after which later jobs may go ahead of one whose model is still on its way
MAX_SLOW = 3  # models, so that a long queue does not start downloading all of its own at once

_Find = Callable[[str, str | None, Progress], Checkpoint]  # by name and revision

log = logging.getLogger("batchline")


class Fetch:
    """Own one search for a model's files, on a thread of its own. `checkpoint` gets the outcome."""

    def __init__(self, name: str, find: Callable[[Progress], Checkpoint]) -> None:
        self.name = name
        self.began = time.monotonic()
        self.downloaded_bytes = 0
        self.total_bytes = 0  # stays 0 if nothing has to be downloaded
        self.checkpoint: Future[Checkpoint] = Future()
        threading.Thread(target=self._run, args=[find], daemon=True).start()

    def _run(self, find: Callable[[Progress], Checkpoint]) -> None:
        def progress(done: int, total: int) -> None:
            self.total_bytes = total
            self.downloaded_bytes = done

        try:
            self.checkpoint.set_result(find(progress))
        except Exception as error:
            self.checkpoint.set_exception(error)

    @property
    def fresh(self) -> bool:
        """Say whether another job can use this fetch. A folder is looked at again for each."""
        if not self.checkpoint.done():
            return True
        return (
            not is_folder(self.name)
            and not self.checkpoint.exception()
            and time.monotonic() - self.began < HUB_SECONDS
        )


class Fetcher:
    """Own a worker's fetches. Jobs that name the same model share one, and an offer keeps the one that it first got."""

    def __init__(self, trusted: bool, home: Path, allowed: tuple[str, ...] = ()) -> None:
        """Fetch only the models that match the patterns in `allowed`, or any if it has none."""
        self.trusted = trusted
        self._hashes = home / "hashes"
        self._allowed = allowed
        self._vet = partial(vet, trusted=trusted)
        self._by_offer: dict[int, Fetch] = {}
        self._latest: dict[tuple[str, str | None, _Find], Fetch] = {}
        self._latest_lock = threading.Lock()  # an adapter's fetch asks for its base's
        self._bases: dict[str, str] = {}  # by the name of each adapter that has been found

    @property
    def pending(self) -> list[Fetch]:
        every = dict.fromkeys([*list(self._latest.values()), *list(self._by_offer.values())])
        return [fetch for fetch in every if not fetch.checkpoint.done()]

    def allows(self, name: str) -> bool:
        return not self._allowed or any(fnmatchcase(name, pattern) for pattern in self._allowed)

    def check(self, options: "JobOptions") -> None:
        """Refuse a job that this worker's engine is known to be unfit for, before the job is made."""

    def lacks_embedder(self, name: str) -> bool:
        """Say whether this engine does not have an embedding model that batchline's own could run."""
        return False

    def named(self, name: str, revision: str | None) -> Fetch:
        return self._shared(name, revision, self._find)

    def _shared(self, name: str, revision: str | None, find: _Find) -> Fetch:
        with self._latest_lock:
            self._latest = {key: fetch for key, fetch in self._latest.items() if fetch.fresh}
            if (name, revision, find) not in self._latest:
                self._latest[name, revision, find] = Fetch(name, partial(find, name, revision))
            return self._latest[name, revision, find]

    def base_of(self, name: str) -> str | None:
        """Return what an adapter ran on when it was last fetched. It only decides which job is looked at first."""
        return self._bases.get(name)

    def _find(self, name: str, revision: str | None, progress: Progress) -> Checkpoint:
        found = find_checkpoint(
            name, revision, self.trusted, self._hashes, progress, self._vet, self._find_base
        )
        if found.base:
            self._bases[name] = found.base.name
        return found

    def _find_base(self, name: str, revision: str | None) -> Checkpoint:
        """Find an adapter's base. Many adapters share one fetch of it."""
        if not self.allows(name):
            raise WorkerLacks("this worker's --allow-model does not cover it")
        return self._shared(name, revision, self._find_whole).checkpoint.result()

    def _find_whole(self, name: str, revision: str | None, progress: Progress) -> Checkpoint:
        """Find a model that is no adapter. Refusing those means that no two fetches can wait for each other."""
        return find_checkpoint(name, revision, self.trusted, self._hashes, progress, self._vet, refuse_base)

    def _fetch_for(self, offer: "Offer") -> Fetch:
        return self.named(offer.model, offer.commit or offer.options.revision)

    def for_offer(self, offer: "Offer") -> Fetch:
        if offer.id not in self._by_offer:
            self._by_offer[offer.id] = self._fetch_for(offer)
        return self._by_offer[offer.id]

    def slow_models(self) -> set[str]:
        """List the first few models that have been on their way for a while."""
        slow = [fetch.name for fetch in self.pending if time.monotonic() - fetch.began > SLOW_SECONDS]
        return set(slow[:MAX_SLOW])

    def keep_only(self, offers: Collection[int], models: Collection[str]) -> None:
        """Forget the fetches of all offers but those with these ids, or for these models."""
        self._by_offer = {
            offer: fetch for offer, fetch in self._by_offer.items() if offer in offers or fetch.name in models
        }


def why_unusable(name: str, revision: str | None, folders_are_shared: bool) -> str | None:
    """Say what would keep every worker from finding a model, as far as this machine can tell without its weights."""
    try:
        find_description(name, revision, trusted=True)  # as some worker may be. Nothing is run.
    except WorkerLacks as error:
        if is_folder(name) and folders_are_shared:
            return str(error)
        log.warning("cannot check %s from here: %s", name, error)
    except ModelError as error:
        return str(error)
    return None
