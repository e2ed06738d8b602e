"""An open scan whose network runs on a server. `server/remote_routes.py` describes each field that is sent."""

import secrets
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..anatomy.prompts import Clicks
from ..common.background import in_background
from ..outputs.record import Origin
from ..runtime.scan import Labelling, OpenScan
from ..runtime.worker import Progress
from ..volumes.label_map import LabelMap
from ..volumes.volume import Volume
from .connection import Connection, Forgotten
from .replies import labelling_in
from .wire import Message


@dataclass(eq=False)
class _Start:
    """The labels that clicks correct, with the random name by which the server holds them."""

    key: object
    labels: NDArray[Any]
    name: str = field(default_factory=lambda: secrets.token_hex(16))
    is_sent: bool = False


class RemoteScan(OpenScan):
    """A scan that was read here. The server gets its voxels and affine, with class ids and points, and no name."""

    def __init__(
        self, volume: Volume, origin: Origin, seconds: dict[str, float], connection: Connection, fingerprint: str
    ) -> None:
        super().__init__(volume, origin, seconds)
        self._connection = connection
        self._fingerprint = fingerprint
        self._name: str | None = None
        """The random name by which the server holds the scan. None sends the voxels with each prompt."""
        self._start: _Start | None = None

    def keep_ready(self) -> None:
        """Send the scan now, for the server to hold in memory until this object is dropped."""
        self._name = secrets.token_hex(16)
        weakref.finalize(self, _release, self._connection, self._name)
        reply = self._connection.exchange("/run", self._request({"kind": "open"}, None, whole=True), None, None)
        self.seconds |= reply.fields["result"]["seconds"]

    def run_classes(
        self,
        layers: Sequence[Sequence[int]],
        progress: Progress | None = None,
        cancel: Event | None = None,
        transient: bool = False,
    ) -> Labelling:
        return labelling_in(self._run({"kind": "classes", "layers": layers}, None, progress, cancel), self.shape)

    def run_clicks(
        self,
        clicks: Clicks,
        start: LabelMap | None = None,
        progress: Progress | None = None,
        cancel: Event | None = None,
        transient: bool = False,
    ) -> Labelling:
        self._check_clicks(clicks)
        task = {"kind": "clicks", **asdict(clicks)}
        del task["start"]  # Only `InferClass` refines, and it uses no server.
        if start is None:
            return labelling_in(self._run(task, None, progress, cancel), self.shape)
        held = self._start
        if held is None or held.key is not start.key:
            held = self._start = _Start(start.key, start.array())
        reply = self._run(task | {"start": held.name}, held, progress, cancel)
        held.is_sent = True
        return labelling_in(reply, self.shape, held.labels)

    def run_probability(self, class_id: int, progress: Progress | None, cancel: Event | None) -> NDArray[np.float32]:
        (probability,) = self._run({"kind": "probability", "class_id": class_id}, None, progress, cancel).arrays
        return probability

    def _run(
        self, task: dict[str, Any], start: _Start | None, progress: Progress | None, cancel: Event | None
    ) -> Message:
        """Send a task, with only those arrays that the server does not hold."""
        if self._name is not None:
            with suppress(Forgotten):
                return self._connection.exchange("/run", self._request(task, start, whole=False), progress, cancel)
        return self._connection.exchange("/run", self._request(task, start, whole=True), progress, cancel)

    def _request(self, task: dict[str, Any], start: _Start | None, whole: bool) -> Message:
        fields: dict[str, Any] = {"fingerprint": self._fingerprint, "scan": self._name, "task": task}
        arrays = []
        if whole:
            fields["affine"] = self.volume.affine.tolist()
            arrays.append(self.volume.voxels)
        if start is not None and (whole or not start.is_sent):
            arrays.append(start.labels)
        return Message(fields, arrays)


def _release(connection: Connection, name: str) -> None:
    """Have the server drop a scan. A slow server holds up the garbage collector, or the exit, only briefly."""
    with suppress(TimeoutError, RuntimeError):  # No thread can start once the interpreter is exiting.
        in_background(lambda: connection.delete(f"/scans/{name}")).result(timeout=0.2)
