"""The routes that list, upload and download the datastore's images and labels, and Slicer's "Next Sample"."""

from threading import Event
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse

from ...common.errors import InputError
from ...volumes.formats import LABEL_SUFFIXES
from ..forms import form_schema
from ..replies import attachment
from ..service import ServiceDep
from ..tickets import without_key
from ..uploads import assemble
from . import images
from .images import FINAL

router = APIRouter(tags=["MONAI Label"])

NewId = Annotated[str, Query(max_length=200)]
Id = Annotated[str, Query(max_length=300)]
"""An id that may end in a ticket's key."""


@router.get("/datastore/")
def datastore(service: ServiceDep, output: str = "stats") -> dict[str, Any]:
    """How many images there are, and how many have a final label. With `output=all`, each image and its labels."""
    labels = images.labels_by_image(service)
    stats = {"total": len(labels), "completed": sum(FINAL in tags for tags in labels.values())}
    if output != "all":
        return stats
    objects = {
        image_id: {"image": {"info": {"name": images.file_name(workspace)}}, "labels": labels.get(image_id, {})}
        for image_id, workspace in images.images_by_id(service).items()
    }
    # After "Next Sample", Slicer looks here for a label to start from, under the id that it was given.
    for ticket in service.tickets.current():
        if "original" in labels.get(without_key(ticket), ()):
            objects[ticket] = objects[without_key(ticket)]
    return stats | {"objects": objects}


@router.put("/datastore/", openapi_extra=form_schema(params="JSON.", file="The scan."))
async def add_image(request: Request, service: ServiceDep, image: NewId = "") -> dict[str, str]:
    """Keep a scan under the id `image`. An id that has ever stood for another scan is refused."""
    async with service.receiving(request, service.scans) as form:

        def work(_: Event) -> str:
            path, name = assemble(form.files, form.folder)
            image_id = image or name
            if image_id != without_key(image_id):
                raise InputError("That name ends like the id of a sample. Rename your volume.")
            images.add_image(service, path, image_id)
            return image_id

        return {"image": await service.queued(request, service.scans, work)}


@router.delete("/datastore/")
def remove_image(id: Id, service: ServiceDep) -> dict[str, str]:
    """Move an image and its saved labels to the trash."""
    service.remove(images.find_image(service, id))
    return {}


@router.get("/datastore/image", response_class=Response)
def download_image(image: Id, service: ServiceDep) -> Response:
    """The scan, as it was uploaded."""
    workspace = images.find_image(service, image)
    return FileResponse(workspace.upload, headers=attachment(images.file_name(workspace)))


@router.put("/datastore/label", openapi_extra=form_schema(params="JSON.", label="The file."))
async def save_label(image: Id, request: Request, service: ServiceDep, tag: NewId = "") -> dict[str, str]:
    """Keep a label map that lies on this image. The file is kept as it is, and so is every earlier one."""
    async with service.receiving(request, service.clicks) as form:
        workspace = images.find_image(service, image)
        suffix = form.files[0].suffix((".seg.nrrd", *LABEL_SUFFIXES)) if len(form.files) == 1 else ""
        if not suffix:
            raise InputError(f"Send one label map, whose name ends in one of {', '.join(LABEL_SUFFIXES)}.")
        facts = images.label_facts(tag or FINAL, suffix, form.params())
        await service.queued(
            request, service.clicks, lambda _: images.save_label(service, workspace, form.files[0], facts)
        )
    return {"image": without_key(image), "label": without_key(image), "tag": facts["tag"]}


@router.get("/datastore/label", response_class=Response)
def download_label(label: Id, service: ServiceDep, tag: NewId = "") -> Response:
    """The label map that was last saved with this tag. `label` is its image's id."""
    workspace = images.find_image(service, label)
    saved = images.latest_labels(workspace).get(tag or FINAL)
    if saved is None:
        raise HTTPException(404, f"That image has no label with the tag {tag or FINAL!r}.")
    return FileResponse(workspace.folder / "labels" / saved["file"], headers=attachment(f"label{saved['ext']}"))


@router.post("/activelearning/first")
def next_sample(service: ServiceDep) -> dict[str, str]:
    """The first image without a final label. If the server has a token, the id ends in a short-lived download key."""
    waiting = [image_id for image_id, tags in images.labels_by_image(service).items() if FINAL not in tags]
    if not waiting:
        return {}
    image_id = min(waiting)
    workspace = images.find_image(service, image_id)
    return {
        "id": service.tickets.issue(image_id) if service.options.token else image_id,
        "name": images.file_name(workspace),
        "checksum": f"SHA256:{workspace.facts['sha256']}",  # Without it, Slicer shows any cached file of that name.
    }
