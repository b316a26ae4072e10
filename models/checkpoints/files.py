"""Finding a model's files, on the hub or in a folder, and naming exactly what they hold.

Imports neither torch nor transformers.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..errors import ModelError, WorkerLacks

DESCRIPTIONS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*vocab*.txt", "merges.txt"]
WEIGHTS = ["model*.safetensors", "[0-9]*/model.safetensors"]
CODE = ["*.py"]
PICKLES = ["pytorch_model*.bin"]
ADAPTER_WEIGHTS = "adapter_model.safetensors"

REMEMBERED_BYTES = 16 << 20  # a smaller file is hashed every time

Progress = Callable[[int, int], None]  # bytes downloaded so far, and in all
Vet = Callable[[Path], None]  # given a folder with all but the weights, it may refuse the model


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's files on this machine, as they were when they were found.

    Two with the same fingerprint have the same contents, wherever they lie.
    """

    name: str
    folder: Path
    commit: str | None  # on the hub; None for a folder
    fingerprint: str  # of the weights, the config, the tokenizer and the chat template
    stamps: dict[Path, str]  # what `stat` said of each file
    stated_dtype: str | None
    dated: bool  # its chat template writes today's date into prompts

    def unchanged(self) -> bool:
        return all(path.exists() and _stamp(path) == stamp for path, stamp in self.stamps.items())


def read_json(path: Path) -> Any:
    """A file that is not there says nothing."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        raise ModelError(f"its {path.name} is not valid JSON") from None


def embeds(folder: Path) -> bool:
    """Whether it is a sentence-transformers checkpoint."""
    return (folder / "modules.json").exists()


def _stated_dtype(folder: Path) -> str | None:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return config.get("dtype") or config.get("torch_dtype")
    except (ValueError, AttributeError):
        return None  # loading it will say what is wrong


def reads_the_clock(folder: Path) -> bool:
    """Whether its chat template writes today's date into prompts."""
    templates = _files(folder, ["*.jinja", "tokenizer_config.json"])
    return any(b"strftime_now" in path.read_bytes() for path in templates)


def is_folder(name: str) -> bool:
    return os.path.isabs(name)


def find_description(name: str, revision: str | None, trusted: bool = False) -> Path:
    """A folder with the model's config and tokenizer, and perhaps no weights. Refuses one that has none to be had."""
    folder = _locate(name, revision, DESCRIPTIONS + CODE if trusted else DESCRIPTIONS)
    _weight_patterns(name, folder, trusted)
    return folder


def find_checkpoint(
    name: str,
    revision: str | None,
    trusted: bool,
    hashes: Path,
    progress: Progress | None = None,
    vet: Vet | None = None,
) -> Checkpoint:
    """`hashes` is the folder where the hashes of large files are remembered. `vet` is asked before any are downloaded.

    Code and pickled weights are fetched and counted only for a worker that trusts them.
    """
    patterns = DESCRIPTIONS + WEIGHTS
    if trusted:
        patterns += CODE
    folder = _locate(name, revision, patterns, progress, vet)
    commit = None if is_folder(name) else folder.name
    if _weight_patterns(name, folder, trusted) == PICKLES:
        patterns += PICKLES
        folder = _locate(name, commit, patterns, progress, vet)
    try:
        stamps = {path: _stamp(path) for path in _files(folder, patterns)}
        listing = [
            (str(path.relative_to(folder)), _hash(path, stamp, hashes)) for path, stamp in stamps.items()
        ]
        return Checkpoint(
            name=name,
            folder=folder,
            commit=commit,
            fingerprint=hashlib.sha256(json.dumps(listing).encode()).hexdigest(),
            stamps=stamps,
            stated_dtype=_stated_dtype(folder),
            dated=reads_the_clock(folder),
        )
    except OSError as error:
        raise WorkerLacks(f"cannot read {error.filename}: {error.strerror}") from error


def _weight_patterns(name: str, folder: Path, trusted: bool) -> list[str]:
    """Which kind of weights the model has, here or on the hub."""
    names = [str(path.relative_to(folder)) for path in _files(folder, WEIGHTS + PICKLES)]
    if not is_folder(name):
        from .hub import listed_files

        names += listed_files(folder)
    if any(fnmatch(file, pattern) for file in names for pattern in WEIGHTS):
        return WEIGHTS
    if trusted and any(fnmatch(file, pattern) for file in names for pattern in PICKLES):
        return PICKLES
    raise WorkerLacks(
        "it has no safetensors weights. Pickled ones load only with --trust-remote-code on the worker"
    )


def _locate(
    name: str,
    revision: str | None,
    patterns: list[str],
    progress: Progress | None = None,
    vet: Vet | None = None,
) -> Path:
    """The model's folder. From the hub, the files that match are downloaded first."""
    if not is_folder(name):
        from .hub import download  # the hub's client is slow to import, and a folder does without it

        return download(name, revision, patterns, progress, vet)
    if not os.path.isdir(name):
        raise WorkerLacks("there is no such folder")
    if not os.path.isfile(os.path.join(name, "config.json")):
        raise WorkerLacks("that folder has no config.json")
    return Path(name)


def _files(folder: Path, patterns: list[str]) -> list[Path]:
    """Subfolders count only if they are numbered, as sentence-transformers' modules are."""
    found = (*folder.glob("*"), *folder.glob("[0-9]*_*/*"))
    return sorted(
        path for path in found if any(fnmatch(str(path.relative_to(folder)), one) for one in patterns)
    )


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _hash(path: Path, stamp: str, hashes: Path) -> str:
    """Weights are hashed once: the hub names a large file by its SHA-256, and a folder's are remembered."""
    real = path.resolve()
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        return real.name
    note = hashes / hashlib.sha256(f"{real}:{stamp}".encode()).hexdigest()
    with suppress(OSError):
        if len(known := note.read_text()) == 64:
            return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if real.stat().st_size > REMEMBERED_BYTES:
        with suppress(OSError):
            hashes.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest
