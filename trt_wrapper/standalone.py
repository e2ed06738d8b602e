"""An engine in a folder of its own, which runs without the module's source."""

import inspect
import json
import os
import pickle
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from .backends import BACKENDS
from .calls import results, samples
from .calls.arguments import Call
from .engines.build import build
from .engines.engine import Header
from .engines.key import Request
from .engines.progress import Progress
from .errors import EngineError, SideEffectError
from .modules import reference
from .modules.eligibility import require_exportable
from .modules.monitor import Monitor
from .options import Options
from .wrapper import TRTWrapper, checked_options

FORMAT = 1  #: The version of the folder's layout.
_MANIFEST = "manifest.json"
_ENGINE = "model.engine"
_KERNELS = "model.kernels"  # GPU code that the library compiled for the engine; it may be empty


def export(module: nn.Module, inputs: Any, folder: str | os.PathLike[str], **options: Any) -> Path:
    """Write `model.onnx` and a checked engine, `model.engine`, for a call of the module. Returns the folder.

    Args:
        inputs: A typical call: one tensor, a tuple of positional arguments, or a dict of keyword arguments.
        options: Those of `TRTWrapper`, such as `precision`, `shapes` and `backend`, which is "tensorrt" by default.
    """
    if isinstance(module, TRTWrapper):
        module = module._trt_module
    require_exportable(module, own_hooks_run=False)
    # A loaded engine has no module to watch or to fall back to, which is what `frozen` means.
    settings = checked_options(module, {"backend": "tensorrt"} | options | {"frozen": True})
    if settings.backend not in BACKENDS:
        raise ValueError(f"An export needs one library. Choose a backend from: {', '.join(BACKENDS)}.")
    signature = inspect.signature(module.forward)
    if isinstance(inputs, Mapping):
        call = Call(signature, (), dict(inputs))
    else:
        call = Call(signature, inputs if isinstance(inputs, tuple) else (inputs,), {})
    BACKENDS[settings.backend].require(call.device)

    target = Path(folder).expanduser()
    target.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), tempfile.TemporaryDirectory(dir=target) as staging:
        _require_no_side_effects(module, call)
        request = Request.of(module, samples.varied(call), settings)
        with Progress(type(module).__name__) as progress:
            built = build(request, progress, onnx_folder=Path(staging))
        Path(staging, _ENGINE).write_bytes(built.plan)
        Path(staging, _KERNELS).write_bytes(built.kernels)
        manifest = {
            "format": FORMAT,
            "backend": settings.backend,
            "device": call.device.type,
            "platform": request.platform,
            "checksum": _checksum(built.plan, built.kernels),
            "parameters": [_describe_parameter(parameter) for parameter in signature.parameters.values()],
            "inputs": call.names,
            "shapes": {call.names[index]: shapes for index, shapes in request.ranges.items()},
            "engine": built.header.to_json(),
        }
        Path(staging, _MANIFEST).write_text(json.dumps(manifest, indent=1))
        # The manifest moves last, so that an interrupted export never loads.
        for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == _MANIFEST):
            path.replace(target / path.name)
    return target


def _require_no_side_effects(module: nn.Module, call: Call) -> None:
    """Run the call on a copy of the module, and raise if it does anything that an engine would not."""

    def observe(dtype: torch.dtype | None) -> str | None:
        copy = reference.copy_to(module, call.device, dtype)
        monitor = Monitor(copy, frozen=True)
        observation = monitor.observe(copy, call.cloned(), call)
        if observation.tentative:
            observation = monitor.observe(copy, call.cloned(), call)
        return observation.effect

    with torch.random.fork_rng([call.device] if call.device.type == "cuda" else []):
        effect = reference.run_matching(module, call.tensors, observe)
    if effect:
        raise SideEffectError(effect)


def _describe_parameter(parameter: inspect.Parameter) -> dict[str, Any]:
    """One parameter of `forward` as JSON, from which `_parameter` restores it."""
    described = {"name": parameter.name, "kind": parameter.kind.name}
    if parameter.default is parameter.empty:
        return described
    is_plain = type(parameter.default) in (type(None), bool, int, float, str)
    if is_plain:
        return described | {"default": parameter.default}
    return described | {"default": {}}  # JSON cannot hold the default, so this placeholder only marks it as optional


def _checksum(plan: bytes, kernels: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(plan) + xxhash.xxh3_64_hexdigest(kernels)


def load(folder: str | os.PathLike[str], device: torch.device | str | None = None) -> nn.Module:
    """Return a module that runs an exported engine. An engine is code: load only folders that you trust."""
    return ExportedModule(Path(folder).expanduser(), device)


class ExportedModule(nn.Module):
    """Runs an exported engine on the calls that it was exported for. There is no module to fall back to."""

    def __init__(self, folder: Path, device: torch.device | str | None) -> None:
        super().__init__()
        try:
            manifest = json.loads((folder / _MANIFEST).read_text())
            plan = (folder / _ENGINE).read_bytes()
            kernels = (folder / _KERNELS).read_bytes()
            if manifest["format"] != FORMAT:
                raise EngineError(f"{folder} was exported by a later version. Upgrade trt_wrapper.")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise EngineError(f"{folder} holds no export ({error}). Make one with trt_wrapper.export.") from None
        if _checksum(plan, kernels) != manifest["checksum"]:
            raise EngineError(f"The engine in {folder} is damaged. Copy or export it again.")

        backend = BACKENDS[manifest["backend"]]
        wanted = torch.device(device or manifest["device"])
        backend.require(wanted)
        self.device = torch.empty(0, device=wanted).device  # with its index
        platform = [backend.library(), backend.hardware(self.device)]
        if platform != manifest["platform"]:
            raise EngineError(
                f"The engine in {folder} was checked with {' on '.join(manifest['platform'])}, and this is "
                f"{' on '.join(platform)}. Export it here, or build one from model.onnx."
            )
        self._header = Header.from_json(manifest["engine"])
        self._options = Options(shapes=manifest["shapes"])
        self._signature = inspect.Signature([_parameter(**fields) for fields in manifest["parameters"]])
        self._runner = backend.load(memoryview(plan), memoryview(kernels), self.device)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._signature, args, kwargs)
        described = call.describe(call.ranges(self._options))
        if described != self._header.signature or call.device != self.device:
            raise EngineError(
                f"The engine serves {self._header.signature} on {self.device}, but the call has {described} on "
                f"{call.device}. Export it for such calls, with `shapes` for a range."
            )
        interface = self._header.interface
        outputs = [tensor.to(dtype) for tensor, dtype in zip(self._runner(call.tensors), interface.dtypes, strict=True)]
        for source, output in interface.writes:  # the inputs that the module changes in place
            outputs[output] = call.given[source].copy_(outputs[output])
        try:
            return results.join(interface.template, outputs)
        except (ImportError, AttributeError, pickle.UnpicklingError):  # the result's class is in the module's source
            return tuple(outputs)


def _parameter(name: str, kind: str, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, getattr(inspect.Parameter, kind), default=default)
