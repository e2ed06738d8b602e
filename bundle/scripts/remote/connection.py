"""HTTP requests to a `vista3d serve`. They use `http.client`, which is imported in a fifth of httpx's time."""

import http.client
import json
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http import HTTPStatus
from threading import Event
from typing import Any
from urllib.parse import urlsplit

from ..common.background import in_background
from ..common.errors import Cancelled, DeviceError, InputError, ResourceError, Vista3dError
from ..common.logs import log
from .wire import MEDIA_TYPE, Decoder, Message, WireError, encode

PREFIX = "/api/remote"
ERRORS = {kind.__name__: kind for kind in (InputError, ResourceError, DeviceError)}
"""The errors that keep their type on the way from the server."""

_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 120
"""How long a silent server is waited for. One that is at work sends something several times a second."""
_RETRY_SECONDS = 0.25
"""How often a full queue is asked for a place."""
_CANCEL_SECONDS = 0.05
"""How often `cancel` is looked at during a request."""


class Busy(Exception):
    """The server's queue is full."""


class Forgotten(Exception):
    """The server no longer holds the scan or the labels that a request named."""


class Connection:
    """The address of a server, and its token. Each request opens a socket of its own, so threads may share this."""

    def __init__(self, url: str, token: str | None) -> None:
        wanted = "The server must be a URL such as http://localhost:8000"
        try:
            self._parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            self._port = self._parts.port
        except ValueError as error:
            raise InputError(f"{wanted}: {error}.") from error
        if "@" in self._parts.netloc or self._parts.query or self._parts.fragment:
            raise InputError(f"{wanted}, with no user, query or fragment. The token goes in VISTA3D_TOKEN.")
        self.url = self._parts.geturl().rstrip("/")
        is_http = self._parts.scheme in ("http", "https")
        if not is_http or not self._parts.hostname or not _fits_in_a_header(self.url):
            raise InputError(f"{wanted}, not {url!r}.")
        self._headers = {"Content-Type": MEDIA_TYPE}
        if token:
            if not _fits_in_a_header(token.strip()):
                raise InputError("A token has only ASCII letters, digits and signs. Check VISTA3D_TOKEN.")
            self._headers["Authorization"] = f"Bearer {token.strip()}"

    def get_json(self, path: str) -> Any:
        """Fetch a small JSON document."""
        with self._request("GET", path) as response, self._explaining_failures():
            return json.loads(response.read(1 << 24))

    def delete(self, path: str) -> None:
        """Ask the server to drop something. A failure is ignored, since the server drops what lies idle anyway."""
        with suppress(Vista3dError, Busy, Forgotten), self._request("DELETE", path):
            pass

    def exchange(
        self, path: str, request: Message, progress: Callable[[int, int], None] | None, cancel: Event | None
    ) -> Message:
        """Send a request, wait for a place in the queue if need be, and return the reply. Hanging up cancels it."""
        while True:
            try:
                return self._exchange_once(path, request, progress, cancel)
            except Busy:
                log.info("The queue of %s is full. Waiting for a place.", self.url)
                self._wait_for_room(cancel)

    def _exchange_once(
        self, path: str, request: Message, progress: Callable[[int, int], None] | None, cancel: Event | None
    ) -> Message:
        """Send a request once, and pass on the server's progress until its result or its error comes."""
        _raise_if_cancelled(cancel)
        with self._request("POST", path, encode(request, wait=False), cancel) as response:
            while True:
                message = self._receive(response)
                fields = message.fields
                if "error" in fields:
                    raise ERRORS.get(fields["error"], ResourceError)(f"{self.url}: {fields['detail']}")
                if "progress" in fields and progress is not None:
                    progress(*fields["progress"])
                _raise_if_cancelled(cancel)
                if "result" in fields:
                    return message

    def _receive(self, response: http.client.HTTPResponse) -> Message:
        """Read the next message of a response."""
        decoder = Decoder()
        with self._explaining_failures():
            while decoder.space:
                count = response.readinto(decoder.space)
                if not count:
                    raise ConnectionError("it hung up before the result")
                decoder.advance(count)
            return decoder.finish()

    def _wait_for_room(self, cancel: Event | None) -> None:
        """Poll with small requests, so that the scan is sent again only when it can be taken."""
        while True:
            time.sleep(_RETRY_SECONDS)
            _raise_if_cancelled(cancel)
            with suppress(Busy), self._request("GET", "/room", cancel=cancel):
                return

    @contextmanager
    def _request(
        self, method: str, path: str, body: Iterable[bytes | memoryview] | None = None, cancel: Event | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Yield the response to a request that succeeded. Redirects are not followed, so no scan goes elsewhere."""
        connect = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        connection = connect(self._parts.hostname or "", self._port, timeout=_CONNECT_SECONDS)
        with closing(connection), ExitStack() as stack:
            with self._explaining_failures():
                connection.connect()
                connection.sock.settimeout(_SILENCE_SECONDS)
                if cancel is not None:
                    stack.enter_context(_hanging_up_on(cancel, connection.sock))
                headers = self._headers | ({} if body is None else {"Transfer-Encoding": "chunked"})
                with suppress(BrokenPipeError, ConnectionResetError):  # The reply says why it stopped reading.
                    connection.request(method, self._parts.path.rstrip("/") + PREFIX + path, headers=headers)
                    if body is not None:
                        _send_chunks(connection.sock, body)
                response = connection.getresponse()
            with response:
                if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                    raise self._refusal(response)
                yield response

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        """Turn a failure of the network, or a reply that is not ours, into a message."""
        try:
            yield
        except (OSError, http.client.IncompleteRead) as error:
            cause = getattr(error, "strerror", None) or error
            if isinstance(error, http.client.IncompleteRead):
                cause = "it hung up before the result"
            raise ResourceError(
                f"Cannot reach the server {self.url}: {cause}. Check that `vista3d serve` runs there. "
                "To run on this machine, leave out --server and VISTA3D_SERVER."
            ) from error
        except (http.client.HTTPException, ValueError, WireError) as error:
            raise ResourceError(f"{self.url} does not answer as `vista3d serve` does. Check the address.") from error

    def _refusal(self, response: http.client.HTTPResponse) -> Exception:
        """The exception to raise for a response whose status is not a success."""
        try:
            detail = str(json.loads(response.read(1 << 16))["detail"])
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
            detail = None  # A proxy's own page, or another program's.
        status = response.status
        if detail and status == HTTPStatus.SERVICE_UNAVAILABLE and response.getheader("Retry-After"):
            return Busy()
        if detail and status == HTTPStatus.GONE:
            return Forgotten()
        if status == HTTPStatus.UNAUTHORIZED:
            fault = "refuses this token" if "Authorization" in self._headers else "needs a token"
            return ResourceError(f"The server {self.url} {fault}. Put the server's token in VISTA3D_TOKEN.")
        if status == HTTPStatus.NOT_FOUND:
            return ResourceError(f"{self.url} is no `vista3d serve`, or an older one. Check the address, or update it.")
        if detail is None:
            return ResourceError(f"{self.url} answers {status} {response.reason}. Check the server and its proxy.")
        if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE):
            return InputError(f"{self.url}: {detail}")
        return ResourceError(f"{self.url}: {detail}")


def _send_chunks(sock: socket.socket, pieces: Iterable[bytes | memoryview]) -> None:
    """Send a body in HTTP's chunks. `http.client` would copy each piece first."""
    for piece in pieces:
        sock.sendall(b"%x\r\n" % len(piece))
        sock.sendall(piece)
        sock.sendall(b"\r\n")
    sock.sendall(b"0\r\n\r\n")


@contextmanager
def _hanging_up_on(cancel: Event, sock: socket.socket) -> Iterator[None]:
    """End this block with `Cancelled` once `cancel` is set, even if it is waiting for a server that has gone silent."""
    is_over = Event()

    def watch() -> None:
        while not is_over.wait(_CANCEL_SECONDS):
            if cancel.is_set():
                with suppress(OSError):
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)  # A TLS socket's own method switches TLS off first.

    in_background(watch)
    try:
        yield
    except ResourceError:
        _raise_if_cancelled(cancel)
        raise
    finally:
        is_over.set()


def _raise_if_cancelled(cancel: Event | None) -> None:
    if cancel is not None and cancel.is_set():
        raise Cancelled("The work was cancelled.")


def _fits_in_a_header(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text
