"""The routes under /api/scans that show a stored scan and edit its labels. The page is built on them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from threading import Event
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from ..common.errors import Cancelled, InputError, Vista3dError
from ..demo.phantom import make_phantom
from ..outputs.segments import default_colour
from ..volumes.stored import header_for
from ..volumes.volume import Volume
from ..volumes.write import write_labels
from . import schemas
from .runs import Runs
from .service import Served, Service
from .uploads import calling
from .workspace import Task, Workspace

log = logging.getLogger("vista3d")
router = APIRouter(prefix="/api", tags=["Our own routes"])


class _Binary(Response):
    media_type = "application/octet-stream"


_CHANGE: dict[str, Any] = {"response_class": _Binary, "responses": {200: {"model": schemas.Change}}}


@router.post("/phantom", status_code=201)
async def add_phantom(request: Request, service: Served) -> schemas.Scan:
    """Keep the generated phantom that the demo model knows, as if it had been uploaded."""

    def work(_: Event) -> schemas.Scan:
        with service.data.scratch() as folder:
            voxels, _truth, affine = make_phantom(0)
            write_labels(voxels, Volume(voxels, affine, "phantom"), path := folder / "upload.nii.gz")
            return describe(service.add(path, "phantom"))

    with service.scans.place():
        return await service.run(request, service.scans, work)


@router.get("/scans/{scan_id}")
def show(scan_id: str, service: Served) -> schemas.Scan:
    """A scan, its structures, and the progress of its segmentation."""
    with service.using(service.find(scan_id)) as workspace:
        return describe(workspace)


@router.delete("/scans/{scan_id}", status_code=204)
def delete(scan_id: str, service: Served) -> None:
    """Delete a scan and its labels for good."""
    service.remove(service.find(scan_id))


@router.put("/scans/{scan_id}/series")
async def choose_series(scan_id: str, choice: schemas.Choice, request: Request, service: Served) -> schemas.Scan:
    """Choose one of the scan's `choices`, once."""

    def work(_: Event) -> schemas.Scan:
        with service.using(service.find(scan_id)) as workspace:
            if "shape" in workspace.facts:
                raise HTTPException(409, "This scan has its series. For another one, upload the files again.")
            if choice.index >= len(workspace.facts["choices"]):
                raise InputError(f"index must be below {len(workspace.facts['choices'])}, the number of series.")
            workspace.note(choice=choice.index)
            workspace.scan()
            return describe(workspace)

    with service.scans.place():
        return await service.run(request, service.scans, work)


@router.post("/scans/{scan_id}/segmentation", status_code=202)
def start_segmentation(scan_id: str, service: Served, asked: schemas.Classes | None = None) -> schemas.Scan:
    """Start to segment classes, and then poll the scan. Its other structures are kept."""
    prompt, task = service.prompt(asked.classes if asked else None), Task()

    def work() -> None:
        try:
            with service.using(workspace):
                scan = workspace.scan()
            with calling(workspace.upload, workspace.facts["name"]):
                result = scan.answer(prompt, task.advance, task.cancel, transient=True)
            with service.using(workspace):
                if not task.cancel.is_set():
                    workspace.add_classes(result)
                    task.outcome = "done"
        except (Cancelled, HTTPException):
            task.outcome = "cancelled"
        except Exception as error:
            task.outcome, task.error = "failed", str(error)
            log.error("%s", error, exc_info=not isinstance(error, Vista3dError))
            raise

    with service.using(service.find(scan_id)) as workspace:
        _refuse_if_busy(workspace)
        (place := ExitStack()).enter_context(service.scans.place())
        workspace.task = task
        service.submit(service.scans, work, task.cancel).add_done_callback(lambda _: place.close())
        return describe(workspace)


@router.delete("/scans/{scan_id}/segmentation", status_code=204)
def cancel_segmentation(scan_id: str, service: Served) -> None:
    """Stop the segmentation after its present window. The labels stay as they were."""
    with service.using(service.find(scan_id)) as workspace:
        if workspace.task is not None:
            workspace.task.cancel.set()


@router.post("/scans/{scan_id}/clicks", **_CHANGE)
async def click(scan_id: str, asked: schemas.Click, request: Request, service: Served) -> Response:
    """Add one point to a structure. Others lose voxels only if an inside point lies on them."""
    return await _edit(request, service, scan_id, lambda scan: scan.click(asked.structure, asked.point, asked.inside))


@router.post("/scans/{scan_id}/undo", **_CHANGE)
async def undo(scan_id: str, request: Request, service: Served) -> Response:
    """Take back the last click or segmentation."""
    return await _edit(request, service, scan_id, lambda scan: scan.history.move(forward=False))


@router.post("/scans/{scan_id}/redo", **_CHANGE)
async def redo(scan_id: str, request: Request, service: Served) -> Response:
    """Do again what was last undone."""
    return await _edit(request, service, scan_id, lambda scan: scan.history.move(forward=True))


@router.get("/scans/{scan_id}/labels", **_CHANGE)
def labels(scan_id: str, service: Served) -> Response:
    """All the labels, as the change since revision 0."""
    with service.using(service.find(scan_id)) as workspace:
        return _change(workspace, 0, workspace.history.runs())


@router.get("/scans/{scan_id}/image", response_class=Response)
def image(scan_id: str, service: Served) -> Response:
    """The scan as the model reads it, in HU, as an uncompressed NIfTI file."""
    with service.using(service.find(scan_id)) as workspace:
        volume = workspace.scan().volume
    header = header_for(volume.voxels.shape, volume.affine)
    header.set_data_dtype(volume.voxels.dtype)
    header.set_slope_inter(1, 0)
    header.set_data_offset(header.single_vox_offset)

    def chunks() -> Iterator[bytes]:
        yield header.binaryblock + bytes(4)
        yield from (plane.tobytes() for plane in volume.voxels.T)

    return StreamingResponse(chunks(), media_type=_Binary.media_type)


async def _edit(request: Request, service: Service, scan_id: str, edit: Callable[[Workspace], Runs]) -> Response:
    def work(_: Event) -> Response:
        with service.using(service.find(scan_id)) as workspace:
            _refuse_if_busy(workspace)
            since = workspace.history.revision
            return _change(workspace, since, edit(workspace))

    with service.clicks.place():
        return await service.run(request, service.clicks, work)


def _refuse_if_busy(workspace: Workspace) -> None:
    if workspace.task is not None and workspace.task.active:
        raise HTTPException(409, "This scan is being segmented. Wait for that, or cancel it.")


def _change(workspace: Workspace, since: int, runs: Runs) -> Response:
    change = schemas.Change(scan=describe(workspace), since=since, dtype=workspace.dtype)
    return _Binary(b"".join([change.model_dump_json().encode(), b"\n", runs.packed]))


def describe(workspace: Workspace) -> schemas.Scan:
    facts, history, step = workspace.facts, workspace.history, workspace.history.step()
    known: dict[str, Any] = {key: facts.get(key) for key in ("name", "shape", "affine")}
    known |= {"points": step.clicks, "progress": workspace.task}
    return schemas.Scan(
        id=workspace.id,
        dicom=facts.get("dicom", False),
        choices=facts.get("choices", []),
        warnings=[*facts.get("warnings", ()), *step.warnings],
        structures=structures(dict(step.names)),
        revision=history.revision,
        can_undo=history.can_undo,
        can_redo=history.can_redo,
        **known,
    )


def structures(names: dict[int, str]) -> list[schemas.Structure]:
    return [schemas.Structure(id=label, name=name, colour=default_colour(label)) for label, name in names.items()]
