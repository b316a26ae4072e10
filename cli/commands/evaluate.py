"""Define `batchline evaluate` and `batchline compare`."""

import json
from typing import Any

import click

from ...jobs.measuring.evaluation import Comparison, Evaluation
from ...jobs.places import Place
from ..options import json_option
from ..terminal import say, say_json, say_table
from .jobs import client

WIDEST_MATRIX = 12  # labels. With more, only the commonest confusions are shown
SHOWN = 10
ROW_CHARACTERS = 100

_question_option = click.option("--question", metavar="NAME", help="Which of a task's questions or phases.")


@click.command()
@click.argument("job")
@click.option("--gold", metavar="COLUMN", required=True, help="The input's column with the right labels.")
@_question_option
@json_option
def evaluate(job: str, gold: str, question: str | None, as_json: bool) -> None:
    """Measure a job's labels against gold ones."""
    found = client().evaluate(job, gold, question=question)
    if as_json:
        say_json(found)
    else:
        _show_evaluation(found)
    for warning in found["warnings"]:
        say(f"warning: {warning}", err=True)


@click.command()
@click.argument("one", metavar="JOB")
@click.argument("other", metavar="JOB")
@click.option("--gold", metavar="COLUMN", help="Also test which job is right more often.")
@_question_option
@json_option
def compare(one: str, other: str, gold: str | None, question: str | None, as_json: bool) -> None:
    """Show where two jobs' labels differ."""
    found = client().compare(one, other, gold=gold, question=question)
    if as_json:
        say_json(found)
    else:
        _show_comparison(found)


def _show_evaluation(found: Evaluation) -> None:
    say(f"Accuracy: {_with_interval(found['accuracy'], found['interval'], found['rows'])}")
    say(f"Macro F1: {found['macro_f1']:.3f}")
    if found["unanswered"]:
        say(f"{found['unanswered']:,} more rows have a gold label and no answer.")
    say("")
    figures = (
        [label, *(f"{one[name]:.3f}" for name in ("precision", "recall", "f1")), f"{one['support']:,}"]
        for label, one in found["labels"].items()
    )
    say_table(("LABEL", "PRECISION", "RECALL", "F1", "GOLD ROWS"), figures)
    say("")
    _show_confusion(found["confusion"]["labels"], found["confusion"]["counts"])
    if calibration := found["calibration"]:
        say(f"\nCalibration error: {calibration['error']:.3f}")
        bins = calibration["bins"]
        rows = ([_share(one["confidence"]), _share(one["accuracy"]), f"{one['rows']:,}"] for one in bins)
        say_table(("CONFIDENCE", "ACCURACY", "ROWS"), rows)
    if found["mistakes"]:
        say("\nThe most confident mistakes:" if calibration else "\nThe first mistakes:")
        mistakes = (
            [
                Place(one["file"], one["line"]).as_cell(),
                one["gold"],
                one["label"],
                _share(one["confidence"]),
                _brief(one["columns"]),
            ]
            for one in found["mistakes"]
        )
        say_table(("LINE", "GOLD", "GIVEN", "CONFIDENCE", "ROW"), mistakes)


def _show_confusion(labels: list[str], counts: list[list[int]]) -> None:
    rows = list(zip(labels, counts, strict=True))
    if len(labels) <= WIDEST_MATRIX:
        say_table(("GOLD \\ GIVEN", *labels), ([label, *map(str, own)] for label, own in rows))
        return
    cells = [(count, gold, given) for gold, own in rows for given, count in zip(labels, own, strict=True)]
    commonest = sorted((cell for cell in cells if cell[0] and cell[1] != cell[2]), key=lambda cell: -cell[0])
    say("The commonest confusions. --json has the whole matrix.")
    say_table(
        ("GOLD", "GIVEN", "ROWS"), ([gold, given, f"{count:,}"] for count, gold, given in commonest[:SHOWN])
    )


def _show_comparison(found: Comparison) -> None:
    say(f"Agreement: {_with_interval(found['agreement'], found['interval'], found['rows'])}")
    test = found["test"]
    if accuracies := found["accuracies"]:
        say(f"Accuracy: {accuracies[0]:.1%} and {accuracies[1]:.1%}.")
    claim = "one is right more often" if accuracies else "they lean to different labels"
    verdict = "so" if test["p_value"] < 0.05 else "which does not show that"
    say(f"{test['name']}'s paired test gives p = {test['p_value']:.3g}, {verdict} {claim}.")
    if shown := found["differences"][:SHOWN]:
        say(f"\nThe first {len(shown)} of {found['differing']:,} rows that differ. --json lists more.")
        rows = (
            [Place(one["file"], one["line"]).as_cell(), *one["labels"], _brief(one["columns"])]
            for one in shown
        )
        say_table(("LINE", "FIRST", "SECOND", "ROW"), rows)


def _with_interval(share: float, interval: list[float], rows: int) -> str:
    return f"{share:.1%} of {rows:,} rows (95% interval: {interval[0]:.1%} to {interval[1]:.1%})"


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _brief(columns: dict[str, Any]) -> str:
    """Show a row by its longest value, which is most likely the text."""
    texts = (one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in columns.values())
    text = " ".join(max(texts, key=len, default="").split())
    return text if len(text) <= ROW_CHARACTERS else f"{text[: ROW_CHARACTERS - 1]}…"
