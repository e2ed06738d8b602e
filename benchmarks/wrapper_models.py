"""Time `trt_compile` with no options on 3D segmentation networks: `python -m benchmarks.wrapper_models [NAME ...]`.

The baseline is eager PyTorch under autocast, with cuDNN's autotuning. All contenders are set up side by side, each in a
process of its own, and are then timed one at a time.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from monai.networks import nets
from torch import Tensor, nn

from trt_wrapper import status, trt_compile
from trt_wrapper.fusion.operators import TunedOperators
from trt_wrapper.kernels.storage import cache_folder
from trt_wrapper.modules.measure import relative_error

from .timer import milliseconds, seconds


@dataclass(frozen=True)
class Workload:
    """A network to time: how to make it, its input size, and the keywords of its call."""

    make: Callable[[], nn.Module]
    window: tuple[int, int, int]
    submodules: list[str] | None = None
    """The paths of the submodules to wrap. None wraps the whole network."""
    keywords: Callable[[], dict[str, Any]] = field(default=dict)


def _vista3d_prompt() -> dict[str, Any]:
    return {"class_vector": torch.arange(1, 118, device="cuda")[:, None], "transpose": True}


_NNUNET_WIDTHS = [32, 64, 128, 256, 320, 320]
WORKLOADS = {
    "VISTA3D": Workload(
        nets.vista3d132, (128, 128, 128), ["image_encoder", "class_head.image_post_mapping"], _vista3d_prompt
    ),
    "DynUNet": Workload(
        partial(
            nets.DynUNet, 3, 1, 25, [3] * 6, [1] + [2] * 5, [2] * 5, _NNUNET_WIDTHS,
            norm_name=("instance", {"affine": True}),
        ),
        (128, 128, 128),
    ),
    "SegResNet": Workload(
        partial(nets.SegResNet, 3, 32, 1, 105, blocks_down=(1, 2, 2, 4), blocks_up=(1, 1, 1)), (96, 96, 96)
    ),
    "SegResNetDS": Workload(
        partial(nets.SegResNetDS, 3, 32, 1, 14, norm="instance", blocks_down=(1, 2, 2, 4, 4)), (224, 224, 144)
    ),
}  # fmt: skip

EAGER = "Eager, under autocast"
COMPILED = "`torch.compile`"
ENGINE = "A plain TensorRT engine"
DEFAULT = "`trt_compile`"
FROZEN = "`trt_compile` with `frozen=True`"
NO_HOPPER = "`trt_compile` without Hopper's instructions"
NO_TENSORRT = "`trt_compile` without TensorRT"
PROCESSES = [(EAGER, DEFAULT, FROZEN, NO_HOPPER), (NO_TENSORRT,), (COMPILED,), (ENGINE,)]
"""The contenders, grouped by the process that they share."""
OPTIONS: dict[str, dict[str, Any]] = {ENGINE: {"backend": "tensorrt", "refit": False}, FROZEN: {"frozen": True}}


@dataclass(frozen=True)
class Figures:
    """What was measured of one contender on one network."""

    milliseconds: float
    waited_ms: float | None
    """The time of a call whose result the caller waits for, so that no call is queued behind another."""
    error: float
    """The relative L2 distance from FP32 without TF32."""
    backend: str
    new_weights_ms: float | None
    """The time of the first call after `load_state_dict`."""


class Contender:
    """One network, run one way. Nothing is compiled before `set_up`."""

    def __init__(self, workload: Workload, name: str, folder: Path) -> None:
        torch.manual_seed(0)
        self._name = name
        self._network = workload.make().eval().cuda()
        self._window = torch.rand(1, 1, *workload.window, device="cuda")
        self._keywords = workload.keywords()
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            self._truth = self._network(self._window, **self._keywords).cpu()
        torch.backends.cudnn.benchmark = True
        if name == COMPILED:
            for path in workload.submodules or [""]:
                self._network.get_submodule(path).compile()
        elif name != EAGER:
            trt_compile(self._network, folder / "model.pt", OPTIONS.get(name), workload.submodules)

    def __call__(self) -> Tensor:
        with torch.no_grad(), torch.autocast("cuda"):
            logits: Tensor = self._network(self._window, **self._keywords)
        return logits

    def set_up(self) -> None:
        without_hopper = partial(TunedOperators, allows=lambda program: not program.hopper)
        with ExitStack() as stack:
            if self._name == NO_HOPPER:
                stack.enter_context(mock.patch("trt_wrapper.engines.fused.TunedOperators", without_hopper))
            self()
        torch.cuda.empty_cache()

    def measure(self) -> Figures:
        error = relative_error([self()], [self._truth])
        took = milliseconds(self, calls=4 if self._name in (COMPILED, ENGINE) else 10)
        waited = milliseconds(lambda: seconds(self)) if self._name in (DEFAULT, FROZEN) else None
        backend = ", ".join(sorted({record.backend for record in status(self._network)}))
        new_weights_ms = self._time_new_weights() if self._name == DEFAULT else None
        return Figures(took, waited, error, backend, new_weights_ms)

    def _time_new_weights(self) -> float:
        times = []
        for _ in range(3):
            self._network.load_state_dict({name: 0.99 * t for name, t in self._network.state_dict().items()})
            times.append(1000 * seconds(self))
        return sorted(times)[1]


@cache
def _set_up(workload: str, name: str, folder: Path) -> Contender:
    if name == NO_TENSORRT:
        sys.modules.update(dict.fromkeys(("tensorrt", "tensorrt_rtx"), None))  # type: ignore[arg-type]
    contender = Contender(WORKLOADS[workload], name, folder / workload)
    contender.set_up()
    return contender


def prepare(workload: str, name: str, folder: Path) -> None:
    """Compile and build, which needs no idle GPU."""
    _set_up(workload, name, folder)
    if name not in (COMPILED, ENGINE):
        _set_up.cache_clear()  # Autotuning ran on a busy GPU, so `measure` must set it up again.
    torch.cuda.empty_cache()


def measure(workload: str, name: str, folder: Path) -> Figures:
    try:
        return _set_up(workload, name, folder).measure()
    finally:
        _set_up.cache_clear()
        torch.cuda.empty_cache()


def _row(workload: str, name: str, figures: Figures, eager: Figures) -> str:
    cells = [
        workload,
        name,
        f"{figures.milliseconds:.2f}",
        f"{eager.milliseconds / figures.milliseconds:.2f}",
        "" if figures.waited_ms is None else f"{figures.waited_ms:.2f}",
        f"{figures.error:.3%}",
        f"{figures.error / eager.error:.2f}",
        figures.backend,
        "" if figures.new_weights_ms is None else f"{figures.new_weights_ms:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(WORKLOADS)}; by default, all")
    parser.add_argument("--quick", action="store_true", help="only eager PyTorch and our kernels, with no build")
    args = parser.parse_args()
    if unknown := set(args.names) - set(WORKLOADS):
        parser.error(f"There is no network named {min(unknown)}. Choose from {', '.join(WORKLOADS)}.")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU. `python -m benchmarks.wrapper_engines --backend tvm` needs none.")
    groups = [(EAGER, DEFAULT, FROZEN)] if args.quick else PROCESSES
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["XDG_CACHE_HOME"] = str(folder)
        pools = {
            (workload, group): stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            for workload in args.names or WORKLOADS
            for group in groups
        }
        jobs = [(pool, workload, name) for (workload, group), pool in pools.items() for name in group]
        wait(
            [
                pool.submit(prepare, workload, name, folder)
                for pool, workload, name in jobs
                if name not in (EAGER, FROZEN)
            ]
        )
        if cache_folder("plans").is_relative_to(folder):
            shutil.rmtree(cache_folder("plans"), ignore_errors=True)

        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
        print("| Network | Run by | ms | Speed-up | ms, waited for ", end="")
        print("| Error | Error ÷ eager's error | Backend | New weights, ms |")
        print(f"{'|---' * 9}|")
        for pool, workload, name in jobs:
            figures = pool.submit(measure, workload, name, folder).result()
            if name == EAGER:
                eager = figures
            print(_row(workload, name, figures, eager), flush=True)


if __name__ == "__main__":
    main()
