"""What a server says of its model, and the settings that a client takes over from that."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NoReturn

from ..anatomy.table import ClassTable
from ..common import identity
from ..common.errors import InputError
from ..config.settings import EditedTransforms, ModelSettings, Settings
from ..outputs.record import describe_versions
from .wire import PROTOCOL

Description = Mapping[str, Any]
"""A server's model as JSON, from `describe_model`."""

_DESCRIBED_APART = ("device", "transforms", "engine_cache", "checkpoint", "hub_file", "required_folders")
"""The fields of `ModelSettings` that belong to one machine or are not JSON, so that a client cannot just copy them."""
_PLAIN_FIELDS = [field.name for field in fields(ModelSettings) if field.name not in _DESCRIBED_APART]
_CONFIG_KEYS = {"spacing": "resample_to_spacing", "architecture": "model"}
"""The key in a config file of each field that has another name there."""
_WEIGHTS_KEYS = {"infer#ckpt_name", "bundle_root", "weights_dir"}
"""The keys by which a user chooses the weights, beside those under `huggingface`."""


def describe_model(settings: Settings, weights_sha256: str, device: str, backend: str) -> Description:
    """Describe a loaded model for its clients, with no path of the server's.

    Its `fingerprint` is a hash of all that decides the labels. A client sends it back with each request, so that a
    server that has restarted with another model can refuse.
    """
    model = settings.model
    decisive = {
        "settings": {name: _plain(getattr(model, name)) for name in _PLAIN_FIELDS},
        "transforms": model.transforms and model.transforms.text,
        "modality": settings.scan.modality,
        "class_table": settings.class_table and _describe_table(settings.class_table),
        "weights_sha256": weights_sha256,
    }
    return decisive | {
        "protocol": PROTOCOL,
        "fingerprint": hashlib.sha256(json.dumps(decisive).encode()).hexdigest(),
        "weights_name": model.checkpoint.name,
        "hub_file": model.hub_file and asdict(model.hub_file),
        "device": device,
        "backend": backend,
        "versions": describe_versions(),
    }


def adopt_settings(own: Settings, server: Description, url: str) -> Settings:
    """The user's settings for reading and writing, with the server's for the model.

    The server cannot change its model for one client, so a setting that the user gave must agree with it.
    """
    disagreements = _disagreements(own, server)
    if disagreements:
        key, asked, served = disagreements[0]
        setting = "that setting or --fast" if key == "overlap" else "that setting"
        raise InputError(
            f"The server {url} runs with {key} {_as_in_yaml(served)}, and cannot honour {_as_in_yaml(asked)}. "
            f"Leave out {setting}, start the server with it, or run without the server."
        )
    adopted = {name: _typed(getattr(own.model, name), server["settings"][name]) for name in _PLAIN_FIELDS}
    model = ModelSettings(
        **adopted,
        device=server["device"],
        transforms=server["transforms"] and EditedTransforms(_runs_on_the_server, text=server["transforms"]),
        checkpoint=Path(server["weights_name"]),
    )
    return replace(
        own,
        model=model,
        scan=replace(own.scan, modality=own.scan.modality or server["modality"]),
        class_table=server["class_table"] and _table_of(server["class_table"]),
    )


def _disagreements(own: Settings, server: Description) -> list[tuple[str, object, object]]:
    """Each setting that the user gave and the server does not share: its key, the user's value and the server's."""
    model = own.model
    served = server["settings"]
    compared: dict[str, tuple[object, object]] = {
        _CONFIG_KEYS.get(name, name): (_plain(getattr(model, name)), served[name]) for name in _PLAIN_FIELDS
    }
    for key in own.given:
        if key.startswith("rewrites#"):
            name = key.removeprefix("rewrites#")
            compared[key] = (name in model.rewrites, name in served["rewrites"])
    own_transforms = model.transforms.text if model.transforms else None
    compared["transforms_infer"] = (_name_transforms(own_transforms), _name_transforms(server["transforms"]))
    is_any_gpu = model.device == "cuda" and server["device"].startswith("cuda")
    compared["device"] = (model.device, "cuda" if is_any_gpu else server["device"])
    if model.engine_cache is not None:
        compared["engine_cache"] = (model.engine_cache, "of its own")
    found = [
        (key, asked, theirs)
        for key, (asked, theirs) in compared.items()
        if key in own.given and asked not in (theirs, "auto")
    ]
    if "class_table" in own.given and not _is_same_table(own.class_table, server["class_table"]):
        theirs = server["class_table"]["name"] if server["class_table"] else "null"
        found.append(("class_table", own.class_table.path if own.class_table else "null", theirs))
    names_weights = any(key in _WEIGHTS_KEYS or key.startswith("huggingface#") for key in own.given)
    if not found and names_weights and not _is_same_checkpoint(model, server):
        asked = model.checkpoint if model.checkpoint.is_file() else f"{model.checkpoint}, which is missing"
        found.append(("the weights", asked, f"{server['weights_name']} ({server['weights_sha256'][:12]})"))
    return found


def _is_same_checkpoint(model: ModelSettings, server: Description) -> bool:
    """Whether the server has these weights: by their content, or by their source if they are not downloaded yet."""
    if model.checkpoint.is_file():
        return bool(identity.sha256(model.checkpoint) == server["weights_sha256"])
    return model.hub_file is not None and asdict(model.hub_file) == server["hub_file"]


def _is_same_table(table: ClassTable | None, served: Mapping[str, Any] | None) -> bool:
    """Whether the server has this class table, wherever its file lies."""
    if table is None or served is None:
        return table is None and served is None
    return replace(_table_of(served), path=table.path) == table


def _describe_table(table: ClassTable) -> dict[str, Any]:
    """A class table as JSON. `_table_of` reads it back."""
    return {
        "name": table.path and table.path.name,
        "names": list(table.names.items()),
        "trained": sorted(table.trained),
        "everything": table.everything,
        "ctmr": table.ctmr,
        "levels": list(table.levels.items()),
    }


def _table_of(described: Mapping[str, Any]) -> ClassTable:
    return ClassTable(
        names=dict(described["names"]),
        trained=frozenset(described["trained"]),
        everything=described["everything"] and tuple(described["everything"]),
        ctmr=described["ctmr"],
        path=described["name"] and Path(described["name"]),
        levels=dict(described["levels"]),
    )


def _name_transforms(text: str | None) -> str:
    """Words that tell one list of transforms from another. Its own text would fill a screen."""
    return f"an edited list ({hashlib.sha256(text.encode()).hexdigest()[:12]})" if text else "the stock list"


def _as_in_yaml(value: object) -> str:
    """A setting's value as users write it: `true`, `false` and `null`, not Python's words."""
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def _plain(value: object) -> object:
    """A setting's value as JSON has it."""
    if isinstance(value, frozenset):
        return sorted(value)
    return list(value) if isinstance(value, tuple) else value


def _typed(like: object, value: Any) -> Any:
    """A value from JSON, in the type of `like`."""
    return type(like)(value) if isinstance(like, tuple | frozenset) else value


def _runs_on_the_server(_: object) -> NoReturn:
    """Stands for the server's edited transforms, of which the client needs only the text, for the record."""
    raise AssertionError("The client runs no transforms.")
