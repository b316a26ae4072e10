"""Read a task file, and the files that it or a job's options name."""

import difflib
import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from ...storage.errors import Refused
from ...storage.locations import JOB_SCHEME, absolute, is_remote
from ..protocol.json_codec import MAX_LINE
from ..protocol.options import INTERNAL, MODEL_OPTIONS, JobOptions
from .label_lists import labels_in_text

_QUESTION_KEYS = ("ask", "labels", "schema", "max_tokens", "calibrate", "examples", "gold")
TASK_KEYS = [name for name in JobOptions.model_fields if name not in (*INTERNAL, "phases")] + ["phase"]
OWN_TABLE = "(a table)"  # as the name of examples that a program gives as a table


def with_files_read(given: dict[str, Any], folder: Path | None, place: str = "") -> dict[str, Any]:
    """Return some options with their labels and schemas in place of the names of files, which are in `folder`.

    Options that came over HTTP have no folder, and are refused if they name a file.
    """
    read = _with_labelling_read(given, folder)
    if "questions" in given:
        read["questions"] = _questions(given["questions"], folder, f"{place}questions")
    if "phases" in given:
        read["phases"] = _phases(given["phases"], folder, place)
    return read


def read_task(path: Path) -> dict[str, Any]:
    """Read the options in a task's TOML file."""
    task = options_of_task(parse_toml(_read_text(path), str(path)), path.parent, str(path))
    if not any(task.get(name) for name in ("labels", "examples", "gold", "questions", "phases")):
        advice = 'Add one, as [questions.topic] with ask = "…" below it, or a [[phase]].'
        raise Refused(f"{path} has no question. {advice}")
    for options in (task, *task.get("phases", ())):
        for name in MODEL_OPTIONS:
            if str(options.get(name)).startswith("."):
                options[name] = os.path.abspath(path.parent / options[name])
    return task


def parse_toml(text: str, place: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        advice = 'Text goes in quotes, as in ask = "What is it about?".'
        if "Unescaped" in str(error):
            advice = "Within double quotes, write each backslash twice."
        elif re.search(r"^\s*\[phase\]", text, re.MULTILINE):
            advice = "Each phase should have the heading [[phase]], with two pairs of brackets."
        raise Refused(f"{place} is not valid TOML: {error}. {advice}") from None


def options_of_task(task: dict[str, Any], folder: Path | None, place: str) -> dict[str, Any]:
    """Turn the keys of a task into a job's options."""
    refuse_unknown(task, TASK_KEYS, place)
    given = {"phases" if name == "phase" else name: value for name, value in task.items()}
    return with_files_read(given, folder, f"{place}: ")


def _phases(given: Any, folder: Path | None, place: str) -> list[dict[str, Any]]:
    """Read the labels, the questions and the schema of each phase."""
    if not isinstance(given, list | tuple) or not all(isinstance(one, dict) for one in given):
        raise Refused(f"{place}each phase should have the heading [[phase]], with two pairs of brackets.")
    phases = [with_files_read(one, folder, f"{place}phase {number}: ") for number, one in enumerate(given, 1)]
    for phase in phases:
        if isinstance(phase.get("schema"), str):
            phase["schema"] = _json(_file_in(folder, phase["schema"]))
    return phases


def _questions(given: Any, folder: Path | None, place: str) -> dict[str, Any]:
    """Read a task's questions, whose files are named from `folder`."""
    if not isinstance(given, dict) or not all(isinstance(one, dict) for one in given.values()):
        raise Refused(f"{place} should each have a heading with a name, as in [questions.topic].")
    questions = {}
    for name, stated in given.items():
        refuse_unknown(stated, _QUESTION_KEYS, f"{place}.{name}")
        question = questions[name] = _with_labelling_read(stated, folder)
        if OWN_TABLE in question.get("examples", ()):
            raise Refused(
                f"{place}.{name}: examples should name a file. A table goes in the job's own examples."
            )
        if "schema" in question:
            schema = question.pop("schema")
            question["json_schema"] = _json(_file_in(folder, schema)) if isinstance(schema, str) else schema
    return questions


def refuse_unknown(given: dict[str, Any], known: Any, place: str) -> None:
    for key in given.keys() - set(known):
        close = difflib.get_close_matches(str(key).lower(), known, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}."
        raise Refused(f"{place} has the unknown key {str(key)[:60]!r}. {advice}")


def _with_labelling_read(given: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    """Read the labels of a job or a question, with any descriptions, and say exactly where its examples are."""
    read = dict(given)
    if "labels" in given:
        read["labels"] = labels = _labels(given["labels"], folder)
        if isinstance(labels, dict):
            read["labels"] = list(labels)
            read["descriptions"] = {label: text for label, text in labels.items() if text not in (None, "")}
    if "examples" in given:
        files = given["examples"] if isinstance(given["examples"], list | tuple) else [given["examples"]]
        are_named = all(isinstance(one, str | os.PathLike) for one in files)
        read["examples"] = [_location(os.fspath(one), folder) for one in files] if are_named else [OWN_TABLE]
    return read


def _location(name: str, folder: Path | None) -> str:
    """Name a file of examples in full. With no folder, the name only stands for a file that came with the job."""
    if folder is None or is_remote(name) or name in ("", "-") or name.startswith(JOB_SCHEME):
        return name
    return absolute(str(folder / os.path.expanduser(name)))


def _labels(given: Any, folder: Path | None) -> Any:
    """Read a list, a text with commas, or @FILE, which holds either of those or a label on each line.

    Labels with descriptions are a mapping, a JSON object, or a table with the headings label and description.
    """
    if not isinstance(given, str):
        return given if isinstance(given, dict) or not hasattr(given, "__iter__") else list(given)
    text = _read_text(_file_in(folder, given[1:])) if given.startswith("@") else given
    return labels_in_text(text, given)


def _file_in(folder: Path | None, name: str) -> Path:
    if folder is None:
        advice = "Choose that file together with the task's, or write what it holds into the task."
        raise Refused(
            f"the task names the file {name[:100]!r}, and the server opens none of its own. {advice}"
        )
    return folder / os.path.expanduser(name)


def _json(path: Path) -> Any:
    try:
        return json.loads(_read_text(path))
    except (ValueError, RecursionError) as error:
        raise Refused(f"{path} is not valid JSON: {error}.") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_LINE + 1)
        if len(data) > MAX_LINE:
            raise Refused(f"{path} is over the limit of {MAX_LINE:,} bytes.")
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise Refused(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise Refused(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from None
