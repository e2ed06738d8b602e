"""A stored scan, and a change to its labels, as the routes' replies."""

from collections.abc import Mapping
from typing import Annotated, Literal

from fastapi import HTTPException, Query, Response

from ..editing.structures import Structures, flipped_voxels
from ..outputs.segments import default_colour
from . import schemas
from .runs import runs_between
from .workspace import Workspace

ReplyFormat = Literal["runs", "masks"]
Revision = Annotated[int | None, Query(description="The revision that the client has. A stale one gets 412.")]


def check_revision(workspace: Workspace, revision: int | None) -> None:
    """Refuse a request that was meant for other labels than the present ones."""
    if revision not in (None, workspace.editor.history.index.revision):
        raise HTTPException(412, "This scan was changed elsewhere. Fetch its labels again, and then repeat that.")


def describe(workspace: Workspace) -> schemas.Scan:
    """A scan with its structures and progress. This reads no voxels."""
    facts = workspace.facts
    history = workspace.editor.history
    step = history.step()
    structures = [
        schemas.Structure(
            id=class_id,
            name=each.name,
            colour=each.colour or default_colour(class_id),
            level=each.level,
            corrected=each.corrected,
        )
        for class_id, each in step.structures.items()
    ]
    return schemas.Scan(
        id=workspace.id,
        name=facts["name"],
        dicom=facts.get("dicom", False),
        choices=facts.get("choices", []),
        series=facts.get("about"),
        shape=facts.get("shape"),
        affine=facts.get("affine"),
        warnings=[*facts.get("warnings", ()), *step.warnings],
        structures=structures,
        points=schemas.Points(**step.points) if step.points else None,
        revision=history.index.revision,
        can_undo=history.can_undo,
        can_redo=history.can_redo,
        progress=schemas.Progress.model_validate(workspace.task) if workspace.task else None,
    )


def describe_classes(names: Mapping[int, str]) -> list[schemas.Structure]:
    return [schemas.Structure(id=i, name=name, colour=default_colour(i)) for i, name in names.items()]


def change_reply(workspace: Workspace, since: int, before: Structures, reply: ReplyFormat) -> Response:
    """What turns the structures `before`, of the revision `since`, into the present ones."""
    shape = workspace.facts.get("shape") or workspace.scan().shape
    after = workspace.editor.history.structures
    scan = describe(workspace)
    if reply == "masks":
        masks = {i: schemas.Mask(**mask.encode()) for i, mask in flipped_voxels(before, after).items()}
        content = schemas.MaskChange(scan=scan, since=since, masks=masks).model_dump_json()
        return Response(content, media_type="application/json")
    is_wide = workspace.facts["ctmr"] or max([0, *before, *after]) > 255
    change = schemas.Change(scan=scan, since=since, dtype="uint16" if is_wide else "uint8")
    parts = [change.model_dump_json().encode(), b"\n", runs_between(before, after, shape, change.dtype)]
    return Response(b"".join(parts), media_type="application/octet-stream")
