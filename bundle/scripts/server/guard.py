"""Who may use the server. Every request's Host and Origin are checked, and then its token or its account."""

import secrets
import socket
from urllib.parse import urlsplit

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .accounts import is_own_account
from .options import ServerOptions, is_address
from .tickets import Tickets

_PAGES = ("/", "/docs")
_PUBLIC = (*_PAGES, "/openapi.json", "/auth/", "/auth/token", "/v1/health/live", "/v1/health/ready")
_REPLY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; connect-src 'self' data: blob:; "
    "base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    """Middleware that refuses other web pages, other accounts and wrong tokens, and adds the security headers."""

    def __init__(self, app: ASGIApp, options: ServerOptions, tickets: Tickets) -> None:
        self._app = app
        self._options = options
        self._tickets = tickets
        self._public_names = {_hostname(f"//{name}") for name in options.public_names}
        self._names = {"localhost", socket.gethostname().lower(), options.host.lower(), *self._public_names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_REPLY_HEADERS)
            await send(message)

        refusal = self._refuse_other_pages(scope) or self._refuse_strangers(scope)
        await (refusal or self._app)(scope, receive, send_with_headers)

    def _refuse_other_pages(self, scope: Scope) -> JSONResponse | None:
        """Refuse what a browser sends on behalf of another site."""
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        name = _hostname(f"//{host}")
        # Another site can point its own name at this machine, but it cannot pass for a bare address.
        if name not in self._names and not is_address(name):
            return _refusal(400, f"This server does not go by the name {name!r}. Start it with --public-name.")
        origin = headers.get("origin")
        is_own_origin = origin is None or origin.partition("://")[2] == host or _hostname(origin) in self._public_names
        is_other_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if not is_own_origin or (is_other_site and scope["path"] not in _PAGES):
            return _refusal(403, "Another web page may not use this server. Behind a proxy, give --public-name.")
        return None

    def _refuse_strangers(self, scope: Scope) -> JSONResponse | None:
        """Refuse a client that lacks the token or, if the server has none, that is another account."""
        if scope["path"] in _PUBLIC or scope["path"].startswith("/page/") or self._options.no_token:
            return None
        if self._options.token is None:
            if scope["client"] and is_own_account(scope["client"], scope["server"]):
                return None
            return _refusal(
                403,
                "This server lets in only the account that started it. "
                "To let in others, or a proxy, start it with a token in VISTA3D_TOKEN.",
            )
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        if (scheme.lower() == "bearer" and is_token(token.strip(), self._options)) or self._has_ticket(scope):
            return None
        return _refusal(401, "This server needs its token, in the header `Authorization: Bearer TOKEN`.")

    def _has_ticket(self, scope: Scope) -> bool:
        is_download = scope["method"] == "GET" and scope["path"] == "/datastore/image"
        return is_download and QueryParams(scope["query_string"]).get("image") in self._tickets.current()


def is_token(given: str, options: ServerOptions) -> bool:
    """Whether `given` is the server's token. Anything is, if it has none."""
    return options.token is None or secrets.compare_digest(given.encode(), options.token.encode())


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _refusal(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
