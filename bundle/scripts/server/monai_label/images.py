"""The datastore: scans that go by an id of their client's choosing, and the labels that were saved for them.

An id stands for the same voxels for ever, even after its scan has been deleted. Slicer sends nothing that tells one
user from another, and goes on using an id for as long as its scene is open. If the id could pass to another scan,
that user would get another patient's labels.
"""

import hashlib
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from fastapi import HTTPException

from ...common.atomic import write_json
from ...common.errors import ResourceError
from ...outputs.label_files.grid import Grid
from ...outputs.label_files.read import read_label_file
from ..data_folder import DataFolder, list_scans, read_json
from ..service import Service
from ..tickets import without_key
from ..uploads import Upload, renamed_in_errors, safe_name
from ..workspace import Workspace

FINAL = "final"
"""The tag of a finished label."""
_SAME_PLACE_MM = 1e-3
_names_lock = threading.Lock()
"""Held while an id is checked and bound, so that two uploads cannot both get it."""


def images_by_id(service: Service) -> dict[str, Workspace]:
    """The datastore's scans. If the same one is stored twice, as after a restore, the earlier gets a longer id."""
    images: dict[str, Workspace] = {}
    for workspace in sorted(service.workspaces(), key=lambda workspace: -workspace.facts["created"]):
        image_id = workspace.facts.get("image")
        if image_id in images:
            image_id = f"{image_id} (earlier, {workspace.id[:8]})"
        if image_id is not None:
            images[image_id] = workspace
    return images


def find_image(service: Service, image_id: str) -> Workspace:
    """Look an image up, which counts as a use of it."""
    image_id = without_key(image_id)
    workspace = images_by_id(service).get(image_id)
    if workspace is None:
        raise HTTPException(404, f"There is no image {image_id!r}. Upload the volume first.")
    return service.find(workspace.id)


def add_image(service: Service, upload: Path, image_id: str) -> None:
    """Keep a scan under an id that is new, or that already stands for these voxels."""
    with upload.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    added = service.add(upload, safe_name(image_id), sha256=sha256)
    try:
        content = _describe_content(added)
        with _names_lock:
            stored = images_by_id(service).get(image_id)
            if stored is not None and stored.facts["ctmr"] != added.facts["ctmr"]:
                stored = None  # It was uploaded for another model, so this one takes its place.
            name_file = _name_file(service.data, image_id)
            earlier = read_json(name_file) if name_file.exists() else None
            if stored is not None and "voxels" not in (earlier or {}):  # An older release stored it.
                with service.using(stored):
                    earlier = _describe_content(stored)
            if earlier is not None and not _is_same(earlier, content):
                raise HTTPException(409, f"The name {image_id!r} belongs to another scan. Rename your volume.")
            write_json(content, name_file)
            if stored is None:
                added.update_facts(image=image_id)
            else:
                service.find(stored.id)
    finally:
        if "image" not in added.facts:  # It was refused, or the id already has these voxels.
            service.remove(added, "as a second upload under one name", for_good=True)


def reserve_stored_ids(data: DataFolder) -> None:
    """Bind the ids of stored scans to their files, where the release that stored them did not."""
    for scan in list_scans(data.root):
        image_id = scan.facts.get("image")
        if isinstance(image_id, str) and not _name_file(data, image_id).exists():
            write_json({"sha256": scan.facts.get("sha256")}, _name_file(data, image_id))


def file_name(workspace: Workspace) -> str:
    """What an image's download is called."""
    return f"{workspace.facts['name']}{workspace.upload.name.removeprefix('upload')}"


def save_label(service: Service, workspace: Workspace, label: Upload, facts: dict[str, Any]) -> None:
    """Keep a label map as it is, beside every earlier one, if it can be read and lies on this scan."""
    path = label.path.rename(label.path.with_name(f"label{facts['ext']}"))
    with service.using(workspace):
        grid = Grid.of(workspace.scan().volume)
        with (
            service.within_memory(),
            renamed_in_errors(path, "The label"),
            renamed_in_errors(workspace.upload, workspace.facts["name"]),
        ):
            read_label_file(path, grid, service.model.settings.classes.names)  # Only to check it: any names do.
        folder = workspace.folder / "labels"
        folder.mkdir(exist_ok=True)
        numbers = [int(file.name[:6]) for file in folder.glob("[0-9]" * 6 + ".*")]
        stem = f"{max(numbers, default=0) + 1:06}"
        saved = path.rename(folder / f"{stem}{facts['ext']}")
        write_json(facts | {"file": saved.name}, folder / f"{stem}.json")


def label_facts(tag: str, suffix: str, params: dict[str, Any]) -> dict[str, Any]:
    """What the datastore's listing says of a label that is saved now."""
    return {"tag": tag, "ext": suffix, "info": {"ts": int(time.time()), "params": params}}


def latest_labels(workspace: Workspace) -> dict[str, dict[str, Any]]:
    """By tag, the facts of the label that was saved last."""
    labels = {}
    for file in sorted(workspace.folder.glob("labels/*.json")):
        facts = read_json(file)
        if not {"tag", "ext", "file"} <= facts.keys():
            raise ResourceError(f"{file} is damaged. Restore it from a backup, or move its folder away.")
        labels[facts["tag"]] = facts
    return labels


def labels_by_image(service: Service) -> dict[str, dict[str, dict[str, Any]]]:
    """`latest_labels` of every image. One whose labels are damaged is set aside, so that the others can be listed."""
    listing = {}
    for image_id, workspace in images_by_id(service).items():
        try:
            listing[image_id] = latest_labels(workspace)
        except ResourceError as error:
            service.set_aside(workspace, error)
    return listing


def _name_file(data: DataFolder, image_id: str) -> Path:
    """The file that binds an id to its voxels. It outlives the scan, so it holds only a hash of the id."""
    return data.names / f"{hashlib.sha256(image_id.encode(errors='replace')).hexdigest()}.json"


def _describe_content(workspace: Workspace) -> dict[str, Any]:
    """What an id is bound to: the hash of the uploaded file, that of its voxels, and where those lie."""
    volume = workspace.scan().volume
    voxels = xxhash.xxh128(repr(volume.voxels.shape).encode())
    voxels.update(volume.voxels.ravel("F").data)
    return {"sha256": workspace.facts["sha256"], "voxels": voxels.hexdigest(), "affine": volume.affine.tolist()}


def _is_same(earlier: dict[str, Any], content: dict[str, Any]) -> bool:
    """Whether two uploads are one file, or hold the same voxels in the same place, as after Slicer saves it anew."""
    if earlier.get("sha256") == content["sha256"]:
        return True
    if earlier.get("voxels") != content["voxels"]:
        return False
    return np.allclose(earlier["affine"], content["affine"], rtol=0, atol=_SAME_PLACE_MM)
