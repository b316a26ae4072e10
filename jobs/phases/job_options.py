"""Turn the options that a user gives into those that a job stores: read the files, and make the blank row."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, PydanticUserError

from ...storage.errors import Refused
from ..labelling.task_files import read_task, with_files_read
from ..protocol.options import BLANK, INTERNAL, JobOptions
from ..protocol.parameters import overlay_parameters
from ..sources.reading import load_template
from .pipelines.definition import with_phases_read

_DEFAULTS = {name: field.default for name, field in JobOptions.model_fields.items()}


def read_options(given: dict[str, Any]) -> JobOptions:
    """Check a job's options, or raise Refused. `task` names a TOML file of them, and those beside it come first."""
    given = with_files_read(
        {
            name: value if name == "examples" else with_schemas(value)
            for name, value in given.items()
            if value is not None and name not in INTERNAL
        },
        Path(),
    )
    if task := given.pop("task", None):
        stated = {name: value for name, value in given.items() if value != _DEFAULTS.get(name)}
        given = overlaid(read_task(Path(task).expanduser()), stated)
    return checked_options(given)


def checked_options(given: dict[str, Any]) -> JobOptions:
    """Check options whose files have been read. This opens none."""
    return _checked(with_phases_read(given, _checked) if given.get("phases") else given)


def _checked(given: dict[str, Any]) -> JobOptions:
    if given.get("questions"):
        given.setdefault("system", "")
    options = JobOptions.checked(given)
    template = load_template(options)
    if template and BLANK in options.calibrations.values():
        return options.model_copy(update={"blank": template.blank_row()})
    return options


def with_schemas(value: Any, name: object = None) -> Any:
    """Put its JSON schema in place of each pydantic class within an option. As a response_format, it is wrapped."""
    if isinstance(value, dict):
        return {key: with_schemas(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [with_schemas(item) for item in value]
    if not (isinstance(value, type) and issubclass(value, BaseModel)):
        return value
    try:
        schema = value.model_json_schema()
    except PydanticUserError as error:
        raise Refused(f"the class {value.__name__} has no JSON schema: {error.message}") from None
    # A class ignores keys that it lacks, so its schema allows them, and a model would go on inventing them.
    for own in (schema, *schema.get("$defs", {}).values()):
        if "properties" in own:
            own.setdefault("additionalProperties", False)
    wrapped = {"type": "json_schema", "json_schema": {"name": value.__name__, "schema": schema}}
    return wrapped if name == "response_format" else schema


def overlaid(task: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    """Let each stated option take the place of the task's, and each stated parameter only that of its namesake."""
    merged = task | stated
    if "labels" in stated and "descriptions" not in stated:  # the task's describe its own labels
        described = task.get("descriptions", {})
        merged["descriptions"] = {label: described[label] for label in described if label in stated["labels"]}
    for name in ("set", "default"):
        if isinstance(task.get(name), dict) and isinstance(stated.get(name), dict):
            merged[name] = overlay_parameters(task[name], stated[name])
    return merged
