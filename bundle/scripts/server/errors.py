"""Errors as replies: a status, and a JSON object whose `detail` names the cause."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from ..common.errors import Cancelled, InputError, Vista3dError
from ..common.memory_limit import TooLargeError
from .monitoring import log_failure, shorten_scan_ids


def add_error_handlers(app: FastAPI) -> None:
    # After the handler for `Exception`, the error goes on to uvicorn, which logs it and closes the connection.
    for kind in (Vista3dError, OSError, ClientDisconnect, RequestValidationError, Exception):
        app.add_exception_handler(kind, _explain)


async def _explain(request: Request, error: Exception) -> JSONResponse:
    """Choose the status for an error. One that is the server's fault is also logged."""
    if isinstance(error, RequestValidationError):
        return _reply(422, _describe_faults(error))
    if isinstance(error, Cancelled | ClientDisconnect):
        return JSONResponse({"detail": "The work was cancelled."}, 503, {"Retry-After": "5"})
    if isinstance(error, InputError):
        return _reply(413 if isinstance(error, TooLargeError) else 400, str(error))
    if not isinstance(error, Vista3dError | OSError):
        detail = f"The server failed with a {type(error).__name__}. Its log has the details."
        return JSONResponse({"detail": detail}, 500, {"Connection": "close"})
    log_failure(error)
    if isinstance(error, OSError):
        return _reply(500, f"The server cannot use its disk: {error.strerror or 'an error'}. Tell its operator.")
    return _reply(500, shorten_scan_ids(error))


def _describe_faults(error: RequestValidationError) -> str:
    faults = error.errors()
    if faults[0]["loc"] == ("body",):
        return "Send a JSON object, with `Content-Type: application/json`."
    return "; ".join(f"{'.'.join(map(str, fault['loc']))[:80]}: {fault['msg']}" for fault in faults[:3])


def _reply(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)
