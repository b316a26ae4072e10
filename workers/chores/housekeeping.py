"""Chores that every worker does. All of them are safe to do in many workers at once."""

from ...jobs.backend import Backend
from ...jobs.queue import roster
from ...jobs.results.delivery import deliver_due
from ...jobs.schedules.ticks import fire_due
from ...jobs.sweeping import sweep_expired, sweep_unfiled

ABANDONED_SECONDS = 3600


def keep_house(backend: Backend, worker_id: str) -> None:
    roster.remove_dead(backend)
    deliver_due(backend, worker_id)
    fire_due(backend, worker_id, backend.database.clock())
    sweep_expired(backend)
    sweep_unfiled(backend, ABANDONED_SECONDS)
