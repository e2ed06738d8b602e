"""What the option `backend` chooses: a library's engine, a fused network, or with "auto" the faster of the two."""

import logging
from dataclasses import replace

import torch
from torch import nn

from ..backends import BACKENDS
from ..errors import REMEMBERED, EngineError, LastingError, MismatchError, UnsupportedError
from ..modules.contents import named_weights
from ..options import Options
from .engine import Engine
from .fused import FusedEngine
from .key import Request
from .obtain import obtain
from .partition import obtain_partitioned

log = logging.getLogger("trt_wrapper")

KERNELS_SUFFICE = 0.5
"""The share of the time that our kernels must take, having beaten cuDNN, for no whole-module engine to be built."""


def require(module: nn.Module, device: torch.device, options: Options) -> None:
    """Raise an EngineError if nothing that the option allows can run on this device."""
    if options.backend == "auto" and not _may_fuse(module, device, options):
        BACKENDS["tensorrt"].require(device)
    elif options.backend in BACKENDS:
        BACKENDS[options.backend].require(device)


def choose_engine(request: Request, start: float) -> Engine:
    """Return the fastest that the option allows. `start` is when, by `perf_counter`, the work on this call began."""
    options = request.options
    device = request.call.device
    if options.backend in BACKENDS:
        return _library_engine(request, start)
    with_tensorrt = replace(request, options=replace(options, backend="tensorrt"))
    if options.backend == "kernels":
        return FusedEngine(request, start, piece_options=None).engine
    if not _may_fuse(request.module, device, options):
        return _library_engine(with_tensorrt, start)

    has_tensorrt = _has_tensorrt(device)
    try:
        fused = FusedEngine(request, start, with_tensorrt.options if has_tensorrt else None)
    except LastingError as error:
        if not has_tensorrt:
            raise
        log.info("%s cannot run on our kernels. %s", type(request.module).__name__, error)
        return _library_engine(with_tensorrt, start)
    kernels_suffice = fused.kernels_share >= KERNELS_SUFFICE and fused.engine.status.speedup >= 1
    if kernels_suffice or not has_tensorrt:
        return fused.engine
    try:
        whole = _library_engine(with_tensorrt, start)
    except (EngineError, torch.OutOfMemoryError) as error:
        log.info("%s gets no engine for all of it. %s", type(request.module).__name__, error)
        return fused.engine
    return max(fused.engine, whole, key=lambda engine: engine.status.speedup)


def _library_engine(request: Request, start: float) -> Engine:
    """An engine of the library that the request names: for the whole module, or failing that, for parts of it."""
    try:
        engine = obtain(request, start)
    except UnsupportedError:
        if not request.options.partition:
            raise
        engine = obtain_partitioned(request, start)
    except MismatchError as error:
        engine = _without_layers(request, start, error)
    return replace(engine, status=replace(engine.status, backend=request.options.backend))


def _without_layers(request: Request, start: float, error: MismatchError) -> Engine:
    """Engines for all but the layers that made the whole one wrong. Raises the error if that is no remedy."""
    if not error.layers or "" in error.layers:
        raise error
    try:
        engine = obtain_partitioned(request, start, excluded=error.layers)
    except LastingError:
        raise error from None
    summary, newline, table = str(error).partition("\n")
    finding = summary.partition(REMEMBERED)[0]
    report = f"{finding} PyTorch now runs the {len(error.layers)} layers of that class.{newline}{table}"
    return replace(engine, status=replace(engine.status, report=report))


def _may_fuse(module: nn.Module, device: torch.device, options: Options) -> bool:
    """Whether the kernels are worth an export: in FP16, on a GPU, and with weights that a 3D convolution may have."""
    has_3d_weights = any(weight.ndim == 5 for weight in named_weights(module).values())
    return options.precision == "fp16" and device.type == "cuda" and torch.version.cuda is not None and has_3d_weights


def _has_tensorrt(device: torch.device) -> bool:
    try:
        BACKENDS["tensorrt"].require(device)
    except EngineError:
        return False
    return True
