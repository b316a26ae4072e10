"""Finding a model's files, on the hub or in a folder, and naming exactly what they hold. Needs no torch."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from ..errors import ModelError

DESCRIPTIONS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*vocab*.txt", "merges.txt"]
WEIGHTS = ["model*.safetensors", "[0-9]*/model.safetensors"]
CODE = ["*.py"]
PICKLES = ["pytorch_model*.bin"]

Progress = Callable[[int, int], None]  # bytes done, bytes in all


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None
    fingerprint: str  # of the weights, the config, the tokenizer and the chat template
    stamps: dict[Path, str]
    stated_dtype: str | None
    dated: bool  # its chat template writes today's date into prompts

    def unchanged(self) -> bool:
        return all(path.exists() and _stamp(path) == stamp for path, stamp in self.stamps.items())


def _stated_dtype(folder: Path) -> str | None:
    with suppress(ValueError, AttributeError):  # loading it will say what is wrong
        config = json.loads((folder / "config.json").read_bytes())
        return config.get("dtype") or config.get("torch_dtype")


def reads_the_clock(folder: Path) -> bool:
    return any(
        b"strftime_now" in path.read_bytes() for path in _files(folder, ["*.jinja", "tokenizer_config.json"])
    )


def is_folder(name: str) -> bool:
    return os.path.isabs(name)


def find_description(name: str, revision: str | None) -> Path:
    """A folder with the model's config and tokenizer, and perhaps no weights."""
    return _existing(name) if is_folder(name) else _download(name, revision, DESCRIPTIONS, None)


def find_checkpoint(
    name: str, revision: str | None, trusted: bool, hashes: Path, progress: Progress | None = None
) -> Checkpoint:
    """Code and pickled weights are fetched and counted only for a worker that trusts them."""
    patterns = DESCRIPTIONS + WEIGHTS + CODE * trusted
    folder = _existing(name) if is_folder(name) else _download(name, revision, patterns, progress)
    if not _files(folder, WEIGHTS):
        patterns += PICKLES * trusted
        if trusted and not is_folder(name):
            folder = _download(name, folder.name, patterns, progress)
        if not trusted or not _files(folder, PICKLES):
            raise ModelError(
                "it has no safetensors weights. Pickled ones load only with --trust-remote-code on the worker"
            )
    try:
        stamps = {path: _stamp(path) for path in _files(folder, patterns)}
        listing = [
            (str(path.relative_to(folder)), _hash(path, stamp, hashes)) for path, stamp in stamps.items()
        ]
        facts = _stated_dtype(folder), reads_the_clock(folder)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from error
    fingerprint = hashlib.sha256(json.dumps(listing).encode()).hexdigest()
    return Checkpoint(name, folder, None if is_folder(name) else folder.name, fingerprint, stamps, *facts)


def _existing(name: str) -> Path:
    if not os.path.isfile(os.path.join(name, "config.json")):
        raise ModelError(
            "that folder has no config.json" if os.path.isdir(name) else "there is no such folder"
        )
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
    if real.stat().st_size > 16 << 20:
        with suppress(OSError):
            hashes.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest


def _download(name: str, revision: str | None, patterns: list[str], progress: Progress | None) -> Path:
    from .hub import download  # the hub's client is slow to import, and a folder does without it

    return download(name, revision, patterns, progress)
