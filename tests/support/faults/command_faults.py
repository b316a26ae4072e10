"""Faults in a command, a worker or a server."""

import os
import signal
from pathlib import Path

from patching import FAULTS, before, die, replace

KEYS = {
    "patience",  # seconds for which jobs with a loaded model may go ahead of an older one
    "sweep_seconds",  # between a worker's looks at the queue, when it has a broker
    "before_commit",  # a file that, once it exists, names the signal that the next commit gets
    "before_filing",  # die once a job's shards are stored, before the database has the job
}


def install():
    if "patience" in FAULTS:
        from batchline.workers import policy

        replace(policy, "PATIENCE_SECONDS", FAULTS["patience"])
    if "sweep_seconds" in FAULTS:
        from batchline.workers import service

        replace(service, "SWEEP_SECONDS", FAULTS["sweep_seconds"])
    if "before_commit" in FAULTS:
        from batchline.jobs.queue.work import Queue

        before(Queue, "commit")(lambda *_: _spring(Path(FAULTS["before_commit"])))
    if "before_filing" in FAULTS:
        from batchline.jobs.inputs import submission

        before(submission, "_file")(lambda *_: die())


def _spring(trap):
    if trap.exists():
        number = signal.Signals[trap.read_text()]
        trap.unlink()
        os.kill(os.getpid(), number)
