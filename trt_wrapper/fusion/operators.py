"""The implementations that fused steps run on: PyTorch's, or on a GPU the fastest of those and our kernels."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor

from ..kernels import elementwise, launch, marching, nvrtc, pointwise, stem, tiled
from ..kernels.convolution import POINTWISE, Convolution, Problem, Variant
from ..kernels.reference import ConvolutionThenHead, Elementwise, LibraryConvolution
from .autotune import Autotuner, Times
from .cuda_graph import milliseconds
from .trials import Run, convolution_trial, elementwise_trial

T = TypeVar("T")

ELEMENTWISE = "Norms, sums, upsampling and layouts"
"""What a plan calls the work between convolutions, which has one decision for all shapes."""
PYTORCH = "PyTorch"
CUDNN = "cuDNN"
CUDNN_BENCHMARK = "cuDNN, timed at each start"
TWO_PASSES = "two passes"
OURS = "our "
"""The start of the name of every candidate that is a kernel of ours."""

TOLERANCE = 5e-3
"""The relative L2 distance that a kernel's result may have from its reference's. Rounding gives about a tenth of it."""
HANDICAPS = {CUDNN: 0.015, CUDNN_BENCHMARK: 0.03}
"""The milliseconds by which cuDNN must lead to be chosen, since loading it takes 0.3 s, and its timing more."""
BENCHMARK_AT_BEST = 0.7
"""The share of cuDNN's time that its benchmark mode seldom gets below."""


class Operators:
    """The reference implementations, on any device and in any float type."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.chosen: dict[object, str] = {}
        """The name of what runs each problem or part that has been asked for."""

    @cached_property
    def elementwise(self) -> Elementwise:
        return Elementwise()

    def expect(self, problems: Iterable[Problem] = (), programs: Iterable[nvrtc.Program] = ()) -> None:
        """Announce what will be asked for, so that its kernels can be compiled side by side."""

    def forget(self) -> None:
        """Choose again whatever is asked for from now on."""
        self.chosen.clear()
        vars(self).pop("elementwise", None)

    def convolution(self, problem: Problem) -> Convolution:
        """An implementation of the problem."""
        if problem.head:
            return self._in_two_passes(problem)
        return LibraryConvolution(problem, self.elementwise, self.dtype)

    def _in_two_passes(self, problem: Problem) -> Convolution:
        return ConvolutionThenHead(*map(self.convolution, _two_passes(problem)))


class TunedOperators(Operators):
    """Autotuned operators for one GPU: each problem gets the fastest FP16 candidate that agrees with the reference.

    Args:
        allows: Which kernels may be candidates. Those that the GPU cannot run never are.
    """

    def __init__(
        self, device: torch.device, autotuner: Autotuner, allows: Callable[[nvrtc.Program], bool] = lambda program: True
    ) -> None:
        super().__init__(device, torch.float16)
        self._autotuner = autotuner
        self._allows = allows
        self._capability = launch.capability(device)
        self._uncompiled = {elementwise.PROGRAM}
        self._expected: dict[Problem, None] = {}

    def can_run(self, program: nvrtc.Program) -> bool:
        return program.runs_on(self._capability) and self._allows(program)

    @cached_property
    def elementwise(self) -> Elementwise:
        candidates: dict[str, Callable[[], Elementwise]] = {PYTORCH: Elementwise}
        if self.can_run(elementwise.PROGRAM):
            candidates[f"{OURS}kernels"] = partial(elementwise.ElementwiseKernels, self.device)
        return self.tune(ELEMENTWISE, candidates, lambda candidate: elementwise_trial(self.device, candidate))

    def expect(self, problems: Iterable[Problem] = (), programs: Iterable[nvrtc.Program] = ()) -> None:
        self._uncompiled.update(programs)
        for problem in problems:
            self._uncompiled.update(variant.program for variant in self._variants(problem))
            if problem.head:
                self.expect(_two_passes(problem))
            else:
                self._expected[problem] = None

    def convolution(self, problem: Problem) -> Convolution:
        return self.tune(
            problem, self._candidates(problem), lambda candidate: convolution_trial(self.device, problem, candidate)
        )

    def tune(self, part: object, candidates: Mapping[str, Callable[[], T]], trial: Callable[[T], Run]) -> T:
        """Make the fastest candidate for a part, which `str` names. The first is the reference for the others."""
        reference = next(iter(candidates))
        expected: list[Tensor] = []

        def measure(name: str) -> float:
            self._compile_expected()
            run = trial(candidates[name]())
            results = run()
            if name == reference:
                expected.extend(result.clone() for result in results)
            else:
                _require_agreement(results, expected)
            return milliseconds(run)

        def make(name: str) -> T:
            made = candidates[name]()
            self.chosen[part] = name
            return made

        return self._autotuner.choose(str(part), list(candidates), make, measure, _worth_trying, _handicap)

    def _candidates(self, problem: Problem) -> dict[str, Callable[[], Convolution]]:
        ours = {f"{OURS}{variant}": partial(variant.load, problem, self.device) for variant in self._variants(problem)}
        if problem.head:
            return {TWO_PASSES: partial(self._in_two_passes, problem), **ours}
        library = partial(LibraryConvolution, problem, self.elementwise, self.dtype)
        return {CUDNN: library, **ours, CUDNN_BENCHMARK: partial(library, benchmark=True)}

    def _variants(self, problem: Problem) -> list[Variant]:
        """The variants of our kernels that can solve the problem on this GPU."""
        if problem.largest_tensor >= launch.MAX_VALUES:
            return []
        variants: list[Variant] = [*stem.variants(problem), *pointwise.variants(problem), *marching.variants(problem)]
        if not any(isinstance(variant, stem.Stem) and self.can_run(variant.program) for variant in variants):
            on_wgmma = [tile for tile in tiled.variants(problem, hopper=True) if self.can_run(tile.program)]
            variants += on_wgmma or tiled.variants(problem, hopper=False)
        return [variant for variant in variants if self.can_run(variant.program)]

    def _compile_expected(self) -> None:
        rehearsals = [partial(self._rehearse, problem) for problem in self._expected]
        nvrtc.compile_ahead(filter(self.can_run, self._uncompiled), self._capability, meanwhile=rehearsals)
        self._uncompiled.clear()
        self._expected.clear()

    def _rehearse(self, problem: Problem) -> None:
        """Run the problem in cuDNN, whose first call for a shape is slow. A failure shows in the trial."""
        with suppress(RuntimeError):
            convolution_trial(self.device, problem, LibraryConvolution(problem, Elementwise(), self.dtype))()


def _two_passes(problem: Problem) -> tuple[Problem, Problem]:
    """A convolution with a head, as the convolution and the head."""
    head = Problem(POINTWISE, problem.output_size, (problem.outputs,), problem.outputs, bias=True)
    return replace(problem, head=False), head


def _worth_trying(name: str, times: Times) -> bool:
    """Whether to time a candidate. cuDNN's benchmark mode takes up to a second, so it must have a chance to win."""
    if name != CUDNN_BENCHMARK:
        return True
    to_beat = min((time + _handicap(rival) for rival, time in times.items()), default=math.inf)
    return BENCHMARK_AT_BEST * times.get(CUDNN, 0) + _handicap(name) <= to_beat


def _handicap(name: str) -> float:
    return HANDICAPS.get(name, 0)


def _require_agreement(results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    if not expected:
        raise torch.OutOfMemoryError("There is no result to check it against.")
    error = max(map(_distance, results, expected))
    if error > TOLERANCE:
        raise nvrtc.KernelError(f"Its result differs from PyTorch's by {error:.1%}.")


def _distance(result: Tensor, expected: Tensor) -> float:
    """The relative L2 distance, which is infinite for NaN; for integers, the share that differ."""
    if not result.is_floating_point():
        return float((result != expected).float().mean())
    wide = torch.promote_types(result.dtype, torch.float32)
    apart, size = (torch.linalg.vector_norm(x, dtype=wide) for x in (result - expected, expected))
    return float((apart / size).nan_to_num(math.inf))
