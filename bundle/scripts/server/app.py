"""The routes put together, and the process that serves them."""

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

import uvicorn
from fastapi import FastAPI

from ..common.errors import ResourceError
from ..common.logs import log
from ..demo.phantom import make_phantom
from ..runtime.model import Model
from ..version import __version__
from . import editing_routes, nim, pages, remote_routes, routes, scan_routes
from .accounts import can_tell_accounts
from .data_folder import DataFolder
from .errors import add_error_handlers
from .guard import Guard
from .limits import BodyLimits
from .monai_label import connecting, datastore, inference, sessions
from .monai_label.images import reserve_stored_ids
from .monitoring import RequestLog
from .options import ServerOptions
from .service import Service

_TICKS_PER_HOUR = 36_000


def create_app(service: Service) -> FastAPI:
    """Put the routes of all protocols behind the log, the guard and the limits."""
    app = FastAPI(title="VISTA3D", version=__version__, docs_url=None, redoc_url=None)
    app.state.service = service
    own = (routes, scan_routes, editing_routes, remote_routes)
    monai_label = (connecting, inference, sessions, datastore)
    for module in (*own, *monai_label, nim, pages):
        app.include_router(module.router)
    # A request meets these in the opposite order.
    app.add_middleware(BodyLimits, options=service.options)
    app.add_middleware(Guard, options=service.options, tickets=service.tickets)
    app.add_middleware(RequestLog, metrics=service.metrics)
    add_error_handlers(app)
    return app


class Server(uvicorn.Server):
    """The HTTP server. It takes its port and its data folder at once, so that neither fails after the model loads."""

    def __init__(self, model: Model, options: ServerOptions) -> None:
        model.check()
        if not (options.token or options.no_token or can_tell_accounts()):
            options = replace(options, token=secrets.token_urlsafe(16))
            log.warning("This system cannot tell accounts apart, so clients need the token %s", options.token)
        with ExitStack() as stack:
            self._socket = stack.enter_context(_listen(options))
            data = DataFolder(options.data_dir)
            stack.callback(data.close)
            reserve_stored_ids(data)
            self.service = Service(model, options, data)
            stack.callback(self.service.close)
            self._stack = stack.pop_all()
        self.url = _url(options.host, self._socket.getsockname()[1])
        config = uvicorn.Config(
            create_app(self.service),
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=3,
            proxy_headers=False,  # The guard needs the true address of the connection.
            server_header=False,
            log_config=None,
            log_level="warning",
            access_log=False,  # It would log URLs, which hold names and secret ids.
        )
        super().__init__(config)

    def run_until_stopped(self, ready: Callable[[], object] = lambda: None) -> None:
        """Load the model, call `ready`, and serve until Ctrl-C or `should_exit`. Raises if the GPU has failed."""
        with self._stack:
            self.service.prompt(None)  # The CT+MR model is of no use without its modality.
            _warm_up(self.service.model)
            self.service.expire()
            ready()
            with suppress(KeyboardInterrupt):
                self.run([self._socket])
        if self.service.failure is not None:
            raise self.service.failure

    async def on_tick(self, counter: int) -> bool:
        """Expire scans every hour, and say whether to stop. uvicorn calls this ten times a second."""
        if counter > 0 and counter % _TICKS_PER_HOUR == 0:
            threading.Thread(target=self.service.expire, daemon=True).start()
        self.service.held.expire()
        stopping = await super().on_tick(counter) or self.service.failure is not None
        if stopping:
            self.service.cancel_all()
        return stopping


def _listen(options: ServerOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise ResourceError(
            f"Cannot listen on {options.host}:{options.port}: {cause}. Give another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a small reply waits 40 ms for an ACK.
    return listener


def _url(host: str, port: int) -> str:
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _warm_up(model: Model) -> None:
    """Load the model. On a GPU, also segment and click once, since a first window compiles and tunes its kernels."""
    if model.segmenter().device.type == "cuda":
        voxels, _, affine = make_phantom(0)
        scan = model.open(voxels, affine=affine)
        result = scan.segment()
        if not model.settings.model.ctmr:
            scan.click([(70, 50, 38)], [(50, 40, 30)], "liver", result)
        model.forget()
