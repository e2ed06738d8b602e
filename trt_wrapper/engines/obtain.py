"""An engine from the cache, made first if it is not there."""

import logging
import math
import time
from contextlib import suppress
from typing import NamedTuple

import torch

from ..backends.protocol import Runner
from ..errors import REMEMBERED, CopyError, EngineError, LastingError, MismatchError, UnsupportedError, summarise
from ..modules.fingerprint import weights_digest
from ..status import EngineStatus
from .build import Built, build
from .cuda_graph import Graphed
from .engine import Engine, Header
from .key import Request
from .progress import Progress

log = logging.getLogger("trt_wrapper")


class _Loaded(NamedTuple):
    header: Header
    runner: Runner
    seconds: float


def obtain(request: Request, start: float) -> Engine:
    """Load the request's engine, after making it if need be. `start` is when, by `perf_counter`, the call began."""
    loaded = _from_cache(request)
    built = None
    building = 0.0
    if loaded is None:
        began = time.perf_counter()
        with Progress(type(request.module).__name__) as progress, request.store.lock(request.key):
            loaded = _from_cache(request)  # another process may have built it meanwhile
            if loaded is None:
                built = _make(request, progress)
        building = time.perf_counter() - began - (loaded.seconds if loaded else 0)
    if loaded is None:
        assert built is not None
        loaded = _load(request, built.header, memoryview(built.plan), memoryview(built.kernels))
    header = loaded.header
    status = EngineStatus(
        signature=header.signature,
        library=header.library,
        from_cache=built is None,
        build_seconds=header.build_seconds,
        library_load_seconds=loaded.seconds,
        overhead_seconds=time.perf_counter() - start - building - loaded.seconds,
        error=header.error,
        speedup=header.speedup,
        refitted=header.refitted,
        report=header.report,
    )
    if request.options.cuda_graph and request.options.backend == "tensorrt":
        return Engine(Graphed(loaded.runner), header.interface, status)
    return Engine(loaded.runner, header.interface, status)


def discard(request: Request) -> None:
    """Remove from the cache an engine that has turned out wrong."""
    with suppress(OSError):
        (request.store.folder / f"{request.key}.engine").unlink()


def _load(request: Request, header: Header, plan: memoryview, kernels: memoryview | None) -> _Loaded:
    start = time.perf_counter()
    try:
        runner = request.backend.load(plan, kernels, request.call.device)
    except (EngineError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise EngineError(f"The engine cannot be loaded ({summarise(error)}). Reinstall its library.") from error
    return _Loaded(header, runner, time.perf_counter() - start)


def _from_cache(request: Request) -> _Loaded | None:
    store = request.store
    key = request.key
    entry = store.read(f"{key}.engine")
    if entry is None:
        return None
    store.mark_used(f"{key}.engine")
    kernels = store.read(f"{key}.kernels")
    try:
        return _load(request, Header.from_json(entry.header), entry.payload, kernels.payload if kernels else None)
    except EngineError as error:
        log.info("A cached engine no longer loads, and will be rebuilt: %s", error)
        return None


def _make(request: Request, progress: Progress) -> Built:
    """Build or refit, and file the engine, or a failure that would recur."""
    store = request.store
    key = request.key
    _raise_remembered(request)
    try:
        built = build(request, progress)
    except CopyError:
        raise
    except LastingError as error:
        require_unchanged(request)
        _remember(request, error)
        raise
    require_unchanged(request)
    for name, payload in built.by_products.items():
        store.write(name, {}, payload)
    if built.kernels:
        store.write(f"{key}.kernels", {}, built.kernels)
    store.write(f"{key}.engine", built.header.to_json(), built.plan)
    store.write(f"{request.family_key}.latest", {"key": key})
    header = built.header
    verb = "Refitted" if header.refitted else "Built"
    message = "%s it in %.1f s. It differs from PyTorch by %.1e, and runs %.2f times as fast."
    log.info(message, verb, header.build_seconds, header.error, header.speedup)
    return built


def require_unchanged(request: Request) -> None:
    """Raise if the weights are no longer those of the key, under which nothing may then be filed."""
    if weights_digest(request.module) != request.weights:
        raise EngineError("The module changed while its engine was being built. Call it again.")


def _remember(request: Request, error: LastingError) -> None:
    unsupported = isinstance(error, UnsupportedError)
    header = {
        "module": type(request.module).__name__,
        "signature": request.signature,
        "precision": request.options.precision,
        "library": request.backend.library(),
        "failure": str(error),
        "path": getattr(error, "path", None),
        "layers": getattr(error, "layers", None),
        "timeout": math.inf if unsupported else request.options.timeout,
    }
    request.store.write(f"{request.family_key if unsupported else request.key}.failed", header)


def _raise_remembered(request: Request) -> None:
    failed = request.store.read(f"{request.family_key}.failed") or request.store.read(f"{request.key}.failed")
    if failed is None or request.options.timeout > failed.header["timeout"]:
        return
    first_line, newline, table = failed.header["failure"].partition("\n")
    message = (
        f"{first_line}{REMEMBERED}; to try again, run "
        f"`python -m trt_wrapper prune --failed --cache-dir {request.store.folder}`.{newline}{table}"
    )
    if failed.header["path"] is not None:
        raise UnsupportedError(message, failed.header["path"])
    if failed.header["layers"] is not None:
        raise MismatchError(message, failed.header["layers"])
    raise LastingError(message)
