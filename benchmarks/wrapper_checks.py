"""What the wrapper's checks cost on each call: `python -m benchmarks.wrapper_checks [NAME ...]`. It needs a GPU.

Each network, with FP32 weights on the GPU, is wrapped twice: as by default, and with `frozen=True`, which runs the same
engine with no checks and no wait. The two take turns, and a time is the median of their rounds.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
from torch import nn

from trt_wrapper import TRTWrapper, status
from trt_wrapper.calls.arguments import tensors_in
from trt_wrapper.modules.measure import relative_error

from .models import CASES, make_case

NETWORKS = ("unet", "segresnet", "dynunet", "vista3d-encoder")
COLUMNS = ("Model", "Runs on", "Weights", "Frozen, ms", "Checked, ms", "Cost", "Difference", "New weights, ms")
ROUNDS = 9
CALLS = 20
WARM_UP_CALLS = 22  # the early rechecks end here, and the next two spoil only one round each


def milliseconds(call: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / calls


@torch.no_grad()
def measure(name: str, backend: str, cache_dir: str) -> list[str]:
    """One row of the table."""
    case = make_case(name, small=False)
    module = case.module.cuda()
    inputs = [tensor.cuda() for tensor in case.inputs]
    options = {"backend": backend, "cache_dir": cache_dir, "fallback": False}
    frozen = TRTWrapper(module, frozen=True, **options)
    checked = TRTWrapper(module, **options)
    difference = relative_error(tensors_in(frozen(*inputs)), tensors_in(checked(*inputs)))

    def time_calls(wrapper: nn.Module, calls: int) -> float:
        return milliseconds(lambda: wrapper(*inputs), calls)

    for wrapper in frozen, checked:
        time_calls(wrapper, WARM_UP_CALLS)
    rounds = [(time_calls(frozen, CALLS), time_calls(checked, CALLS)) for _ in range(ROUNDS)]
    unchecked_ms, checked_ms = map(statistics.median, zip(*rounds, strict=True))
    weights = list(module.parameters())
    for weight in weights:
        weight.mul_(1.01)
    return [
        name,
        status(checked)[0].backend,
        f"{sum(weight.numel() for weight in weights) / 1e6:.0f}M in {len(weights)}",
        f"{unchecked_ms:.2f}",
        f"{checked_ms:.2f}",
        f"{checked_ms / unchecked_ms - 1:.1%}",
        f"{difference:.1e}",
        f"{time_calls(checked, 1):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default, {', '.join(NETWORKS)}")
    parser.add_argument("--backend", choices=("auto", "kernels", "tensorrt"), default="auto")
    args = parser.parse_args()
    if unknown := set(args.names) - set(CASES):
        parser.error(f"There is no model named {min(unknown)}. Choose from {', '.join(CASES)}.")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in args.names or NETWORKS:
            print(f"| {' | '.join(measure(name, args.backend, folder))} |", flush=True)


if __name__ == "__main__":
    main()
