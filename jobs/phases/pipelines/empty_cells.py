"""Warn of the empty cells that a job's prompts will show, as its input is stored and while someone can see that."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow
import pyarrow.compute

from ...protocol.options import JobOptions
from ...protocol.pipelines import INPUT
from ...results.pieces import LINE
from ...sources.reading import load_template
from ...sources.records import Warnings
from ...sources.templates import runs_though_empty

_compute: Any = pyarrow.compute  # whose functions are made as it is imported


def warning_of_empty(
    batches: Iterable[Any], columns: list[str], options: JobOptions, warnings: Warnings
) -> Iterator[Any]:
    """Yield the input's batches as they are."""
    shown = _shown(columns, options)
    for batch in batches:
        for name in shown:
            message = runs_though_empty(name)
            for line in batch[LINE].filter(_are_empty(batch[name])).to_pylist():
                warnings.add(line, message)
        yield batch


def _shown(columns: list[str], options: JobOptions) -> list[str]:
    """List the columns that a template uses before any query, `reduce` or skipping could have left rows out."""
    whole, shown = {INPUT}, []
    for phase in options.phases:
        own = options.of_phase(phase)
        if phase.kind in ("ask", "chunk") and phase.source in whole and not own.skip_empty:
            whole.add(phase.name)
            if template := load_template(own):
                shown += [name for name in columns if name != LINE and template.uses(name)]
    return list(dict.fromkeys(shown))


def _are_empty(cells: Any) -> Any:
    if cells.type in (pyarrow.string(), pyarrow.large_string()):
        return _compute.match_substring_regex(cells, r"^\s*$").fill_null(True)
    return cells.is_null()
