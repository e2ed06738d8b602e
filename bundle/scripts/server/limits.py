"""Limits on what a client sends: how large it may be, and how slowly it may arrive."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

from fastapi import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .options import ServerOptions

T = TypeVar("T")

MIN_BYTES_PER_SECOND = 10_000
SLACK_SECONDS = 30.0
"""How far a transfer may fall behind `MIN_BYTES_PER_SECOND`, and so also its longest pause."""
BODY_LIMIT = "body_limit"
"""The key of a request's limit in its ASGI scope. A route that takes uploads raises the limit."""
_SMALL_BODY_BYTES = 1 << 20


class Pace:
    """Holds one transfer to the minimum rate. Only the time spent waiting for the sender counts."""

    def __init__(self) -> None:
        self._seconds_left = SLACK_SECONDS

    async def wait_for(self, chunk: Awaitable[T]) -> T:
        """Await the next chunk, or raise `TimeoutError` once the transfer is too far behind."""
        began = time.monotonic()
        async with asyncio.timeout(self._seconds_left):
            arrived = await chunk
        self._seconds_left -= time.monotonic() - began
        return arrived

    def credit(self, nbytes: int) -> None:
        """Extend the deadline by the time that `nbytes` would take at the minimum rate."""
        self._seconds_left = min(SLACK_SECONDS, self._seconds_left + nbytes / MIN_BYTES_PER_SECOND)


class BodyLimits:
    """Middleware that ends a request whose body is too large or too slow, or for which there is no room."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._room = options.queue * options.upload_bytes
        """The bytes that uploads under way may still take on the disk, all together."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[BODY_LIMIT] = _SMALL_BODY_BYTES
        pace = Pace()
        received = 0
        is_complete = False

        async def receive_within_limits() -> Message:
            nonlocal received, is_complete
            if is_complete:  # All that can still come is the client's hanging up.
                return await receive()
            try:
                message = await pace.wait_for(receive())
            except TimeoutError:
                raise HTTPException(408, f"The request {too_slow()}. Send it again.", {"Connection": "close"}) from None
            is_complete = not message.get("more_body", False)
            nbytes = len(message.get("body", b""))
            pace.credit(nbytes)
            received += nbytes
            self._room -= nbytes
            if received > scope[BODY_LIMIT]:
                raise too_large(scope[BODY_LIMIT])
            if self._room < 0 and received > _SMALL_BODY_BYTES:
                raise busy()
            return message

        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            self._room += received


def too_large(limit: int) -> HTTPException:
    return HTTPException(413, f"That is more than the limit of {limit / 1e6:,.4g} MB. For scans, --max-upload sets it.")


def too_slow() -> str:
    """The words for a transfer that `Pace` has ended, to follow a subject such as "The request"."""
    return f"arrived at less than the minimum of {MIN_BYTES_PER_SECOND / 1000:g} kB a second"


def busy() -> HTTPException:
    return HTTPException(503, "The server is busy. Try again in a few seconds.", {"Retry-After": "5"})
