"""A checked engine, from the cache or from a build."""

import base64
import importlib.metadata
import logging
import pickletools
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..backends import BACKENDS
from ..calls import results
from ..calls.arguments import Call
from ..errors import EngineError, LastingError, summarise
from ..export.trace import require_fp16_range
from ..modules import reference
from ..modules.fingerprint import fingerprint
from ..options import Options, ShapeRange
from ..status import EngineStatus
from .build import build, mismatch
from .cache import Cache, Entry

log = logging.getLogger("trt_wrapper")


class Engine:
    """Answers the calls of one signature as the module would."""

    status: EngineStatus

    def __init__(self, entry: Entry, kernels: memoryview | None, device: torch.device, options: Options) -> None:
        self.header = entry.header
        self._template = base64.b64decode(entry.header["template"])
        self._dtypes = [getattr(torch, name) for name in entry.header["dtypes"]]
        start = time.perf_counter()
        try:
            self._runner = BACKENDS[options.backend].load(entry.payload, kernels, device)
        except (EngineError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise EngineError(f"The engine cannot be loaded ({summarise(error)}). Reinstall its library.") from error
        self.load_seconds = time.perf_counter() - start

    def _outputs(self, call: Call) -> list[torch.Tensor]:
        outputs = zip(self._runner(call.tensors), self._dtypes, strict=True)
        return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor, dtype in outputs]

    def __call__(self, call: Call) -> Any:
        outputs = self._outputs(call)
        for source, output in self.header["writes"]:
            outputs[output] = call.tensors[source].copy_(outputs[output])
        return results.join(self._template, outputs)

    def admit(self, module: nn.Module, call: Call, options: Options) -> None:
        """Compare with PyTorch any shape but the one that the build checked.

        The module may branch on a size, and a library may pick for it a kernel that is wrong.
        """
        if [list(tensor.shape) for tensor in call.tensors] == self.header["checked_shapes"]:
            return
        expected = reference.compute(module, call, options)
        outputs = self._outputs(call)
        error = reference.relative_error(outputs, expected.outputs)
        if not error <= expected.tolerance or pickletools.optimize(expected.template) != pickletools.optimize(
            self._template
        ):
            raise EngineError(
                f"The engine for the range is wrong for {call.describe({})}: the module's code takes another path "
                f"there, or the library errs. Narrow `shapes`. {mismatch(error, expected.tolerance)}"
            )


@cache
def _toolchain() -> str:
    """Whatever shapes a graph besides the module: the exporter's versions and this package's own source."""
    versions = [importlib.metadata.version(name) for name in ("onnx", "onnxscript")]
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return fingerprint(str(torch.__version__), torch.version.cuda, versions, sources)


def _platform(device: torch.device, options: Options) -> tuple[Any, ...]:
    gpu = (
        (torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)) if device.type == "cuda" else ()
    )
    return BACKENDS[options.backend].library(), gpu


def cache_key(digest: str, call: Call, ranges: Mapping[int, ShapeRange], options: Options) -> str:
    """`digest` is the module's fingerprint. GPUs of one kind share their engines, whatever their index."""
    signature = call.describe(ranges)
    settings = options.precision, options.tolerance, dict(options.translations)
    return fingerprint(digest, signature, settings, _platform(call.device, options), _toolchain())


def obtain(
    module: nn.Module, digest: str, call: Call, ranges: Mapping[int, ShapeRange], options: Options, start: float
) -> Engine:
    """Load the engine for this call, building it first unless the cache holds it or remembers its failure."""
    store, key = Cache(options.cache_dir), cache_key(digest, call, ranges, options)
    engine, built, building = _load(store, key, call, options), None, 0.0
    if engine is None:
        began = time.perf_counter()
        with store.lock(key):
            engine = _load(store, key, call, options)  # another process may have built it meanwhile
            if engine is None:
                built = _build(store, key, digest, module, call, ranges, options)
        building = time.perf_counter() - began - (engine.load_seconds if engine else 0)
    if engine is None:
        assert built is not None
        engine = Engine(*built, call.device, options)
    engine.status = EngineStatus(
        signature=call.describe(ranges),
        library=engine.header["library"],
        from_cache=built is None,
        build_seconds=engine.header["build_seconds"],
        library_load_seconds=engine.load_seconds,
        overhead_seconds=time.perf_counter() - start - building - engine.load_seconds,
        error=engine.header["error"],
    )
    return engine


def _load(store: Cache, key: str, call: Call, options: Options) -> Engine | None:
    if (entry := store.read(f"{key}.engine")) is None:
        return None
    store.mark_used(f"{key}.engine")
    kernels = store.read(f"{key}.kernels")
    try:
        return Engine(entry, kernels.payload if kernels else None, call.device, options)
    except EngineError as error:
        log.info("A cached engine no longer loads, and will be rebuilt: %s", error)
        return None


def _require_unchanged(module: nn.Module, digest: str) -> None:
    if fingerprint(module) != digest:
        raise EngineError("The module changed while its engine was being built. Call it again.")


def _build(
    store: Cache,
    key: str,
    digest: str,
    module: nn.Module,
    call: Call,
    ranges: Mapping[int, ShapeRange],
    options: Options,
) -> tuple[Entry, memoryview]:
    failed = store.read(f"{key}.failed")
    if failed and options.timeout <= failed.header["timeout"]:
        raise LastingError(
            f"{failed.header['failure']} This failure is remembered; to try again, run "
            f"`python -m trt_wrapper prune --failed --cache-dir {store.folder}`."
        )
    label = {
        "module": type(module).__name__,
        "signature": call.describe(ranges),
        "precision": options.precision,
        "library": BACKENDS[options.backend].library(),
    }
    timings_name = f"{fingerprint(_platform(call.device, options))}.timings"
    timings = store.read(timings_name)
    try:
        expected = reference.compute(module, call, options)
        if options.precision == "fp16":
            require_fp16_range(module, call, expected)
        log.info("Building a %(precision)s engine for %(module)s with %(library)s. Later runs will reuse it.", label)
        built = build(module, call, expected, ranges, options, timings.payload if timings else None)
    except LastingError as error:
        _require_unchanged(module, digest)
        store.write(f"{key}.failed", label | {"failure": str(error), "timeout": options.timeout})
        raise
    _require_unchanged(module, digest)
    for name, payload in ((f"{key}.kernels", built.kernels), (timings_name, built.timings)):
        if payload:
            store.write(name, {"library": label["library"]}, payload)
    store.write(f"{key}.engine", label | built.header, built.plan)
    log.info("Built it in %(build_seconds).1f s. It differs from PyTorch by %(error).1e.", built.header)
    return Entry(label | built.header, memoryview(built.plan)), memoryview(built.kernels)
