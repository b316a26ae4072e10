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
    def __init__(self, app: ASGIApp, key: str | None, max_upload: int) -> None:
        self._app, self._key, self._max_upload = app, key, max_upload

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["path"], scope["method"]) == ("/healthz", "GET"):
            return await self._app(scope, receive, send)
        headers, received = Headers(scope=scope), 0
        limit, allowance = (self._max_upload, FORM_BYTES) if scope["path"] == "/v1/files" else (MAX_LINE, 0)
        too_large = f"the body is over the limit of {limit:,} bytes."
        if refusal := self._refuse(headers):
            return await refusal(scope, receive, send)
        if int(headers.get("content-length", 0)) > limit + allowance:
            return await error(413, too_large)(scope, receive, send)

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit + allowance:
                raise HTTPException(413, too_large)
            return message

        await self._app(scope, counted, send)

    def _refuse(self, headers: Headers) -> Response | None:
        if self._key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(
                given.strip().encode("latin-1"), self._key.encode()
            ):
                return None
            refusal = error(
                401, "send this server's key, as `Authorization: Bearer KEY`.", code="invalid_api_key"
            )
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal
        # A web page can make a browser call loopback, but it cannot choose these two headers.
        if _is_local(f"//{headers.get('host', 'localhost')}") and _is_local(
            headers.get("origin", "//localhost")
        ):
            return None
        return error(
            403, "without BATCHLINE_API_KEY, this server answers only to localhost and loopback addresses."
        )
