"""Plan a phase that gives one answer for each group of rows.

In the first round, a group's cells are packed into as few prompts as the context allows. Where that takes several,
their answers are the items of the next round, until one prompt holds all of a group. A group with a failed prompt ends.
"""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from typing import Any

import pyarrow

from ....engine.requests.tasks import Generate
from ....storage.errors import Refused
from ...labelling.questions import choice_for
from ...outputs.formats.tables import as_text
from ...protocol.dialects.native import CHAT_MAX_TOKENS
from ...protocol.pipelines import Reduction
from ...results.merging import outcomes
from ...results.outcomes import Outcome
from ...results.pieces import LINE, PhaseTable, cells_of, records_of
from ...sources.records import Record
from ..filing import PhasePlan
from ..phase import DuePhase
from ..queries.running import QueryTable, run
from .answers import AnswerColumns
from .chunking import column_called
from .definition import stand_in_row
from .querying import copies_of
from .queueing import Queuer, judge
from .writing import TableWriter

WINDOWS_APART = 1_000_000  # from one round to the next
CHAT_TOKENS = 128  # that a chat template may add to a prompt
COUNTED_AT_ONCE = 256
_GROUP, _PLACE, _ITEM = "__batchline_group", "__batchline_place", "__batchline_item"


@dataclass(frozen=True)
class _Group:
    """Say which group some items are of."""

    number: int  # its first row's place in the source, by which groups are in order
    line: int  # that row's
    by: dict[str, Any]


def plan(phase: DuePhase) -> Iterator[PhasePlan]:
    source = PhaseTable.of(phase.backend, phase.job_id, phase.stated.source)
    rounds = (phase.row.note or {}).get("rounds", 0)
    if not source.is_whole or phase.row.succeeded + phase.row.failed < phase.row.total:
        return
    judge(phase)
    with closing(Queuer(phase)) as queuer:
        packer = _Packer(phase, queuer, least=2 if rounds else 1)
        items = _answers_of_round(phase, rounds - 1) if rounds else _cells(phase, source)
        groups = groupby(items, lambda pair: pair[0])
        records = chain.from_iterable(packer.records(group, (one for _, one in own)) for group, own in groups)
        step = queuer.queue(records, rounds * WINDOWS_APART, phase.row.total, spreads=True)
    if step.shards:
        yield replace(step, note={"rounds": rounds + 1})
        return
    with _selected(phase, source, f"QUALIFY {_PLACE} = {_GROUP}", with_items=False) as groups:
        columns = AnswerColumns(phase.row.name, phase.options, groups.schema.names, phase.job_options.wording)
        schema = columns.added_to(groups.schema.empty_table().drop_columns(_GROUP), []).schema
        schema = with_text_for(columns.untyped, schema)
        tables = _with_answers(groups, columns, _final_answers(phase, rounds))
        batches = chain.from_iterable(table.cast(schema).to_batches() for table in tables)
        pieces = TableWriter(phase.backend.store, phase.job_id).write_whole(
            schema, batches, phase.job_options
        )
    yield PhasePlan([], {"rounds": rounds, "pieces": len(pieces)}, pieces=pieces)


def with_text_for(column: str | None, schema: Any) -> Any:
    """Give the type of text to a column whose type only its model could tell."""
    return pyarrow.schema([one.with_type(pyarrow.string()) if one.name == column else one for one in schema])


def grouping_columns(reduction: Reduction, schema: Any) -> list[str]:
    return list(dict.fromkeys(column_called(name, schema) for name in reduction.by))


@contextmanager
def _selected(phase: DuePhase, source: PhaseTable, condition: str, with_items: bool) -> Iterator[Any]:
    """Read the source's rows group by group, each with its group's number and columns, and its line."""
    reduction = phase.stated.reduce
    assert reduction

    def quoted(name: str) -> str:
        return '"{}"'.format(name.replace('"', '""'))

    by = [quoted(name) for name in grouping_columns(reduction, source.schema)]
    item = [f"{quoted(column_called(reduction.column, source.schema))} AS {_ITEM}"] if with_items else []
    partition = f"PARTITION BY {', '.join(by)}" if by else ""
    columns = ", ".join([*by, LINE, *item, f"min({_PLACE}) OVER ({partition}) AS {_GROUP}"])
    numbered = f"SELECT *, row_number() OVER () AS {_PLACE} FROM source"
    sql = f"SELECT {columns} FROM ({numbered}) {condition} ORDER BY {_GROUP}, {_PLACE}"
    with copies_of({"source": source}) as files:
        tables = {"source": QueryTable(source.schema, files["source"])}
        with run(sql, tables, phase.backend.settings, phase.seed) as result:
            yield result


def _cells(phase: DuePhase, source: PhaseTable) -> Iterator[tuple[_Group, Any]]:
    group = None
    with _selected(phase, source, "", with_items=True) as result:
        for rows in map(pyarrow.table, result):
            own = (rows[_GROUP].to_pylist(), rows[LINE].to_pylist(), cells_of(rows[_ITEM]))
            for number, line, item, by in zip(*own, records_of(rows, rows.column_names[:-3]), strict=True):
                if not group or group.number != number:
                    group = _Group(number, line, by)
                yield group, item


def _round(phase: DuePhase, number: int, failed: bool) -> Iterator[tuple[dict[str, Any], Outcome]]:
    """Yield the outcomes of a round, each after what was stored about it."""
    windows = range(number * WINDOWS_APART, (number + 1) * WINDOWS_APART)
    for row in outcomes(phase.backend, phase.job_id, failed, phase.row.number, windows):
        yield row.input_row()["columns"], row


def _answers_of_round(phase: DuePhase, number: int) -> Iterator[tuple[_Group, Any]]:
    lost = {about["group"] for about, _ in _round(phase, number, failed=True)}
    for about, row in _round(phase, number, failed=False):
        if not about["is_whole"] and about["group"] not in lost:
            choice = choice_for(row.ending, "")
            yield _Group(about["group"], row.line, about["by"]), choice and choice["text"]


def _final_answers(phase: DuePhase, rounds: int) -> Iterator[tuple[int, Outcome]]:
    """Yield the answer of each group that has one, with the group's number, in the order of those."""

    def of_round(number: int) -> Iterator[tuple[int, Outcome]]:
        return ((about["group"], row) for about, row in _round(phase, number, False) if about["is_whole"])

    return heapq.merge(*map(of_round, range(rounds)), key=lambda pair: pair[0])


def _with_answers(
    groups: Any, columns: AnswerColumns, answers: Iterator[tuple[int, Outcome]]
) -> Iterator[Any]:
    waiting = next(answers, None)
    for batch in groups:
        own = []
        for place, number in enumerate(batch[_GROUP].to_pylist()):
            if waiting and waiting[0] == number:
                own.append((place, waiting[1]))
                waiting = next(answers, None)
        yield columns.added_to(pyarrow.table(batch).drop_columns(_GROUP), own)


class _Packer:
    """Pack a group's items into prompts that fit. Each has `least` items or more, so that the rounds end."""

    def __init__(self, phase: DuePhase, queuer: Queuer, least: int) -> None:
        self._queuer = queuer
        self._least = least
        self._ruler = phase.ruler
        self._room = (phase.stated.reduce and phase.stated.reduce.tokens) or self._room_in_context(phase)

    def records(self, group: _Group, items: Iterable[Any]) -> Iterator[Record]:
        packs = chain.from_iterable(self._fitting(group, pack) for pack in self._packs(group, items))
        first = list(islice(packs, 2))
        about = {"group": group.number, "by": group.by, "is_whole": len(first) == 1}
        for pack in chain(first, packs):
            cells = group.by | {"items": pack}
            yield self._queuer.record(group.line, cells, cells, about)

    def _room_in_context(self, phase: DuePhase) -> int:
        if not (context := self._ruler.context):
            raise Refused("its model's context is not known. State reduce.tokens, the most for one prompt.")
        task = stand_in_row(phase.options).request.task
        stated = task.max_tokens if isinstance(task, Generate) and not task.fit_context else None
        answer = stated or min(CHAT_MAX_TOKENS, context // 4)
        return context - answer - min(CHAT_TOKENS, context // 4)

    def _packs(self, group: _Group, items: Iterable[Any]) -> Iterator[list[Any]]:
        """Yield at least one list of items, by a guess at their prompts' lengths. Empty cells are left out."""
        filled = (item for item in items if item is not None)
        pack: list[Any] = []
        size = fixed = each = 0  # tokens: of the prompt so far, of one with no item, and beside each item
        while some := list(islice(filled, COUNTED_AT_ONCE)):
            if not pack:
                one, two = (self._length(group, some[:1] * count) for count in (1, 2))
                each = two - one - self._ruler.count([as_text(some[0]) or ""])[0]
                size = fixed = 2 * one - two
            for item, length in zip(
                some, self._ruler.count([as_text(one) or "" for one in some]), strict=True
            ):
                if len(pack) >= self._least and size + each + length > self._room:
                    yield pack
                    pack, size = [], fixed
                pack.append(item)
                size += each + length
        yield pack

    def _fitting(self, group: _Group, pack: list[Any]) -> Iterator[list[Any]]:
        """Halve a list until its prompts really fit, since a template may do anything with an item."""
        if len(pack) <= self._least or self._length(group, pack) <= self._room:
            yield pack
            return
        half = (len(pack) + 1) // 2
        yield from self._fitting(group, pack[:half])
        yield from self._fitting(group, pack[half:])

    def _length(self, group: _Group, items: list[Any]) -> int:
        value = self._queuer.record(group.line, group.by | {"items": items}, None).value
        texts = [message["content"] for message in value.get("messages", ())] or [value.get("prompt", "")]
        return sum(self._ruler.count([as_text(text) or "" for text in texts]))
