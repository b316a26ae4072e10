"""Check every request before a route sees it: who may ask, and how much they may send."""

import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlencode, urlsplit

from rich.filesize import decimal
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..jobs.protocol.json_codec import MAX_LINE
from .bodies import error
from .page import access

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
    """Let no request but GET /healthz reach a route from a stranger, or with a body over its limit.

    With a key, a stranger gets only the page that asks for it, and that page's static files.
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
        if access.is_page(scope["path"]):
            send = _with_page_headers(send)
            refusal = _check_page(scope, headers, self._key)
        else:
            refusal = _check_key(headers, self._key) if self._key else _check_local(headers)
        if refusal:
            return await refusal(scope, receive, send)

        is_form = scope["path"].startswith(f"{access.NEW_JOB}/")
        is_upload = is_form or scope["path"] == "/v1/files"
        limit = self._max_upload if is_upload else MAX_LINE
        if scope["path"] == access.SIGN_IN:  # anyone may send this one
            limit = FORM_BYTES
        most_bytes = limit + FORM_BYTES if is_upload else limit
        too_large = f"the body is over the limit of {limit:,} bytes."
        if is_form:
            too_large = (
                f"“File” is over this server's limit of {decimal(limit)}. Split it, or compress it with gzip."
            )
        is_too_large = int(headers.get("content-length", 0)) > most_bytes
        if is_too_large and not is_form:  # whose route answers with a page
            return await error(413, too_large)(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            if is_too_large:
                raise HTTPException(413, too_large)
            message = await receive()
            received += len(message.get("body", b""))
            if received > most_bytes:
                raise HTTPException(413, too_large)
            return message

        await self._app(scope, receive_within_limit, send)


def _with_page_headers(send: Send) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(access.HEADERS)
        await send(message)

    return send_with_headers


def _check_page(scope: Scope, headers: Headers, key: str | None) -> Response | None:
    """Take the page's cookie in place of the key on its paths, and an action only from the page itself."""
    path = scope["path"]
    only_reads = scope["method"] in ("GET", "HEAD")
    if not only_reads and access.is_from_another_site(headers):
        return error(403, "another site cannot act on this server. Use the server's own page.")
    if not key:
        return _check_local(headers)
    if access.needs_no_key(path) or access.has_session(headers, key):
        return None
    refusal = _check_key(headers, key)
    if not refusal or path.startswith("/api/") or "text/html" not in headers.get("accept", ""):
        return refusal
    asked = f"{path}?{scope['query_string'].decode('latin-1')}".removesuffix("?")
    query = {"then": asked} if only_reads else {"then": _came_from(headers), "interrupted": "true"}
    return RedirectResponse(f"{access.SIGN_IN}?{urlencode(query)}", 303)


def _came_from(headers: Headers) -> str:
    with suppress(ValueError):
        return urlsplit(headers.get("referer", "/")).path
    return "/"


def _check_key(headers: Headers, key: str) -> Response | None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), key.encode()):
        return None
    refusal = error(401, "send this server's key, as `Authorization: Bearer KEY`.", code="invalid_api_key")
    refusal.headers["WWW-Authenticate"] = "Bearer"
    return refusal


def _check_local(headers: Headers) -> Response | None:
    """Refuse another site's request. A page can make a browser call loopback, but cannot choose these two headers."""
    host = headers.get("host", "localhost")
    origin = headers.get("origin", "//localhost")
    if _is_local(f"//{host}") and _is_local(origin):
        return None
    return error(
        403, "without BATCHLINE_API_KEY, this server answers only to localhost and loopback addresses."
    )
