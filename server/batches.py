"""/v1/batches: jobs, as OpenAI's batch objects."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from ..jobs.api.batch_files import files_of
from ..jobs.api.batches import Batch, add_batch, cancel_batch, get_batch, list_batches
from ..jobs.backend import Backend
from ..jobs.protocol.options import JobOptions
from ..storage.tables import ACTIVE
from .bodies import Body, Json, documented, page, read_json
from .chores import Chores
from .files import MAX_KEEP_SECONDS

VALIDATION_SECONDS = 2  # for which `create` waits, so that a small batch is a job by the time it is answered

Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class Expiry(Body):
    """For how long a batch's result files are kept."""

    anchor: Literal["created_at"]
    seconds: int = Field(ge=1, le=MAX_KEEP_SECONDS)


class NewBatch(Body):
    """A request to run an uploaded file. Each of its rows names its own endpoint."""

    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings"]
    completion_window: str = Field("24h", max_length=16)
    metadata: Annotated[Metadata, Field(max_length=16)] | None = None
    output_expires_after: Expiry | None = None


def describe(batch: Batch) -> dict[str, Any]:
    def count(name: str) -> int:
        return batch[name] or 0

    def time(name: str, applies: bool = True) -> int | None:
        return int(batch[name]) if applies and batch[name] else None

    status = "in_progress" if batch["status"] in ACTIVE else batch["status"]
    # For OpenAI, a batch has completed once every row has its answer, even if all are errors.
    if status == "finished" or (status == "failed" and 0 < count("total") == count("failed")):
        status = "completed"
    files = {kind: file.id for kind, file in files_of(batch, deleted_too=True).items()}
    problem = {
        "code": "job_failed" if count("total") else "invalid_file",
        "message": batch["error"],
        "param": None,
        "line": None,
    }
    return {
        "id": batch["id"],
        "object": "batch",
        "input_file_id": batch["upload_id"],
        **batch["request"],
        "status": status,
        "errors": {"object": "list", "data": [problem]} if status == "failed" else None,
        "output_file_id": files.get("output"),
        "error_file_id": files.get("errors"),
        "created_at": time("created_at"),
        "in_progress_at": time("filed_at"),
        "finalizing_at": time("ended_at", status == "completed"),
        "completed_at": time("ended_at", status == "completed"),
        "failed_at": time("ended_at", status == "failed"),
        "cancelling_at": time("ended_at", status == "cancelled"),
        "cancelled_at": time("ended_at", status == "cancelled"),
        "expires_at": None,
        "expired_at": None,
        "request_counts": {
            "total": count("total"),
            "completed": count("succeeded"),
            "failed": count("failed"),
        },
        "usage": {
            "input_tokens": count("prompt_tokens"),
            "input_tokens_details": {"cached_tokens": count("cached_tokens")},
            "output_tokens": count("completion_tokens"),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": count("prompt_tokens") + count("completion_tokens"),
        },
    }


def routes(backend: Backend, options: JobOptions, chores: Chores) -> APIRouter:
    router = APIRouter(prefix="/v1/batches")

    @router.post("", openapi_extra=documented(NewBatch))
    async def create(request: Request) -> Response:
        given = NewBatch.model_validate(await read_json(request))
        echoed = given.model_dump(include={"endpoint", "completion_window", "metadata"})
        keep = given.output_expires_after.seconds if given.output_expires_after else None
        batch_id = await run_in_threadpool(add_batch, backend, given.input_file_id, echoed, options, keep)
        await chores.validate(batch_id, VALIDATION_SECONDS)
        return await run_in_threadpool(retrieve, batch_id)

    @router.get("")
    def list_(after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20) -> Response:
        found = list_batches(backend, after, limit + 1)
        return page([describe(batch) for batch in found[:limit]], len(found) > limit)

    @router.get("/{batch_id}")
    def retrieve(batch_id: str) -> Response:
        return Json(describe(get_batch(backend, batch_id)))

    @router.post("/{batch_id}/cancel")
    def cancel(batch_id: str) -> Response:
        cancel_batch(backend, batch_id)
        return retrieve(batch_id)

    return router
