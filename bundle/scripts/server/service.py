"""What the three protocols share: the model, the queue, and the stored scans of which the latest stay open."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Request

from ..anatomy.prompts import Prompt, class_prompt
from ..common.errors import DeviceError, InputError
from ..runtime.job import IN_FLIGHT
from ..runtime.model import Model
from .data_folder import DataFolder
from .options import ServerOptions
from .workspace import Workspace

log = logging.getLogger("vista3d")

T = TypeVar("T")


class Lane:
    """Threads that read, wait for the GPU and write, and a limit on the requests that wait for one of them."""

    def __init__(self, name: str, places: int) -> None:
        self.threads = ThreadPoolExecutor(IN_FLIGHT, f"vista3d-{name}")
        self._places = threading.BoundedSemaphore(places)

    @contextmanager
    def place(self) -> Iterator[None]:
        if not self._places.acquire(blocking=False):
            raise HTTPException(503, "The server is busy. Try again in a few seconds.", {"Retry-After": "5"})
        try:
            yield
        finally:
            self._places.release()


class Service:
    def __init__(self, model: Model, options: ServerOptions, data: DataFolder) -> None:
        self.model, self.options, self.data = model, options, data
        self.scans, self.clicks = Lane("scan", options.queue), Lane("click", options.queue)
        self.failure: DeviceError | None = None
        """Set once the GPU has failed. The server then stops."""
        self.lock = threading.RLock()
        self._running: set[threading.Event] = set()
        found = (Workspace(folder, model) for folder in data.folders())
        self._workspaces = {workspace.id: workspace for workspace in found}
        """From the least to the most recently used."""

    def prompt(self, classes: Any) -> Prompt:
        return class_prompt(classes, self.model.settings.model.recipe.ctmr, self.model.settings.scan.modality)

    def submit(self, lane: Lane, work: Callable[[], T], cancel: threading.Event) -> Future[T]:
        def run() -> T:
            try:
                return work()
            except DeviceError as error:
                self.failure = error
                raise
            finally:
                self._running.discard(cancel)

        self._running.add(cancel)
        return lane.threads.submit(run)

    async def run(self, request: Request, lane: Lane, work: Callable[[threading.Event], T]) -> T:
        """`work` gets an event that is set if the client goes away."""
        cancel = threading.Event()

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            cancel.set()

        watching = asyncio.create_task(watch())
        try:
            return await asyncio.wrap_future(self.submit(lane, lambda: work(cancel), cancel))
        finally:
            watching.cancel()

    def cancel_all(self) -> None:
        for cancel in list(self._running):
            cancel.set()

    def close(self) -> None:
        self.cancel_all()
        for lane in (self.scans, self.clicks):
            lane.threads.shutdown(cancel_futures=True)

    def workspaces(self) -> list[Workspace]:
        with self.lock:
            return list(self._workspaces.values())

    def find(self, scan_id: str) -> Workspace:
        if (workspace := self._workspaces.get(scan_id)) is None:
            raise HTTPException(404, "There is no such scan. It may have been deleted; upload it again.")
        return workspace

    def add(self, upload: Path, name: str, choose: bool = False, **facts: Any) -> Workspace:
        """Keep a scan, if it can be read. With `choose`, also if it holds several series to choose from."""
        facts |= {"name": name, "ctmr": self.model.settings.model.recipe.ctmr}
        workspace = Workspace(self.data.add(upload, facts), self.model)
        try:
            try:
                workspace.scan()
            except InputError:
                if not (choose and workspace.offer_series()):
                    raise
        except BaseException:
            self.data.remove(workspace.folder)
            raise
        with self.lock:
            self._workspaces[workspace.id] = workspace
        self._trim(workspace)
        return workspace

    @contextmanager
    def using(self, workspace: Workspace) -> Iterator[Workspace]:
        """Hold its lock. Afterwards, those that were used least recently close until the rest fit the budget."""
        with workspace.lock:
            with self.lock:
                self._workspaces[workspace.id] = self._workspaces.pop(self.find(workspace.id).id)
            if workspace.facts["ctmr"] != self.model.settings.model.recipe.ctmr:
                raise HTTPException(409, "This scan was uploaded for another model. Upload it again.")
            (workspace.folder / "scan.json").touch()
            try:
                yield workspace
            finally:
                self._trim(workspace)

    def remove(self, workspace: Workspace) -> None:
        if workspace.task is not None:
            workspace.task.cancel.set()
        with workspace.lock:
            with self.lock:
                known = self._workspaces.pop(workspace.id, None)
            if known:
                self.data.remove(workspace.folder)
                workspace.close()

    def expire(self) -> None:
        """Delete scans that nobody has used for long, unless somebody has worked on their labels."""
        oldest = time.time() - self.options.keep_days * 86400
        for workspace in self.workspaces():
            with suppress(FileNotFoundError), workspace.lock:
                if not workspace.is_precious and (workspace.folder / "scan.json").stat().st_mtime < oldest:
                    self.remove(workspace)

    def _trim(self, latest: Workspace) -> None:
        others = [workspace for workspace in self.workspaces() if workspace is not latest and workspace.nbytes]
        excess = latest.nbytes + sum(workspace.nbytes for workspace in others) - self.options.memory_bytes
        for workspace in others:
            if excess > 0 and workspace.lock.acquire(blocking=False):
                excess -= workspace.nbytes
                workspace.close()
                workspace.lock.release()


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
