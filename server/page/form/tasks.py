"""Read and write the text of the form's task, which holds whatever the other fields do not.

It is TOML, or JSON with the same keys, since TOML has no null and a schema may need one.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

import tomli_w

from ....jobs.labelling.label_lists import labels_in_text
from ....jobs.labelling.task_files import TASK_KEYS, options_of_task, parse_toml, refuse_unknown
from ....jobs.protocol.options import INTERNAL
from ....storage.errors import Refused

PLACE = "“Task”"
# The server decides where and when its jobs run, and an upload is one file.
NOT_FROM_A_FORM = ("queue", "priority", "profile", "documents")


def options_in(text: str) -> dict[str, Any]:
    """Read a task's options. It is given no folder, so one that names a file is refused."""
    task = _parse(text)
    if name := next((name for name in NOT_FROM_A_FORM if name in task), None):
        raise Refused(f"{PLACE} has `{name}`, which a job from this page cannot have. Remove that line.")
    refuse_unknown(task, [key for key in TASK_KEYS if key not in NOT_FROM_A_FORM], PLACE)
    return options_of_task(task, None, PLACE)


def text_of_files(files: Mapping[str, bytes]) -> str:
    """Make one text of a task's file and of the lists of labels and the schemas that it names."""
    texts = {name: _decode(name, data) for name, data in files.items()}
    tasks = [name for name in texts if name.lower().endswith(".toml")]
    if not tasks and len(texts) == 1:
        tasks = [name for name in texts if name.lower().endswith((".json", ".txt"))]
    if len(tasks) != 1:
        raise Refused(f"for {PLACE}, choose one .toml file, together with any files that it names.")
    text = texts.pop(tasks[0])
    if not texts:
        return text
    task = _parse(text)
    for table in _tables_of(task):
        for key, mark in (("labels", "@"), ("schema", "")):
            named = table.get(key)
            if not (isinstance(named, str) and named.startswith(mark)):
                continue
            name = PureWindowsPath(named.removeprefix(mark)).name  # a browser sends no folders
            if name in texts:
                table[key] = labels_in_text(texts[name], f"@{name}") if mark else _json(name, texts[name])
    return text_of(task)


def text_of(task: dict[str, Any]) -> str:
    try:
        text = tomli_w.dumps(task, multiline_strings=True)
        if _parse(text) == task:
            return text
    except (TypeError, Refused):
        pass
    return json.dumps(task, ensure_ascii=False, indent=2, default=str)


def task_of(options: dict[str, Any]) -> dict[str, Any]:
    """Turn options, as a job stores them, back into the keys of a task."""
    task = _with_descriptions(
        {name: value for name, value in options.items() if name not in (*INTERNAL, "phases")}
    )
    if questions := task.get("questions"):
        task["questions"] = {name: _question(one) for name, one in questions.items()}
        if task.get("system") == "":  # as questions have by default
            del task["system"]
    if phases := options.get("phases"):
        task["phase"] = list(map(_phase, phases))
    return task


def _question(stored: dict[str, Any]) -> dict[str, Any]:
    return {
        "schema" if name == "json_schema" else name: value
        for name, value in _with_descriptions(stored).items()
    }


def _with_descriptions(stored: dict[str, Any]) -> dict[str, Any]:
    """Put any descriptions into the labels, as a task has them."""
    own = dict(stored)
    if own.get("labels") and (described := own.pop("descriptions", None)):
        own["labels"] = {label: described.get(label, "") for label in own["labels"]}
    return own


def _phase(stored: dict[str, Any]) -> dict[str, Any]:
    source = {} if "sql" in stored else {"from": stored["source"]}
    parts = {name: stored[name] for name in ("sql", "chunk", "reduce") if name in stored}
    return {"name": stored["name"], **source, **task_of(stored.get("options", {})), **parts}


def _tables_of(table: Any) -> Iterator[dict[str, Any]]:
    """Yield a task, and each of its questions and phases."""
    if isinstance(table, dict):
        yield table
        questions, phases = table.get("questions"), table.get("phase")
        for inner in (
            *(questions.values() if isinstance(questions, dict) else ()),
            *(phases if isinstance(phases, list) else ()),
        ):
            yield from _tables_of(inner)


def _parse(text: str) -> dict[str, Any]:
    return _json(PLACE, text) if text.lstrip().startswith("{") else parse_toml(text, PLACE)


def _json(place: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refused(f"{place} is not valid JSON: {error}.") from None


def _decode(name: str, data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeError:
        raise Refused(
            f"{name}, which was chosen for {PLACE}, is not Unicode text. Save it as UTF-8."
        ) from None
