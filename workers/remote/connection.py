"""Call an engine's server over HTTP. Everything here runs on the event loop."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from aiohttp import (
    ClientConnectorError,
    ClientError,
    ClientOSError,
    ClientResponse,
    ClientTimeout,
    ServerDisconnectedError,
)
from yarl import URL

from ...jobs.http_client import new_session, why_unanswered
from .calls import Call
from .options import RemoteOptions
from .responses import error_message

CONNECT_SECONDS = 10
MAX_ANSWER_BYTES = 256 << 20
MAX_WAIT_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class HttpReply:
    """Hold what a server said. With the status 0 it said nothing, and the body says why."""

    status: int
    body: bytes
    retry_after: float | None = None  # seconds

    @property
    def shows_life(self) -> bool:
        """Tell whether the server works. One that refuses a call does, and rows will then meet that themselves."""
        return 200 <= self.status < 500


class Connection:
    """Own the connections to one server, which stay open and follow no redirect. Cancelling a call hangs up on it."""

    def __init__(self, url: str, options: RemoteOptions) -> None:
        self._url = address = urlsplit(url)
        self._redact = options.redact
        self._session = new_session({"Authorization": f"Bearer {options.key}"} if options.key else {})
        uses_proxy = address.scheme == "https" and not proxy_bypass(address.netloc)
        self._proxy = getproxies().get("https") if uses_proxy else None
        self._address = cache(self._find_address)
        self._max_tokens_name = "max_tokens"

    async def send(self, call: Call, seconds: float | None = None) -> HttpReply:
        """Make a call. OpenAI's newer models want another name for max_tokens, which many servers would ignore."""
        name, body = self._max_tokens_name, call.body
        if name != "max_tokens":
            body = {name if key == "max_tokens" else key: value for key, value in body.items()}
        reply = await self.request(call.path, body, seconds)
        is_refused = reply.status == 400 and name == "max_tokens" and b"unsupported_parameter" in reply.body
        if is_refused and b"max_completion_tokens" in reply.body:
            self._max_tokens_name = "max_completion_tokens"
            return await self.send(call, seconds)
        return reply

    async def request(self, path: str, body: dict[str, Any] | None, seconds: float | None) -> HttpReply:
        """POST a body, or else GET."""
        data = None if body is None else json.dumps(body).encode()
        try:
            try:
                return await self._request(path, data, seconds)
            except ClientConnectorError:
                raise
            except (ServerDisconnectedError, ClientOSError):
                # The server may have just closed the connection, as many do after some number of requests.
                return await self._request(path, data, seconds)
        except TimeoutError:
            return HttpReply(0, b"timed out")
        except (ClientError, OSError, ValueError) as error:
            return HttpReply(0, why_unanswered(error).encode())

    def describe(self, reply: HttpReply) -> str:
        message = self._redact(error_message(reply.body))[:500].rstrip(".")
        return f"HTTP {reply.status}: {message}" if reply.status else message

    async def close(self) -> None:
        await self._session.close()

    async def _request(self, path: str, data: bytes | None, seconds: float | None) -> HttpReply:
        if self._session.closed:
            return HttpReply(0, b"the engine was stopped")
        async with self._session.request(
            "GET" if data is None else "POST",
            self._address(path),
            data=data,
            allow_redirects=False,
            proxy=self._proxy,
            timeout=ClientTimeout(seconds, sock_connect=CONNECT_SECONDS),
        ) as response:
            content = bytearray()
            while not response.content.at_eof():
                content += await response.content.readany()
                if len(content) > MAX_ANSWER_BYTES:
                    return HttpReply(
                        0, f"its answer is over the limit of {MAX_ANSWER_BYTES:,} bytes".encode()
                    )
            return HttpReply(response.status, bytes(content), _seconds_to_wait(response))

    def _find_address(self, path: str) -> URL:
        base = self._url.path.rstrip("/")
        if path.startswith("/../"):
            base, path = base.removesuffix("/v1"), path.removeprefix("/..")
        return URL(self._url._replace(path=base + path, fragment="").geturl(), encoded=True)


def _seconds_to_wait(response: ClientResponse) -> float | None:
    """Read Retry-After, which is a number of seconds or a date."""
    if response.status == 200 or not (asked := response.headers.get("Retry-After", "").strip()):
        return None
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(asked)
        return min(max(0, mktime_tz(date) - time.time() if date else float(asked)), MAX_WAIT_SECONDS)
    return None
