"""The routes for sessions: scans that are kept outside the datastore, for the one client that has their id."""

from threading import Event
from typing import Any

from fastapi import APIRouter, Request

from ..forms import form_schema
from ..service import ServiceDep
from ..uploads import assemble

router = APIRouter(prefix="/session", tags=["MONAI Label"])


@router.put("/", openapi_extra=form_schema(files="A scan, or the files of a DICOM series."))
async def create_session(request: Request, service: ServiceDep) -> dict[str, Any]:
    """Keep a scan privately."""
    async with service.receiving(request, service.scans) as form:

        def work(_: Event) -> str:
            return service.add(*assemble(form.files, form.folder)).id

        session_id = await service.queued(request, service.scans, work)
    return {"session_id": session_id, "session_info": session(session_id, service)}


@router.get("/{session_id}")
def session(session_id: str, service: ServiceDep) -> dict[str, Any]:
    """A session's scan and age."""
    facts = service.find(session_id).facts
    return {"name": session_id, "image": facts["name"], "create_ts": int(facts["created"])}


@router.delete("/{session_id}")
def remove_session(session_id: str, service: ServiceDep) -> dict[str, Any]:
    """Erase a session's scan. If somebody has worked on its labels in the page, it goes to the trash."""
    removed = session(session_id, service)
    workspace = service.find(session_id)
    service.remove(workspace, "at the end of its session", for_good=not workspace.holds_user_work)
    return removed
