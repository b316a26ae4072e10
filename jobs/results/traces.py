"""A job's profile. Each worker stores what its ranks recorded, and a reader joins that into one Chrome trace."""

import json
from collections import defaultdict
from typing import Any

from ...storage.errors import Refused
from ..backend import Backend
from ..protocol.json_codec import encode
from ..queue.lifecycle import find_job
from ..queue.shards import prefix_of

MAX_EVENTS = 150_000  # from one worker, and in the joined trace


def save_trace(
    backend: Backend, job_id: str, worker_id: str, events: list[dict[str, Any]], tables: list[str]
) -> None:
    recorded = {"worker": worker_id, "events": events, "tables": tables}
    backend.store.put(f"{prefix_of(job_id)}traces/{worker_id}", encode(recorded))


def read_trace(backend: Backend, job_id: str) -> dict[str, Any]:
    with backend.database.read() as connection:
        profiled = find_job(connection, job_id).options.get("profile")
    if not (keys := backend.store.keys(f"{prefix_of(job_id)}traces/")):
        raise Refused(
            f"{job_id} has no trace" + (" yet." if profiled else ". Submit it with --profile trace.")
        )
    events, stages, tables = [], [], []
    for key in keys:
        if len(events) >= MAX_EVENTS:
            break
        recorded, ranks = json.loads(backend.store.get(key)), defaultdict(list)
        tables += recorded["tables"]
        for event in recorded["events"]:
            ranks[event["pid"]].append(event)
        spans = [event for event in recorded["events"] if event.get("cat") == "stage"]
        elapsed = (
            max(span["ts"] + span["dur"] for span in spans) - min(span["ts"] for span in spans)
            if spans
            else 0
        )
        for rank, own in sorted(ranks.items()):
            computing = [
                event["dur"] for event in own if event.get("cat") == "stage" and event["name"] == "compute"
            ]
            busy = round(sum(computing) / max(elapsed, 1), 4)
            stages.append(
                {
                    "worker": recorded["worker"],
                    "stage": rank,
                    "steps": len(computing),
                    "busy": busy,
                    "idle": round(1 - busy, 4),
                }
            )
            events.append(
                {
                    "ph": "M",
                    "name": "process_name",
                    "pid": len(stages),
                    "args": {"name": f"{recorded['worker']} rank {rank}"},
                }
            )
            events += [event | {"pid": len(stages)} for event in own]
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"stages": stages, "tables": tables}}
