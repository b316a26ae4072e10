"""Every command of the README's example, the tutorial and the recipes runs, and prints what its page shows."""

import csv
import re
import shutil
from pathlib import Path

import pytest

from tests.support.servers import free_ports
from tests.support.walkthrough import Step, first_missing, follow, matches, steps_in

ROOT = Path(__file__).parent.parent
RECIPES = dict(
    section.split("\n", 1) for section in (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]
)
NEED_MORE = ["Run on a GPU", "Run on vLLM", "Run the service"]  # each has a test of its own


def replaced(text, changes):
    for pattern, new in changes.items():
        text, count = re.subn(pattern, new, text)
        assert count, pattern
    return text


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shown", "missing"),
    [
        (["job_… finished: 6 rows.", "Accuracy: 85.0%, error 0.05"], None),
        (["job_… finished: 7 rows."], 0),
        (["job_… finished"], 0),
        (["Accuracy: 88.5%, error 0.05"], 0),
        (["Accuracy: 86.0%, error 0.09"], 0),
        (["Accuracy: …", "job_…"], 1),
    ],
)
def test_only_the_last_digits_and_what_is_elided_may_differ(shown, missing):
    output = "job_1a finished: 6 rows.\nSpeed: 9\nAccuracy:  86.0%, error 0.06\n"
    assert first_missing(shown, output) == (None if missing is None else shown[missing])


def rows_of(path):
    return {row["text"]: row for row in csv.DictReader(path.read_text().splitlines())}


def test_the_readmes_first_screen(embedded):
    screen = (ROOT / "README.md").read_text().partition("\n## ")[0]
    embedded.forks = False  # it starts as it does for a newcomer
    follow(embedded, steps_in(screen))
    tables = re.findall(r"(?:^\|.*\n)+", screen, re.MULTILINE)
    for table, file in zip(tables, ["examples/messages.csv", "labelled.csv"], strict=True):
        header, _, *shown = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        rows = rows_of(embedded.folder / file)
        assert shown
        for cells in shown:
            assert matches(" | ".join(cells), " | ".join(rows[cells[0]][column] for column in header))


def test_the_tutorial(embedded):
    tutorial = (ROOT / "docs/tutorial.md").read_text()
    follow(
        embedded, steps_in(replaced(tutorial, {"cp examples/sheet.csv": r"cp sheet.csv drawn.csv; \g<0>"}))
    )
    drawn, filled_in = (rows_of(embedded.folder / name) for name in ("drawn.csv", "sheet.csv"))
    assert drawn == {text: row | {"gold": ""} for text, row in filled_in.items()}
    assert embedded.client.schedules() == []


@pytest.mark.long
@pytest.mark.parametrize("title", [title for title in RECIPES if title not in NEED_MORE])
def test_a_recipe(embedded, title):
    follow(embedded, steps_in(RECIPES[title]))


@pytest.mark.long
def test_the_gpus_recipe_on_the_device_at_hand(embedded):
    import torch

    changes = {} if torch.cuda.is_available() else {"--device cuda": "--device cpu"}
    follow(embedded, steps_in(replaced(RECIPES["Run on a GPU"], changes)))


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("vllm"), reason="there is no vllm on PATH")
def test_vllms_recipe(embedded):
    # The tests make every warning an error, and vLLM would not start under that.
    follow(embedded, [Step("unset PYTHONWARNINGS\n", []), *steps_in(RECIPES["Run on vLLM"])])


@pytest.mark.long
def test_the_services_recipe_on_the_tests_own_servers(service):
    recipe = RECIPES["Run the service"]
    names = re.findall(r"(\w+)=", "".join(re.findall(r"^export (.*\n)", recipe, re.MULTILINE)))
    changes = {rf"{name}=\S+": f"{name}={service.environment.pop(name)}" for name in names}
    follow(service, steps_in(replaced(recipe, changes | {"8001": str(free_ports(1)[0])})))
    assert service.client.status("first")["rows"]["succeeded"] == 6
