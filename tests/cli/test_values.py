"""Flags whose values would otherwise be lost or misread without a word."""

import click
import pytest
from click.testing import CliRunner

from batchline.cli.options import job_options, pick_job_options

pytestmark = pytest.mark.quick


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        """The job's options, and what was said."""
        picked = {}
        command = click.command("job")(job_options(lambda **given: picked.update(pick_job_options(given))))
        return picked, CliRunner().invoke(command, arguments, catch_exceptions=False).output

    return run


def test_a_value_may_come_from_a_file(parse, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": "é"}', encoding="utf-16")
    (tmp_path / "pattern").write_text("[0-9]+\n")
    picked, _ = parse(
        "--set", "guided_json=@schema.json", "--default", "guided_regex=@pattern", "--set", "stop=@@"
    )
    assert picked["set"] == {"guided_json": {"const": "é"}, "stop": "@@"}
    assert picked["default"] == {"guided_regex": "[0-9]+"}


def test_a_missing_or_broken_file_is_not_taken_for_text(parse, tmp_path):
    (tmp_path / "broken.json").write_text('["a",]')
    assert "cannot read typo.txt: No such file" in parse("--set", "stop=@typo.txt")[1]
    assert "cannot read broken.json" in parse("--set", "stop=@broken.json")[1]


def test_of_two_values_none_is_dropped_silently(parse):
    assert "--template is given 2 times" in parse("--template", "{{ a }}", "--template", "{{ b }}")[1]
    assert "--system is given 2 times" in parse("--system", "a", "--system", "b")[1]
    assert "--set stop is given twice" in parse("--set", "stop=a", "--set", "stop=b")[1]
