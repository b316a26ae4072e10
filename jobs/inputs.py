"""Open what a user names as a job's input: files, folders, patterns, or another job's results.

Only the user's own command or program, and a schedule, come here. What a caller of the HTTP API names is never opened.
"""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..storage.errors import Missing, Refused
from ..storage.found_files import FoundFile, find_file, is_stream
from ..storage.locations import (
    JOB_SCHEME,
    absolute,
    check_output,
    is_pattern,
    is_remote,
    is_s3,
    matches,
    open_input,
    stem,
)
from .backend import Backend
from .outputs.export import write_results
from .places import LINE_BITS
from .queue.lifecycle import find_job
from .queue.names import job_ids
from .queue.phases import progress_of
from .sources.datasets import listing
from .sources.input_file import suffix_of
from .sources.source import Source
from .sources.source_file import SourceFile
from .sources.spooling import spooled

MAX_FILES = (1 << (63 - LINE_BITS)) - 1  # so that a row's line fits a 64-bit integer

log = logging.getLogger("batchline")


@dataclass(frozen=True)
class Inputs:
    """Say what makes up one job's input, as the user named it."""

    locations: Sequence[str]
    documents: bool = False
    opens_images: bool = True  # that its cells name. A worker never does
    is_output: Callable[[str], bool] = lambda _: False  # of an earlier run, and so to be left out
    examples: Sequence[str] = ()  # the files with the job's examples

    @property
    def output_name(self) -> str:
        """Return the {name} for outputs: a file's or a job's own, or else that of the folder that holds the inputs."""
        first, *others = self.locations
        if first.startswith(JOB_SCHEME):
            return first.removeprefix(JOB_SCHEME).replace("/", "_")
        if not others and listing.is_one_file(first):
            return stem(first)
        folder = listing.common_folder(self.locations).rpartition("/")[2] or "input"
        return stem(folder) if suffix_of(folder) in listing.TABLE_SUFFIXES else folder

    def has_files(self) -> bool:
        try:
            return any(listing.list_files(one, self.documents, self.is_output) for one in self.locations)
        except Missing:
            return False

    def check_output(self, output: str) -> None:
        """Refuse an output that cannot be written, or that the same command would read the next time."""
        for location in self.examples:
            check_output(output, location)
        hides, written = listing.hidden_by(self.documents), absolute(output)
        for location in self.locations:
            check_output(output, location)
            if output == "-" or not (self.documents or is_pattern(location)):
                continue
            steps = written.split("/")
            for depth in range(1, len(steps) + 1):
                is_named = matches("/".join(steps[:depth]), absolute(location), hides)
                if is_named and not hides("/".join(steps[depth:] or steps[-1:])):
                    raise Refused(f"{output} would be read as input from {location}. Put it somewhere else.")


@contextmanager
def open_source(backend: Backend, inputs: Inputs) -> Iterator[Source]:
    """Open a job's input, and its examples."""
    with ExitStack() as stack:
        source = stack.enter_context(_open_rows(backend, inputs))
        examples = {
            name: stack.enter_context(_open_rows(backend, Inputs([name], opens_images=False)))
            for name in inputs.examples
        }
        yield replace(source, examples=examples)


@contextmanager
def _open_rows(backend: Backend, inputs: Inputs) -> Iterator[Source]:
    """Find the inputs' files. Nothing is copied, but for a stream, a lone object on S3 and a job's results."""
    first, *others = inputs.locations
    try:
        with ExitStack() as stack:
            is_alone = not others and not inputs.documents
            if is_alone and (is_stream(first) or (is_s3(first) and listing.is_one_file(first))):
                name = "stdin" if first == "-" else first
                images = Path.cwd() if inputs.opens_images else None
                yield stack.enter_context(spooled(name, _blocks_of(first), images, is_upload=False))
            elif is_alone and (first.startswith(JOB_SCHEME) or listing.is_one_file(first)):
                [(name, found)] = _find(backend, inputs, stack)
                yield Source(
                    name, [SourceFile(name, found.open, _image_folder(inputs, found))], found.fingerprint
                )
            else:
                yield _dataset(inputs, _find(backend, inputs, stack))
    except Missing as error:
        raise Refused(str(error)) from None


def _find(backend: Backend, inputs: Inputs, stack: ExitStack) -> list[tuple[str, FoundFile]]:
    """List each file once, with the name that errors give it."""
    found: dict[str, tuple[str, FoundFile]] = {}
    for location in inputs.locations:
        if not location.startswith(JOB_SCHEME):
            if not (files := listing.list_files(location, inputs.documents, inputs.is_output)):
                raise Refused(f"there is no file in {location}.")
            for file in files:
                name = os.fsencode(file.location).decode(errors="backslashreplace")
                found.setdefault(absolute(file.location), (name, file))
        elif inputs.documents:
            raise Refused(f"{location} is a table, so it does not go with --documents.")
        elif location not in found:
            found[location] = (location, stack.enter_context(_results_of(backend, location)))
    if len(found) > MAX_FILES:
        raise Refused(f"the input has over {MAX_FILES:,} files. Split it.")
    return list(found.values())


def _dataset(inputs: Inputs, found: list[tuple[str, FoundFile]]) -> Source:
    named = [one for one in inputs.locations if not one.startswith(JOB_SCHEME)]
    top = listing.common_folder(named)
    files = []
    for name, file in found:
        has_partition = not (inputs.documents or name.startswith(JOB_SCHEME) or suffix_of(name) == "xlsx")
        partition = listing.partition_of(file.location, top) if has_partition else {}
        images = None if inputs.documents else _image_folder(inputs, file)
        files.append(SourceFile(name, file.open, images, partition))
    first, *others = inputs.locations
    name = f"{first} and {len(others):,} more" if others else first
    return Source(name, files, partial(_hash, inputs, files, [file for _, file in found]), is_dataset=True)


def _hash(inputs: Inputs, files: list[SourceFile], found: list[FoundFile]) -> str:
    """Hash each file's content and what its name adds to its rows, so that a data set may be moved or touched."""
    sha256 = hashlib.sha256()
    for file, own in zip(files, found, strict=True):
        try:
            content = own.fingerprint()
        except Missing:  # reading it will say so
            content = None
        sha256.update(ascii((content, file.name if inputs.documents else file.partition)).encode())
    return sha256.hexdigest()


def _image_folder(inputs: Inputs, file: FoundFile) -> Path | None:
    """Return a local file's own folder. The parts of a table have no one folder, and name images from the current."""
    if not inputs.opens_images:
        return None
    is_part = file.folder and suffix_of(file.location) not in listing.OTHER_SUFFIXES
    return Path.cwd() if is_part or is_remote(file.location) else Path(absolute(file.location)).parent


@contextmanager
def _results_of(backend: Backend, location: str) -> Iterator[FoundFile]:
    """Write the rows of a finished job that did not fail to a temporary Parquet file."""
    ids = job_ids(backend.database, location.removeprefix(JOB_SCHEME))
    with backend.database.read() as connection:
        for job in (find_job(connection, one) for one in ids):
            if job.status != "finished":
                raise Refused(f"{location} has not finished: the status of {job.id} is {job.status}.")
        failed = sum(progress_of(connection, one).failed for one in ids)
    if failed:
        log.warning("%s has %s failed rows, which are left out.", location, f"{failed:,}")
    with tempfile.TemporaryDirectory() as folder:
        write_results(backend, ids, path := os.path.join(folder, "results.parquet"), os.devnull)
        yield FoundFile(path, find_file(path).stamp, folder)


def _blocks_of(location: str) -> Iterator[bytes]:
    with open_input(location) as file:
        while block := file.read(1 << 20):
            yield block
