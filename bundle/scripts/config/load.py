"""Load config files and flags into one checked `Settings`."""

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
from ..common.urls import is_url, without_secrets
from .expressions import UntrustedError, check_imports
from .files import find_configs, find_file, flatten, read_config
from .layers import ConfigLayers, Given, referenced_keys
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
_TRUST = "trust_config"
_LOG_SUFFIXES = (".log", ".txt")
# Keys that upstream's files hold and that set nothing.
_INERT = ("fold", "huggingface#download_counter_file", "sw_batch_size", "imports", "run", "_meta_")
# The values that the shipped configs give these keys. Only weights in such a place are ever downloaded.
_SHIPPED_FOLDERS = {
    "bundle_root": ("./models", "./"),
    "weights_dir": ("@bundle_root", "$str(@bundle_root) + '/models'"),
}
_CT_CHECKPOINTS = ("$@bundle_root + '/model.pt'", "$@weights_dir + '/model.pt'")
_CTMR_CHECKPOINT = "$@weights_dir + '/model_ctmr.pt'"


def load_settings(config_file: object, overrides: Mapping[str, Any], *, demo: bool = False) -> Settings:
    """Load the packaged infer.yaml, override it by each config file and then by `overrides`, and check the result.

    The text of an override is taken literally. With `demo`, the demo's own config and weights come last.
    """
    flags = flatten(overrides)
    layers = ConfigLayers(copy.deepcopy(_defaults()), trusted=values.boolean(_TRUST, flags.get(_TRUST, False)))
    if INSTALLED:
        layers.add({"bundle_root": Given(_weights_cache()), "infer#output_path": "./prediction"}, "in the defaults")
    file_keys = _add_files(layers, find_configs(config_file))
    layers.add({key: _given(value) for key, value in flags.items()}, "among the flags")
    if demo:
        own = {"transforms_infer": _defaults()["transforms_infer"], "infer#ckpt_name": Given(DEMO_CHECKPOINT)}
        layers.add(read_config(CONFIGS / "demo.yaml") | own, "in demo.yaml")
    if not layers.trusted:
        _check_untrusted(layers)

    model = _model_settings(layers, () if demo else _named_folders(layers))
    if not demo and os.path.realpath(model.checkpoint) == os.path.realpath(DEMO_CHECKPOINT):
        log.warning("infer#ckpt_name is the demo model, which knows only phantoms and is of no use on a patient.")
    table_file = layers.read_optional(find_file, "class_table")
    class_table = read_class_table(table_file, model.ctmr) if table_file else None
    settings = Settings(model, _scan_settings(layers), _output_settings(layers), class_table)
    # To set an item, such as `patch_size#0`, is to set the value that holds it.
    given = frozenset(key if key in layers.raw else key.partition("#")[0] for key in (*flags, *file_keys))
    return _with_transforms(replace(settings, given=given), layers)


def setting_names() -> list[str]:
    """The key of every setting."""
    return list(_defaults())


@functools.cache
def _defaults() -> dict[str, Any]:
    """The packaged infer.yaml, but for `trt`: that is true, as upstream has it, only where the file is named."""
    rewrites = {f"rewrites#{name}": True for name in REWRITES}
    return dict.fromkeys(_INERT) | rewrites | {_TRUST: False} | read_config(CONFIGS / "infer.yaml") | {"trt": "auto"}


def _weights_cache() -> str:
    return str(user_cache_path("vista3d-trt", appauthor=False) / "models")


def _trt(name: str, value: object) -> bool | Literal["auto"]:
    if str(value).strip().lower() == "auto":
        return "auto"
    try:
        return values.boolean(name, value)
    except InputError:
        raise values.refusal(name, "true or false, or auto", value) from None


def _given(value: Any) -> Given:
    return Given(str(value) if isinstance(value, Path) else value)


def _add_files(layers: ConfigLayers, paths: list[Path]) -> set[str]:
    """Add config files in order, and return their keys. They may define new keys, if any of them refers to those."""
    files = [(path, read_config(path)) for path in paths]
    own_keys = {key for _, layer in files for key in referenced_keys(layer)}
    for path, layer in files:
        if layer.get(_TRUST) and not layers.trusted:
            raise UntrustedError(f"{path} sets {_TRUST}, but a config cannot trust itself.")
        layers.add(layer, f"in {path}", allowed=own_keys)
    return {key for _, layer in files for key in layer}


def _check_untrusted(layers: ConfigLayers) -> None:
    """Refuse the plain settings through which a config file could run code, or send results away."""
    check_imports(layers.imports())
    if not layers.is_given("infer#log_output_file"):
        # The log is appended to, so a shell's start-up file could be made to hold a command.
        log_file = layers.read_optional(values.path, "infer#log_output_file")
        if log_file and log_file.suffix.lower() not in _LOG_SUFFIXES and str(log_file) != os.devnull:
            raise UntrustedError(f"The config would append its log to {log_file}, which does not end in .log or .txt.")
    output = layers.get("infer#output_path")
    flags = [str(value.value) for value in layers.raw.values() if isinstance(value, Given)]
    if is_url(output) and not any(is_url(flag) and str(output).startswith(flag) for flag in flags):
        raise UntrustedError(f"The config would send results to {without_secrets(output)}.")


def _named_folders(layers: ConfigLayers) -> tuple[Path, ...]:
    """The folders for the weights that the user has named, and that must therefore exist."""
    named = []
    for key, shipped in _SHIPPED_FOLDERS.items():
        if layers.raw[key] not in (*shipped, Given(_weights_cache())):
            named.append(layers.read(values.path, key))
    return tuple(named)


def _model_settings(layers: ConfigLayers, required_folders: tuple[Path, ...]) -> ModelSettings:
    """Build the settings of the network, its weights and its windows."""
    read = layers.read
    architecture = read(values.choice, "model", PATCH_MULTIPLES)
    pipeline = read(values.choice, "pipeline", PIPELINES)
    if read(values.integer, "input_channels") != 1:
        raise values.refusal("input_channels", "1", layers.get("input_channels"))
    return ModelSettings(
        trt=read(_trt, "trt"),
        amp=read(values.boolean, "amp"),
        cpu_precision=read(values.choice, "cpu_precision", _PRECISIONS),
        device=read(_word, "device"),
        patch_size=read(_sizes, "patch_size"),
        spacing=read(values.triple, "resample_to_spacing"),
        overlap=read(values.number, "overlap"),
        pipeline=pipeline,
        rewrites=frozenset(name for name in REWRITES if read(values.boolean, f"rewrites#{name}")),
        engine_cache=layers.read_optional(values.path, "engine_cache"),
        architecture=architecture,
        checkpoint=read(values.path, "infer#ckpt_name"),
        hub_file=_hub_file(layers, architecture, pipeline),
        required_folders=required_folders,
    )


def _scan_settings(layers: ConfigLayers) -> ScanSettings:
    return ScanSettings(
        modality=layers.read_optional(values.choice, "modality", EVERYTHING),
        series=layers.read_optional(values.text, "series"),
        hu_offset=layers.read(values.number, "hu_offset"),
        check_hu=layers.read(values.boolean, "check_hu"),
        check_labels=layers.read(values.boolean, "check_labels"),
        image_key=layers.read(values.text, "image_key"),
    )


def _output_settings(layers: ConfigLayers) -> OutputSettings:
    return OutputSettings(
        path=layers.read(values.location, "infer#output_path"),
        postfix=layers.read_optional(_postfix, "output_postfix") or "",
        ext=layers.read(_word, "output_ext"),
        dtype=layers.read_optional(_dtype, "output_dtype"),
        separate_folder=layers.read(values.boolean, "separate_folder"),
        outputs=layers.read_optional(values.words, "outputs") or (),
        clean=layers.read(values.boolean, "clean"),
        log_file=layers.read_optional(values.path, "infer#log_output_file"),
    )


def _hub_file(layers: ConfigLayers, model: str, pipeline: str) -> HubFile | None:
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


def _with_transforms(settings: Settings, layers: ConfigLayers) -> Settings:
    """Add the config's `transforms_infer` to the settings, unless it is the stock list."""
    model = settings.model
    # A flag's value is still text, and the list may refer to it.
    typed = {"resample_to_spacing": Given(list(model.spacing)), "patch_size": Given(list(model.patch_size))}
    own = ConfigLayers(layers.raw | typed, trusted=layers.trusted)
    stock = ConfigLayers(own.raw | {"transforms_infer": _defaults()["transforms_infer"]})
    described = own.get("transforms_infer", compute=False)
    if is_same_list(described, stock.get("transforms_infer", compute=False)):
        return settings
    compose = build_transforms(own.get("transforms_infer"), trusted=own.trusted or own.is_given("transforms_infer"))
    edited = EditedTransforms(compose, settings.scan.image_key, repr(described))
    return replace(settings, model=replace(model, transforms=edited))


def _word(name: str, value: object) -> str:
    return str(value).strip().lower()


def _sizes(name: str, value: object) -> tuple[int, ...]:
    return tuple(values.integer(name, size) for size in values.triple(name, value))


def _postfix(name: str, value: object) -> str:
    return "" if value == "" else values.file_name(name, value)


def _dtype(name: str, value: object) -> str:
    spelling = getattr(value, "__name__", str(value))  # np.float32, "np.float32" or torch.float32
    return values.choice(name, spelling.rpartition(".")[2], _DTYPES)
