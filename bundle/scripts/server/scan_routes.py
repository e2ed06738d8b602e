"""The routes under /api/scans that show, list, delete and restore stored scans."""

from collections.abc import Iterator
from contextlib import suppress
from threading import Event

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from ..common.errors import InputError, ResourceError, Vista3dError
from ..demo.phantom import make_phantom
from ..outputs.writers import WRITERS
from ..volumes.geometry import header_for
from ..volumes.volume import Volume
from ..volumes.write import write_labels
from . import schemas
from .data_folder import last_used, read_json
from .describing import describe
from .migration import index_of
from .replies import FORMATS
from .service import ServiceDep

router = APIRouter(prefix="/api", tags=["Our own routes"])

_FORMAT_TITLES = {"nii.gz": "NIfTI, compressed", "nii": "NIfTI", "nrrd": "NRRD", "mha": "MetaImage"}


@router.post("/phantom", status_code=201)
async def add_phantom(request: Request, service: ServiceDep) -> schemas.Scan:
    """Keep the generated phantom that the demo model knows, as if it had been uploaded."""

    def work(_: Event) -> schemas.Scan:
        with service.data.scratch() as folder:
            voxels, _truth, affine = make_phantom(0)
            path = folder / "upload.nii.gz"
            write_labels(voxels, Volume(voxels, affine, "phantom"), path)
            return describe(service.add(path, "phantom"))

    return await service.queued(request, service.scans, work)


@router.post("/scans/lookup")
def look_up(asked: schemas.Ids, service: ServiceDep) -> list[schemas.ListedScan]:
    """List the given scans that the server has, or can restore. This does not count as a use of them."""
    listed = []
    for scan_id in dict.fromkeys(asked.ids):
        for folder in (service.data.scans / scan_id, service.data.trash / scan_id):
            with suppress(OSError, ResourceError, KeyError):  # It is not there, or it is damaged.
                facts = read_json(folder / "scan.json")
                scan = schemas.ListedScan(
                    id=scan_id,
                    name=facts["name"],
                    series=facts.get("about"),
                    shape=facts.get("shape"),
                    corrected=index_of(folder).corrected,
                    last_used=last_used(folder),
                    deleted=folder.parent == service.data.trash,
                )
                listed.append(scan)
    return listed


@router.get("/scans/{scan_id}")
def show(scan_id: str, service: ServiceDep) -> schemas.Scan:
    """A scan, its structures, and the progress of its segmentation."""
    with service.using(service.find(scan_id)) as workspace:
        return describe(workspace)


@router.delete("/scans/{scan_id}", status_code=204)
def delete(scan_id: str, service: ServiceDep) -> None:
    """Move a scan and its labels to the trash, which keeps them for `keep_days`."""
    service.remove(service.find(scan_id))


@router.post("/scans/{scan_id}/restore")
def restore(scan_id: str, service: ServiceDep) -> schemas.Scan:
    """Take a deleted scan back from the trash, with its labels and their history."""
    with service.using(service.restore(scan_id)) as workspace:
        return describe(workspace)


@router.put("/scans/{scan_id}/series")
async def choose_series(scan_id: str, choice: schemas.Choice, request: Request, service: ServiceDep) -> schemas.Scan:
    """Choose one of the scan's `choices`, once."""

    def work(_: Event) -> schemas.Scan:
        with service.using(service.find(scan_id)) as workspace:
            if "shape" in workspace.facts:
                raise HTTPException(409, "This scan has its series. For another one, upload the files again.")
            if choice.index >= len(workspace.facts["choices"]):
                raise InputError(f"index must be below {len(workspace.facts['choices'])}, the number of series.")
            workspace.update_facts(choice=choice.index)
            workspace.scan()
            return describe(workspace)

    return await service.queued(request, service.scans, work)


@router.get("/scans/{scan_id}/image", response_class=Response)
def image(scan_id: str, service: ServiceDep) -> Response:
    """The scan as the model reads it, in HU, as an uncompressed NIfTI file."""
    with service.using(service.find(scan_id)) as workspace:
        volume = workspace.scan().volume
    header = header_for(volume.voxels.shape, volume.affine)
    header.set_data_dtype(volume.voxels.dtype)
    header.set_slope_inter(1, 0)
    header.set_data_offset(header.single_vox_offset)

    def chunks() -> Iterator[bytes]:
        yield header.binaryblock + bytes(4)  # The four bytes say that there are no extensions.
        yield from (plane.tobytes() for plane in volume.voxels.T)

    return StreamingResponse(chunks(), media_type="application/octet-stream")


@router.get("/scans/{scan_id}/outputs")
def outputs(scan_id: str, service: ServiceDep) -> list[schemas.Output]:
    """What can be downloaded for this scan."""
    with service.using(service.find(scan_id)) as workspace:
        volume = workspace.scan().volume
    offered = [schemas.Output(kind=kind, title=f"Label map: {_FORMAT_TITLES.get(kind, kind)}") for kind in FORMATS]
    for kind, writer in WRITERS.items():
        with suppress(Vista3dError):
            writer.check(volume)
            note = ", which holds the patient's identity" if writer.title.startswith("DICOM") else ""
            offered.append(schemas.Output(kind=kind, title=writer.title + note))
    return offered
