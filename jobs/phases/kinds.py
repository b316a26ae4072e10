"""Say which phases a job has, and what plans each kind of phase."""

from collections.abc import Callable, Iterator
from importlib import import_module

from ...storage.errors import Refused
from ..protocol.options import JobOptions
from ..protocol.pipelines import INPUT
from . import cascade
from .filing import PhasePlan
from .phase import DuePhase, NewPhase, Planner, after_the_others


def _of_tables(module: str) -> Planner:
    """Make the planner of a module in `pipelines`. Those import pyarrow, which most jobs need not wait for."""

    def planner(phase: DuePhase) -> Iterator[PhasePlan]:
        from pyarrow import ArrowException

        try:
            yield from import_module(f".pipelines.{module}", __package__).plan(phase)
        except ArrowException as error:
            raise Refused(f"its table cannot be made: {str(error)[:500]}") from error

    return planner


PLANNERS: dict[str, Planner] = {
    cascade.SAMPLE: after_the_others(cascade.plan_sample),
    cascade.DECISION: after_the_others(cascade.plan_the_rest),
    "ask": _of_tables("asking"),
    "sql": _of_tables("querying"),
    "chunk": _of_tables("chunking"),
    "reduce": _of_tables("reducing"),
}

QUERYING = ("sql", "reduce")  # a turn of one of these may take an hour


def lay_out(options: JobOptions, resolve: Callable[[str], str]) -> list[NewPhase]:
    """List a job's phases. `resolve` turns a model's name into what workers load."""
    if not options.phases:
        return cascade.lay_out(options, resolve) if options.cascade else [NewPhase("map")]
    laid_out = [NewPhase(INPUT, interim=True, name=INPUT)]
    for phase in options.phases:
        model = {"model": resolve(name)} if (name := options.of_phase(phase).model) else {}
        laid_out.append(NewPhase(phase.kind, phase.options | model | {"phases": []}, True, phase.name))
    return laid_out
