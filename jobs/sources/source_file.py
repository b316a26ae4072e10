"""Describe one file of a job's input, wherever it lies."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO


@dataclass(frozen=True, slots=True)
class SourceFile:
    """Hold one file of a job's input, which is not open yet."""

    name: str  # as errors give it
    open: Callable[[], AbstractContextManager[IO[bytes]]]  # which gives it seekable, and from its start
    image_folder: Path | None = None  # that its cells name images from. None: no such file is opened
    # These are columns, from folders such as year=2026.
    partition: Mapping[str, str | None] = field(default_factory=dict)
