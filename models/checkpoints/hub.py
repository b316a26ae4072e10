"""Downloading one commit of a model into the hub's cache.

The hub's own `snapshot_download` lists files by commit, and a caching mirror may hold listings only by branch,
which is how transformers asks for them.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils import filter_repo_objects
from tqdm import tqdm

from ..errors import ModelError

TRIES = 3
FILES_AT_ONCE = 8


def download(
    name: str, revision: str | None, patterns: list[str], progress: Callable[[int, int], None] | None
) -> Path:
    """The folder, named after its commit, with the files that match. A whole copy in the cache needs no hub."""
    folder = _cached(name, revision, patterns) if revision else None
    if folder and folder.name == revision and _listing(folder).exists():
        return folder  # a commit never changes
    for tries in range(1, TRIES + 1):
        try:
            return _fetch(name, revision, patterns, progress)
        except ModelError:
            raise
        except errors.HFValidationError:
            raise ModelError("it is not a folder, nor a valid name on the model hub") from None
        except errors.RevisionNotFoundError:
            raise ModelError(f"it has no revision {revision}") from None
        except Exception as error:  # the hub's client passes on its HTTP library's own errors
            if folder := _cached(name, revision, patterns):
                return folder
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if getattr(response, "status_code", None) in (401, 403, 404):
                raise ModelError(
                    "the model hub has no such model, or wants an HF_TOKEN with access to it"
                ) from None
            if tries == TRIES or isinstance(error, errors.OfflineModeIsEnabled):
                cause = (
                    error.strerror
                    if isinstance(error, OSError) and error.strerror
                    else type(error.__cause__ or error).__name__
                )
                raise ModelError(f"it could not be downloaded from the model hub ({cause})") from error
            time.sleep(tries)
    raise AssertionError


def _fetch(
    name: str, revision: str | None, patterns: list[str], progress: Callable[[int, int], None] | None
) -> Path:
    api = HfApi()
    latest = api.model_info(name).sha  # first, since it fails at once where a listing would back off
    # A job is pinned to a commit, which is most often still the default branch's.
    files = api.list_repo_files(name, revision=None if revision == latest else revision)
    commit = api.resolve_revision(name, revision=revision).resolved
    if "config.json" not in files:
        raise ModelError("it has no config.json")
    bar = _bar(progress)

    def get(file: str) -> Path:
        try:
            return Path(hf_hub_download(name, file, revision=commit, tqdm_class=bar))
        except errors.RemoteEntryNotFoundError:
            raise ModelError(f"the model hub lists its {file!r}, but does not have it") from None

    folder = get("config.json").parent
    with suppress(OSError):  # a cache may be read-only
        _listing(folder).parent.mkdir(exist_ok=True)
        _listing(folder).write_text(json.dumps(files))
    with ThreadPool(FILES_AT_ONCE) as pool:  # unlike an executor's, its threads do not hold up an exit
        pool.map(get, filter_repo_objects(files, allow_patterns=patterns), chunksize=1)
    return folder


def _cached(name: str, revision: str | None, patterns: list[str]) -> Path | None:
    """Half a download must not pass for the model: a job would be pinned to it."""
    try:
        folder = Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True)
        )
        files = json.loads(_listing(folder).read_text()) if _listing(folder).exists() else ["config.json"]
    except (OSError, ValueError):
        return None
    wanted = filter_repo_objects(files, allow_patterns=patterns)
    return folder if all((folder / file).exists() for file in wanted) else None


def _listing(folder: Path) -> Path:
    """Where the names of a commit's files are kept. A copy that another program downloaded has none."""
    return folder.parent.parent / "listings" / folder.name


def _bar(progress: Callable[[int, int], None] | None) -> type[tqdm]:
    """The client makes a bar for each file. These draw nothing, and report their sum."""
    bars: list[tqdm] = []

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), disable=True)
            bars.append(self)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if progress:
                progress(sum(int(bar.n) for bar in bars), sum(int(bar.total or 0) for bar in bars))

        # With these two, Xet makes no second bar that would count the same bytes again.
        def update_transfer(self, *_: Any, **__: Any) -> None: ...

        set_transfer_postfix_str = update_transfer

    return Bar
