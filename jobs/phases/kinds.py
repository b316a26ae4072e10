"""Say which phases a job has, and what plans each kind of phase."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from ...storage.errors import Refused
from ..protocol.lessons import Lesson
from ..protocol.options import JobOptions
from ..protocol.pipelines import INPUT
from . import cascade
from .filing import PhasePlan
from .learning import kinds as learning
from .phase import HELD, DuePhase, NewPhase, Planner, after_the_others


def _of_tables(module: str) -> Planner:
    """Make the planner of a module in `pipelines`. Those import pyarrow, which most jobs need not wait for."""

    def planner(phase: DuePhase) -> Iterator[PhasePlan]:
        from pyarrow import ArrowException

        try:
            yield from import_module(f".pipelines.{module}", __package__).plan(phase)
        except ArrowException as error:
            raise Refused(f"its table cannot be made: {str(error)[:500]}") from error

    return planner


def _learning(module: str, name: str) -> Callable[[DuePhase], Any]:
    """Stand in for a function of a module in `learning`. Those import NumPy, which most jobs need not wait for."""
    return lambda phase: getattr(import_module(f".learning.{module}", __package__), name)(phase)


PLANNERS: dict[str, Planner] = {
    cascade.SAMPLE: after_the_others(cascade.plan_sample),
    cascade.DECISION: after_the_others(cascade.plan_the_rest),
    learning.EXAMPLE_VECTORS: _learning("vectors", "plan_examples"),
    learning.ROW_VECTORS: _learning("vectors", "plan_rows"),
    learning.HEAD: after_the_others(_learning("fitting", "plan_head")),
    learning.HELD_OUT: after_the_others(_learning("prompting", "plan_held_out")),
    learning.PROMPTED: after_the_others(_learning("prompting", "plan_prompted")),
    learning.TEACHING: _learning("teaching", "plan_rounds"),
    learning.DRAFTS: after_the_others(_learning("teaching", "plan_drafts")),
    "ask": _of_tables("asking"),
    "sql": _of_tables("querying"),
    "chunk": _of_tables("chunking"),
    "reduce": _of_tables("reducing"),
}

# A turn of one of these may take from minutes to an hour.
SLOW = ("sql", "reduce", learning.HEAD, learning.PROMPTED, learning.TEACHING, learning.DRAFTS)


def lay_out(options: JobOptions, resolve: Callable[[str], str]) -> list[NewPhase]:
    """List a job's phases. `resolve` turns a model's name into what workers load."""
    if not options.phases:
        return _lay_out_one_pass(options, resolve)
    laid_out = [NewPhase(INPUT, interim=True, name=INPUT)]
    for phase in options.phases:
        model = {"model": resolve(name)} if (name := options.of_phase(phase).model) else {}
        laid_out.append(NewPhase(phase.kind, phase.options | model | {"phases": []}, True, phase.name))
    return laid_out


def _lay_out_one_pass(options: JobOptions, resolve: Callable[[str], str]) -> list[NewPhase]:
    """List the phases of a job that answers each row once. If it has something to learn first, its rows are held."""
    if not (options.cascade or options.embedder or options.taught):
        return [NewPhase("map")]
    large = {"model": resolve(options.model or "")}
    first = {"model": resolve(options.cascade)} if options.cascade else large  # which sees every row
    if options.cascade and first == large:
        raise Refused("--cascade names the job's own model. Name a smaller one.")
    checking = [NewPhase(cascade.SAMPLE, large, interim=True), NewPhase(cascade.DECISION, large)]
    if not options.embedder and options.cascade:
        return [NewPhase("map", first), *checking]
    taught = {
        name: one for name, one in options.stored().get("questions", {}).items() if name in options.taught
    }
    trying = NewPhase(learning.HELD_OUT, large | {"questions": taught}, interim=True)
    if not options.embedder:
        return [NewPhase(HELD), trying, NewPhase(learning.PROMPTED, large)]

    embedding = {"model": resolve(options.embedder), "lesson": Lesson(embeds=True).model_dump()}
    if options.revision and not options.labels_by_vectors:
        embedding["revision"] = "main"  # the job's revision is its own model's
    laid_out = [
        NewPhase(HELD),
        NewPhase(
            learning.EXAMPLE_VECTORS, embedding | {"template": None, "set": {}, "default": {}}, interim=True
        ),
    ]
    if options.labels_by_vectors:
        return [*laid_out, NewPhase(learning.HEAD, large)]
    laid_out.append(NewPhase(learning.ROW_VECTORS, embedding, interim=True))
    if options.cascade_learns:
        teaching = NewPhase(learning.TEACHING, large, interim=True)
        return [*laid_out, teaching, NewPhase(learning.DRAFTS, first), *checking]
    prompted = NewPhase(learning.PROMPTED, first)
    return [*laid_out, prompted, *checking] if options.cascade else [*laid_out, trying, prompted]
