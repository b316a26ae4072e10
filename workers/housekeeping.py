"""Chores that every worker does. All of them are safe to do in many workers at once."""

from ..jobs import roster
from ..jobs.backend import Backend


def keep_house(backend: Backend, worker_id: str) -> None:
    roster.bury(backend)
