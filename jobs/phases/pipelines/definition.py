"""Turn the phases of a task file into those that a job stores, each with all of its own options."""

import re
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from ....engine.requests import Refusal
from ....storage.errors import Refused
from ...labelling.task_files import refuse_unknown
from ...protocol.options import BLANK, JobOptions
from ...protocol.parameters import overlay_parameters, stated
from ...protocol.pipelines import INPUT, MAX_PHASES, Phase
from ...protocol.rows import Row, parse_row
from ...sources.reading import load_template
from ..validation import refuse_alike_samples

# At the top of a task, these are for each phase that does not state its own.
_INHERITED = ("model", "revision", "system", "raw", "set", "default", "generation_config")
_INHERITED += ("skip_empty", "calibrate")
_ONLY_IN_A_PHASE = ("template", "labels", "descriptions", "questions", "query")
_SHORT_FORMS = {"schema": "guided_json", "max_tokens": "max_tokens"}  # each with its parameter
_ASKING = (*_INHERITED, *_ONLY_IN_A_PHASE, *_SHORT_FORMS, "seed", "reuse", "strict", "max_failed")
_KEYS = {
    "sql": ("name", "sql"),
    "chunk": ("name", "from", "chunk", "model", "revision"),
    "reduce": ("name", "from", "reduce", *_ASKING),
    "template": ("name", "from", *_ASKING),
}
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,62}")
_NO_CASCADE = (
    "a job of phases cannot have a cascade. Ask the small model, and pick its unsure rows with a query."
)
_LEARNING = ("examples", "gold", "embedder")
_NO_EXAMPLES = (
    "a job of phases cannot have examples. Label the table first, and give this job job:NAME as its input."
)

Checker = Callable[[dict[str, Any]], JobOptions]


def with_phases_read(given: dict[str, Any], checked: Checker) -> dict[str, Any]:
    """Return a job's options with its phases checked, and with what they inherit moved into them."""
    if misplaced := [name for name in _ONLY_IN_A_PHASE if given.get(name)]:
        raise Refused(f"in a job of phases, {misplaced[0]} belongs under the [[phase]] that it is for.")
    if given.get("cascade"):
        raise Refused(_NO_CASCADE)
    if any(given.get(name) for name in _LEARNING):
        raise Refused(_NO_EXAMPLES)
    if len(given["phases"]) > MAX_PHASES:
        raise Refused(f"the job is over the limit of {MAX_PHASES} phases.")
    inherited = {name: given[name] for name in _INHERITED if name in given}
    phases: list[Phase] = []
    for place, stated_phase in enumerate(given["phases"], 1):
        name = _name(stated_phase, place, phases)
        try:
            phases.append(_read_phase(stated_phase, phases, inherited, checked))
        except (Refused, Refusal) as error:
            raise Refused(f"phase {name}: {error}") from None
    _refuse_mixed_revisions(phases)
    return {name: value for name, value in given.items() if name not in inherited} | {"phases": phases}


def stand_in_row(options: JobOptions) -> Row:
    """Make a row that asks what all of a phase's rows do, whatever their texts."""
    return parse_row({"text_1": "a", "text_2": "b"} if options.query else {"prompt": "a"}, options)


def needs_seeds(options: JobOptions) -> bool:
    """Say whether a phase samples, and has no one seed for all its rows."""
    row = stand_in_row(options)
    return row.request.sampling.is_random and not row.seeded


def _name(given: dict[str, Any], place: int, earlier: list[Phase]) -> str:
    name = given.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        advice = 'Give it one of letters, digits and underscores, as in name = "judge".'
        raise Refused(f"phase {place} has no name that a query could use. {advice}")
    if name.lower() in (INPUT, *(phase.name.lower() for phase in earlier)):
        raise Refused(f"phase {place} is called {name}, as an earlier table is. Rename it.")
    return name


def _read_phase(
    given: dict[str, Any], earlier: list[Phase], inherited: dict[str, Any], checked: Checker
) -> Phase:
    kind = _kind(given)
    own = {name: value for name, value in given.items() if name in _ASKING}
    options = {} if kind == "sql" else _inheriting(own, inherited)
    if kind != "sql" and not options.get("model") and "model" not in options.get("set", {}):
        raise Refused('it has no model. State model = "…" in it or at the top of the task, or pass --model.')
    if kind == "chunk":
        options = {name: value for name, value in options.items() if name in _KEYS[kind]}
    whole = checked(options)
    if kind in ("reduce", "template"):
        row = stand_in_row(whole)
        _check_asking(row, whole, kind == "reduce")
        whole = whole.model_copy(update={"model": row.model})
    # Those that turn one of the job's own off must be stored too.
    kept = whole.stored() | {name: getattr(whole, name) for name in ("reuse", "strict") if name in own}
    parts = {name: given[name] for name in ("sql", "chunk", "reduce") if name in given}
    if isinstance(reduction := parts.get("reduce"), dict) and isinstance(reduction.get("by"), str):
        parts["reduce"] = reduction | {"by": [reduction["by"]]}
    try:
        phase = Phase(name=given["name"], source=_source(given, earlier), options=kept, **parts)
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    if phase.chunk and phase.chunk.overlap > phase.chunk.tokens // 2:
        raise Refused("chunk.overlap can be at most half of chunk.tokens.")
    return phase


def _kind(given: dict[str, Any]) -> str:
    """Find the key that says what a phase does, and refuse the keys that do not go with it."""
    if "cascade" in given or "agreement" in given:
        raise Refused(_NO_CASCADE)
    questions = given.get("questions", {}).values()
    if any(name in own for own in (given, *questions) for name in _LEARNING):
        raise Refused(_NO_EXAMPLES)
    known = {key for keys in _KEYS.values() for key in keys}
    if whole_jobs := sorted(given.keys() & JobOptions.model_fields.keys() - known):
        raise Refused(f"{whole_jobs[0]} is for the whole job. Move it to the top of the task.")
    refuse_unknown(given, sorted(known), "it")
    kind = next((kind for kind in _KEYS if kind in given), None)
    if not kind or (kind == "reduce" and "template" not in given):
        raise Refused("it needs a template, sql, chunk, or reduce with a template.")
    if others := sorted(given.keys() - set(_KEYS[kind])):
        raise Refused(f"{others[0]} does not go with {kind}. Remove it, or give it a phase of its own.")
    return kind


def _source(given: dict[str, Any], earlier: list[Phase]) -> str:
    names = [INPUT, *(phase.name for phase in earlier)]
    wanted = str(given.get("from", names[-1]))
    if source := next((name for name in names if name.lower() == wanted.lower()), None):
        return source
    raise Refused(f"from names {wanted[:60]!r}, and the tables before it are {', '.join(names)}.")


def _inheriting(own: dict[str, Any], inherited: dict[str, Any]) -> dict[str, Any]:
    """Fill in what a phase leaves out, where it suits the phase."""
    unsuited = {
        "revision": own.get("model") not in (None, inherited.get("model")),
        "system": own.get("raw") or "query" in own,
        "raw": "system" in own or "questions" in own,
        "calibrate": "labels" not in own and "questions" not in own,
    }
    options = {name: value for name, value in inherited.items() if not unsuited.get(name)} | own
    short = {parameter: options.pop(key) for key, parameter in _SHORT_FORMS.items() if key in options}
    for name, last in (("set", short), ("default", {})):
        layers = [inherited.get(name, {}), own.get(name, {})]
        if not all(isinstance(layer, dict) for layer in layers):
            raise Refused(f"{name} should hold parameters, as in {name} = {{ temperature = 0.8 }}.")
        options[name] = overlay_parameters(overlay_parameters(*layers), last)
    return options


def _check_asking(row: Row, options: JobOptions, reduces: bool) -> None:
    refuse_alike_samples(row, options)
    if reduces and set(options.calibrations.values()) - {BLANK}:
        raise Refused("a group has no gold label, so a reduce cannot be calibrated by a column.")
    if not reduces:
        return
    if options.questions or options.query or stated(options.default | options.set).get("n", 1) != 1:
        raise Refused(
            "reduce gives one answer for each group, so it goes with neither n, questions nor query."
        )
    if (template := load_template(options)) and not template.uses("items"):
        raise Refused("the template of a reduce must use {{ items }}, which is a list of the group's cells.")


def _refuse_mixed_revisions(phases: list[Phase]) -> None:
    revisions: dict[Any, Any] = {}
    for phase in phases:
        model, revision = phase.options.get("model"), phase.options.get("revision")
        if phase.asks_a_model and revisions.setdefault(model, revision) != revision:
            raise Refused(f"phase {phase.name}: a job can run only one revision of {model}.")
