"""How much of the network a TensorRT engine runs: nothing, the coarsest level, more levels, or everything."""

from collections.abc import Callable

import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional

import trt_wrapper
from trt_wrapper.errors import EngineError, InputOverflowError
from trt_wrapper.fusion.autotune import Times
from trt_wrapper.fusion.cuda_graph import milliseconds

from ..config.settings import REWRITES, ModelSettings
from .backend import Backend
from .features import ChannelsLast, FeatureNet, Level
from .fused import FusedNet
from .rewrites import for_export
from .window import Features, WindowFunction

NO_ENGINE = "no engine"
WHOLE = "one engine for everything"
_FROM_LEVEL = "an engine from level"


class EngineChoice:
    """Sets up one branch's network on a GPU, as `trt: true` or `trt: auto` asks.

    Args:
        wrapped: Gets the wrapper that holds the engine, as "engine".
        without_engine: Sets the network up for PyTorch and our kernels alone.
    """

    def __init__(
        self,
        net: FeatureNet,
        wrapped: nn.ModuleDict,
        settings: ModelSettings,
        backend: Backend,
        without_engine: Callable[[], WindowFunction],
    ) -> None:
        assert backend.autotuner is not None
        self._net = net
        self._wrapped = wrapped
        self._settings = settings
        self._backend = backend
        self._autotuner = backend.autotuner
        self._without_engine = without_engine
        self._levels: dict[str, Level] = {}
        level = net.top
        while not level.bottom and settings.amp and {"kernels", "split"} <= settings.rewrites:
            level = level.inner
            self._levels[f"{_FROM_LEVEL} {len(self._levels) + 2} down"] = level
        self._shares = [*reversed(self._levels), WHOLE]

    def set_up(self) -> WindowFunction:
        """Return the network's function. If no engine can be had, it has none, and a warning says why."""
        try:
            return self._required() if self._backend.engines is True else self._where_faster()
        except EngineError as error:
            self._backend.drop_engines(str(error))
        except torch.OutOfMemoryError:
            self._backend.drop_engines("The GPU ran out of memory while an engine was built or loaded. Free some.")
        return self._make(NO_ENGINE)

    def _required(self) -> WindowFunction:
        """The share that `vista3d build` found fastest; or else the smallest, so that only one engine is built."""
        part = self._part()
        if self._backend.tries_every_engine or self._autotuner.decision(part, self._shares):
            return self._choose(part, self._shares)
        return self._make(self._shares[0])

    def _where_faster(self) -> WindowFunction:
        """Where our kernels convolve, an engine seldom gains. So there only `vista3d build` tries them."""
        backend = self._backend
        candidates = [NO_ENGINE, *self._shares]
        plain = self._make(NO_ENGINE)
        may_build = backend.tries_every_engine or not backend.convolves_with_kernels
        winners = [decision.winner for decision in self._autotuner.decisions.values()]
        has_won = any(winner == WHOLE or winner.startswith(_FROM_LEVEL) for winner in winners)
        if not (may_build or has_won) or trt_wrapper.tensorrt_installation(backend.device).problem:
            return plain
        # A decision holds for these weights alone, since others would have to wait for their engine.
        part = f"{self._part()}, weights {_weights_mark(self._net)}"
        stored = self._autotuner.decision(part, candidates)
        if stored is None and not may_build:
            return plain
        if stored is not None and stored.winner == NO_ENGINE:
            return plain
        del plain
        return self._choose(part, candidates)

    def _choose(self, part: str, candidates: list[str]) -> WindowFunction:
        def measure(candidate: str) -> float:
            run = self._make(candidate)
            sample = self._sample()
            return milliseconds(lambda: run(sample), calls=1)

        def worth_trying(candidate: str, times: Times) -> bool:
            """An engine gets one more level for as long as the last one was a gain."""
            if candidate not in self._levels:
                return True
            earlier = self._shares[: self._shares.index(candidate)]
            if not all(share in times for share in earlier):
                return False
            return len(earlier) < 2 or times[earlier[-1]] <= times[earlier[-2]]

        return self._autotuner.choose(part, candidates, self._make, measure, worth_trying)

    def _make(self, candidate: str) -> WindowFunction:
        self._wrapped.clear()
        self._backend.uses_engine = candidate != NO_ENGINE
        rewrites = self._settings.rewrites
        if candidate == NO_ENGINE:
            return self._without_engine()
        if candidate == WHOLE:
            whole = self._engine(self._net, rewrites)
            dtype = self._backend.dtype
            return self._loaded(lambda window: Features.of(whole(window[..., None].to(dtype)).contiguous()))
        level = self._levels[candidate]
        engine = self._engine(level, rewrites - {"pooled_norm"})  # At its few voxels, TensorRT's own norm is faster.
        return self._loaded(FusedNet(self._net, self._settings.patch_size, self._backend.operators, {level: engine}))

    def _engine(self, module: nn.Module, rewrites: frozenset[str]) -> nn.Module:
        self._wrapped["engine"] = trt_wrapper.TRTWrapper(
            ChannelsLast(for_export(module, rewrites)),
            backend="tensorrt",
            cache_dir=self._settings.engine_cache,
            precision="fp16" if self._settings.amp else "tf32",
            fallback=False,
            refit=False,
            frozen=True,
        )
        return self._wrapped["engine"]

    def _loaded(self, run: WindowFunction) -> WindowFunction:
        """Make the first call, which loads the engine or builds it, and checks it. That window must not overflow."""
        sample = self._sample()
        try:
            run(sample)
        except InputOverflowError:
            run(sample / 256)
        return run

    def _sample(self) -> Tensor:
        """A window of patches and noise. A scan's own window may be all air, or overflow."""
        size = self._settings.patch_size
        generator = torch.Generator().manual_seed(0)
        patches = functional.interpolate(torch.rand(1, 1, 8, 8, 8, generator=generator), size)[0, 0]
        window = 0.8 * patches + 0.2 * torch.rand(size, generator=generator)
        return window.to(self._backend.device)

    def _part(self) -> str:
        """The name of this choice in the plan."""
        installation = trt_wrapper.tensorrt_installation(self._backend.device)
        settings = self._settings
        if installation.problem:
            raise EngineError(installation.problem)
        size = "x".join(map(str, settings.patch_size))
        switched_off = sorted(REWRITES - settings.rewrites) if settings.amp else ["amp"]
        return ", no ".join([f"{installation.library} in {settings.architecture} on {size}", *switched_off])


def _weights_mark(net: FeatureNet) -> str:
    """A quick digest of the start of each weight. It tells checkpoints apart, and no result rests on it."""
    starts = torch.cat([weight.detach().flatten()[:16].float() for weight in net.parameters()])
    return xxhash.xxh3_64_hexdigest(starts.numpy().tobytes())
