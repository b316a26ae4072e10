"""Make one POST to a receiver. It follows no redirect, uses no proxy, and reads only the answer's status."""

from collections.abc import Mapping

from ..http_client import new_session, wait_for, why_unanswered
from .urls import WebhookUrl

TIMEOUT_SECONDS = 15  # for the whole call, however slowly its answer trickles in


class NoAnswer(Exception):
    """Say that the receiver gave no status. The message holds nothing that it sent, since that may echo the URL."""


def post(url: WebhookUrl, headers: Mapping[str, str], body: bytes) -> int:
    """Post a body, and return the answer's status."""
    return wait_for(_post(url, dict(headers), body))


async def _post(url: WebhookUrl, headers: dict[str, str], body: bytes) -> int:
    from aiohttp import ClientError, ClientTimeout
    from yarl import URL

    try:
        address = URL(f"{url.scheme}://{url.host}:{url.port}{url.target}", encoded=True)
        timeout = ClientTimeout(TIMEOUT_SECONDS)
        async with (
            new_session(headers) as session,
            session.post(address, data=body, allow_redirects=False, timeout=timeout) as response,
        ):
            return response.status
    except TimeoutError:
        raise NoAnswer(f"no answer in {TIMEOUT_SECONDS} s") from None
    except (ClientError, OSError, ValueError) as error:
        raise NoAnswer(f"no answer: {why_unanswered(error)}") from None
