"""Own the one event loop on which this process calls engines and webhooks, and say how its sessions behave."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import aiohttp

# Servers close a connection after five, and a request that met that would look like a failure.
IDLE_SECONDS = 2

T = TypeVar("T")
_starting = threading.Lock()


def event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop. It has a thread of its own, so it also serves a program that runs one, as a notebook does."""
    with _starting:
        return _start_loop()


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="http", daemon=True).start()
    return loop


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the loop, from any other thread, and return what it does."""
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop()).result()


def new_session(headers: dict[str, str]) -> "aiohttp.ClientSession":
    """Open a session for JSON, on the loop. It keeps no cookie, inflates no answer, and takes no proxy by itself."""
    import aiohttp  # most commands make no call

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
        headers={"Content-Type": "application/json", "User-Agent": "batchline", "Accept-Encoding": "identity"}
        | headers,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )


def why_unanswered(error: Exception) -> str:
    """Name the cause of a failed call, with nothing of its URL or of what the other side sent."""
    cause = getattr(error, "os_error", None) or error
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno)
    return getattr(cause, "strerror", None) or type(error).__name__
