"""Keep each contest's outcome, in a cache for one kind of device and one set of versions."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from ...hardware.devices import Device
from ...precision import Precision
from ..cache_folder import cache_folder
from ..cpu import kernel_cache
from .candidates import Candidate, Contest

MARGIN = 1.02  # by which a candidate must beat the first, since a smaller lead is noise


@dataclass
class Outcome:
    """Hold what one contest has found of each candidate, by its name. One that time ran out for is in neither."""

    seconds: dict[str, float] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    # These are the operations that the work needs at the least, and the bytes that it must read and write.
    operations: float = 0
    bytes: float = 0

    def winner(self, contest: Contest) -> Candidate:
        """Return the fastest right candidate. At least one must have been timed."""
        timed = [one for one in contest.candidates if str(one) in self.seconds]
        return min(timed, key=lambda one: self.seconds[str(one)] * (1 if one is timed[0] else MARGIN))


class Timings:
    """Own the outcomes of one device's contests. Each is a file of its own, so any number of ranks may write."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._known: dict[str, Outcome] = {}

    def get(self, key: str) -> Outcome:
        """Return a contest's outcome so far. A file that cannot be read counts as none."""
        if key not in self._known and self._folder:
            with suppress(OSError, ValueError, TypeError):
                self._known[key] = Outcome(**json.loads((self._folder / key).read_bytes()))
        return self._known.get(key) or Outcome()

    def choose(self, key: str, contest: Contest) -> Candidate:
        """Return a contest's winner or, if it was never held, the first candidate that has failed in no other.

        The check at each load runs shapes that are cut down, and so have had no contest.
        """
        if (outcome := self.get(key)).seconds:
            return outcome.winner(contest)
        failed = {name for other in self._known.values() for name in other.faults}
        return min(contest.candidates, key=lambda one: str(one) in failed)

    def put(self, key: str, outcome: Outcome) -> None:
        self._known[key] = outcome
        if self._folder:
            with suppress(OSError):  # the next process then times it again
                draft = self._folder / f"{key}.{os.getpid()}"
                draft.write_text(json.dumps(asdict(outcome)))
                draft.replace(self._folder / key)


def key_of(kernel: type, shape: object, precision: Precision, contest: Contest) -> str:
    """Name a contest by all that its outcome depends on, apart from the device and the versions."""
    facts = [kernel.__module__, kernel.__name__, shape, precision, contest, *contest.candidates]
    return hashlib.sha256("\n".join(map(str, facts)).encode()).hexdigest()[:20]


def timings_of(device: Device) -> Timings:
    return _open(device.kind, device.place, torch.get_num_threads() if device.kind == "cpu" else None)


@cache
def _open(kind: str, place: torch.device, threads: int | None) -> Timings:
    if kind == "cpu":
        return Timings(cache_folder("timings", f"{kernel_cache.fingerprint()}-{threads}"))
    if place.type != "cuda":
        return Timings(None)
    card = torch.cuda.get_device_properties(place)
    versions = [one.version for one in metadata.distributions(name="triton")]
    facts = [card.name, card.multi_processor_count, torch.__version__, torch.version.cuda, versions]
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):  # the kernels, and all that judges them
        digest.update(source.read_bytes())
    return Timings(cache_folder("timings", digest.hexdigest()[:20]))
