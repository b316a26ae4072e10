"""Keep the files that were uploaded through the HTTP API."""

import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import IO

from sqlalchemy import Connection, delete, exists, insert, select

from ...storage.errors import Refused, Unknown
from ...storage.tables import BATCH_IS_UNREAD, UPLOAD_IS_HELD, batches, uploads
from ..backend import Backend
from ..queue.reservations import discard, keeping_reserved, reserve, take_reservation
from ..queue.shards import prefix_of

BLOCK = 1 << 20
FROM_THE_PAGE = "page"  # as a purpose. The Files API does not list such uploads
KINDS = ("upload", "output", "errors")
FILE_ID = re.compile("file-[0-9a-f]{12}(?P<token>[0-9a-f]{16})(?P<kind>[012])")


@dataclass(frozen=True)
class Upload:
    """Hold a row of the uploads table. Its content is in the store for as long as the row exists."""

    id: str
    name: str
    purpose: str
    bytes: int
    created_at: float
    expires_at: float | None


def file_id(at: float, token: str, kind: str) -> str:
    """Make an id that sorts by time, so that a list can go on after a file that has since been deleted."""
    return f"file-{int(at * 1000):012x}{token}{KINDS.index(kind)}"


def is_upload_id(given: str) -> bool:
    return given.endswith(str(KINDS.index("upload")))


def _key(upload_id: str) -> str:
    return f"{prefix_of(upload_id)}content"


def no_such_file(given: str) -> Unknown:
    return Unknown(f"there is no file {given[:80]!r}.")


def find_upload(connection: Connection, upload_id: str, lock: bool = False) -> Upload:
    query = select(uploads).where(uploads.c.id == upload_id)
    if lock:
        query = query.with_for_update()
    if FILE_ID.fullmatch(upload_id) and (row := connection.execute(query).first()):
        return Upload(**row._asdict())
    raise no_such_file(upload_id)


def list_uploads(backend: Backend) -> list[Upload]:
    listed = select(uploads).where(uploads.c.purpose != FROM_THE_PAGE)
    return [Upload(**row._asdict()) for row in backend.database.rows(listed)]


def add_upload(
    backend: Backend, file: IO[bytes], name: str, purpose: str, keep_seconds: int | None
) -> Upload:
    database = backend.database
    now = database.clock()
    upload = Upload(
        id=file_id(now, secrets.token_hex(8), "upload"),
        name=name,
        purpose=purpose,
        bytes=file.seek(0, os.SEEK_END),
        created_at=now,
        expires_at=now + keep_seconds if keep_seconds else None,
    )
    with database.write() as connection:
        reserve(connection, database, upload.id)
    file.seek(0)
    with keeping_reserved(backend, upload.id):
        backend.store.put_file(_key(upload.id), file)
    with database.write() as connection:
        take_reservation(connection, upload.id)
        connection.execute(insert(uploads).values(asdict(upload)))
    return upload


def read_upload(backend: Backend, upload_id: str) -> Iterator[bytes]:
    with backend.store.reader(_key(upload_id)) as file:
        while block := file.read(BLOCK):
            yield block


def delete_upload(backend: Backend, upload_id: str) -> None:
    """Delete an upload, unless a batch is still reading it or a job holds it. A job has its own copy of the rows."""
    with backend.database.write() as connection:
        find_upload(connection, upload_id, lock=True)
        if connection.scalar(select(exists().where(batches.c.upload_id == upload_id, BATCH_IS_UNREAD))):
            raise Refused(f"a batch is still validating {upload_id}. Wait for it, or cancel it.")
        if connection.scalar(select(uploads.c.id).where(uploads.c.id == upload_id, UPLOAD_IS_HELD)):
            raise Refused(f"{upload_id} is kept for a job of the web page. Delete that job first.")
        connection.execute(delete(uploads).where(uploads.c.id == upload_id))
        reserve(connection, backend.database, upload_id)
    discard(backend, upload_id)
