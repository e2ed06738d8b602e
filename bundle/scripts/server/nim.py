"""The protocol of NVIDIA's VISTA-3D NIM."""

import asyncio
import json
from threading import Event
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import Field

from ..anatomy.prompts import one_class
from ..common.errors import InputError
from ..outputs.result import Result
from ..runtime.job import Question
from ..runtime.scan import OpenScan
from ..runtime.worker import Progress
from ..version import __version__
from . import fetch
from .jobs import segment_upload
from .replies import result_reply
from .schemas import Name, Point, Strict
from .service import Service, ServiceDep
from .uploads import assemble, renamed_in_errors

router = APIRouter(prefix="/v1", tags=["VISTA-3D NIM"])


class Prompts(Strict):
    """The classes to segment, and points that correct some of them."""

    classes: list[Name] | None = Field(default=None, description="Names or ids.", max_length=512)
    points: dict[str, Annotated[list[Point], Field(min_length=1, max_length=200)]] | None = Field(
        default=None, description="From a class's name or id to voxel indices that lie inside it.", max_length=200
    )


class Inference(Strict):
    """A request to segment one scan."""

    image: str = Field(
        description="A URL, or a file or DICOM folder on the server. The operator must have allowed it.",
        max_length=4096,
    )
    prompts: Prompts | None = Field(default=None, description="By default, everything.")
    local_working_dir: str | None = Field(default=None, description="Refused: the result comes only as the reply.")


@router.get("/health/live")
async def live(service: ServiceDep) -> dict[str, str]:
    """Whether the server works. It answers only once the model is warm."""
    if service.failure is not None:
        raise HTTPException(503, "The GPU has failed, and the server is stopping.")
    return {"status": "live"}


@router.get("/health/ready")
async def ready(service: ServiceDep) -> dict[str, str]:
    """Whether the server would take another scan now."""
    await live(service)
    service.scans.check_room()
    return {"status": "ready"}


@router.get("/vista3d/info")
def info(service: ServiceDep) -> dict[str, Any]:
    """The version, and by id every class that the model can segment."""
    return {
        "name": "VISTA3D",
        "description": "Model-labelled, for research use.",
        "version": __version__,
        "labels": service.model.settings.classes.classes,
    }


@router.post("/vista3d/inference", response_class=Response)
async def inference(asked: Inference, request: Request, service: ServiceDep) -> Response:
    """A zip of the label map, its record, and labels.json with its names and warnings."""
    if asked.local_working_dir:
        raise InputError("This server writes into no folder for a client. Drop local_working_dir, and save the reply.")
    question = _question(service, asked.prompts or Prompts())
    service.scans.check_room()
    with service.data.scratch() as folder:
        if "://" in asked.image:
            files = [await fetch.download(asked.image, folder, service.options, request)]
        else:
            with service.scans.place():
                files = await asyncio.to_thread(fetch.copy_in, asked.image, folder, service.options)

        def work(cancel: Event) -> Response:
            path, name = assemble(files, folder)
            result = segment_upload(service, path, name, question, cancel)
            about = json.dumps({"labels": result.names, "warnings": result.warnings})
            with renamed_in_errors(path, name):
                return result_reply(service, result, ["nii.gz"], {"labels.json": about.encode()})

        return await service.queued(request, service.scans, work)


def _question(service: Service, prompts: Prompts) -> Question:
    """Check the prompts, and return a function that segments their classes and then corrects those with points."""
    table = service.model.settings.classes
    points_of: dict[int, list[Point]] = {}
    for name, points in (prompts.points or {}).items():
        if table.ctmr:
            raise InputError("The CT+MR model takes no clicks. Leave out points.")
        class_id = one_class("Each key of points", name, table)
        if class_id is None:
            raise InputError(f"There is no class {name!r}.")
        points_of.setdefault(class_id, []).extend(points)
    classes = [*(prompts.classes or ()), *(class_id for class_id in points_of if class_id in table.trained)]
    prompt = service.prompt(classes or None)
    # The first click segments its own class, so a separate pass is needed only for other classes.
    has_only_points = bool(points_of) and not prompts.classes
    clicks_suffice = has_only_points and (len(points_of) == 1 or not classes)

    def answer(scan: OpenScan, progress: Progress | None, cancel: Event | None) -> Result:
        result = None if clicks_suffice else scan.answer(prompt, progress, cancel, transient=True)
        for class_id, points in points_of.items():
            result = scan.click(points, (), class_id, result, cancel=cancel)
        assert result is not None
        return result

    return answer
