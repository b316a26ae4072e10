"""Define `batchline evaluate` and `batchline compare`."""

import json
from typing import Any

import click

from ...jobs.labelling.judging import Confusion
from ...jobs.measuring.comparison import Comparison
from ...jobs.measuring.evaluation import Evaluation
from ...jobs.places import Place
from ..help import together
from ..options import json_option
from ..terminal import say, say_json, say_table
from .jobs import client

WIDEST_MATRIX = 12  # labels. With more, only the commonest confusions are shown
SHOWN = 10
ROW_CHARACTERS = 100
SHOWN_K = (1, 2, 4, 5, 8, 10, 16, 32, 64, 100)

question_option = click.option("--question", metavar="NAME", help="Which of a task's questions or phases.")
_gold_options = together(
    click.option("--sheet", metavar="FILE", help="A sheet from `review`, if --gold names its column."),
    click.option("--encoding", metavar="NAME", help="Of a sheet that is not Unicode, such as cp1252."),
    click.option(
        "--extract", metavar="REGEX", help="Judge an answer by its last match, or that one's group."
    ),
    question_option,
    json_option,
)


@click.command()
@click.argument("job")
@click.option(
    "--gold",
    metavar="COLUMN|FILE",
    help="The input's column with the right answers, or a sheet from `review`. By default the job's own column.",
)
@_gold_options
def evaluate(job: str, gold: str | None, as_json: bool, **options: Any) -> None:
    """Measure a job's answers against gold ones, and estimate each label's share."""
    found = client().evaluate(job, gold, **options)
    if as_json:
        say_json(found)
    else:
        _show_evaluation(found)
    _warn(found["warnings"])


@click.command()
@click.argument("one", metavar="JOB")
@click.argument("other", metavar="JOB")
@click.option("--key", metavar="COLUMN", help="Pair the rows by this column, and not by their lines.")
@click.option("--gold", metavar="COLUMN|FILE", help="Also test which job is right more often.")
@_gold_options
def compare(one: str, other: str, as_json: bool, **options: Any) -> None:
    """Show where two jobs' answers differ."""
    found = client().compare(one, other, **options)
    if as_json:
        say_json(found)
    else:
        _show_comparison(found)
    _warn(found["warnings"])


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}", err=True)


def _show_evaluation(found: Evaluation) -> None:
    say(f"Accuracy: {_with_interval(found['accuracy'], found['interval'], found['rows'])}")
    if found["kind"] == "labels":
        say(f"Macro F1: {found['macro_f1']:.3f}")
    if passes := found["pass_at_k"]:
        shown = [k for k in passes if int(k) in (*SHOWN_K, len(passes))]
        say(", ".join(f"pass@{k}: {passes[k]:.1%}" for k in shown))
    if found["unanswered"]:
        say(f"{found['unanswered']:,} more rows have a gold label and no answer.")
    if found["kind"] == "labels":
        _show_shares(found)
        _show_labels(found)
    if fields := found["fields"]:
        say("\nA row is right if all of its fields are.")
        rows = (
            [name, _share(one["accuracy"]), _range(one["interval"]), f"{one['rows']:,}"]
            for name, one in fields.items()
        )
        say_table(("FIELD", "ACCURACY", "95% INTERVAL", "GOLD ROWS"), rows)
    if calibration := found["calibration"]:
        say(f"\nCalibration error: {calibration['error']:.3f}")
        bins = calibration["bins"]
        rows = ([_share(one["confidence"]), _share(one["accuracy"]), f"{one['rows']:,}"] for one in bins)
        say_table(("CONFIDENCE", "ACCURACY", "ROWS"), rows)
    if found["mistakes"]:
        _show_mistakes(found)


def _show_mistakes(found: Evaluation) -> None:
    has_confidence = bool(found["calibration"])
    say("\nThe most confident mistakes:" if has_confidence else "\nThe first mistakes:")
    rows = []
    for one in found["mistakes"]:
        columns = {
            name: cell for name, cell in one["columns"].items() if name.lower() != found["gold"].lower()
        }
        confidence = [_share(one["confidence"])] if has_confidence else []
        line = Place(one["file"], one["line"]).as_cell()
        rows.append([line, _cut(one["gold"]), _cut(one["label"]), *confidence, _brief(columns)])
    say_table(("LINE", "GOLD", "GIVEN", *(["CONFIDENCE"] if has_confidence else []), "ROW"), rows)


def _show_shares(found: Evaluation) -> None:
    if not (shares := found["shares"]):
        say(f"\nNo shares can be given. {found['shares_note']}")
        return
    say(f"\n{found['shares_note']}")
    rows = (
        [_cut(label), _share(one["estimate"]), _range(one["interval"]), _share(one["counted"])]
        for label, one in shares.items()
    )
    say_table(("LABEL", "SHARE", "95% INTERVAL", "THE JOB'S COUNT"), rows)


def _show_labels(found: Evaluation) -> None:
    say("")
    figures = (
        [_cut(label), *(f"{one[name]:.3f}" for name in ("precision", "recall", "f1")), f"{one['support']:,}"]
        for label, one in (found["labels"] or {}).items()
    )
    say_table(("LABEL", "PRECISION", "RECALL", "F1", "GOLD ROWS"), figures)
    if confusion := found["confusion"]:
        say("")
        _show_confusion(confusion)


def _show_confusion(confusion: Confusion) -> None:
    labels = list(map(_cut, confusion["labels"]))
    rows = list(zip(labels, confusion["counts"], strict=True))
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
    if any(unpaired := found["unpaired"]):
        say(f"{unpaired[0]:,} rows of the first job and {unpaired[1]:,} of the second have no partner.")
    test = found["test"]
    if accuracies := found["accuracies"]:
        say(f"Accuracy: {accuracies[0]:.1%} and {accuracies[1]:.1%}.")
    claim = "one is right more often" if accuracies else "they lean to different labels"
    verdict = "so" if test["p_value"] < 0.05 else "which does not show that"
    say(f"{test['name']}'s paired test gives p = {test['p_value']:.3g}, {verdict} {claim}.")
    if shown := found["differences"][:SHOWN]:
        say(f"\nThe first {len(shown)} of {found['differing']:,} rows that differ. --json lists more.")
        rows = (
            [Place(one["file"], one["line"]).as_cell(), *map(_cut, one["labels"]), _brief(one["columns"])]
            for one in shown
        )
        say_table(("LINE", "FIRST", "SECOND", "ROW"), rows)


def _with_interval(share: float, interval: list[float], rows: int) -> str:
    return f"{share:.1%} of {rows:,} rows (95% interval: {_range(interval)})"


def _range(interval: list[float]) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}"


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _brief(columns: dict[str, Any]) -> str:
    """Show a row by its longest value, which is most likely the text."""
    texts = (one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in columns.values())
    return _cut(max(texts, key=len, default=""))


def _cut(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= ROW_CHARACTERS else f"{text[: ROW_CHARACTERS - 1]}…"
