"""The routes under /api that take scans in and give files out."""

import json
from threading import Event

from fastapi import APIRouter, Request, Response

from ..anatomy import classes as table
from ..common import values
from ..demo.phantom import ORGANS
from ..outputs.structures import Labelled
from ..outputs.writers import WRITERS
from ..version import __version__
from . import schemas
from .editing_routes import describe, structures
from .replies import FORMATS, check_kinds, download, render
from .service import Served
from .uploads import assemble, calling, form_schema, read_form

router = APIRouter(prefix="/api", tags=["Our own routes"])

_SCAN = {
    "file": "A scan or a zip. Repeat it for the files of a DICOM folder, or for a header and its data.",
    "series": "Which DICOM series: a number, a UID or part of a description.",
}
_SEGMENT = _SCAN | {
    "classes": "Names, ids and groups, with commas. By default, everything.",
    "outputs": f"Any of {', '.join((*FORMATS, *WRITERS))}. By default nii.gz. Several files come as a zip.",
}


@router.get("/info")
def info(service: Served) -> schemas.Info:
    """The model, its classes, and the server's limits."""
    ctmr = service.model.settings.model.recipe.ctmr
    known = {i: name for i, name in table.model_classes(ctmr).items() if table.is_trained(i, ctmr)}
    return schemas.Info(
        version=__version__,
        backend=service.model.backend,
        demo=service.options.demo,
        clicks=not ctmr,
        classes=structures({i: name for i, name in known.items() if i not in table.GROUPS}),
        suggested=list(ORGANS.values()) if service.options.demo else [],
        groups={name: list(ids) for name in table.NAMED_GROUPS if len(ids := table.find_group(name, ctmr)) > 1},
        outputs=[*FORMATS, *WRITERS],
        upload_bytes=service.options.upload_bytes,
        keep_days=service.options.keep_days,
    )


@router.post("/segment", openapi_extra=form_schema(**_SEGMENT), response_class=Response)
async def segment_once(request: Request, service: Served) -> Response:
    """Turn a scan into a label map, and keep nothing. The header X-Warnings is a JSON list. Hanging up cancels it."""
    with service.scans.place(), service.data.scratch() as folder:
        form = await read_form(request, folder, service.options.upload_bytes)
        form.allow(_SEGMENT)
        prompt = service.prompt(form.fields.get("classes"))
        check_kinds(kinds := values.words("outputs", form.fields.get("outputs", "")) or FORMATS[:1])

        def work(cancel: Event) -> Response:
            path, name = assemble(form.files, folder)
            with calling(path, name):
                scan = service.model.open(path, name=name, series=form.fields.get("series"))
                warnings = check_kinds(kinds, scan.volume)
                result = scan.answer(prompt, cancel=cancel, transient=True)
                seconds = {**scan.seconds, **result.seconds}
                del scan
                files = render(result.labelled, kinds, folder)
            timing = ", ".join(f"{stage};dur={1000 * value:.1f}" for stage, value in seconds.items())
            return download(
                files, name, {"X-Warnings": json.dumps([*result.warnings, *warnings]), "Server-Timing": timing}
            )

        return await service.run(request, service.scans, work)


@router.post("/scans", openapi_extra=form_schema(**_SCAN), status_code=201)
async def upload(request: Request, service: Served) -> schemas.Scan:
    """Keep a scan, to segment and click on. If the reply has `choices` and no `shape`, choose a series next."""
    with service.scans.place(), service.data.scratch() as folder:
        form = await read_form(request, folder, service.options.upload_bytes)
        form.allow(_SCAN)
        series = form.fields.get("series")

        def work(_: Event) -> schemas.Scan:
            return describe(service.add(*assemble(form.files, folder), choose=series is None, series=series))

        return await service.run(request, service.scans, work)


@router.get("/scans/{scan_id}/download", response_class=Response)
async def download_outputs(scan_id: str, request: Request, service: Served, outputs: str = FORMATS[0]) -> Response:
    """The present labels. `outputs` is as for /api/segment."""
    check_kinds(kinds := values.words("outputs", outputs) or FORMATS[:1])

    def work(_: Event) -> Response:
        with service.using(service.find(scan_id)) as workspace:
            names, hu = dict(workspace.history.step().names), service.model.settings.scan.expects_hu
            labelled = Labelled.of(workspace.scan().volume, workspace.history.array(), names, hu)
        with service.data.scratch() as folder, calling(workspace.upload, labelled.volume.name):
            warnings = json.dumps(check_kinds(kinds, labelled.volume))
            return download(render(labelled, kinds, folder), labelled.volume.name, {"X-Warnings": warnings})

    with service.scans.place():
        return await service.run(request, service.scans, work)
