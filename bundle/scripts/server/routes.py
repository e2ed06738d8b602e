"""Our own routes that take scans in and give files out, and those that describe the server."""

from threading import Event

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ..demo.phantom import ORGANS
from ..outputs.writers import WRITERS
from ..version import __version__
from . import schemas
from .describing import Revision, check_revision, describe, describe_classes
from .forms import form_schema
from .jobs import segment_upload
from .replies import FORMATS, outputs_among, parse_kinds, result_reply
from .service import ServiceDep
from .uploads import assemble, renamed_in_errors

router = APIRouter(tags=["Our own routes"])

_SCAN_FIELDS = {
    "file": "A scan or a zip. Repeat it for the files of a DICOM folder, or for a header and its data.",
    "series": "Which DICOM series: a number, a UID or part of a description.",
}
_SEGMENT_FIELDS = _SCAN_FIELDS | {
    "classes": "Names, ids and groups, with commas. By default, everything.",
    "outputs": f"Any of {', '.join((*FORMATS, *WRITERS))}. By default nii.gz. Several files come as a zip.",
}


@router.get("/metrics", response_class=Response)
def metrics(service: ServiceDep) -> Response:
    """Requests, queue lengths, the time for each stage, and memory, in Prometheus's text format."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/api/info")
def info(service: ServiceDep) -> schemas.Info:
    """The model, its classes, and the server's limits."""
    table = service.model.settings.classes
    return schemas.Info(
        version=__version__,
        backend=service.model.backend,
        demo=service.options.demo,
        clicks=not table.ctmr,
        classes=describe_classes(table.classes),
        suggested=list(ORGANS.values()) if service.options.demo else [],
        groups={name: list(ids) for name, ids in table.groups.items()},
        outputs=[*FORMATS, *WRITERS],
        upload_bytes=service.options.upload_bytes,
        keep_days=service.options.keep_days,
    )


@router.post("/api/segment", openapi_extra=form_schema(**_SEGMENT_FIELDS), response_class=Response)
async def segment_once(request: Request, service: ServiceDep) -> Response:
    """Turn a scan into a label map, and keep nothing. The header X-Warnings is a JSON list. Hanging up cancels it."""
    async with service.receiving(request, service.scans) as form:
        form.allow(_SEGMENT_FIELDS)
        prompt = service.prompt(form.fields.get("classes"))
        kinds = parse_kinds(form.fields.get("outputs", ""))

        def work(cancel: Event) -> Response:
            path, name = assemble(form.files, form.folder)
            series = form.fields.get("series")
            result = segment_upload(service, path, name, prompt, cancel, series, outputs_among(kinds))
            with renamed_in_errors(path, name):
                return result_reply(service, result, kinds)

        return await service.queued(request, service.scans, work)


@router.post("/api/scans", openapi_extra=form_schema(**_SCAN_FIELDS), status_code=201)
async def upload(request: Request, service: ServiceDep) -> schemas.Scan:
    """Keep a scan, to segment and click on. If the reply has `choices` and no `shape`, choose a series next."""
    async with service.receiving(request, service.scans) as form:
        form.allow(_SCAN_FIELDS)
        series = form.fields.get("series")

        def work(_: Event) -> schemas.Scan:
            path, name = assemble(form.files, form.folder)
            return describe(service.add(path, name, choose=series is None, series=series))

        return await service.queued(request, service.scans, work)


@router.get("/api/scans/{scan_id}/download", response_class=Response)
async def download(
    scan_id: str, request: Request, service: ServiceDep, outputs: str = FORMATS[0], revision: Revision = None
) -> Response:
    """The present labels. `outputs` and the header X-Warnings are as for /api/segment."""
    kinds = parse_kinds(outputs)

    def work(_: Event) -> Response:
        with service.using(service.find(scan_id)) as workspace:
            check_revision(workspace, revision)
            result = workspace.result()
        with renamed_in_errors(workspace.upload, workspace.facts["name"]):
            return result_reply(service, result, kinds)

    return await service.queued(request, service.scans, work)
