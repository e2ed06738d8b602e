"""The routes put together, and the process that serves them."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from ..common.errors import Cancelled, InputError, ResourceError, Vista3dError
from ..demo.phantom import make_phantom
from ..runtime.model import Model
from ..version import __version__
from . import editing_routes, monai_label, nim, pages, routes
from .data_folder import DataFolder
from .guard import Guard
from .options import ServerOptions
from .service import Service

log = logging.getLogger("vista3d")

_EXPIRY_SECONDS = 3600


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="VISTA3D", version=__version__, docs_url=None, redoc_url=None)
    app.state.service = service
    for module in (routes, editing_routes, monai_label, nim, pages):
        app.include_router(module.router)
    app.add_middleware(Guard, options=service.options)
    for kind in (Vista3dError, OSError, ClientDisconnect, RequestValidationError):
        app.add_exception_handler(kind, _explain)
    return app


async def _explain(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        if error.errors()[0]["loc"] == ("body",):
            return JSONResponse({"detail": "Send a JSON object, with `Content-Type: application/json`."}, 422)
        faults = (f"{'.'.join(map(str, fault['loc']))[:80]}: {fault['msg']}" for fault in error.errors()[:3])
        return JSONResponse({"detail": "; ".join(faults).encode(errors="replace").decode()}, 422)
    if isinstance(error, Cancelled | ClientDisconnect):
        return JSONResponse({"detail": "The work was cancelled."}, 503, {"Retry-After": "5"})
    if not isinstance(error, InputError):
        log.error("%s", error)
    detail = f"The server cannot use its disk: {error.strerror}." if isinstance(error, OSError) else str(error)
    return JSONResponse(
        {"detail": detail.encode(errors="replace").decode()}, 400 if isinstance(error, InputError) else 500
    )


class Server(uvicorn.Server):
    """Takes its port and its data folder at once, so that neither fails after the model has loaded."""

    def __init__(self, model: Model, options: ServerOptions) -> None:
        model.check()
        with ExitStack() as stack:
            self._socket = stack.enter_context(_bound(options))
            stack.callback((data := DataFolder(options.data_dir)).close)
            self.service = Service(model, options, data)
            stack.callback(self.service.close)
            self._stack = stack.pop_all()
        host = {"0.0.0.0": socket.gethostname(), "::": socket.gethostname()}.get(options.host, options.host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"
        quiet: dict[str, Any] = {
            "log_config": None,
            "log_level": "warning",
            "access_log": False,
            "server_header": False,
        }
        super().__init__(
            uvicorn.Config(create_app(self.service), lifespan="off", ws="none", timeout_graceful_shutdown=3, **quiet)
        )

    def run_until_stopped(self, ready: Callable[[], object] = lambda: None) -> None:
        """Returns after Ctrl-C or `should_exit`, and raises if the GPU has failed."""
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
        """uvicorn calls it ten times a second, and stops if it returns true."""
        if counter % (10 * _EXPIRY_SECONDS) == 10 * _EXPIRY_SECONDS - 1:
            threading.Thread(target=self.service.expire, daemon=True).start()
        if stopping := await super().on_tick(counter) or self.service.failure is not None:
            self.service.cancel_all()
        return stopping


def _bound(options: ServerOptions) -> socket.socket:
    try:
        listener = socket.create_server(
            (options.host, options.port), family=socket.AF_INET6 if ":" in options.host else socket.AF_INET
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise ResourceError(
            f"Cannot listen on {options.host}:{options.port}: {cause}. Give another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a small reply waits 40 ms for an ACK.
    return listener


def _warm_up(model: Model) -> None:
    """On a GPU, the first window of each branch compiles, times and captures."""
    if model.segmenter().device.type == "cuda":
        voxels, _, affine = make_phantom(0)
        scan = model.open(voxels, affine=affine)
        result = scan.segment()
        if not model.settings.model.recipe.ctmr:
            scan.click([(70, 50, 38)], [(50, 40, 30)], "liver", result)
        model.forget()
