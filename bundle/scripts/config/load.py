"""Config files and flags, as one checked `Settings`."""

import copy
import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from platformdirs import user_cache_path

from ..anatomy.classes import EVERYTHING
from ..anatomy.table import read_class_table
from ..common import values
from ..common.errors import InputError
from ..common.logs import log
from ..common.paths import CONFIGS, DEMO_CHECKPOINT, INSTALLED
from .files import find_configs, find_file, flatten, read_config
from .layers import Given, Layers, referenced_keys
from .settings import (
    PATCH_MULTIPLES,
    PIPELINES,
    REWRITES,
    EditedTransforms,
    HubFile,
    ModelSettings,
    OutputSettings,
    ScanSettings,
    Settings,
)
from .transforms import build_transforms, is_same_list

_PRECISIONS: tuple[Literal["fp32", "bf16"], ...] = ("fp32", "bf16")
_DTYPES = ("uint8", "uint16", "int16", "int32", "float32", "float64")
# Keys that users' files hold and that set nothing.
_INERT = ("fold", "huggingface#download_counter_file", "sw_batch_size", "imports", "run", "_meta_")
# The values that the shipped configs give these keys. Only weights in such a place are ever downloaded.
_SHIPPED_FOLDERS = {
    "bundle_root": ("./models", "./"),
    "weights_dir": ("@bundle_root", "$str(@bundle_root) + '/models'"),
}
_CT_CHECKPOINTS = ("$@bundle_root + '/model.pt'", "$@weights_dir + '/model.pt'")
_CTMR_CHECKPOINT = "$@weights_dir + '/model_ctmr.pt'"


def load_settings(config_file: object, overrides: Mapping[str, Any], *, demo: bool = False) -> Settings:
    """The packaged infer.yaml, overridden by each config file and then by `overrides`, whose text is taken literally.

    With `demo`, the demo's own config and weights come last.
    """
    layers = Layers(copy.deepcopy(_defaults()))
    cache = Given(str(user_cache_path("vista3d-trt", appauthor=False) / "models"))
    if INSTALLED:
        layers.add({"bundle_root": cache, "infer#output_path": "./prediction"}, "in the defaults")

    files = [(path, read_config(path)) for path in find_configs(config_file)]
    helpers = {key for _, layer in files for key in referenced_keys(layer)}
    for path, layer in files:
        layers.add(layer, f"in {path}", allowed=helpers)
    layers.add({key: _given(value) for key, value in flatten(overrides).items()}, "among the flags")
    if demo:
        own = {"transforms_infer": _defaults()["transforms_infer"], "infer#ckpt_name": Given(DEMO_CHECKPOINT)}
        layers.add(read_config(CONFIGS / "demo.yaml") | own, "in demo.yaml")

    named = [key for key, usual in _SHIPPED_FOLDERS.items() if layers.raw[key] not in usual]
    folders = [values.path(key, layers.get(key)) for key in named if layers.raw[key] is not cache]
    settings = _checked(layers, () if demo else tuple(folders))
    if not demo and os.path.realpath(settings.model.checkpoint) == os.path.realpath(DEMO_CHECKPOINT):
        log.warning("infer#ckpt_name is the demo model, which knows only phantoms and is of no use on a patient.")
    return _with_transforms(settings, layers)


def setting_names() -> list[str]:
    return list(_defaults())


@functools.cache
def _defaults() -> dict[str, Any]:
    rewrites = {f"rewrites#{name}": True for name in REWRITES}
    return dict.fromkeys(_INERT) | rewrites | read_config(CONFIGS / "infer.yaml")


def _given(value: Any) -> Given:
    return Given(str(value) if isinstance(value, Path) else value)


def _checked(layers: Layers, required_folders: tuple[Path, ...]) -> Settings:
    def read(convert: Any, key: str, *options: Any) -> Any:
        return convert(key, layers.get(key), *options)

    def optional(convert: Any, key: str, *options: Any) -> Any:
        return None if values.is_unset(layers.get(key)) else read(convert, key, *options)

    architecture = read(values.choice, "model", PATCH_MULTIPLES)
    pipeline = read(values.choice, "pipeline", PIPELINES)
    if read(values.integer, "input_channels") != 1:
        raise values.refusal("input_channels", "1", layers.get("input_channels"))

    model = ModelSettings(
        trt=read(values.boolean, "trt"),
        amp=read(values.boolean, "amp"),
        cpu_precision=read(values.choice, "cpu_precision", _PRECISIONS),
        device=read(_word, "device"),
        patch_size=read(_sizes, "patch_size"),
        spacing=read(values.triple, "resample_to_spacing"),
        overlap=read(values.number, "overlap"),
        pipeline=pipeline,
        rewrites=frozenset(name for name in REWRITES if read(values.boolean, f"rewrites#{name}")),
        engine_cache=optional(values.path, "engine_cache"),
        architecture=architecture,
        checkpoint=read(values.path, "infer#ckpt_name"),
        hub_file=_hub_file(layers, architecture, pipeline),
        required_folders=required_folders,
    )
    scan = ScanSettings(
        modality=optional(values.choice, "modality", EVERYTHING),
        series=optional(values.text, "series"),
        hu_offset=read(values.number, "hu_offset"),
        check_hu=read(values.boolean, "check_hu"),
        image_key=read(values.text, "image_key"),
    )
    output = OutputSettings(
        path=read(values.location, "infer#output_path"),
        postfix=optional(_postfix, "output_postfix") or "",
        ext=read(_word, "output_ext"),
        dtype=optional(_dtype, "output_dtype"),
        separate_folder=read(values.boolean, "separate_folder"),
        outputs=optional(values.words, "outputs") or (),
        clean=read(values.boolean, "clean"),
        log_file=optional(values.path, "infer#log_output_file"),
    )
    table_file = optional(find_file, "class_table")
    return Settings(model, scan, output, read_class_table(table_file, model.ctmr) if table_file else None)


def _hub_file(layers: Layers, model: str, pipeline: str) -> HubFile | None:
    """Where the checkpoint may be downloaded from: nowhere, unless its name is as a shipped config sets it."""
    enabled = values.boolean("huggingface#enabled", layers.get("huggingface#enabled"))
    name = layers.raw["infer#ckpt_name"]
    if name not in (*_CT_CHECKPOINTS, _CTMR_CHECKPOINT):
        return None
    if model == "vista3d_demo":
        raise InputError("The demo model knows only its phantom. Give no verb to run it, or drop demo.yaml.")
    if (name == _CTMR_CHECKPOINT) != (pipeline == "ctmr"):
        raise InputError("The pipeline ctmr and the CT+MR weights go together. Put configs/ctmr.yaml last.")
    keys = ("huggingface#repo_id", "huggingface#checkpoint_file", "huggingface#revision")
    return HubFile(*(values.text(key, layers.get(key)) for key in keys)) if enabled else None


def _with_transforms(settings: Settings, layers: Layers) -> Settings:
    model = settings.model
    # A flag's value is still text, and the list may refer to it.
    typed = {"resample_to_spacing": Given(list(model.spacing)), "patch_size": Given(list(model.patch_size))}
    own = Layers(layers.raw | typed)
    stock = Layers(own.raw | {"transforms_infer": _defaults()["transforms_infer"]})
    described = own.get("transforms_infer", evaluate=False)
    if is_same_list(described, stock.get("transforms_infer", evaluate=False)):
        return settings
    edited = EditedTransforms(build_transforms(own.get("transforms_infer")), settings.scan.image_key, repr(described))
    return replace(settings, model=replace(model, transforms=edited))


def _word(name: str, value: object) -> str:
    return str(value).strip().lower()


def _sizes(name: str, value: object) -> tuple[int, ...]:
    return tuple(values.integer(name, size) for size in values.triple(name, value))


def _postfix(name: str, value: object) -> str:
    return "" if value == "" else values.text(name, value)


def _dtype(name: str, value: object) -> str:
    spelling = getattr(value, "__name__", str(value))  # np.float32, "np.float32" or torch.float32
    return values.choice(name, spelling.rpartition(".")[2], _DTYPES)
