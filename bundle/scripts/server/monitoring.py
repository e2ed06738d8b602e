"""What the operator sees of a running server: a log line for each request, and Prometheus metrics.

Neither holds a patient's name or a scan's id, since anyone who has the id can open the scan. So a request is named by
its route's pattern, and never by its URL.
"""

import re
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from http import HTTPMethod

import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..common.errors import Vista3dError
from ..common.logs import log
from .work_queue import WorkQueue

_BUCKETS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)  # seconds
_SCAN_ID = re.compile(r"\b([0-9a-f]{8})[0-9a-f]{24}\b")


class ServerMetrics:
    """One server's Prometheus metrics."""

    def __init__(self, queues: Sequence[WorkQueue], open_bytes: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        self._requests = Counter("vista3d_requests", "Requests.", ["method", "route", "status"], registry=registry)
        self._request_seconds = Histogram(
            "vista3d_request_seconds", "Time to answer a request.", ["route"], registry=registry, buckets=_BUCKETS
        )
        self._stage_seconds = Histogram(
            "vista3d_stage_seconds", "Time for one stage of one scan.", ["stage"], registry=registry, buckets=_BUCKETS
        )
        lengths = Gauge("vista3d_queue_length", "Requests that run or wait.", ["queue"], registry=registry)
        for queue in queues:
            lengths.labels(queue.name).set_function(lambda queue=queue: queue.length)  # type: ignore[misc]
        Gauge("vista3d_open_scans_bytes", "Memory of open scans.", registry=registry).set_function(open_bytes)
        Gauge("vista3d_gpu_memory_bytes", "GPU memory that PyTorch holds.", registry=registry).set_function(_gpu_bytes)
        ProcessCollector(registry=registry)

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method, route, status).inc()
        self._request_seconds.labels(route).observe(seconds)

    def count_stages(self, seconds: Mapping[str, float]) -> None:
        for stage, value in seconds.items():
            self._stage_seconds.labels(stage).observe(value)


class RequestLog:
    """Middleware that logs and counts each request when it ends."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        status = 500

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note_status)
        finally:
            seconds = time.perf_counter() - began
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
            route = scope["route"].path if "route" in scope else "-"
            client = scope["client"][0] if scope["client"] else "-"
            self._metrics.count_request(method, route, status, seconds)
            log.info("%s %s %s %s %d %.0f ms", timestamp(), client, method, route, status, 1000 * seconds)


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def shorten_scan_ids(text: object) -> str:
    """Cut each scan's id to its first 8 digits, enough to find its folder but not to open it through the server."""
    return _SCAN_ID.sub(r"\1...", str(text))


def log_failure(error: BaseException) -> None:
    """Log a fault, with its traceback if it is a bug."""
    # An error that was raised again for the client names the client's file, which may name a patient. Log the first.
    while type(error.__cause__) is type(error):
        assert error.__cause__ is not None
        error = error.__cause__
    is_expected = isinstance(error, Vista3dError | OSError)
    log.error("%s", shorten_scan_ids(error if is_expected else "".join(traceback.format_exception(error))))


def _gpu_bytes() -> float:
    return sum(torch.cuda.memory_reserved(index) for index in range(torch.cuda.device_count()))
