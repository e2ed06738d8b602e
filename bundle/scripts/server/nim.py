"""The protocol of NVIDIA's VISTA-3D NIM."""

import json
from threading import Event
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field

from ..anatomy import classes as table
from ..anatomy.prompts import click_prompt
from ..outputs.result import Result
from ..runtime.scan import OpenScan
from ..version import __version__
from .fetch import fetch
from .replies import download, render
from .schemas import Name, Point, Strict
from .service import Served
from .uploads import assemble, calling

router = APIRouter(prefix="/v1", tags=["VISTA-3D NIM"])


class Prompts(Strict):
    classes: list[Name] | None = Field(default=None, description="Names or ids.", max_length=512)
    points: dict[str, Annotated[list[Point], Field(min_length=1, max_length=200)]] | None = Field(
        default=None, description="From a class's name or id to voxel indices that lie inside it.", max_length=200
    )


class Inference(BaseModel):
    image: str = Field(
        description="A URL, or a path on the server. The operator must have allowed it.", max_length=4096
    )
    prompts: Prompts | None = Field(default=None, description="By default, everything.")


@router.get("/health/live")
@router.get("/health/ready")
async def health(request: Request, service: Served) -> dict[str, str]:
    """The server listens only once the model is warm."""
    if service.failure is not None:
        raise HTTPException(503, "The GPU has failed, and the server is stopping.")
    return {"status": request.url.path.rpartition("/")[2]}


@router.get("/vista3d/info")
def info(service: Served) -> dict[str, Any]:
    labels = table.model_classes(service.model.settings.model.recipe.ctmr)
    return {
        "name": "VISTA3D",
        "description": "Model-labelled, for research use.",
        "version": __version__,
        "labels": labels,
    }


@router.post("/vista3d/inference", response_class=Response)
async def inference(asked: Inference, request: Request, service: Served) -> Response:
    """A zip of the label map, and of labels.json with its names and warnings."""
    prompts, ctmr = asked.prompts or Prompts(), service.model.settings.model.recipe.ctmr
    clicked = {
        click_prompt(points, [1] * len(points), name, None, 0, ctmr, "CT_BODY").class_ids[0]: points
        for name, points in (prompts.points or {}).items()
    }
    classes = [*(prompts.classes or ()), *(class_id for class_id in clicked if table.is_trained(class_id, ctmr))]
    prompt = service.prompt(classes or None)

    def answer(scan: OpenScan, cancel: Event) -> Result:
        # One clicked class alone needs no label map to correct.
        alone = bool(clicked) and (not classes or (len(clicked) == 1 and not prompts.classes))
        result = None if alone else scan.answer(prompt, cancel=cancel, transient=True)
        for class_id, points in clicked.items():
            result = scan.click(points, (), class_id, result, cancel=cancel)
        assert result is not None
        return result

    def work(cancel: Event) -> Response:
        with service.data.scratch() as folder:
            path, name = assemble([fetch(asked.image, folder / "fetched", service.options, cancel)], folder)
            with calling(path, name):
                result = answer(service.model.open(path, name=name), cancel)
            about = json.dumps({"labels": result.names, "warnings": result.warnings}).encode()
            return download(render(result.labelled, ["nii.gz"], folder) | {"labels.json": about}, name)

    with service.scans.place():
        return await service.run(request, service.scans, work)
