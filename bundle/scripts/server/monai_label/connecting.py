"""The routes with which a client connects: logging in, and the description of the models."""

from typing import Any
from urllib.parse import parse_qs

from fastapi import APIRouter, HTTPException, Request

from ...version import __version__
from ..guard import is_token
from ..service import ServiceDep
from .datastore import datastore
from .inference import CLICKS, SEGMENTATION, numbered, published_names

router = APIRouter(tags=["MONAI Label"])

_DESCRIPTION = "Model-labelled, for research use."


@router.get("/auth/")
def auth(service: ServiceDep) -> dict[str, bool]:
    """Whether clients must log in."""
    return {"enabled": service.options.token is not None}


@router.post("/auth/token")
async def log_in(request: Request, service: ServiceDep) -> dict[str, str]:
    """Log in under any user name, with the server's token as the password."""
    fields = parse_qs((await request.body()).decode(errors="replace"))
    password = fields.get("password", [""])[0]
    if not is_token(password, service.options):
        raise HTTPException(401, "The password must be the server's token.")
    return {"access_token": password, "token_type": "bearer"}


@router.get("/auth/token/valid")
def valid_token() -> dict[str, bool]:
    """Answers 200 to a client that has the token."""
    return {"valid": True}


@router.get("/info/")
def info(service: ServiceDep) -> dict[str, Any]:
    """The models and their labels. An image from `/infer` with `output=image` holds these values."""
    names = published_names(service)
    shared = {"labels": numbered(names), "dimension": 3, "description": _DESCRIPTION}
    models = {SEGMENTATION: shared | {"type": "segmentation", "config": {"classes": ""}}}
    if not service.model.settings.model.ctmr:
        models[CLICKS] = shared | {"type": "deepgrow", "config": {}}
    return {
        "name": "VISTA3D",
        "description": _DESCRIPTION,
        "version": __version__,
        "labels": names,
        "models": models,
        "strategies": {"first": {"description": "The first image that has no final label."}},
        "datastore": datastore(service),
        "trainers": {},
        "scoring": {},
        "train_stats": {},
    }
