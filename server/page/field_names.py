"""Reword messages for the page. They name the command's flags, and a visitor has the form's fields instead."""

import re

from ...jobs.protocol.options import JobOptions

FIELDS = {  # by the name of the option or the parameter, which is also the field's id
    "file": "File",
    "model": "Model",
    "template": "Template",
    "labels": "Labels",
    "examples": "Examples",
    "gold": "Gold column",
    "embedder": "Embedder",
    "system": "System message",
    "task": "Task",
    "name": "Job name",
    "max_tokens": "Max tokens",
    "temperature": "Temperature",
    "encoding": "Encoding",
    "examples_encoding": "Encoding of examples",
    "quoting": "Quotation marks",
    "skip_empty": "Skip empty rows",
    "raw": "Bare prompt",
}
_PHRASES = {
    r"pass --no-quoting": "set “Quotation marks” to “Are only text”",
    r"pass --quoting": "set “Quotation marks” to “Enclose cells”",
    r"pass --skip-empty": "tick “Skip empty rows”",
    r"Run `batchline retry job_\w+`": "Retry goes on from there",
    r"pass --model": "fill in “Model”",
    r", with --gold": ", under “Gold column”",
    r"pass --template": "fill in “Template”",
    r", as in --template": " under “Template”, as in",
    r"name its encoding, as in (--[a-z-]+) cp1252": r"set \1. In Europe and America, Excel's is cp1252",
    r"(,? as in| with) --set max_tokens=N": " under “Max tokens”",
    r", as in --set temperature=": " under “Temperature”, such as ",
    r"`batchline retry` takes that too[^.]*": "Once the job has ended, its page can run such rows again",
}
_FLAG = re.compile(r"`[^`]*`|(?<![^\s(])--([a-z][a-z-]*[a-z])|^job option (\w+)(?=:)")
# Words by which a message speaks of a field without naming its flag.
_TOPICS = {
    "model": r"cannot (find the model|load)|neither a name on the model hub",
    "template": r"\bthe template\b",
    "labels": r"\bthe labels\b",
    "gold": r"the column '[^']*' of|holds the answers",
    "max_tokens": r"\bmax_tokens\b",
    "task": r"\bthe (task|option|question)\b|^phase ",
}


def reworded(message: str) -> str:
    """Name fields in place of flags. An option with no field keeps its own name, which the task takes."""
    for phrase, wording in _PHRASES.items():
        message = re.sub(phrase, wording, message)
    return _FLAG.sub(_field_or_option, message)


def _field_or_option(flag: re.Match[str]) -> str:
    name = (flag[1] or flag[2] or "").replace("-", "_")
    if name in FIELDS:
        return f"“{FIELDS[name]}”"
    return f"the option `{name}`" if name in JobOptions.model_fields else flag[0]


def fields_named(message: str) -> dict[str, str]:
    """Map the id of each field that a message speaks of to its name."""
    message = reworded(message)
    return {
        field: name
        for field, name in FIELDS.items()
        if f"“{name}”" in message or (field in _TOPICS and re.search(_TOPICS[field], message))
    }
