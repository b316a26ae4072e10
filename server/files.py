"""/v1/files: uploads, and the result files of batches."""

import itertools
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from starlette.datastructures import UploadFile

from ..engine.requests import Refusal
from ..jobs.api.batch_files import (
    ResultFile,
    delete_result_file,
    find_result_file,
    list_result_files,
    read_result_file,
    size_of,
)
from ..jobs.api.uploads import add_upload, delete_upload, find_upload, list_uploads, read_upload
from ..jobs.backend import Backend
from .bodies import Json, documented, page

MAX_KEEP_SECONDS = 10**9


class Upload(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file: Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
    purpose: Literal["batch", "user_data"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    seconds: int | None = Field(None, ge=1, le=MAX_KEEP_SECONDS, alias="expires_after[seconds]")


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1/files")

    def find(file_id: str) -> Any:
        if not file_id.endswith("0"):
            return find_result_file(backend, file_id)
        with backend.database.read() as connection:
            return find_upload(connection, file_id)

    def describe(file: Any) -> dict[str, Any]:
        if isinstance(file, ResultFile):
            own = {
                "filename": f"{file.job_id}_{file.kind}.jsonl",
                "purpose": "batch_output",
                "bytes": size_of(backend, file),
            }
        else:
            own = {"filename": file.name, "purpose": file.purpose, "bytes": file.bytes}
        times = {"created_at": int(file.created_at), "expires_at": file.expires_at and int(file.expires_at)}
        return {"id": file.id, "object": "file", **own, **times, "status": "processed"}

    @router.post("", openapi_extra=documented(Upload, "multipart/form-data"))
    async def upload(request: Request) -> Response:
        async with request.form(max_files=1, max_fields=8) as form:  # the file waits on disk
            given = Upload.model_validate(dict(form))
            if not isinstance(file := given.file, UploadFile):
                raise Refusal("file: should be a file, with a name, in a multipart form.", "file")
            name = (file.filename or "upload")[-255:]
            return Json(
                describe(
                    await run_in_threadpool(
                        add_upload, backend, file.file, name, given.purpose, given.seconds
                    )
                )
            )

    @router.get("")
    def list_files(
        purpose: str | None = None,
        after: Annotated[str | None, Query(pattern=r"^file-[0-9a-f]{29}$")] = None,
        order: Literal["asc", "desc"] = "desc",
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    ) -> Response:
        found = [file for file in list_uploads(backend) if purpose in (None, file.purpose)]
        found += list_result_files(backend) if purpose in (None, "batch_output") else []
        found = [
            file for file in found if not after or (file.id < after if order == "desc" else file.id > after)
        ]
        found.sort(key=lambda file: file.id, reverse=order == "desc")
        return page([describe(file) for file in found[:limit]], len(found) > limit)

    @router.get("/{file_id}")
    def retrieve(file_id: str) -> Response:
        return Json(describe(find(file_id)))

    @router.get("/{file_id}/content")
    def content(file_id: str) -> Response:
        file = find(file_id)
        blocks = (
            read_result_file(backend, file) if isinstance(file, ResultFile) else read_upload(backend, file.id)
        )
        first = next(blocks, b"")  # while an error can still be answered as one
        headers = {
            "Content-Disposition": f'attachment; filename="{file.id}.jsonl"',
            "X-Content-Type-Options": "nosniff",
        }
        return StreamingResponse(itertools.chain([first], blocks), 200, headers, "application/octet-stream")

    @router.delete("/{file_id}")
    def delete(file_id: str) -> Response:
        file = find(file_id)
        delete_result_file(backend, file) if isinstance(file, ResultFile) else delete_upload(backend, file.id)
        return Json({"id": file.id, "object": "file", "deleted": True})

    return router
