"""MONAI Label's protocol, as its 3D Slicer plugin speaks it. All its clients share one datastore, as they do there."""

import json
import secrets
import threading
import time
from pathlib import Path
from threading import Event
from typing import Annotated, Any, Literal
from urllib.parse import parse_qs

import numpy as np
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from ..common import identity, values
from ..common.atomic import write_json
from ..common.errors import InputError
from ..outputs.result import Result
from ..runtime.scan import OpenScan
from ..version import __version__
from ..volumes.formats import LABEL_SUFFIXES
from ..volumes.write import write_labels
from .data_folder import read_json
from .guard import is_token
from .replies import attachment, download
from .service import Served, Service
from .uploads import assemble, calling, form_schema, read_form, shown
from .workspace import Workspace

router = APIRouter(tags=["MONAI Label"])

SEGMENTATION, CLICKS = "vista3d", "vista3d_clicks"
MOST_POINTS = 200
_DTYPES = ("uint8", "uint16", "int16", "int32", "float32")
_Id = Annotated[str, Query(max_length=200)]
_naming = threading.Lock()


@router.get("/auth/")
def auth(service: Served) -> dict[str, bool]:
    return {"enabled": service.options.token is not None}


@router.post("/auth/token")
async def log_in(request: Request, service: Served) -> dict[str, str]:
    """The password is the server's token, under any user name."""
    password = parse_qs((await request.body()).decode(errors="replace")).get("password", [""])[0]
    if not is_token(password, service.options):
        raise HTTPException(401, "The password must be the server's token.")
    return {"access_token": password, "token_type": "bearer"}


@router.get("/auth/token/valid")
def valid_token() -> dict[str, bool]:
    return {"valid": True}


@router.get("/info/")
def info(service: Served) -> dict[str, Any]:
    names, about = service.prompt(None).names, "Model-labelled, for research use."
    model = {"labels": _numbered(names), "dimension": 3, "description": about}
    models = {SEGMENTATION: model | {"type": "segmentation", "config": {"classes": ""}}}
    if not service.model.settings.model.recipe.ctmr:
        models[CLICKS] = model | {"type": "deepgrow", "config": {}}
    return {
        "name": "VISTA3D",
        "description": about,
        "version": __version__,
        "labels": names,
        "models": models,
        "strategies": {"first": {"description": "The first image that has no final label."}},
        "datastore": datastore(service),
        **{section: {} for section in ("trainers", "scoring", "train_stats")},
    }


@router.post("/infer/{model}", openapi_extra=form_schema(params="JSON.", file="In place of a stored image."))
async def infer(
    model: str,
    request: Request,
    service: Served,
    image: _Id = "",
    session_id: _Id = "",
    output: Literal["all", "image", "json"] = "all",
) -> Response:
    """The n-th of the reply's `label_names` has the value n."""
    if model not in (SEGMENTATION, CLICKS):
        raise HTTPException(404, f"There is no model {model[:40]!r}. Use {SEGMENTATION} or {CLICKS}.")
    lane = service.clicks if model == CLICKS else service.scans
    with lane.place(), service.data.scratch() as folder:
        form = await read_form(request, folder, service.options.upload_bytes)
        params = form.params()
        dtype = values.choice("result_dtype", params.get("result_dtype") or "uint8", _DTYPES)

        def work(cancel: Event) -> Response:
            if form.named("file"):
                path, name = assemble(form.named("file"), folder)
                with calling(path, name):
                    scan = service.model.open(path, name=name)
            else:
                with service.using(service.find(session_id) if session_id else _image(service, image)) as workspace:
                    scan, path, name = workspace.scan(), workspace.upload, workspace.facts["name"]
            own = next(filter(path.name.endswith, LABEL_SUFFIXES), LABEL_SUFFIXES[0])
            suffix = values.choice("result_extension", params.get("result_extension") or own, LABEL_SUFFIXES)
            with calling(path, name):
                result = _click(scan, params, cancel) if model == CLICKS else _segment(service, scan, params, cancel)
            labels, names = _renumbered(result, [params["label"]] if model == CLICKS and params.get("label") else None)
            reply = {"label_names": _numbered(names), "warnings": result.warnings, "latencies": result.seconds}
            if output == "json":
                return JSONResponse(reply)
            write_labels(labels, scan.volume, file := folder / f"{secrets.token_hex(8)}{suffix}", dtype)
            return download({file.name: file.read_bytes()}, "") if output == "image" else _multipart(reply, file)

        return await service.run(request, lane, work)


@router.put("/session/", openapi_extra=form_schema(files="A scan, or the files of a DICOM series."))
async def create_session(request: Request, service: Served) -> dict[str, Any]:
    with service.scans.place(), service.data.scratch() as folder:
        form = await read_form(request, folder, service.options.upload_bytes)
        workspace = await service.run(request, service.scans, lambda _: service.add(*assemble(form.files, folder)))
    return {"session_id": workspace.id, "session_info": session(workspace.id, service)}


@router.get("/session/{session_id}")
def session(session_id: str, service: Served) -> dict[str, Any]:
    facts = service.find(session_id).facts
    return {"name": session_id, "image": facts["name"], "create_ts": int(facts["created"])}


@router.delete("/session/{session_id}")
def remove_session(session_id: str, service: Served) -> dict[str, Any]:
    removed = session(session_id, service)
    service.remove(service.find(session_id))
    return removed


@router.get("/datastore/")
def datastore(service: Served, output: str = "stats") -> dict[str, Any]:
    objects = {
        name: {"image": {"info": {"name": _filename(workspace)}}, "labels": _saved(workspace)}
        for name, workspace in _images(service).items()
    }
    stats = {"total": len(objects), "completed": sum("final" in entry["labels"] for entry in objects.values())}
    return stats | {"objects": objects} if output == "all" else stats


@router.put("/datastore/", openapi_extra=form_schema(params="JSON.", file="The scan."))
async def add_image(request: Request, service: Served, image: _Id = "") -> dict[str, str]:
    """Only the client that uploaded an image may put another scan under its id."""
    with service.scans.place(), service.data.scratch() as folder:
        form = await read_form(request, folder, service.options.upload_bytes)
        owner = [str(form.params().get("client_id")), request.client and request.client.host]

        def work(_: Event) -> str:
            path, name = assemble(form.files, folder)
            image_id, digest = image or name, identity.sha256(path)
            added = service.add(path, shown(image_id), sha256=digest, owner=owner)
            with _naming:
                earlier = _images(service).get(image_id)
                if earlier and (earlier.facts["sha256"] == digest or earlier.facts["owner"] != owner):
                    service.remove(added)
                    if earlier.facts["sha256"] == digest:
                        return image_id
                    raise HTTPException(409, f"Somebody else's scan is called {image_id!r}. Rename your volume.")
                if earlier and earlier.is_precious:
                    earlier.note(image=f"{image_id} (replaced {time.strftime('%Y-%m-%d')}, {secrets.token_hex(2)})")
                elif earlier:
                    service.remove(earlier)
                added.note(image=image_id)
            return image_id

        return {"image": await service.run(request, service.scans, work)}


@router.delete("/datastore/")
def remove_image(id: _Id, service: Served) -> dict[str, str]:
    """Delete an image and its saved labels for good."""
    service.remove(_image(service, id))
    return {}


@router.get("/datastore/image", response_class=Response)
def download_image(image: _Id, service: Served) -> Response:
    workspace = _image(service, image)
    return FileResponse(workspace.upload, headers=attachment(_filename(workspace)))


@router.put("/datastore/label", openapi_extra=form_schema(params="JSON.", label="The file."))
async def save_label(image: _Id, request: Request, service: Served, tag: _Id = "") -> dict[str, str]:
    """The file is kept as it is, and so is every earlier one."""
    workspace = _image(service, image)
    with service.scans.place(), service.data.scratch() as folder:
        form = await read_form(request, folder, service.options.upload_bytes)
        if len(form.files) != 1 or not (suffix := form.files[0].suffix((".seg.nrrd", *LABEL_SUFFIXES))):
            raise InputError(f"Send one label map, whose name ends in one of {', '.join(LABEL_SUFFIXES)}.")
        facts = {"tag": tag or "final", "ext": suffix, "info": {"ts": int(time.time()), "params": form.params()}}

        def work(_: Event) -> None:
            with service.using(workspace):
                (labels := workspace.folder / "labels").mkdir(exist_ok=True)
                stem = f"{1 + len(list(labels.iterdir())):06}"
                form.files[0].path.rename(labels / f"{stem}{suffix}")
                write_json(facts | {"file": f"{stem}{suffix}"}, labels / f"{stem}.json")

        await service.run(request, service.clicks, work)
    return {"image": image, "label": image, "tag": tag or "final"}


@router.get("/datastore/label", response_class=Response)
def download_label(label: _Id, service: Served, tag: _Id = "") -> Response:
    if (saved := _saved(workspace := _image(service, label)).get(tag or "final")) is None:
        raise HTTPException(404, f"That image has no label with the tag {tag!r}.")
    return FileResponse(workspace.folder / "labels" / saved["file"], headers=attachment(f"label{saved['ext']}"))


@router.post("/activelearning/first")
def next_sample(service: Served) -> dict[str, str]:
    waiting = (item for item in sorted(_images(service).items()) if "final" not in _saved(item[1]))
    return next(({"id": name, "name": _filename(workspace)} for name, workspace in waiting), {})


def _segment(service: Service, scan: OpenScan, params: dict[str, Any], cancel: Event) -> Result:
    return scan.answer(service.prompt(params.get("classes") or None), cancel=cancel, transient=True)


def _click(scan: OpenScan, params: dict[str, Any], cancel: Event) -> Result:
    sides = [params.get(side) or [] for side in ("foreground", "background")]
    if not all(isinstance(points, list) and len(points) <= MOST_POINTS for points in sides):
        raise InputError(f"foreground and background must be lists of at most {MOST_POINTS} points each.")
    return scan.click(sides[0], sides[1], params.get("label") or None, cancel=cancel)


def _renumbered(result: Result, names: list[str] | None) -> tuple[Any, list[str]]:
    """The plugin keeps only the order of the names, and in places counts only segments that are not empty."""
    if names is not None:
        return np.minimum(result.labels, 1), [str(name) for name in names]
    # By runs, of which there are far fewer than voxels.
    flat = result.labels.ravel("F")
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    found = np.setdiff1d(flat[starts], [0])
    ranks = np.searchsorted(found, flat[starts], "right").astype(flat.dtype)
    labels = np.repeat(ranks, np.diff(starts, append=flat.size)).reshape(result.labels.shape, order="F")
    return labels, [result.names[class_id] for class_id in found.tolist()]


def _numbered(names: Any) -> dict[str, int]:
    return {name: value for value, name in enumerate(names, start=1)}


def _multipart(params: dict[str, Any], image: Path) -> Response:
    boundary = secrets.token_hex(16)
    start = f"--{boundary}\r\nContent-Disposition: form-data; name="
    text = f'{start}"params"\r\nContent-Type: application/json\r\n\r\n{json.dumps(params)}\r\n'
    text += f'{start}"image"; filename="{image.name}"\r\nContent-Type: application/octet-stream\r\n\r\n'
    body = b"".join([text.encode(), image.read_bytes(), f"\r\n--{boundary}--\r\n".encode()])
    return Response(body, media_type=f"multipart/form-data; boundary={boundary}")


def _images(service: Service) -> dict[str, Workspace]:
    return {workspace.facts["image"]: workspace for workspace in service.workspaces() if "image" in workspace.facts}


def _image(service: Service, image_id: str) -> Workspace:
    if (workspace := _images(service).get(image_id)) is None:
        raise HTTPException(404, f"There is no image {image_id!r}. Upload the volume first.")
    return workspace


def _filename(workspace: Workspace) -> str:
    return f"{workspace.facts['name']}{workspace.upload.name.removeprefix('upload')}"


def _saved(workspace: Workspace) -> dict[str, Any]:
    """The latest label of each tag."""
    return {facts["tag"]: facts for facts in map(read_json, sorted((workspace.folder / "labels").glob("*.json")))}
