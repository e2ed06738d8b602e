"""What every request passes first: its Host and Origin, the token, and a limit on its body."""

import asyncio
import secrets
import socket
from urllib.parse import urlsplit

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .options import ServerOptions, is_address

BODY_LIMIT = "body_limit"
"""The key in a request's scope that a route which takes uploads raises."""
_SMALL_BODY = 1 << 20
_PATIENCE = 60
"""Seconds without a byte, after which an upload gives up its place in the queue."""
_PAGES = ("/", "/docs")
_PUBLIC = (*_PAGES, "/openapi.json", "/auth/", "/auth/token", "/v1/health/live", "/v1/health/ready")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; connect-src 'self' data: blob:; "
    "base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._options = app, options
        self._public = {_host(f"//{name}") for name in options.public_names}
        self._names = {"localhost", socket.gethostname().lower(), options.host.lower(), *self._public}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        scope[BODY_LIMIT], received, unread = _SMALL_BODY, 0, True

        async def limited() -> Message:
            nonlocal received, unread
            try:
                async with asyncio.timeout(_PATIENCE if unread else None):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, "The request stopped arriving. Send it again.") from None
            unread = message.get("more_body", False)
            if (received := received + len(message.get("body", b""))) > scope[BODY_LIMIT]:
                raise too_large(scope[BODY_LIMIT])
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._refusal(scope) or self._app)(scope, limited, with_headers)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers, path = Headers(scope=scope), scope["path"]
        host, origin = headers.get("host", ""), headers.get("origin")
        # Another site can point its own name at this machine, but it cannot pass for a bare address.
        if (name := _host(f"//{host}")) not in self._names and not is_address(name):
            return _refused(400, f"This server does not go by the name {name!r}. Start it with --public-name.")
        own = origin is None or origin.partition("://")[2] == host or _host(origin) in self._public
        foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and path not in _PAGES
        if foreign or not own:
            return _refused(403, "Another web page may not use this server. Behind a proxy, give --public-name.")
        if path in _PUBLIC or path.startswith("/page/"):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if not is_token(token.strip() if scheme.lower() == "bearer" else "", self._options):
            return _refused(401, "This server needs its token, in the header `Authorization: Bearer TOKEN`.")
        return None


def is_token(given: str, options: ServerOptions) -> bool:
    return options.token is None or secrets.compare_digest(given.encode(), options.token.encode())


def too_large(limit: int) -> HTTPException:
    return HTTPException(413, f"That is more than the limit of {limit / 1e6:,.4g} MB. For scans, --max-upload sets it.")


def _host(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _refused(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
