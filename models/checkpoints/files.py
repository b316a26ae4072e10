"""Find a model's files, on the hub or in a folder, and name exactly what they hold.

Imports neither torch nor transformers.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import NoReturn

from ..errors import ModelError, WorkerLacks
from .adapter_config import ADAPTER_CONFIG, read_adapter_config
from .contents import (
    ADAPTER_WEIGHTS,
    CODE,
    CONFIGS,
    DESCRIPTIONS,
    PICKLES,
    WEIGHTS,
    Progress,
    Vet,
    chats,
    class_names,
    files_in,
    reads_the_clock,
    stated_dtype,
)
from .corrections import corrections
from .quantisation import states_fp8_activations

_BOTH_COMMITS = re.compile(r"([0-9a-f]{40})?\+([0-9a-f]{40})?")

REMEMBERED_BYTES = 16 << 20  # a smaller file is hashed every time

FindBase = Callable[[str, str | None], "Checkpoint"]  # by name and revision


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Hold a model's files on this machine, as they were when they were found.

    Two with the same fingerprint have the same contents, wherever they lie. A LoRA adapter's fingerprint covers its
    base, and its commit is its own and its base's with a + between, so a job that is pinned to it is pinned to both.
    """

    name: str
    folder: Path
    commit: str | None  # on the hub; None for a folder
    fingerprint: str  # of the weights, the config, the tokenizer and the chat template
    stamps: dict[Path, str]  # what `stat` said of each file
    stated_dtype: str | None
    dated: bool  # its chat template writes today's date into prompts
    base: "Checkpoint | None" = None  # if it is an adapter
    chats: bool = False  # it generates text, and has a chat template
    classes: list[str] | None = None  # their names, if it is a classifier
    corrections: str = ""  # not empty if an earlier release gave other answers with these same files
    fp8_activations: bool = False  # it was made to be multiplied in FP8

    @property
    def runs_on(self) -> "Checkpoint":
        """Return the model that the ranks load for this one: an adapter's base, or else itself."""
        return self.base or self

    @property
    def is_known(self) -> bool:
        """Say whether the fingerprint is of its files. Of another engine's model, we know only the name."""
        return bool(self.stamps)

    def unchanged(self) -> bool:
        return all(path.exists() and stamp(path) == known for path, known in self.stamps.items())


def is_folder(name: str) -> bool:
    return os.path.isabs(name)


def find_description(name: str, revision: str | None, trusted: bool = False) -> Path:
    """Find a folder with a model's config and tokenizer, and perhaps no weights. Refuses a model that has none.

    For an adapter, it is the base's.
    """
    patterns = DESCRIPTIONS + CODE if trusted else DESCRIPTIONS
    folder = locate(name, revision, patterns)
    if not is_adapter(name, folder):
        _weight_patterns(name, folder, trusted)
        return folder
    base, base_revision = base_of(name, folder)
    with blaming(base):
        folder = locate(base, base_revision, patterns)
        if is_adapter(base, folder):
            refuse_base(base, base_revision)
        _weight_patterns(base, folder, trusted)
    return folder


def find_adapter(name: str, revision: str | None, trusted: bool) -> Path | None:
    """Find the folder with all of an adapter's own files, or return None for any other model."""
    patterns = DESCRIPTIONS + CODE if trusted else DESCRIPTIONS
    folder = locate(name, revision, patterns)
    return locate(name, folder.name, [*patterns, ADAPTER_WEIGHTS]) if is_adapter(name, folder) else None


def find_checkpoint(
    name: str,
    revision: str | None,
    trusted: bool,
    hashes: Path,
    progress: Progress | None = None,
    vet: Vet | None = None,
    find_base: FindBase | None = None,
) -> Checkpoint:
    """Find and fingerprint all of a model's files. `vet` is asked before any weights are downloaded.

    `hashes` is the folder where the hashes of large files are remembered.
    Code and pickled weights are fetched and counted only for a worker that trusts them.
    """
    pinned = _BOTH_COMMITS.fullmatch(revision or "")
    revision, base_commit = pinned.groups() if pinned else (revision, None)
    patterns = DESCRIPTIONS + WEIGHTS
    if trusted:
        patterns += CODE
    folder = locate(name, revision, patterns, progress, vet)
    commit = None if is_folder(name) else folder.name
    if not is_adapter(name, folder):
        if _weight_patterns(name, folder, trusted) == PICKLES:
            patterns += PICKLES
            folder = locate(name, commit, patterns, progress, vet)
        return _checkpoint_in(folder, name, commit, patterns, hashes)

    base_name, base_revision = base_of(name, folder)
    patterns.append(ADAPTER_WEIGHTS)
    own = _checkpoint_in(locate(name, commit, patterns, progress), name, commit, patterns, hashes)
    find_base = find_base or (
        lambda base, at: find_checkpoint(base, at, trusted, hashes, progress, vet, refuse_base)
    )
    with blaming(base_name):
        base = find_base(base_name, base_commit or base_revision)
    return replace(
        own,
        commit=join_commits(commit, base.commit),
        fingerprint=hashlib.sha256(f"{own.fingerprint} {base.fingerprint}".encode()).hexdigest(),
        stated_dtype=base.stated_dtype,
        dated=own.dated or base.dated,
        base=base,
        chats=chats(base.folder, own.folder),
        corrections=base.corrections,
        fp8_activations=base.fp8_activations,
    )


def join_commits(adapter: str | None, base: str | None) -> str | None:
    return f"{adapter or ''}+{base or ''}" if adapter or base else None


def refuse_base(_name: str, _revision: str | None) -> NoReturn:
    """Refuse an adapter as a base. This is the `FindBase` for a model that is itself a base."""
    raise ModelError("it is an adapter too")


def _checkpoint_in(
    folder: Path, name: str, commit: str | None, patterns: list[str], hashes: Path
) -> Checkpoint:
    try:
        stamps = {path: stamp(path) for path in files_in(folder, patterns)}
        listing = [
            (str(path.relative_to(folder)), _hash(path, stamp, hashes)) for path, stamp in stamps.items()
        ]
        return Checkpoint(
            name=name,
            folder=folder,
            commit=commit,
            fingerprint=hashlib.sha256(json.dumps(listing).encode()).hexdigest(),
            stamps=stamps,
            stated_dtype=stated_dtype(folder),
            dated=reads_the_clock(folder),
            chats=chats(folder),
            classes=class_names(folder),
            corrections=corrections(folder),
            fp8_activations=states_fp8_activations(folder),
        )
    except OSError as error:
        raise WorkerLacks(f"cannot read {error.filename}: {error.strerror}") from error


def is_adapter(name: str, folder: Path) -> bool:
    """Say whether a model is an adapter. One that also has a model's config and weights has been merged."""
    if not (folder / ADAPTER_CONFIG).exists():
        return False
    return not ((folder / "config.json").exists() and _has(name, folder, WEIGHTS + PICKLES))


def base_of(name: str, folder: Path) -> tuple[str, str | None]:
    """Return the name and revision of an adapter's base. Refuses an adapter whose config or files rule it out."""
    config = read_adapter_config(folder)
    if not _has(name, folder, [ADAPTER_WEIGHTS]):
        raise ModelError(f"it has no {ADAPTER_WEIGHTS}, and an adapter's pickled weights are never loaded")
    base = config.base
    if is_folder(name) and (base.startswith(".") or os.path.isdir(folder / base)):
        return os.path.normpath(folder / base), None
    if is_folder(base) and not is_folder(name):  # or a stranger's file could choose among a worker's folders
        raise ModelError(f"its base, {base[:200]}, is a folder, which only an adapter in a folder may name")
    return base, config.base_revision


@contextmanager
def blaming(base: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise type(error)(f"its base, {base[:200]}, does not load: {error}") from error


def _has(name: str, folder: Path, patterns: list[str]) -> bool:
    """Say whether any of a model's files matches, here or on the hub."""
    names = [str(path.relative_to(folder)) for path in files_in(folder, patterns)]
    if not is_folder(name):
        from .hub import listed_files

        names += listed_files(folder)
    return any(fnmatch(file, pattern) for file in names for pattern in patterns)


def _weight_patterns(name: str, folder: Path, trusted: bool) -> list[str]:
    """Return the patterns for the kind of weights that a model has. Refuses pickles that are not trusted."""
    if _has(name, folder, WEIGHTS):
        return WEIGHTS
    if trusted and _has(name, folder, PICKLES):
        return PICKLES
    raise WorkerLacks(
        "it has no safetensors weights. Pickled ones load only with --trust-remote-code on the worker"
    )


def locate(
    name: str,
    revision: str | None,
    patterns: list[str],
    progress: Progress | None = None,
    vet: Vet | None = None,
) -> Path:
    """Return a model's folder. From the hub, the files that match are downloaded first."""
    if not is_folder(name):
        from .hub import download  # the hub's client is slow to import, and a folder does without it

        return download(name, revision, patterns, progress, vet)
    if not os.path.isdir(name):
        raise WorkerLacks("there is no such folder")
    if not any(os.path.isfile(os.path.join(name, config)) for config in CONFIGS):
        raise WorkerLacks("that folder has no config.json")
    return Path(name)


def stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _hash(path: Path, stamp: str, hashes: Path) -> str:
    """Hash a file, and weights only once: the hub names a large file by its SHA-256, and a folder's are remembered."""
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
            hashes.mkdir(0o700, parents=True, exist_ok=True)
            note.touch(0o600)
            note.write_text(digest)
    return digest
