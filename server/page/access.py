"""Say which paths are the page's, how a browser proves that it has the key, and what other sites may not do."""

import hmac
import re
import time
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import cookie_parser

COOKIE = "batchline_session"
SESSION_SECONDS = 30 * 86_400
SIGN_IN = "/sign-in"
NEW_JOB = "/new"
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# Not /api itself, which is Megatron's route.
_PAGE_PATH = re.compile(
    r"/|/(new|workers|schedules|sign-in|sign-out)|/(new|jobs|schedules|static|api)/.+", re.DOTALL
)


def is_page(path: str) -> bool:
    """Say whether a path is the page's. The cookie opens these, and no others."""
    return bool(_PAGE_PATH.fullmatch(path))


def needs_no_key(path: str) -> bool:
    return path == SIGN_IN or path.startswith("/static/")


def new_session(key: str) -> str:
    """Make a cookie's value. It holds for every server with this key, until it expires or the key changes."""
    return _session(key, str(int(time.time()) + SESSION_SECONDS))


def has_session(headers: Headers, key: str) -> bool:
    given = cookie_parser(headers.get("cookie", "")).get(COOKIE, "")
    expires_at = given.partition(".")[0]
    is_ours = hmac.compare_digest(given.encode(), _session(key, expires_at).encode())
    return is_ours and int(expires_at) > time.time()


def _session(key: str, expires_at: str) -> str:
    signature = hmac.new(key.encode(), f"session until {expires_at}".encode(), "sha256")
    return f"{expires_at}.{signature.hexdigest()}"


def is_from_another_site(headers: Headers) -> bool:
    """Judge by the headers that a browser sends with each POST, which no page can choose. Another port counts too."""
    if site := headers.get("sec-fetch-site"):
        return site != "same-origin"
    if (origin := headers.get("origin")) is None:
        return False
    try:
        return urlsplit(origin).netloc != headers.get("host")
    except ValueError:
        return True
