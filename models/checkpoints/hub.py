"""Download one commit of a model into the hub's cache.

The hub's own `snapshot_download` lists files by commit, and a caching mirror may hold listings only by branch,
which is how transformers asks for them.
"""

import json
import re
import secrets
import time
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    RepoFile,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import filter_repo_objects
from tqdm import tqdm

from ..errors import ModelError, WorkerLacks
from .adapter_config import ADAPTER_CONFIG
from .contents import CONFIGS, PICKLES, WEIGHTS, Progress, Vet, read_json

TRIES = 3
ANSWER_SECONDS = 5  # after which the hub counts as down, and a cached copy runs
MAX_WAIT_SECONDS = 300
FILES_AT_ONCE = 8


def download(
    name: str, revision: str | None, patterns: list[str], progress: Progress | None, vet: Vet | None
) -> Path:
    """Fetch the files that match into a folder named after their commit. A whole copy in the cache needs no hub."""
    folder = _cached(name, revision, patterns) if revision else None
    if folder and folder.name == revision and _listing(folder).exists():
        return folder  # a commit never changes
    tries = 0
    while True:
        tries += 1
        try:
            return _fetch(name, revision, patterns, progress, vet)
        except ModelError:
            raise
        except errors.HFValidationError:
            raise ModelError("it is not a folder, nor a valid name on the model hub") from None
        except errors.RevisionNotFoundError:
            raise ModelError(f"it has no revision {revision}") from None
        except Exception as error:  # the hub's client passes on its HTTP library's own errors
            if folder := _cached(name, revision, patterns):
                return folder
            if isinstance(error, errors.GatedRepoError):
                raise WorkerLacks("it is gated, and this worker has no HF_TOKEN with access to it") from None
            if _status(error) in (401, 403, 404):  # the hub does not tell a private model from a missing one
                raise ModelError(
                    "the model hub has no such model, or wants an HF_TOKEN with access to it"
                ) from None
            if tries == TRIES or isinstance(error, errors.OfflineModeIsEnabled):
                raise WorkerLacks(
                    f"it could not be downloaded from the model hub ({_cause(error)})"
                ) from error
            time.sleep(_seconds_to_wait(error) or tries)


def _seconds_to_wait(error: Exception) -> int | None:
    """Read how long a hub that limits our rate asks us to wait, from Retry-After or the t of a RateLimit header."""
    headers = getattr(_response(error), "headers", {})
    asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    asked = asked or re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return min(int(asked[1]), MAX_WAIT_SECONDS) if asked and _status(error) in (429, 503) else None


def _response(error: Exception) -> Any:
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)


def _status(error: Exception) -> int | None:
    """Return the HTTP status behind an error, if there is one."""
    return getattr(_response(error), "status_code", None)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    status = _status(error)
    return f"HTTP {status}" if status else type(error.__cause__ or error).__name__


def _fetch(
    name: str, revision: str | None, patterns: list[str], progress: Progress | None, vet: Vet | None
) -> Path:
    api = HfApi()
    # This comes first, since it fails at once where a listing would back off or wait for ever.
    latest = api.model_info(name, timeout=ANSWER_SECONDS).sha
    # A job is pinned to a commit, which is most often still the default branch's.
    tree = api.list_repo_tree(name, recursive=True, revision=None if revision == latest else revision)
    sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    commit = api.resolve_revision(name, revision=revision).resolved
    config = next((file for file in CONFIGS if file in sizes), None)
    if not config:
        raise ModelError("it has no config.json")
    wanted = list(filter_repo_objects(sizes, allow_patterns=patterns))
    missing = [
        file for file in wanted if not isinstance(try_to_load_from_cache(name, file, revision=commit), str)
    ]
    meter = _Meter({file: sizes[file] for file in missing}, progress)

    def get(file: str) -> Path:
        try:
            path = hf_hub_download(name, file, revision=commit, tqdm_class=meter.bar(file))
        except errors.RemoteEntryNotFoundError:
            raise ModelError(f"the model hub lists its {file!r}, but does not have it") from None
        meter.reached(file, sizes[file])  # a file that another commit shares moves no bar
        return Path(path)

    folder = get(config).parent
    with suppress(OSError):  # a cache may be read-only
        _listing(folder).parent.mkdir(exist_ok=True)
        # Other processes may be reading it, and must never find half of it.
        staged = _listing(folder).with_name(f"{folder.name}.{secrets.token_hex(4)}")
        staged.write_text(json.dumps(list(sizes)))
        staged.replace(_listing(folder))
    weights = list(filter_repo_objects(missing, allow_patterns=WEIGHTS + PICKLES))
    with ThreadPool(FILES_AT_ONCE) as pool:  # unlike an executor's, its threads do not hold up an exit
        pool.map(get, [file for file in missing if file not in weights], chunksize=1)
        if weights and vet:
            vet(folder)
        pool.map(get, weights, chunksize=1)
    return folder


def _cached(name: str, revision: str | None, patterns: list[str]) -> Path | None:
    """Find a whole copy of a model in the cache. Half of one must not pass, since a job would be pinned to it."""
    try:
        folder = Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True)
        )
        is_adapter = (folder / ADAPTER_CONFIG).exists()
        files = listed_files(folder) or [ADAPTER_CONFIG if is_adapter else "config.json"]
    except (OSError, ValueError, ModelError):
        return None
    wanted = filter_repo_objects(files, allow_patterns=patterns)
    return folder if all((folder / file).exists() for file in wanted) else None


def listed_files(folder: Path) -> list[str]:
    """List all the files that the hub has for a cached commit, if we have seen its listing."""
    return read_json(_listing(folder)) or []


def _listing(folder: Path) -> Path:
    """Return where the names of a commit's files are kept. A copy that another program downloaded has none."""
    return folder.parent.parent / "listings" / folder.name


class _Meter:
    """Add up the progress of the files that the cache lacks.

    Every report has the same total, taken from the listing. With nothing to download, there is no report.
    """

    def __init__(self, sizes: dict[str, int], progress: Progress | None) -> None:
        self._total = sum(sizes.values())
        self._done = dict.fromkeys(sizes, 0)
        self._progress = progress

    def reached(self, file: str, done: int) -> None:
        if self._progress and self._total and file in self._done:
            self._done[file] = done
            self._progress(sum(self._done.values()), self._total)

    def bar(self, file: str) -> type[tqdm]:
        meter = self

        class Bar(tqdm):
            """Take the hub client's reports of one file. It draws nothing."""

            def __init__(self, **options: Any) -> None:
                super().__init__(total=options.get("total"), initial=options.get("initial", 0), disable=True)

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                meter.reached(file, int(self.n))

            # With these two, Xet makes no second bar that would count the same bytes again.
            def update_transfer(self, *_: Any, **__: Any) -> None: ...

            set_transfer_postfix_str = update_transfer

        return Bar
