"""Serve /sign-in and /sign-out. The key is typed once, and exchanged for a cookie."""

import hmac
import re

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from .access import COOKIE, SESSION_SECONDS, SIGN_IN, is_page, new_session
from .rendering import page_router, render


def _destination(given: str) -> str:
    """Choose where to go after signing in, which is only ever one of the page's own paths."""
    is_own = re.fullmatch(r"[!-~]+", given) and is_page(given.partition("?")[0])
    return given if is_own else "/"


def routes(key: str | None) -> APIRouter:
    router = page_router()

    @router.get(SIGN_IN)
    def ask(request: Request, then: str = "/", interrupted: bool = False) -> Response:
        if not key:
            return RedirectResponse("/", 303)
        return render(
            request, "sign_in.html", then=_destination(then), is_wrong=False, interrupted=interrupted
        )

    @router.post(SIGN_IN)
    async def sign_in(request: Request) -> Response:
        async with request.form(max_files=0, max_fields=4) as form:
            given = str(form.get("key", "")).strip()
            then = _destination(str(form.get("then", "/")))
        if not key or not hmac.compare_digest(given.encode(errors="replace"), key.encode()):
            return render(request, "sign_in.html", 403, then=then, is_wrong=True, interrupted=False)
        response = RedirectResponse(then, 303)
        # Behind a proxy that ends TLS, only the browser knows the scheme.
        is_secure = request.headers.get("origin", str(request.url)).startswith("https:")
        # Lax, so that a link from a chat or an email does not ask for the key again. No GET changes anything.
        response.set_cookie(
            COOKIE, new_session(key), SESSION_SECONDS, secure=is_secure, httponly=True, samesite="lax"
        )
        return response

    @router.post("/sign-out")
    def sign_out() -> Response:
        response = RedirectResponse(SIGN_IN, 303)
        response.delete_cookie(COOKIE, httponly=True)
        return response

    return router
