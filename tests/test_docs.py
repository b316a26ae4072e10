"""A program that follows the docs works: their examples run, and the names that they show exist."""

import inspect
import re
import shlex
from itertools import pairwise
from pathlib import Path

import click
import pytest

from batchline.cli.main import main
from batchline.jobs import Client
from batchline.jobs.protocol.options import INTERNAL, JobOptions
from batchline.jobs.settings import Settings
from tests.support.site import read_rows

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path.name: path.read_text() for path in MANUAL if path.name != "CHANGELOG.md"}
WALKTHROUGHS = ["tutorial.md", "recipes.md"]  # test_walkthroughs.py runs these


def blocks(text, *languages):
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands_in(text):
    """The arguments of each `batchline` command in a page's examples."""
    for block in blocks(text, "sh", "crontab"):
        for line in block.replace("\\\n", " ").splitlines():
            for command in re.findall(r"(?:^|[ &])batchline ((?:'[^']*'|\"[^\"]*\"|[^&>|#'\"])*)", line):
                yield shlex.split(command)


def all_commands(group=main):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield from all_commands(command) if isinstance(command, click.Group) else [command]


def first_cells(page, heading):
    section = re.split(r"^## ", PAGES[page].partition(f"## {heading}\n")[2], flags=re.MULTILINE)[0]
    return [
        code
        for cell in re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
        for code in re.findall("`(.*?)`", cell)
    ]


@pytest.mark.quick
def test_every_command_in_an_example_is_understood():
    examples = [arguments for text in PAGES.values() for arguments in commands_in(text)]
    assert len(examples) > 25
    for arguments in examples:
        command = main
        while isinstance(command, click.Group):
            command, arguments = command.get_command(None, arguments[0]), arguments[1:]
        context = click.Context(command)
        assert command.make_parser(context).parse_args(arguments)[1] == []


@pytest.mark.quick
def test_the_reference_lists_the_flags_settings_and_methods_that_exist():
    flags = {
        name for command in all_commands() for one in command.params for name in one.opts + one.secondary_opts
    }
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", PAGES["commands.md"])) - {"--help"} <= flags
    assert {flag for flag in flags if flag.startswith("--") and flag not in "".join(PAGES.values())} == set()
    assert set(first_cells("commands.md", "Settings")) == set(Settings.model_fields)
    methods = [code for code in first_cells("python.md", "What stays stable") if "(" in code]
    assert {code.partition("(")[0] for code in methods} == {name for name in vars(Client) if name[0] != "_"}
    for code in methods:
        name, _, parameters = code.partition("(")
        shown = re.findall(r"(?:^|, )\**(\w+)", parameters)
        assert shown == list(inspect.signature(getattr(Client, name)).parameters)[1:]
    named = re.search(r"flags are: (.*?)\. ", PAGES["python.md"], re.DOTALL)[1]
    stated = set(JobOptions.model_fields) - {*INTERNAL, "questions"}
    assert set(re.findall(r"`(\w+)`", named)) == stated | {"task"}


@pytest.mark.quick
def test_the_manual_stays_short():
    assert sum(len(path.read_text().split()) for path in MANUAL) < 32_000


def anchors_in(path):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.quick
def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken = []
    for path in MANUAL:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / name if name else path
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append(f"{path.name}: {name}#{anchor}")
    assert broken == []
    assert [name for name in PAGES if f"(docs/{name})" not in PAGES["README.md"]] == ["README.md"]


def own_examples(text):
    """The commands that need only the files in examples/, and those that go on with their jobs."""
    names = []
    for arguments in commands_in(text):
        needs_no_worker = arguments[0] in ("run", "check", "evaluate")
        if needs_no_worker and (arguments[1].startswith("examples/") or arguments[1] in names):
            names += [name for flag, name in pairwise(arguments) if flag == "--name"]
            yield arguments


@pytest.mark.parametrize(
    "page", [name for name, text in PAGES.items() if any(own_examples(text)) and name not in WALKTHROUGHS]
)
def test_a_pages_examples_run_and_answer_every_row(embedded, page):
    (embedded.folder / "examples").symlink_to(ROOT / "examples")
    # The README's first example is a walkthrough too.
    text = PAGES[page].partition("\n## ")[2] if page == "README.md" else PAGES[page]
    for arguments in own_examples(text):
        done = embedded.cli(*arguments)
        if arguments[0] == "run":
            assert re.search(r"finished: (\d+) of \1 rows succeeded", done.stderr)
            assert (embedded.folder / arguments[arguments.index("-o") + 1]).stat().st_size


def test_the_python_example_runs(embedded, monkeypatch, capsys):
    import pandas

    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("BATCHLINE_HOME", embedded.environment["BATCHLINE_HOME"])
    embedded.worker()
    names = {"frame": pandas.read_csv("examples/tickets.csv").head(2)}
    exec(blocks(PAGES["python.md"], "python")[0], names)
    assert names["labelled"]["topic"].notna().all() and names["labelled"]["error"].isna().all()
    assert len(capsys.readouterr().out.splitlines()) == 1 + len(
        read_rows(Path("examples/requests.jsonl").read_text())
    )
