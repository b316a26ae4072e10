"""Define the flags of a labelling job, and what its summary says of its labels."""

from functools import partial

import click

from ..jobs.backend import Backend
from ..jobs.labelling.calibration import lopsided_label
from ..jobs.labelling.learning.examples import DEFAULT_EMBEDDER
from ..jobs.phases.learning.kinds import CrossValidation
from ..jobs.protocol.options import JobOptions
from ..jobs.watching.status import JobStatus
from .help import OnlyOnce, Option, together

_label_option = partial(click.option, cls=Option, heading="Labels and questions")

labelling_options = together(
    _label_option(
        "--labels",
        cls=OnlyOnce,
        metavar="A,B,C",
        help="Give each a probability. @FILE has one on each line, or descriptions too.",
    ),
    _label_option(
        "--examples", multiple=True, metavar="FILE", help="A table of labelled rows to learn from."
    ),
    _label_option(
        "--gold",
        cls=OnlyOnce,
        metavar="COLUMN",
        help="That has the examples' labels. Alone, the input's own rows that have one are the examples.",
    ),
    _label_option(
        "--embedder",
        metavar="M",
        help=f"Finds each row's nearest examples.  [default: {DEFAULT_EMBEDDER.partition('/')[2]}]",
    ),
    _label_option(
        "--task", cls=OnlyOnce, metavar="FILE", help="A TOML file with several questions for each row."
    ),
    _label_option(
        "--calibrate",
        metavar="blank|COLUMN",
        help="Correct the model's bias: by the template with no data, or by the gold labels in a column.",
    ),
    _label_option(
        "--cascade",
        metavar="M",
        help="A small model or an embedding model, which answers the rows that it is sure of.",
    ),
    _label_option(
        "--agreement", metavar="SHARE", help="Of a cascade's labels, with the large model's.  [default: 0.95]"
    ),
)


def calibration_advice(backend: Backend, status: JobStatus) -> list[str]:
    options = JobOptions(**status["options"])
    has_labels = status["status"] == "finished" and options.label_sets
    if not has_labels or not (label := lopsided_label(backend, status["id"], options)):
        return []
    advice = (
        "check the examples' labels"
        if options.taught
        else "give some labelled rows with --examples, or try --calibrate"
    )
    return [f"Nearly every row got the label {label[:60]!r}. If that is not so, {advice}."]


def decision_lines(status: JobStatus) -> list[str]:
    lines = list(map(_accuracy_line, status["cross_validation"]))
    if preparing := status["preparing"]:
        lines.append(
            f"First, it is {preparing['step']}: {preparing['done']:,} of {preparing['total']:,} are done."
        )
    return [*lines, _cascade_line(status)] if "cascade" in status["options"] else lines


def _accuracy_line(report: CrossValidation) -> str:
    low, high = report["interval"]
    question = f" of {report['question']}" if report["question"] else ""
    judged = f"{report['rows']:,} of the " if report["rows"] < report["examples"] else ""
    return (
        f"Cross-validated accuracy{question}: {report['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}), "
        f"on {judged}{report['examples']:,} examples of {report['labels']:,} labels."
    )


def _cascade_line(status: JobStatus) -> str:
    small = status["options"]["cascade"]
    decision = status["cascade"]
    if not decision:
        return f"Cascade: no threshold yet. {small} labels every row first, and the large model a sample."
    agreed = f"On {decision['sample']:,} sampled rows the two agree in {decision['sample_agreement']:.1%}."
    if taught := decision.get("taught"):
        agreed = f"The large model taught it {taught:,} rows. {agreed}"
    if decision["sample"] + (taught or 0) >= status["rows"]["total"]:
        return (
            f"Cascade: {small} is no help, since the job is so small that the sample has every row. {agreed}"
        )
    if decision["threshold"] is None:
        return f"Cascade: {small} is no help, since the sample is too small to vouch for any of its labels. {agreed}"
    verdict = "" if decision["helps"] else f" So {small} is no help here."
    return (
        f"Cascade: {small} answers {decision['saved']:.1%} of the rows, those with a confidence above "
        f"{decision['threshold']:.4f}. With {decision['confidence']:.0%} confidence, at least {decision['bound']:.1%} "
        f"of the labels are the large model's. {agreed}{verdict}"
    )
