"""/healthz, and /metrics in Prometheus's text format."""

from collections.abc import Mapping

from fastapi import APIRouter, Response

from ..jobs.backend import Backend
from ..jobs.queue.metrics import measure
from ..storage.errors import BatchlineError
from .bodies import Json
from .waiting import Waiting

ROLES = ("leader", "member", "spare", "waiting", "refused")


def _family(name: str, meaning: str, label: str, values: Mapping[str, float]) -> str:
    """No label needs escaping: a queue's name is letters, digits and a few marks."""
    name, kind = f"batchline_{name}", "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}"]
    lines += [
        f'{name}{{{label}="{key}"}} {value}' if label else f"{name} {value}" for key, value in values.items()
    ]
    return "\n".join(lines) + "\n"


def routes(backend: Backend, waiting: Waiting) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz")
    def health() -> Response:
        try:
            backend.database.clock()
        except BatchlineError:  # anyone may ask, so the cause, which names the database, is left out
            return Json({"status": "the database cannot be used"}, 503)
        return Json({"status": "ok"})

    @router.get("/metrics")
    def metrics() -> Response:
        found = measure(backend)
        queues, totals = found.queues.items(), found.totals
        families = [
            ("queue_jobs", "Jobs that have not ended.", "queue", {name: one.jobs for name, one in queues}),
            (
                "queue_rows",
                "Their rows without a saved result.",
                "queue",
                {name: one.rows for name, one in queues},
            ),
            (
                "oldest_waiting_seconds",
                "The age of the oldest job that no worker has taken.",
                "queue",
                {name: one.oldest_seconds for name, one in queues},
            ),
            (
                "rows_total",
                "Rows with a saved result.",
                "outcome",
                {name: totals[name] for name in ("succeeded", "failed")},
            ),
            (
                "tokens_total",
                "Their tokens. Cached ones are part of the prompts'.",
                "kind",
                {kind: totals[f"{kind}_tokens"] for kind in ("prompt", "cached", "completion")},
            ),
            ("retries_total", "Shards run again after a failure.", "", {"": totals["retries"]}),
            ("workers", "Workers that are alive.", "role", {role: found.workers[role] for role in ROLES}),
            ("pending_requests", "Direct requests that wait on this server.", "", {"": waiting.pending}),
        ]
        return Response(
            "".join(_family(*family) for family in families), media_type="text/plain; version=0.0.4"
        )

    return router
