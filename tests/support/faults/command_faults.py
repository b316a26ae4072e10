"""Faults in a command, a worker or a server."""

import os
import signal
import time
import traceback
from importlib import import_module
from itertools import islice
from pathlib import Path

from patching import FAULTS, before, die, replace

KEYS = {
    "patience",  # seconds for which jobs with a loaded model may go ahead of an older one
    "never_polls",  # an idle worker looks at the queue only when it is woken
    "bfloat16",  # whether the processor seems to multiply it
    "cores",  # that the machine seems to have
    "free_memory",  # that it seems to have for replicas, in bytes
    "deaf",  # a worker gets no news from the database
    "break",  # names in BREAKABLE, of functions that are to raise
    "break_while",  # a file without which "break" does nothing
    "while_writing",  # die in the middle of writing a job's results
    "results_damaged",  # a job's results cannot be read when they are to be written
    "meet_before_filing",  # a folder in which two submissions wait for each other, before either makes its job
    "before_commit",  # a file that, once it exists, names the signal that the next commit gets
    "before_filing",  # die once a job's shards are stored, before the database has the job
    "dies_at",  # a folder whose files name moments in a job of phases, and say at which of each to die, from 1
}
BREAKABLE = {  # by the module that calls them
    "deliver_due": "batchline.jobs.outputs.delivery",
    "fire_due": "batchline.jobs.schedules.ticks",
    "sweep_unfiled": "batchline.jobs.chores",
    "validate_rows": "batchline.jobs.phases.submission",
    "sweep_expired": "batchline.jobs.chores",
    "claim_unread": "batchline.server.batch_readers",
    "answers": "batchline.jobs.api.direct",
    "next_action": "batchline.workers.policy",
}


def install():
    if "patience" in FAULTS:
        from batchline.workers import policy

        replace(policy, "PATIENCE_SECONDS", FAULTS["patience"])
    if "never_polls" in FAULTS:
        from batchline.workers import service

        replace(service, "LOOK_SECONDS", 3600)
        replace(service, "POLL_SECONDS", 3600)
    if "bfloat16" in FAULTS:
        replace(
            import_module("batchline.models.hardware.processor"),
            "multiplies_bfloat16",
            lambda: FAULTS["bfloat16"],
        )
    if "cores" in FAULTS:
        from batchline.models.hardware import processor

        replace(processor, "nodes", lambda: [processor.Node(frozenset(), FAULTS["cores"])])
        replace(processor, "usable_cores", lambda: FAULTS["cores"])
    if "free_memory" in FAULTS:
        replace(
            import_module("batchline.workers.group.replicas"), "free_memory", lambda: FAULTS["free_memory"]
        )
    if "deaf" in FAULTS:
        from batchline.storage.database import Database

        replace(Database, "listen", lambda *_: None)
    for name in FAULTS.get("break", ()):
        before(import_module(BREAKABLE[name]), name)(lambda *_, name=name: _raise_while_broken(name))
    if "while_writing" in FAULTS:
        from batchline.jobs.outputs import export

        outcomes = export.final_outcomes
        replace(export, "final_outcomes", lambda *given, **named: _die_after(200, outcomes(*given, **named)))
    if "results_damaged" in FAULTS:
        before(import_module("batchline.jobs.outputs.export"), "final_outcomes")(_raise_damaged)
    if "meet_before_filing" in FAULTS:
        from batchline.jobs.phases import submission

        before(submission, "store_window")(lambda *_: _meet(Path(FAULTS["meet_before_filing"])))
    if "before_commit" in FAULTS:
        from batchline.jobs.queue.work import Queue

        before(Queue, "commit")(lambda *_: _spring(Path(FAULTS["before_commit"])))
    if "before_filing" in FAULTS:
        from batchline.jobs.phases import submission

        before(submission, "_file")(lambda *_: die())
    if "dies_at" in FAULTS:
        _die_in_phases(Path(FAULTS["dies_at"]))


def _die_in_phases(folder):
    from batchline.jobs.phases import planning
    from batchline.jobs.phases.pipelines.writing import TableWriter
    from batchline.jobs.queue.work import Queue

    def reach(moment):
        if (trap := folder / moment).exists():
            if (left := int(trap.read_text()) - 1) == 0:
                trap.unlink()
                die()
            trap.write_text(str(left))

    @before(planning, "file_plan")
    def in_the_transaction(_, phase, plan):
        reach(f"{'queueing' if plan.shards else 'tabulating'} {phase.name}")

    @before(TableWriter, "write")
    def while_reading_a_query(*_):
        if any(frame.name == "plan" and "querying" in frame.filename for frame in traceback.extract_stack()):
            reach("querying")

    before(Queue, "commit")(lambda _, shard, *__: reach(f"computing {shard.phase}"))


def _spring(trap):
    if trap.exists():
        number = signal.Signals[trap.read_text()]
        trap.unlink()
        os.kill(os.getpid(), number)


def _raise_while_broken(name):
    if Path(FAULTS["break_while"]).exists():
        raise RuntimeError(f"{name} is broken")


def _raise_damaged(*_, **__):
    raise import_module("batchline.storage.errors").Damaged("a part is damaged")


def _die_after(count, rows):
    yield from islice(rows, count)
    die()


def _meet(folder):
    (folder / str(os.getpid())).touch()
    while len(list(folder.iterdir())) < 2:
        time.sleep(0.01)
