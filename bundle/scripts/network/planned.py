"""For each operation, the ways to do it on this GPU, and a trial that the plan checks and times them by."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor

from ..kernels import launch, nvrtc, passes, plain
from ..kernels.marching import March, Marching, marches_for
from ..kernels.tiled import Tiled, tiles_for
from ..kernels.values import IDENTITY, Convolution, Features, Kind, Norm, channels_of, size_after
from .graph import milliseconds
from .operations import Operations, Size
from .plan import Plan, Times

T = TypeVar("T")
Maker = TypeVar("Maker")
Run = Callable[[], Sequence[Tensor]]

TOLERANCE = 5e-3
"""The relative L2 distance that a kernel's result may have from its twin's. Rounding gives about a tenth of it."""
CUDNN_LEAD = 0.015
"""Milliseconds. Loading cuDNN takes 0.3 s, and timing it more. A smaller lead would not win that back."""


class Planned(Operations):
    """In FP16 on a GPU, for a network of `channels` features and windows of `size`."""

    def __init__(self, device: torch.device, plan: Plan, rewrites: Collection[str], channels: int, size: Size) -> None:
        super().__init__(device, torch.float16)
        self._plan, self._shape, self._capability = plan, (*size, channels), launch.capability(device)
        fits = math.prod(n + 2 for n in size) * channels < 2**31  # Their indices have 32 bits.
        self._ours = "kernels" in rewrites and fits and passes.NORM.runs_on(self._capability)
        self._stem, self._hopper = "stem" in rewrites, "hopper" in rewrites and self._capability == (9, 0)
        wanted = list(filter(self._allows, programs(channels, self._hopper)))
        self._compile_ahead = cache(partial(nvrtc.compile_ahead, wanted, self._capability))
        self.has_kernels = False
        """Whether any operation that has been handed out is ours."""

    @cached_property
    def sums(self) -> plain.Sums:
        def trial(sums: plain.Sums) -> Run:
            (x, skip), moments = self._random(2, *self._shape), self._moments(self._shape[3])
            return lambda: [sums.normalise(sums.add(x, skip, moments), Norm(moments), x, skip), moments]

        return self._pass("Norms and sums", plain.Sums, passes.Sums, trial)

    @cached_property
    def ends(self) -> plain.Ends:
        *size, channels = self._shape

        def trial(ends: plain.Ends) -> Run:
            window, stem, moments = self._random(*size), self._random(channels, 1, 3, 3, 3), self._moments(channels)
            head = self._random(channels, channels, 1, 1, 1), self._random(channels)
            return lambda: [ends.head(ends.stem(window, stem, moments), *head), moments]

        ours = partial(passes.Ends, channels) if self._stem and channels % 16 == 0 else None
        return self._pass("First and last convolution", plain.Ends, ours, trial)

    @cached_property
    def blending(self) -> plain.Blending:
        channels = self._shape[3]

        def trial(blending: plain.Blending) -> Run:
            x, weights = self._random(*self._shape), self._random(*self._shape[:3]).float()
            ring, ids = torch.zeros_like(x, dtype=blending.dtype), torch.arange(channels, device=self.device).byte() + 1
            features = Features(x, torch.zeros(()))
            features = Features.of(x) if isinstance(blending, passes.Blending) else features  # The twin's would wait.
            vectors = torch.eye(channels, device=self.device)
            blending.blend(ring, features, weights, (0, 0, 0))

            def run() -> list[Tensor]:
                blending.blend(ring, features, weights, (1, 2, 3))
                return [blending.sums(ring[::7, ::5]), blending.choose(ring[:8], vectors, ids)]

            return run

        return self._pass("Blend and labels", plain.Blending, partial(passes.Blending, channels), trial)

    def convolution(self, kind: Kind, weight: Tensor, size: Size) -> Convolution:
        inputs, outputs = channels_of(kind, weight)
        library = partial(plain.Library, kind, sums=self.sums)
        ways: dict[str, Callable[[Tensor], Convolution]] = {"cuDNN": library}
        for march in marches_for(inputs) if kind == "same" else ():
            ways |= {f"our {march}": partial(Marching, march)} if self._allows(march.program) else {}
        for tile in tiles_for(kind, inputs, outputs, self._hopper):
            ways |= {f"our {tile}": partial(Tiled, tile)} if self._allows(tile.program) else {}
        ways["cuDNN, timed at each start"] = partial(library, timed=True)

        def trial(make: Callable[[Tensor], Convolution]) -> Run:
            convolve, x = make(self._random(*weight.shape) / inputs**0.5), self._random(*size, inputs)
            skip = None if kind == "down" else self._random(*size_after(kind, size), outputs)
            norm, moments = IDENTITY, self._moments(outputs)
            if kind == "same":
                plain.Sums().add(x, None, own := self._moments(inputs))
                gamma, beta = self._random(2, inputs).float()
                norm = Norm(own, gamma, beta, slope=0.0)
            return lambda: [convolve(x, norm, skip, moments), moments]

        def worth_trying(way: str, times: Times) -> bool:
            # That timing takes up to a second, and seldom gains enough to pass a kernel that is well ahead.
            return "timed" not in way or min(times.values(), default=0) >= 0.7 * times.get("cuDNN", 0)

        part = f"Convolution {kind}, {inputs} to {outputs} channels on {_text(size)}"
        return self._settle(part, ways, lambda make: make(self.placed(weight)), trial, worth_trying)

    def headed(self, weight: Tensor, head: Sequence[Tensor], size: Size) -> Convolution:
        channels = len(weight)
        ways: dict[str, Callable[..., Convolution]] = {"two passes": partial(super().headed, size=size)}

        def fused(march: March, weight: Tensor, head: Sequence[Tensor]) -> Convolution:
            return Marching(march, *map(self.placed, (weight, *head)))

        ways |= {f"our {m}": partial(fused, m) for m in marches_for(channels, head=True) if self._allows(m.program)}

        def trial(make: Callable[[Tensor, Sequence[Tensor]], Convolution]) -> Run:
            (x, skip), tensors = (
                self._random(2, *size, channels),
                [self._random(*t.shape) / 32 for t in (weight, *head)],
            )
            convolve = make(tensors[0], tensors[1:])
            return lambda: [convolve(x, IDENTITY, skip, None)]

        return self._settle(
            f"Last convolution with the head on {_text(size)}", ways, lambda make: make(weight, head), trial
        )

    def _pass(self, name: str, twin: type[T], ours: Callable[[torch.device], T] | None, trial: Callable[[T], Run]) -> T:
        ways: dict[str, Callable[[], T]] = {"PyTorch": twin}
        if self._ours and ours:
            ways["our kernels"] = partial(ours, self.device)
        part = f"{name} on {_text(self._shape)}"
        return self._settle(part, ways, lambda make: make(), lambda make: trial(make()))

    def _settle(
        self,
        part: str,
        ways: Mapping[str, Maker],
        use: Callable[[Maker], T],
        trial: Callable[[Maker], Run],
        worth_trying: Callable[[str, Times], bool] = lambda way, times: True,
    ) -> T:
        """The first way is the twin, which the others must agree with."""
        expected: list[Tensor] = []

        def measure(way: str) -> float:
            self._compile_ahead()
            self._generator = torch.Generator(self.device).manual_seed(0)
            results = (run := trial(ways[way]))()
            if way == next(iter(ways)):
                expected.extend(result.clone() for result in results)
            elif not expected:
                raise torch.OutOfMemoryError("There is no result to check it against.")
            elif not (error := max(map(_distance, results, expected))) <= TOLERANCE:
                raise nvrtc.KernelError(f"Its result differs from PyTorch's by {error:.1%}.")
            return milliseconds(run)

        def make(way: str) -> T:
            made = use(ways[way])
            self.has_kernels |= way.startswith("our")
            return made

        return self._plan.settle(
            part,
            list(ways),
            make,
            measure,
            worth_trying,
            lambda way: CUDNN_LEAD * (("cuDNN" in way) + ("timed" in way)),
        )

    def _allows(self, program: nvrtc.Program) -> bool:
        return self._ours and program.runs_on(self._capability) and (self._hopper or not program.hopper)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device, generator=self._generator)

    def _moments(self, channels: int) -> Tensor:
        return torch.zeros(2, channels, dtype=torch.float64, device=self.device)


def programs(channels: int, hopper: bool) -> list[nvrtc.Program]:
    """All that a network of `channels` features may want."""
    kinds: tuple[Kind, ...] = ("same", "down", "up")
    tiles = {tile for kind in kinds for n in (1, 2) for tile in tiles_for(kind, channels, n * channels, hopper)}
    marches = [*marches_for(channels), *marches_for(channels, head=True), *marches_for(2 * channels)] if hopper else []
    convolutions = [tile.program for tile in tiles] + [march.program for march in marches]
    ends = [passes.ends_program(channels)] if channels % 16 == 0 else []
    return [*convolutions, *ends, passes.NORM, passes.ring_program(channels)]


def _text(size: Size) -> str:
    return "x".join(map(str, size))


def _distance(result: Tensor, expected: Tensor) -> float:
    """Infinite for NaN."""
    if not result.is_floating_point():
        return float((result != expected).float().mean())
    wide = torch.promote_types(result.dtype, torch.float32)
    apart, size = (torch.linalg.vector_norm(x, dtype=wide) for x in (result - expected, expected))
    return float((apart / size).nan_to_num(math.inf))
