"""Fit a bias for each label and one temperature to the rows that have a gold label, for `--calibrate COLUMN`.

It is applied as results are read. What is stored, and what later jobs reuse, is the model's own.
"""

import json
import math
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from itertools import islice

from ...engine.codec import from_json
from ...storage.errors import Missing, Unavailable
from ..backend import Backend
from ..protocol.json_codec import encode
from ..protocol.options import JobOptions
from ..queue.lifecycle import read_job
from ..queue.shards import prefix_of
from ..results.kept_input import JobInput
from ..results.merging import outcomes
from ..results.outcomes import Outcome
from ..sources.sampling import Sample
from .gold import calibrating_columns
from .questions import choice_for, labelled, likeliest, shares

MOST_FITTED = 2_000_000  # scores: gold rows times labels. Beyond it, a sample of those rows is used
FOLDS = 5
LEAST_SHARE = 1e-300
NEARLY_ALL = 0.9  # of the rows, for one label
LOOKED_AT = range(20, 2000)  # rows: the fewest from which that is judged, and the most


@dataclass(frozen=True)
class Correction:
    """Give a label the score `scale` times its logprob, plus its bias. The temperature is one over the scale."""

    scale: float
    biases: dict[str, float]

    def apply(self, probabilities: dict[str, float]) -> dict[str, float]:
        return shares(
            {label: self.scale * _log(share) + self.biases[label] for label, share in probabilities.items()}
        )


@dataclass(frozen=True)
class Calibration:
    """Hold one question's correction, and those by which its gold rows can be judged fairly."""

    whole: Correction  # fitted to all the gold rows. The results have this one
    folds: list[Correction]  # each fitted without the gold rows of one fold

    def without(self, line: int) -> Correction:
        """Return a correction that has not seen the gold label on this line of the input."""
        return self.folds[_fold_of(line)]


@dataclass(frozen=True)
class _Stored:
    """Hold a job's calibrations as they were when it ended, at a time that a retry changes."""

    ended_at: float
    calibrations: dict[str, Calibration]


def calibrations_of(
    backend: Backend, job_id: str, paced: Callable[[Iterable[Outcome]], Iterable[Outcome]] = iter
) -> dict[str, Calibration]:
    """Map each question that a gold column calibrates to its calibration, by the rows that are saved so far.

    Those of a job that has ended are fitted once, and stored with it.
    """
    job = read_job(backend.database, job_id)
    source = JobInput(JobOptions(**job.options), backend.store, job_id)
    if not calibrating_columns(source.options):
        return {}
    key = f"{prefix_of(job_id)}calibration"
    with suppress(Missing):
        if (stored := from_json(_Stored, json.loads(backend.store.get(key)))).ended_at == job.ended_at:
            return stored.calibrations
    calibrations = fit_all(paced(outcomes(backend, job_id, failed=False)), source)
    if job.ended_at:
        with suppress(Unavailable):  # whoever may only read the store can still have the results
            backend.store.put(key, encode(asdict(_Stored(job.ended_at, calibrations))))
    return calibrations


def final_outcomes(
    backend: Backend, job_id: str, failed: bool | None = None, among: range | None = None
) -> Iterator[Outcome]:
    """Yield a job's outcomes, with any calibration applied."""
    calibrations = {} if failed else calibrations_of(backend, job_id)
    for row in outcomes(backend, job_id, failed, among=among):
        yield calibrated(row, calibrations)


def calibrated(row: Outcome, calibrations: dict[str, Calibration]) -> Outcome:
    """Correct a row's answers in place, and return it."""
    for question, calibration in calibrations.items():
        if (choice := choice_for(row.ending, question)) and "probabilities" in choice:
            choice["probabilities"] = calibration.whole.apply(choice["probabilities"])
            choice["text"] = likeliest(choice["probabilities"])
    return row


def lopsided_label(backend: Backend, job_id: str, options: JobOptions) -> str | None:
    """Find a label that takes nearly every row of an uncalibrated question, which is mostly the model's own bias."""
    counts = {name: Counter[str]() for name in options.label_sets.keys() - options.calibrations.keys()}
    with closing(outcomes(backend, job_id)) as rows:
        for row in islice(rows, LOOKED_AT.stop if counts else 0):
            for question, own in counts.items():
                if answer := labelled(row.ending, question):
                    own[answer.label] += 1
    for own in counts.values():
        if own.total() >= LOOKED_AT.start and max(own.values()) >= NEARLY_ALL * own.total():
            return own.most_common(1)[0][0]
    return None


@dataclass(frozen=True)
class _GoldRow:
    """Say what the fit needs of a row that has a gold label and an answer."""

    line: int
    gold: int  # the label's place in the list
    logprobs: "array[float]"


class _GoldRows:
    """Keep a bounded sample of one question's gold rows, in which every label that has a gold row has one."""

    def __init__(self, labels: list[str]) -> None:
        self._labels = labels
        self._place_of = {label: place for place, label in enumerate(labels)}
        self._first_of: dict[str, _GoldRow] = {}
        self._others = Sample[_GoldRow](MOST_FITTED // len(labels), 0)

    def __bool__(self) -> bool:
        return bool(self._first_of)

    def add(self, line: int, gold: str, probabilities: dict[str, float]) -> None:
        row = _GoldRow(
            line, self._place_of[gold], array("d", (_log(probabilities[one]) for one in self._labels))
        )
        if self._first_of.setdefault(gold, row) is not row:
            self._others.offer(row)

    def calibration(self) -> Calibration:
        import numpy as np  # slow to import, and most jobs are not calibrated

        from .fitting import fit

        rows = [*self._first_of.values(), *self._others.items()]
        logprobs = np.array([row.logprobs for row in rows])
        gold = np.array([row.gold for row in rows])
        folds = np.array([_fold_of(row.line) for row in rows])

        def fitted(left_out: int | None) -> Correction:
            scale, biases = fit(logprobs[folds != left_out], gold[folds != left_out])
            return Correction(scale, dict(zip(self._labels, biases.tolist(), strict=True)))

        return Calibration(fitted(None), [fitted(fold) for fold in range(FOLDS)])


def fit_all(rows: Iterable[Outcome], source: JobInput) -> dict[str, Calibration]:
    """Fit a calibration to these rows for each question that a gold column calibrates."""
    columns = calibrating_columns(source.options, source.class_names)
    found = {question: _GoldRows(source.options.label_sets[question]) for question in columns}
    for row in rows:
        for question, column in columns.items():
            gold = column.read(row.input_row())
            answer = labelled(row.ending, question) if gold in column.labels else None
            if gold and answer and answer.probabilities:
                found[question].add(row.line, gold, answer.probabilities)
    return {question: own.calibration() for question, own in found.items() if own}


def _fold_of(line: int) -> int:
    """Hash the line's number, since a file's labels may take turns."""
    return zlib.crc32(b"%d" % line) % FOLDS


def _log(share: float) -> float:
    return math.log(max(share, LEAST_SHARE))
