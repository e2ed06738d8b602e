"""What the three protocols share: the model, the stored scans, and the queues in which requests wait for the model."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from ..anatomy.prompts import Prompt, class_prompt
from ..common.errors import DeviceError
from ..runtime.model import Model
from .data_folder import DataFolder
from .forms import Form, read_form
from .held_scans import HeldScans
from .monitoring import ServerMetrics
from .options import ServerOptions
from .stored_scans import StoredScans
from .tickets import Tickets
from .work_queue import WorkQueue

T = TypeVar("T")
Work = Callable[[threading.Event], T]
"""What a request does in a thread. The event is set if its client goes away, or the server stops."""


class Service(StoredScans):
    """The stored scans, with the means to run a request's work."""

    def __init__(self, model: Model, options: ServerOptions, data: DataFolder) -> None:
        super().__init__(model, options, data)
        self.scans = WorkQueue("scans", options.queue)
        self.clicks = WorkQueue("clicks", options.queue)
        self.metrics = ServerMetrics([self.scans, self.clicks], self.open_bytes)
        self.tickets = Tickets()
        self.held = HeldScans(lambda: options.memory_bytes - self.open_bytes())
        self.failure: DeviceError | None = None
        """Set once the GPU has failed. The server then stops."""
        self._cancels: set[threading.Event] = set()

    def prompt(self, classes: Any) -> Prompt:
        """Check names, ids and groups against the server's model. None means everything."""
        return class_prompt(classes, self.model.settings.classes)

    @asynccontextmanager
    async def receiving(self, request: Request, queue: WorkQueue) -> AsyncIterator[Form]:
        """Read a request's form into a scratch folder. It takes no place in `queue`, so a slow upload delays nobody."""
        queue.check_room()
        with self.data.scratch() as folder:
            yield await read_form(request, folder, self.options.upload_bytes)

    async def queued(self, request: Request, queue: WorkQueue, work: Work[T]) -> T:
        """Take a place in `queue`, or answer 503, and then run `work`."""
        with queue.place():
            return await self.run(request, queue, work)

    async def run(self, request: Request, queue: WorkQueue, work: Work[T]) -> T:
        """Run `work` in one of the queue's threads, for a request that holds a place there."""
        cancel = threading.Event()

        async def cancel_on_hang_up() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            cancel.set()

        watching = asyncio.create_task(cancel_on_hang_up())
        try:
            return await asyncio.wrap_future(self.submit(queue, lambda: work(cancel), cancel))
        finally:
            watching.cancel()

    def submit(self, queue: WorkQueue, work: Callable[[], T], cancel: threading.Event) -> Future[T]:
        """Start `work` without waiting for it. `cancel` is set if the server stops."""

        def run() -> T:
            try:
                return work()
            except DeviceError as error:
                self.failure = error
                raise
            finally:
                self._cancels.discard(cancel)

        self._cancels.add(cancel)
        return queue.threads.submit(run)

    def cancel_all(self) -> None:
        for cancel in list(self._cancels):
            cancel.set()

    def close(self) -> None:
        self.cancel_all()
        for queue in (self.scans, self.clicks):
            queue.threads.shutdown(cancel_futures=True)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]
"""The type of a route's argument that FastAPI fills with the service."""
