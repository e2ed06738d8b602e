"""How far apart two results are, and how long a call takes."""

import math
import time
from collections.abc import Callable, Sequence

import torch

FLAG_SIZE = 4  #: The FP32 elements of an overflow flag, all equal. Our kernel checks whole cells of 16 bytes.
_SMALLEST_NORM = 1e-9  # below this, the squares of the differences may vanish in FP32


def relative_error(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The worst output's relative L2 error; for integers, the share that differ. Infinite for NaN or a wrong shape."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return torch.inf
    return max(_error(got, want.to(got.device)) for got, want in zip(actual, expected, strict=True))


def engine_error(outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The `relative_error` of an engine's outputs. Infinite if an overflow flag among them, after the others, is."""
    if not all(flag.isfinite().all() for flag in outputs[len(expected) :]):
        return torch.inf
    return relative_error(outputs[: len(expected)], expected)


def _error(got: torch.Tensor, want: torch.Tensor) -> float:
    if not want.is_floating_point():
        return int((got != want).sum()) / max(want.numel(), 1)
    got = got.float()
    want = want.float()
    distance, size = torch.stack([torch.dist(got, want), want.norm()]).tolist()
    if math.isfinite(distance) and _SMALLEST_NORM < size < math.inf:
        return float(distance / size)
    difference = (got - want).masked_fill_(got == want, 0)  # equal infinities agree
    want = want.nan_to_num(posinf=0, neginf=0)
    peak = float(want.abs().max()) if want.numel() else 0
    if not peak:  # nothing to be relative to
        return float(difference.norm().nan_to_num(torch.inf, torch.inf))
    return float((difference.div_(peak).norm() / want.div_(peak).norm()).nan_to_num(torch.inf, torch.inf))


def mismatch(error: float, tolerance: float) -> str:
    """A sentence about an error that is above the tolerance."""
    if not math.isfinite(error):
        return "The engine's result differs from PyTorch's by a NaN, an infinity or its shape."
    return (
        f"The engine's result differs from PyTorch's by {error:.3g} (relative L2), "
        f"above the tolerance of {tolerance:g}."
    )


def time_when_idle(device: torch.device) -> float:
    """Wait for the work that is queued on the device's current stream, and return `perf_counter`."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()


def seconds_per_call(run: Callable[[], object], device: torch.device) -> float:
    """The best of five short rounds, or one call if that is long. `run` must have been called before."""

    def lap(calls: int) -> float:
        start = time_when_idle(device)
        for _ in range(calls):
            run()
        return (time_when_idle(device) - start) / calls

    first = lap(1)
    if first > 0.2:
        return first
    calls = min(10, math.ceil(0.01 / first))
    return min(lap(calls) for _ in range(5))
