"""Turn a phase's prompts into shards, and judge how its rows have gone."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from hashlib import blake2b
from typing import Any

from sqlalchemy import select

from ....engine.requests import Refusal
from ....storage.errors import Unavailable
from ....storage.tables import phases
from ...protocol.dialects import native
from ...protocol.endings import is_cut_off, read_ending, write_ending
from ...protocol.json_codec import DECODER, digest
from ...protocol.parameters import stated
from ...protocol.rows import Row, parse_row
from ...queue.lifecycle import failures_by_cause, too_many_failed
from ...queue.repeats import prompt_hash
from ...queue.shards import Entry, Part, places_of
from ...results.merging import outcomes
from ...sources.reading import load_template
from ...sources.records import SKIPPED, Record, Warnings
from ..filing import PhasePlan, StoredShard, store_window
from ..phase import CannotPlan, DuePhase
from ..sharding import Shard, cut_windows
from ..validation import Checked
from .definition import needs_seeds

MOST_HASHES = 1_000_000  # of prompts, among which equal ones are looked for


class Queuer:
    """Own what one turn of a phase's planner needs to queue rows. Close it when the turn ends."""

    def __init__(self, phase: DuePhase) -> None:
        template = load_template(phase.options)
        assert template
        template.open_images_in(phase.image_folder)
        self.template = template
        self.needs_seeds = needs_seeds(phase.options)
        self._phase = phase
        self._seed = phase.seed if phase.options.seed is None else phase.options.seed
        namesakes = (phases.c.job_id == phase.job_id) & (phases.c.name == phase.row.name)
        replaced = select(phases.c.number, phases.c.options).where(
            namesakes, phases.c.state == "superseded", phases.c.succeeded > 0
        )
        self.replaces = phase.backend.database.rows(replaced)  # a retry has begun these again, as this phase

    def record(self, line: int, cells: dict[str, Any], key: object, about: object = None) -> Record:
        """Make a row from its cells. Its seed comes from `key`, and `about` is stored with it as its columns."""
        made = self.template.apply(Record(line, cells), Warnings(""))
        value = {name: item for name, item in made.value.items() if name != "columns"}
        if self.needs_seeds:
            value["seed"] = seed_of_row(self._seed, self._phase.row.name, key)
        return Record(line, value | {"columns": about} if about else value, made.problem)

    def queue(
        self, records: Iterable[Record], window: int, first_row: int, spreads: bool = False
    ) -> PhasePlan:
        """Store some rows in this window or, if the lot `spreads`, in as many as it needs from this one on."""
        phase = self._phase
        hashes = Counter[int | None]()
        stored: list[StoredShard] = []
        checked = self._checked(records, hashes)
        for shards in cut_windows(phase.job_id, checked, str, phase.options.priority > 0, first_row):
            shards = self._with_saved_answers(shards) if self.replaces else shards
            stored += store_window(phase.backend, phase.job_id, window, shards)
            window += spreads
        least = 1 if phase.options.sample else 2  # a sample's rows will come again, in the whole job
        repeats = [hash for hash, count in hashes.items() if hash is not None and count >= least]
        return PhasePlan(stored, repeats=repeats, is_last=False)

    def close(self) -> None:
        if "_saved" in vars(self):
            self._saved.close()

    def _checked(self, records: Iterable[Record], hashes: Counter[int | None]) -> Iterator[Checked]:
        options = self._phase.options
        for record in records:
            try:
                row: Row | Refusal = record.problem or parse_row(record.value, options)
            except Refusal as refusal:
                row = refusal
            if isinstance(row, Refusal):
                if options.strict and row.error["code"] != SKIPPED:
                    place = places_of(self._phase.backend.store, self._phase.job_id).of(record.line)
                    raise CannotPlan(f"{place}: {str(row).rstrip('.')}")
            elif len(hashes) < MOST_HASHES:
                hashes[prompt_hash(row.request, row.seeded)] += 1
            yield record, row

    def _with_saved_answers(self, shards: list[Shard]) -> list[Shard]:
        """Take out the rows that the phases which this one replaces have answered, into shards that have ended."""
        result = []
        for shard in shards:
            if shard.part:
                result.append(shard)
                continue
            unanswered, answered, part = [], [], Part(self._phase.job_id)
            for entry in shard.entries:
                found = self._saved.execute(
                    "SELECT ending FROM saved WHERE hash = ?", (_hash(entry),)
                ).fetchone()
                (answered if found else unanswered).append(entry)
                if found:
                    dialect, ending = read_ending(found[0])
                    part.add(entry, dialect, ending, truncated=is_cut_off(ending))
            result += [Shard(unanswered, shard.model)] if unanswered else []
            result += [Shard(answered, shard.model, part)] if answered else []
        return result

    @cached_property
    def _saved(self) -> sqlite3.Connection:
        """Index those answers by what was asked. They are in a temporary database, so millions take no memory."""
        saved = sqlite3.connect("")
        saved.execute("CREATE TABLE saved (hash BLOB PRIMARY KEY, ending BLOB)")
        try:
            for number, overlay in self.replaces:
                had_less_room = _limit(overlay) != _limit(self._phase.row.options)
                with closing(outcomes(self._phase.backend, self._phase.job_id, False, number)) as rows:
                    kept = (row for row in rows if not (had_less_room and is_cut_off(row.ending)))
                    pairs = ((_hash(row.given), write_ending(native.NAME, row.ending)) for row in kept)
                    saved.executemany("INSERT OR REPLACE INTO saved VALUES (?, ?)", pairs)
        except sqlite3.OperationalError as error:
            raise Unavailable(f"cannot keep earlier answers in the temporary folder: {error}") from error
        return saved


def seed_of_row(seed: int, phase: str, key: object) -> int:
    return int.from_bytes(digest([seed, phase, key])[:8]) >> 1


def _limit(overlay: dict[str, Any]) -> object:
    return stated(overlay.get("set", {})).get("max_tokens")


def _hash(entry: Entry) -> bytes:
    asked = DECODER.decode(entry.json.decode())
    asked.pop("columns", None)
    return blake2b(ascii(asked).encode(), digest_size=16).digest()


def judge(phase: DuePhase) -> None:
    """Raise CannotPlan if too many rows of a phase have failed. All its rows must have been queued."""
    with phase.backend.database.read() as connection:
        rows = connection.execute(select(phases).where(phases.c.id == phase.row.id)).one()
        if excess := too_many_failed(rows.failed, rows.total, phase.options.max_failed):
            cause = excess
        elif rows.failed and rows.failed == rows.total:
            cause = "no row succeeded"
        else:
            return
        commonest = failures_by_cause(connection, phase.job_id, rows.number)[0]
    raise CannotPlan(f"{cause}. The most common error: {commonest.example.rstrip('.')}")
