"""What a `--server` client can ask for, field by field, and how each task is carried out."""

from dataclasses import replace
from threading import Event
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import HTTPException
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from ..anatomy.classes import LAST_EMBEDDING
from ..anatomy.prompts import Clicks
from ..common.errors import InputError
from ..remote.replies import labelling_message
from ..remote.wire import Message
from ..runtime.model import Model
from ..runtime.worker import Progress
from ..volumes.geometry import check_affine, checked_shape
from ..volumes.label_map import LabelMap
from ..volumes.volume import Volume
from .held_scans import HeldScan

_MAX_POINTS = 1000
_MAX_LAYERS = 16
_SCAN: Any = "The scan"
"""What messages call it. Its client knows its name."""

_ClassId = Annotated[int, Field(ge=1, le=LAST_EMBEDDING)]
_Name = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
_Row = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class OpenTask(_Strict):
    """Only prepare the scan, and hold it."""

    kind: Literal["open"]


class ClassesTask(_Strict):
    """Make a label map for each list of ids."""

    kind: Literal["classes"]
    layers: list[Annotated[list[_ClassId], Field(min_length=1, max_length=LAST_EMBEDDING)]] = Field(
        min_length=1, max_length=_MAX_LAYERS
    )


class ProbabilityTask(_Strict):
    """Give one class's probability, as the reply's only array."""

    kind: Literal["probability"]
    class_id: _ClassId


class ClicksTask(_Strict):
    """Apply clicks to one structure. The fields are those of `Clicks`."""

    kind: Literal["clicks"]
    points: tuple[tuple[FiniteFloat, FiniteFloat, FiniteFloat], ...] = Field(max_length=_MAX_POINTS)
    labels: tuple[Annotated[int, Field(ge=-1, le=3)], ...] = Field(max_length=_MAX_POINTS)
    class_id: _ClassId | None
    prompt_class: _ClassId | None
    foreground: int = Field(ge=1, le=65535)
    start: _Name | None = None
    """Names the labels to correct. They are the request's last array, unless the server holds them."""


class RunRequest(_Strict):
    """The JSON part of a request. Its arrays are the voxels, if `affine` is given, and then any start labels."""

    fingerprint: str
    """The fingerprint of the model that the client's record will name."""
    scan: _Name | None
    """A random name under which the server holds the scan for later requests. None holds nothing."""
    affine: tuple[_Row, _Row, _Row, _Row] | None = None
    """The matrix from voxel indices to RAS millimetres."""
    task: OpenTask | ClassesTask | ProbabilityTask | ClicksTask = Field(discriminator="kind")


def parse_request(message: Message) -> RunRequest:
    """Check the JSON of a `--server` client's request."""
    try:
        return RunRequest.model_validate(message.fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"The request is invalid at {'.'.join(map(str, fault['loc']))[:80]}: {fault['msg']}") from None


def volume_in(request: RunRequest, arrays: list[NDArray[Any]]) -> Volume | None:
    """Take the scan off the front of a request's arrays, and check it. None if the request relies on a held scan."""
    if request.affine is None:
        return None
    if not arrays or arrays[0].dtype not in (np.int16, np.float32):
        raise InputError("The request's first array must be the scan's voxels, as int16 or float32.")
    affine = np.array(request.affine)
    checked_shape(_SCAN, arrays[0].shape)
    check_affine(_SCAN, affine)
    if request.affine[3] != (0, 0, 0, 1):
        raise InputError("The last row of the affine must be 0, 0, 0, 1.")
    return Volume(arrays.pop(0), affine, _SCAN)


def start_in(request: RunRequest, arrays: list[NDArray[Any]], held: HeldScan | None) -> tuple[str, LabelMap] | None:
    """The labels that the request's clicks start from, and their name: its last array, or those that are held."""
    name = request.task.start if isinstance(request.task, ClicksTask) else None
    if len(arrays) > (name is not None) or any(array.dtype.kind != "u" for array in arrays):
        raise InputError("The request holds an array that its task has no use for.")
    if name is None:
        return None
    if arrays:
        return name, LabelMap.of(arrays.pop())
    start = held and held.start
    if not start or start[0] != name:
        raise HTTPException(410, "The server no longer holds those labels. Send them again.")
    return start


def open_scan(model: Model, volume: Volume) -> HeldScan:
    """Prepare a client's scan. Its values were checked by the reader on the client, which is the same as ours."""
    if volume.voxels.dtype.kind == "f" and not all(np.isfinite(plane).all() for plane in volume.voxels.T):
        raise InputError("The scan holds values that are not finite.")
    return HeldScan(model.open(volume))


def carry_out(
    request: RunRequest,
    held: HeldScan,
    start: LabelMap | None,
    seconds: dict[str, float],
    progress: Progress,
    cancel: Event,
) -> Message:
    """Run the request's task and return the reply. `seconds` holds the stages so far."""
    task = request.task
    scan = held.scan
    if isinstance(task, OpenTask):
        return Message({"result": {"seconds": seconds}})
    if isinstance(task, ProbabilityTask):
        return Message({"result": {"seconds": seconds}}, [scan.run_probability(task.class_id, progress, cancel)])
    if isinstance(task, ClassesTask):
        labelling = scan.run_classes(task.layers, progress, cancel, transient=True)
    else:
        if len(task.points) != len(task.labels) or (start is not None and start.shape != scan.shape):
            raise InputError("Clicks need a label for each point, and start labels of the scan's own shape.")
        clicks = Clicks(**task.model_dump(exclude={"kind", "start"}))
        labelling = scan.run_clicks(clicks, start, progress, cancel, transient=True)
    return labelling_message(replace(labelling, seconds={**seconds, **labelling.seconds}))
