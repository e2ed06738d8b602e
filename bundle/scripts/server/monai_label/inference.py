"""The route that segments or clicks, and the numbering of labels that MONAI Label's clients expect."""

import json
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from threading import Event
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from numpy.typing import NDArray

from ...anatomy.prompts import Prompt
from ...common import values
from ...common.errors import InputError
from ...outputs.result import Result
from ...runtime.job import Question
from ...runtime.scan import OpenScan
from ...runtime.worker import Progress
from ...volumes.formats import LABEL_SUFFIXES
from ...volumes.write import write_labels
from ..forms import Form, form_schema
from ..jobs import segment_stored, segment_upload
from ..replies import attachment, warnings_header
from ..service import Service, ServiceDep
from ..uploads import assemble
from .datastore import Id
from .images import find_image

router = APIRouter(tags=["MONAI Label"])

SEGMENTATION = "vista3d"
CLICKS = "vista3d_clicks"
_MAX_POINTS = 200
_DTYPES = ("uint8", "uint16", "int16", "int32", "float32")


@router.post("/infer/{model}", openapi_extra=form_schema(params="JSON.", file="In place of a stored image."))
async def infer(
    model: str,
    request: Request,
    service: ServiceDep,
    image: Id = "",
    session_id: Id = "",
    output: Literal["all", "image", "json"] = "all",
) -> Response:
    """Segment or click. The reply's `label_names` name the image's values; with `output=image`, `/info/` does."""
    if model not in (SEGMENTATION, CLICKS):
        raise HTTPException(404, f"There is no model {model[:40]!r}. Use {SEGMENTATION} or {CLICKS}.")
    queue = service.clicks if model == CLICKS else service.scans
    async with service.receiving(request, queue) as form:
        params = form.params()
        dtype = _option(params, "result_dtype", _DTYPES)
        asked_suffix = _option(params, "result_extension", LABEL_SUFFIXES)
        prompt = _clicks(params) if model == CLICKS else service.prompt(params.get("classes") or None)

        def work(cancel: Event) -> Response:
            result, scan_file = _segment(service, form, image, session_id, prompt, cancel)
            if output == "image":
                value_of = _published_values(service, result)
            elif model == CLICKS:
                value_of = dict.fromkeys(result.names, 1)
            else:
                value_of = _values_by_rank(result)
            names = [result.names[class_id] for class_id in value_of]
            if model == CLICKS and params.get("label"):
                names = [str(params["label"])]  # Slicer finds its segment by its own spelling.
            reply = {"label_names": numbered(names), "warnings": result.warnings, "latencies": result.seconds}
            if output == "json":
                return JSONResponse(reply)

            own_suffix = next(filter(scan_file.name.endswith, LABEL_SUFFIXES), LABEL_SUFFIXES[0])
            file = form.folder / f"{secrets.token_hex(8)}{asked_suffix or own_suffix}"
            labels = _renumber(result.labels, value_of)
            write_labels(labels, result.volume, file, dtype or labels.dtype.name)
            if output == "image":
                headers = attachment(file.name) | warnings_header(result.warnings)
                return Response(file.read_bytes(), media_type="application/octet-stream", headers=headers)
            return _multipart(reply, file)

        return await service.queued(request, queue, work)


def published_names(service: Service) -> list[str]:
    """The labels of `/info/`, in the order of their values: "everything", and then the classes given on request."""
    return list(dict.fromkeys([*service.prompt(None).names, *service.model.settings.classes.classes.values()]))


def numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: value for value, name in enumerate(names, start=1)}


def _option(params: dict[str, Any], name: str, choices: tuple[str, ...]) -> str | None:
    return values.choice(name, params[name], choices) if params.get(name) else None


def _clicks(params: dict[str, Any]) -> Question:
    inside = params.get("foreground") or []
    outside = params.get("background") or []
    if not all(isinstance(points, list) and len(points) <= _MAX_POINTS for points in (inside, outside)):
        raise InputError(f"foreground and background must be lists of at most {_MAX_POINTS} points each.")

    def click(scan: OpenScan, progress: Progress | None, cancel: Event | None) -> Result:
        return scan.click(inside, outside, params.get("label") or None, progress=progress, cancel=cancel)

    return click


def _segment(
    service: Service, form: Form, image: str, session_id: str, prompt: Prompt | Question, cancel: Event
) -> tuple[Result, Path]:
    """Run the prompt on the form's file, or else on the session or the image. Also returns that scan's file."""
    if files := form.files_of("file"):
        path, name = assemble(files, form.folder)
        return segment_upload(service, path, name, prompt, cancel), path
    workspace = service.find(session_id) if session_id else find_image(service, image)
    return segment_stored(service, workspace, prompt, cancel), workspace.upload


def _published_values(service: Service, result: Result) -> dict[int, int]:
    """By class id, its value in `/info/`. A structure that is no class gets the first value that names nothing."""
    published = numbered(published_names(service))
    return {class_id: published.get(name, len(published) + 1) for class_id, name in result.names.items()}


def _values_by_rank(result: Result) -> dict[int, int]:
    """Number the classes that were found from 1. Slicer keeps only the names' order, and skips empty segments."""
    _, run_labels = _runs(result.labels)
    found = np.setdiff1d(run_labels, [0]).tolist()
    return {class_id: rank for rank, class_id in enumerate(found, start=1)}


def _renumber(labels: NDArray[Any], value_of: Mapping[int, int]) -> NDArray[Any]:
    """Replace each class id by its value. That is done run by run, since there are far fewer runs than voxels."""
    lengths, run_labels = _runs(labels)
    table = np.zeros(max(value_of, default=0) + 1, np.min_scalar_type(max(value_of.values(), default=0)))
    table[list(value_of)] = list(value_of.values())
    return np.repeat(table[run_labels], lengths).reshape(labels.shape, order="F")


def _runs(labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The length and the label of each stretch of equal voxels, with the first index running fastest."""
    flat = labels.ravel("F")
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    return np.diff(starts, append=flat.size), flat[starts]


def _multipart(params: dict[str, Any], image: Path) -> Response:
    """A form of the fields `params` and `image`."""
    boundary = secrets.token_hex(16)
    part = f"--{boundary}\r\nContent-Disposition: form-data; name="
    text = f'{part}"params"\r\nContent-Type: application/json\r\n\r\n{json.dumps(params)}\r\n'
    text += f'{part}"image"; filename="{image.name}"\r\nContent-Type: application/octet-stream\r\n\r\n'
    body = b"".join([text.encode(), image.read_bytes(), f"\r\n--{boundary}--\r\n".encode()])
    return Response(body, media_type=f"multipart/form-data; boundary={boundary}")
