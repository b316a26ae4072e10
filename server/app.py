"""Make the application, and run it."""

import asyncio
import logging
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI

from ..jobs.backend import Backend
from ..jobs.chores import Chores
from ..jobs.leases import new_owner_id
from ..jobs.protocol.options import JobOptions
from ..storage.errors import BatchlineError, Refused
from . import batches, completions, files, megatron, monitoring
from .batch_readers import BatchReaders
from .bodies import EXPLAINED, explain
from .guard import Guard, is_loopback
from .options import ServerOptions
from .page.routes import add_page
from .waiting import Waiting

DRAIN_SECONDS = 5

log = logging.getLogger("batchline")


def make_app(backend: Backend, options: ServerOptions) -> FastAPI:
    readers = BatchReaders(backend)
    waiting = Waiting(backend, options)
    supervisors = [readers.supervisor, waiting.supervisor]

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        readers.start(stop)
        supervisors.extend(Chores(backend, "server", new_owner_id(), stop).supervisors)
        watching = asyncio.create_task(waiting.watch())
        yield
        stop.set()
        watching.cancel()
        with suppress(BatchlineError):
            await waiting.delete_finished()

    # The pages that show a schema load their scripts from elsewhere, so only the schema itself is served.
    app = FastAPI(
        title="batchline", version=version("batchline"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.include_router(files.routes(backend))
    app.include_router(batches.routes(backend, JobOptions(queue=options.queue), readers, options.notify))
    app.include_router(completions.routes(backend, waiting, options.queue))
    app.include_router(megatron.routes(waiting))
    app.include_router(monitoring.routes(backend, waiting, supervisors))
    add_page(app, backend, options)
    for kind in EXPLAINED:
        app.add_exception_handler(kind, explain)
    app.add_middleware(Guard, key=backend.settings.api_key, max_upload=options.max_upload)
    return app


def serve(backend: Backend, options: ServerOptions, host: str, port: int) -> None:
    """Answer until SIGTERM or SIGINT."""
    if not backend.settings.api_key and not is_loopback(host):
        raise Refused(f"other machines could reach --host {host}, so it needs a key. Set BATCHLINE_API_KEY.")
    backend.database.clock()  # a wrong setting is better told now than to every caller
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        raise BatchlineError(f"cannot listen on {host}:{port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
    config = uvicorn.Config(
        make_app(backend, options),
        log_config=None,
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    uvicorn.Server(config).run([listener])
