"""`--calibrate COLUMN`: a bias for each label and one temperature, fitted to the rows that have a gold label.

It is applied as results are read. What is stored, and what later jobs reuse, is the model's own.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from ..backend import Backend
from ..inputs.gold import calibrating_columns
from ..inputs.sampling import Sample
from ..protocol.json_codec import DECODER, encode
from ..protocol.labels import likeliest, shares
from ..protocol.options import JobOptions
from ..protocol.vendors.dialect import unwrapped
from ..queue.lifecycle import find_job
from .answers import choice_for, labelled
from .merging import Outcome, outcomes

MOST_FITTED = 2_000_000  # scores: gold rows times labels. Beyond it, a sample of those rows is used
PRIOR = 0.1  # the weight of a pull towards changing nothing, which keeps the fit finite for few rows
LEAST_SHARE = 1e-300
NEARLY_ALL = 0.9  # of the rows, for one label
LOOKED_AT = range(20, 2000)  # rows: the fewest from which that is judged, and the most


@dataclass(frozen=True)
class Calibration:
    """A label's new score is `scale` times its logprob, plus its bias. The temperature is one over the scale."""

    scale: float
    biases: dict[str, float]

    def apply(self, probabilities: dict[str, float]) -> dict[str, float]:
        return shares(
            {label: self.scale * _log(share) + self.biases[label] for label, share in probabilities.items()}
        )


def fit(labels: list[str], rows: list[tuple[dict[str, float], str]]) -> Calibration:
    """The likeliest, by Newton's method. Each row is its probabilities, and its gold label."""
    import numpy as np  # slow to import, and most jobs are not calibrated

    scores = np.array([[_log(probabilities[label]) for label in labels] for probabilities, _ in rows])
    gold = (np.arange(len(rows)), np.array([labels.index(label) for _, label in rows]))
    unchanged = np.append(np.zeros(len(labels)), 1.0)  # the biases, and then the scale

    def judge(point: np.ndarray) -> tuple[float, np.ndarray]:
        logits = point[-1] * scores + point[:-1]
        logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
        return PRIOR / 2 * np.square(point - unchanged).sum() - logits[gold].sum(), np.exp(logits)

    point = 0 * unchanged
    loss, shares_now = judge(point)
    for _ in range(100):
        errors = shares_now.copy()
        errors[gold] -= 1
        slope = np.append(errors.sum(0), (errors * scores).sum()) + PRIOR * (point - unchanged)
        centred = scores - (shares_now * scores).sum(1, keepdims=True)
        curve = np.diag(np.append(shares_now.sum(0), (shares_now * centred**2).sum()) + PRIOR)
        curve[:-1, :-1] -= shares_now.T @ shares_now
        curve[-1, :-1] = curve[:-1, -1] = (shares_now * centred).sum(0)
        step = np.linalg.solve(curve, slope)
        while (tried := judge(point - step))[0] > loss and np.abs(step).max() > 1e-12:
            step /= 2
        point, (loss, shares_now) = point - step, tried
        if np.abs(step).max() < 1e-7:
            break
    return Calibration(float(point[-1]), dict(zip(labels, point[:-1].tolist(), strict=True)))


def final_outcomes(backend: Backend, job_id: str, with_input: bool = False) -> Iterator[Outcome]:
    """As `outcomes`, with any calibration applied."""
    with backend.database.read() as connection:
        options = JobOptions(**find_job(connection, job_id).options)
    calibrations = _fit_all(backend, job_id, options)
    for row in outcomes(backend, job_id, with_input):
        yield calibrated(row, calibrations) if calibrations and not row.failed else row


def lopsided_label(backend: Backend, job_id: str, options: JobOptions) -> str | None:
    """One that takes nearly every row of a question that is not calibrated, which is mostly the model's own bias."""
    counts = {name: Counter[str]() for name in options.label_sets.keys() - options.calibrations.keys()}
    with closing(outcomes(backend, job_id)) as rows:
        for row in islice(rows, LOOKED_AT.stop if counts else 0):
            response = row.response()
            for question, own in counts.items():
                if answer := labelled(response, question):
                    own[answer.label] += 1
    for own in counts.values():
        if own.total() >= LOOKED_AT.start and max(own.values()) >= NEARLY_ALL * own.total():
            return own.most_common(1)[0][0]
    return None


def _fit_all(backend: Backend, job_id: str, options: JobOptions) -> dict[str, Calibration]:
    """By question. While a job runs, they are fitted to the rows that are saved so far."""
    columns = calibrating_columns(options)
    labels = options.label_sets
    samples = {
        name: Sample[tuple[dict[str, float], str]](MOST_FITTED // len(labels[name]), 0) for name in columns
    }
    for row in outcomes(backend, job_id, with_input=True) if columns else ():
        for question, column in columns.items():
            gold = None if row.failed else column.read(row.input_row())
            answer = labelled(row.response(), question) if gold in column.labels else None
            if gold and answer and answer.probabilities:
                samples[question].offer((answer.probabilities, gold))
    return {name: fit(labels[name], sample.items()) for name, sample in samples.items() if sample.offered}


def calibrated(row: Outcome, calibrations: dict[str, Calibration]) -> Outcome:
    line = DECODER.decode(row.json.decode())  # which keeps the numbers of the row's own fields as they were
    inner = unwrapped(line)
    holder, key = (inner, "result") if "result" in inner else (inner["response"], "body")
    response = holder[key] = json.loads(encode(holder[key]))
    for question, calibration in calibrations.items():
        if (choice := choice_for(response, question)) and "probabilities" in choice:
            choice["probabilities"] = calibration.apply(choice["probabilities"])
            text_holder, text_key = (
                (choice["message"], "content") if "message" in choice else (choice, "text")
            )
            text_holder[text_key] = likeliest(choice["probabilities"])
    return row._replace(json=encode(line))


def _log(share: float) -> float:
    return math.log(max(share, LEAST_SHARE))
