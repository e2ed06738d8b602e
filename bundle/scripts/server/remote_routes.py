"""The routes behind `--server`. They take voxels and give labels, in the messages of `remote/wire.py`.

Nothing that they receive is written to the disk. They are for our own client, and may change with each release.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from threading import Event
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from ..common.errors import Cancelled, InputError, Vista3dError
from ..common.memory_limit import memory_limit
from ..remote.connection import ERRORS, PREFIX
from ..remote.description import Description, describe_model
from ..remote.wire import MEDIA_TYPE, Decoder, Message, encode
from .head_start import HeadStart
from .held_scans import HeldScan
from .limits import BODY_LIMIT, busy
from .monitoring import log_failure
from .remote_tasks import ClicksTask, carry_out, open_scan, parse_request, start_in, volume_in
from .service import Service, ServiceDep

router = APIRouter(prefix=PREFIX, include_in_schema=False)

_HEARTBEAT_SECONDS = 0.25
"""How often a waiting client hears something, so that it can cancel and no proxy gives up."""


@router.get("/model")
def describe(service: ServiceDep) -> dict[str, Any]:
    """The model's settings, classes and weights, which the client takes over and puts in its records."""
    return dict(_description(service))


@router.get("/room", status_code=204)
async def check_room(service: ServiceDep) -> None:
    """Answer 503 while the queue is full."""
    service.scans.check_room()


@router.delete("/scans/{name}", status_code=204)
async def release(name: str, service: ServiceDep) -> None:
    """Drop a scan that was held for further prompts."""
    service.held.drop(name)


@router.post("/run")
async def run(request: Request, service: ServiceDep) -> Response:
    """Carry out a `RunRequest`. 410 says that it names a scan or labels which are no longer held.

    The reply is a stream of messages: empty ones while it waits, `progress` after each window, and last `result`, or
    `error` with its `detail`. Hanging up cancels the work.
    """
    began = time.perf_counter()
    message = await _receive(request, service)
    seconds = {"send": time.perf_counter() - began}
    asked = parse_request(message)
    if asked.fingerprint != _description(service)["fingerprint"]:
        raise HTTPException(409, "The server was restarted with other weights or settings. Start again.")

    arrays = list(message.arrays)
    with memory_limit(service.options.memory_bytes):
        volume = volume_in(asked, arrays)
    known = None if volume is not None else service.held.get(asked.scan or "")
    if volume is None and known is None:
        raise HTTPException(410, "The server no longer holds that scan. Send it again.")
    start = start_in(asked, arrays, known)

    loop = asyncio.get_running_loop()
    reports: asyncio.Queue[Message | None] = asyncio.Queue()

    def progress(done: int, total: int) -> None:
        loop.call_soon_threadsafe(reports.put_nowait, Message({"progress": [done, total]}))

    def ready_scan() -> HeldScan:
        if volume is None:
            assert known is not None
            return known
        with memory_limit(service.options.memory_bytes):
            held = open_scan(service.model, volume)
        seconds["prepare"] = held.scan.seconds["prepare"]
        return held

    def work(cancel: Event) -> list[bytes | memoryview]:
        held = ready_scan()
        if asked.scan is not None:
            held.start = start or held.start
            service.held.keep(asked.scan, held)
        reply = carry_out(asked, held, start[1] if start else None, seconds, progress, cancel)
        service.metrics.count_stages(reply.fields["result"]["seconds"])
        return list(encode(reply))

    def finish(task: asyncio.Task[Any]) -> None:
        place.close()
        reports.put_nowait(None)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, InputError | Cancelled):
            log_failure(error)

    queue = service.clicks if isinstance(asked.task, ClicksTask) and volume is None else service.scans
    place = ExitStack()
    place.enter_context(queue.place())
    running = asyncio.create_task(service.run(request, queue, work))
    running.add_done_callback(finish)
    return StreamingResponse(_stream(reports, running), headers={"X-Accel-Buffering": "no"}, media_type=MEDIA_TYPE)


def _description(service: Service) -> Description:
    model = service.model
    return describe_model(model.settings, model.sha256().result(), str(model.segmenter().device), model.backend)


async def _receive(request: Request, service: Service) -> Message:
    """Read a request into memory. All those that are arriving share the limit of --memory."""
    options = service.options
    request.scope[BODY_LIMIT] = options.upload_bytes
    # The limits apply to the inflated arrays, since how much of a scan comes compressed is a matter of timing.
    decoder = Decoder(*min((options.memory_bytes, "--memory"), (options.upload_bytes, "--max-upload")))
    head_start = HeadStart(decoder, service)
    service.held.arriving.add(decoder)
    try:
        async for chunk in request.stream():
            decoder.feed(chunk)
            if sum(each.nbytes for each in service.held.arriving) > options.memory_bytes:
                raise busy()
            await head_start.advance()
        return await asyncio.to_thread(decoder.finish)
    finally:
        service.held.arriving.discard(decoder)


async def _stream(
    reports: asyncio.Queue[Message | None], running: asyncio.Task[list[bytes | memoryview]]
) -> AsyncIterator[bytes]:
    """The bytes of the reply. `reports` gives None once `running` is done."""
    while True:
        try:
            report = await asyncio.wait_for(reports.get(), _HEARTBEAT_SECONDS)
        except TimeoutError:
            report = Message({})
        if report is None:
            break
        yield b"".join(encode(report))
    try:
        pieces = running.result()
    except Exception as error:
        pieces = list(encode(_failure(error)))
    for piece in pieces:
        yield bytes(piece)


def _failure(error: Exception) -> Message:
    kind = next((name for name, known in ERRORS.items() if isinstance(error, known)), "ResourceError")
    if isinstance(error, Cancelled):
        detail = "The server is stopping. Try again once it runs."
    elif isinstance(error, Vista3dError):
        detail = str(error)
    else:
        detail = "The server failed. Its log has the cause."
    return Message({"error": kind, "detail": detail})
