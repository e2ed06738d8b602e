"""The routes under /api/scans that read and edit a stored scan's labels. Each edit is one call of its `Editor`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from threading import Event
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from ..anatomy.prompts import Prompt
from ..common.errors import Cancelled, InputError
from ..editing.editor import Editor
from ..outputs.label_files.read import UnnamedLabelsError
from . import schemas
from .describing import ReplyFormat, Revision, change_reply, check_revision, describe
from .forms import form_schema
from .jobs import segment_stored
from .monitoring import log_failure
from .service import Service, ServiceDep
from .uploads import assemble, renamed_in_errors
from .workspace import Task, Workspace

router = APIRouter(prefix="/api/scans/{scan_id}", tags=["Our own routes"])

_Reply = Annotated[ReplyFormat, Query(description="`runs` gives a Change, and `masks` a MaskChange.")]
_CHANGE: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"model": schemas.Change | schemas.MaskChange}},
}
_LABEL_FIELDS = {
    "file": "A label map on the scan's grid, a Slicer segmentation, a DICOM SEG or an RTSTRUCT.",
    "names": "For a file that does not name its labels: vista3d, totalsegmentator, or numbers for 'label 1'.",
}
_NAMES = {
    None: None,
    "vista3d": "vista3d",
    "totalsegmentator": "totalsegmentator",
    "numbers": {class_id: f"label {class_id}" for class_id in range(1, 256)},
}
"""What a client may give as `names`. Any other text would be read as a path on the server."""


@dataclass
class _EditRequest:
    """What every editing route takes beside its body."""

    scan_id: str
    request: Request
    service: ServiceDep
    reply: _Reply = "runs"
    revision: Revision = None

    async def apply(self, edit: Callable[[Editor], object]) -> Response:
        """Run an edit in the queue of clicks, and reply with what it changed."""

        def work(_: Event) -> Response:
            with self.service.using(self.service.find(self.scan_id)) as workspace:
                _check_editable(workspace, self.revision)
                history = workspace.editor.history
                since = history.index.revision
                before = history.structures
                with renamed_in_errors(workspace.upload, workspace.facts["name"]):
                    edit(workspace.editor)
                return change_reply(workspace, since, before, self.reply)

        return await self.service.queued(self.request, self.service.clicks, work)


_Edit = Annotated[_EditRequest, Depends()]


@router.get("/labels", **_CHANGE)
def labels(scan_id: str, service: ServiceDep, reply: _Reply = "runs") -> Response:
    """All the labels, as the change since revision 0."""
    with service.using(service.find(scan_id)) as workspace:
        return change_reply(workspace, 0, {}, reply)


@router.put("/labels", openapi_extra=form_schema(**_LABEL_FIELDS), **_CHANGE)
async def load_labels(edit: _Edit) -> Response:
    """Replace all structures with those of a file, as one step."""
    async with edit.service.receiving(edit.request, edit.service.clicks) as form:
        form.allow(_LABEL_FIELDS)
        names = form.fields.get("names")
        if names not in _NAMES:
            raise InputError("names must be vista3d, totalsegmentator or numbers, or left out for the file's own.")

        def load(editor: Editor) -> None:
            path, name = assemble(form.files, form.folder)
            with renamed_in_errors(path, name), edit.service.within_memory():
                try:
                    editor.load(path, _NAMES[names])
                except UnnamedLabelsError:
                    raise InputError(
                        f"{name} does not name its labels. Load it again, and choose whose names its values have: "
                        "VISTA3D's, TotalSegmentator's, or just their numbers."
                    ) from None

        return await edit.apply(load)


@router.post("/clicks", **_CHANGE)
async def click(asked: schemas.Click, edit: _Edit) -> Response:
    """Add one point to a structure. Another one of its layer loses voxels only if an inside point lies on it."""
    return await edit.apply(lambda editor: editor.click(asked.structure, asked.point, asked.inside))


@router.post("/strokes", **_CHANGE)
async def stroke(asked: schemas.Stroke, edit: _Edit) -> Response:
    """Paint or erase in one structure. Other structures stay as they are, and later clicks spare these voxels."""

    def draw(editor: Editor) -> None:
        tool = editor.erase if asked.erase else editor.paint
        tool(asked.structure, asked.points, asked.radius_mm, axis=asked.axis, hu=asked.hu)

    return await edit.apply(draw)


@router.patch("/structures/{structure_id}", **_CHANGE)
async def change_structure(structure_id: int, asked: schemas.StructureChange, edit: _Edit) -> Response:
    """Rename or recolour a structure. A name from or to a class changes its id too."""
    return await edit.apply(lambda editor: editor.change(structure_id, name=asked.name, colour=asked.colour))


@router.post("/structures/{structure_id}/largest-piece", **_CHANGE)
async def keep_largest_piece(structure_id: int, edit: _Edit) -> Response:
    """Remove all but a structure's largest connected piece."""
    return await edit.apply(lambda editor: editor.keep_largest_piece(structure_id))


@router.delete("/structures/{structure_id}", **_CHANGE)
async def delete_structure(structure_id: int, edit: _Edit) -> Response:
    """Remove a structure. What lies under it stays."""
    return await edit.apply(lambda editor: editor.delete(structure_id))


@router.post("/undo", **_CHANGE)
async def undo(edit: _Edit) -> Response:
    """Take back the last step."""
    return await edit.apply(Editor.undo)


@router.post("/redo", **_CHANGE)
async def redo(edit: _Edit) -> Response:
    """Do again what was last undone."""
    return await edit.apply(Editor.redo)


@router.post("/segmentation", status_code=202)
def start_segmentation(
    scan_id: str, service: ServiceDep, asked: schemas.Classes | None = None, revision: Revision = None
) -> schemas.Scan:
    """Start to segment classes, and then poll the scan. Its other structures, and corrected ones, are kept."""
    asked = asked or schemas.Classes(classes=None, replace_corrected=False)
    prompt = service.prompt(asked.classes)
    task = Task()
    with service.using(service.find(scan_id)) as workspace:
        _check_editable(workspace, revision)
        place = ExitStack()
        place.enter_context(service.scans.place())
        workspace.task = task
        running = service.submit(
            service.scans, lambda: _segment(service, workspace, prompt, asked.replace_corrected, task), task.cancel
        )
        running.add_done_callback(lambda _: place.close())
        return describe(workspace)


@router.delete("/segmentation", status_code=204)
def cancel_segmentation(scan_id: str, service: ServiceDep) -> None:
    """Stop the segmentation after its present window. The labels stay as they were."""
    with service.using(service.find(scan_id)) as workspace:
        if workspace.task is not None:
            workspace.task.cancel.set()


def _segment(service: Service, workspace: Workspace, prompt: Prompt, replace_corrected: bool, task: Task) -> None:
    """Run a segmentation, and note its outcome in `task`. The lock is free meanwhile, so that clients can poll."""
    try:
        result = segment_stored(service, workspace, prompt, task.cancel, task.advance)
        with service.using(workspace):
            if not task.cancel.is_set():
                workspace.editor.add_segmentation(result, replace_corrected)
                task.outcome = "done"
    except (Cancelled, HTTPException):
        task.outcome = "cancelled"
    except Exception as error:
        task.error = str(error)
        task.outcome = "failed"
        log_failure(error)
        raise


def _check_editable(workspace: Workspace, revision: int | None) -> None:
    """Refuse an edit during a segmentation, or one that was meant for other labels than the present ones."""
    if workspace.task is not None and workspace.task.active:
        raise HTTPException(409, "This scan is being segmented. Wait for that, or cancel it.")
    check_revision(workspace, revision)
