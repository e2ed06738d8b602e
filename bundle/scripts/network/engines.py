"""How much of the network a TensorRT engine runs: the coarsest level, more of them, or all of it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from trt_wrapper import EngineError, trt_wrap
from trt_wrapper.backends import BACKENDS
from trt_wrapper.errors import InputOverflowError

from ..config.settings import REWRITES, ModelSettings
from ..kernels.values import Features
from .backend import Backend
from .features import ChannelsLast, FeatureNet, Level
from .fused import FusedNet
from .graph import milliseconds
from .plan import Times
from .rewrites import for_export

Stage = Callable[[Tensor], Features]
WHOLE = "one engine for everything"


def with_engine(net: FeatureNet, wrapped: nn.ModuleDict, settings: ModelSettings, backend: Backend) -> Stage | None:
    """The fastest stage in which an engine, kept in `wrapped`, has a part. None, with a warning, if there is none."""
    levels: dict[str, Level] = {}
    level = net.top
    while not level.bottom and settings.amp and {"kernels", "split"} <= settings.rewrites:
        level = level.inner
        levels[f"an engine from level {len(levels) + 2} down"] = level
    ways = [*reversed(levels), WHOLE]

    def engine(module: nn.Module, rewrites: frozenset[str]) -> nn.Module:
        wrapped["engine"] = ChannelsLast(for_export(module, rewrites))
        precision = "fp16" if settings.amp else "tf32"
        trt_wrap(wrapped, ["engine"], cache_dir=settings.engine_cache, precision=precision, fallback=False, refit=False)
        return wrapped["engine"]

    def make(way: str) -> Stage:
        if way == WHOLE:
            whole = engine(net, settings.rewrites)
            return _proven(lambda window: Features.of(whole(window[..., None]).contiguous()), sample)
        # At its few voxels, TensorRT's own norm is the faster.
        engines = {levels[way]: engine(levels[way], settings.rewrites - {"pooled_norm"})}
        return _proven(FusedNet(net, settings.patch_size, backend.operations, engines), sample)

    def measure(way: str) -> float:
        stage = make(way)
        return milliseconds(lambda: stage(sample), calls=1)

    def worth_trying(way: str, times: Times) -> bool:
        """An engine gets one more level for as long as the last one was a gain."""
        tried = list(times.values())
        return way == WHOLE or (list(times) == ways[: ways.index(way)] and tried == sorted(tried, reverse=True))

    try:
        assert backend.plan is not None
        size = "x".join(map(str, settings.patch_size))
        off = "".join(f", no {name}" for name in sorted(REWRITES - settings.rewrites))
        part = f"{BACKENDS['tensorrt'].library()} in {settings.architecture} on {size}{off}"
        sample = _sample(settings.patch_size).to(backend.device, backend.dtype)
        return backend.plan.settle(part, ways, make, measure, worth_trying)
    except EngineError as error:
        backend.drop_engines(str(error))
    except torch.OutOfMemoryError:
        backend.drop_engines("The GPU ran out of memory while an engine was built or loaded. Free some.")
    wrapped.clear()
    return None


def _sample(size: tuple[int, ...]) -> Tensor:
    """Patches and noise, to check a new engine on. A scan's own window may be all air, or overflow."""
    generator = torch.Generator().manual_seed(0)
    patches = functional.interpolate(torch.rand(1, 1, 8, 8, 8, generator=generator), size)[0, 0]
    return 0.8 * patches + 0.2 * torch.rand(size, generator=generator)


def _proven(stage: Stage, sample: Tensor) -> Stage:
    """The first call loads the engine, or builds and checks it. That takes a window which stays within FP16."""
    try:
        stage(sample)
    except InputOverflowError:
        stage(sample / 256)
    return stage
