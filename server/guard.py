"""What every request must pass before a route sees it: who may ask, and how much they may send."""

import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..jobs.protocol.json_codec import MAX_LINE
from .bodies import error

FORM_BYTES = 64 << 10  # that an upload's form may add to its file


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def _is_local(address: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(address).hostname)
    return False


class Guard:
    """Middleware. No request but GET /healthz reaches a route from a stranger, or with a body over its limit.

    Starlette's own limit on bodies answers in plain text, which OpenAI's clients cannot read as an error.
    """

    def __init__(self, app: ASGIApp, key: str | None, max_upload: int) -> None:
        self._app = app
        self._key = key
        self._max_upload = max_upload

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["path"] == "/healthz" and scope["method"] == "GET"):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        refusal = _check_key(headers, self._key) if self._key else _check_local(headers)
        if refusal:
            return await refusal(scope, receive, send)

        is_upload = scope["path"] == "/v1/files"
        limit = self._max_upload if is_upload else MAX_LINE
        most_bytes = limit + FORM_BYTES if is_upload else limit
        too_large = f"the body is over the limit of {limit:,} bytes."
        if int(headers.get("content-length", 0)) > most_bytes:
            return await error(413, too_large)(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > most_bytes:
                raise HTTPException(413, too_large)
            return message

        await self._app(scope, receive_within_limit, send)


def _check_key(headers: Headers, key: str) -> Response | None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), key.encode()):
        return None
    refusal = error(401, "send this server's key, as `Authorization: Bearer KEY`.", code="invalid_api_key")
    refusal.headers["WWW-Authenticate"] = "Bearer"
    return refusal


def _check_local(headers: Headers) -> Response | None:
    """A web page can make a browser call loopback, but it cannot choose these two headers."""
    host = headers.get("host", "localhost")
    origin = headers.get("origin", "//localhost")
    if _is_local(f"//{host}") and _is_local(origin):
        return None
    return error(
        403, "without BATCHLINE_API_KEY, this server answers only to localhost and loopback addresses."
    )
