"""Time engines against PyTorch: `python -m benchmarks.wrapper_engines [NAME ...]`.

TensorRT runs on the GPU in FP16. The other backends run on one CPU thread in FP32, and are measured in CPU time.
"""

import argparse
import copy
import logging
import multiprocessing
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from trt_wrapper import EngineError, TRTWrapper, status
from trt_wrapper.backends import BACKENDS
from trt_wrapper.calls.arguments import tensors_in
from trt_wrapper.modules.measure import relative_error

from .models import CASES, Case, make_case
from .timer import milliseconds

COLUMNS = (
    "Model | Input | PyTorch, ms | Engine, ms | Ratio | Refittable, ms | PyTorch's error | Engine's error"
    " | Build, s | New weights, s | Refit, s"
)
REFITTED = ("pointpillars", "box-regressor", "unet", "vista3d-class-head")


@dataclass(frozen=True)
class Bench:
    """Measures networks on one backend."""

    backend: str
    small: bool
    cache_dir: str

    @property
    def device(self) -> str:
        return "cuda" if self.backend == "tensorrt" else "cpu"

    def place(self, case: Case) -> tuple[nn.Module, list[Tensor]]:
        torch.set_num_threads(1)
        logging.getLogger("trt_wrapper").setLevel(logging.ERROR)
        dtype = torch.float16 if self.device == "cuda" else torch.float32
        inputs = [x.to(self.device, dtype if x.is_floating_point() else None) for x in case.inputs]
        return copy.deepcopy(case.module).to(self.device, dtype), inputs

    def wrap(self, module: nn.Module, case: Case, refit: bool) -> nn.Module:
        precision = "fp16" if self.device == "cuda" else "fp32"
        options = {"shapes": case.shapes, "partition": case.partition, "refit": refit, "fallback": False}
        return TRTWrapper(module, cache_dir=self.cache_dir, backend=self.backend, precision=precision, **options)

    def refits(self, name: str) -> bool:
        return name in REFITTED and self.backend != "tvm"

    @torch.no_grad()
    def build(self, name: str) -> list[str]:
        """Fill the cache. Returns the times of a first build, of a build for new weights, and of a refit."""
        module, inputs = self.place(case := make_case(name, self.small))
        changed = copy.deepcopy(module)
        for weight in changed.parameters():
            weight.mul_(1 + 0.1 * torch.randn_like(weight))

        def seconds(module: nn.Module, refit: bool) -> str:
            (engine := self.wrap(module, case, refit))(*inputs)
            (report,) = status(engine)
            return f"{report.build_seconds:.1f}{' (built)' if refit and not report.refitted else ''}"

        first = seconds(module, False)
        if not self.refits(name):
            return [first, "", ""]
        again = seconds(changed, False)
        _ = seconds(module, True)
        refitted = seconds(changed, True)
        return [first, again, refitted]

    @torch.no_grad()
    def measure(self, name: str) -> list[str]:
        module, inputs = self.place(case := make_case(name, self.small))
        contenders = [module, self.wrap(module, case, False), *[self.wrap(module, case, True)] * self.refits(name)]
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):
            truth = tensors_in(case.module.to(self.device)(*(x.to(self.device) for x in case.inputs)))
        errors = [relative_error(tensors_in(contender(*inputs)), truth) for contender in contenders]
        timer = milliseconds if self.device == "cuda" else _cpu_milliseconds
        before, after, *refittable = (timer(partial(contender, *inputs)) for contender in contenders)
        figures = [f"{figure:.2f}" for figure in (before, after, before / after)]
        figures.append(f"{refittable[0]:.2f}" if refittable else "")
        return [name, "x".join(map(str, inputs[0].shape)), *figures, *(f"{error:.1e}" for error in errors[:2])]


def _cpu_milliseconds(call: Callable[[], object]) -> float:
    timer = timeit.Timer(call, timer=time.process_time)
    calls, _ = timer.autorange()
    return min(timer.repeat(3, calls)) * 1000 / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--backend", choices=BACKENDS, default="tensorrt")
    parser.add_argument("--small", action="store_true", help="use the small networks and inputs of the tests")
    parser.add_argument("--workers", type=int, default=len(CASES), help="how many models are built side by side")
    args = parser.parse_args()
    if unknown := set(args.names) - set(CASES):
        parser.error(f"There is no model named {min(unknown)}. Choose from {', '.join(CASES)}.")
    names = args.names or list(CASES)
    backend = BACKENDS[args.backend]
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.backend, args.small, folder)
        try:
            backend.require(device := torch.device(bench.device))
        except EngineError as error:
            sys.exit(str(error))
        torch.backends.cudnn.benchmark = True  # PyTorch gets its fastest convolutions
        print(f"{backend.hardware(device)}, PyTorch {torch.__version__}, {backend.library()}\n")
        print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|", flush=True)
        with ProcessPoolExecutor(min(args.workers, len(names)), multiprocessing.get_context("spawn")) as pool:
            builds = [pool.submit(bench.build, name) for name in names]
            # SwinUNETR is still being traced, on the CPU, when the others are ready to be timed.
            wait([build for name, build in zip(names, builds, strict=True) if name != "swin-unetr"])
            for name, build in zip(names, builds, strict=True):
                failure = build.exception()
                row = [name, f"failed: {failure}"] if failure else bench.measure(name) + build.result()
                print(f"| {' | '.join(row)} |", flush=True)
        sys.exit(any(build.exception() for build in builds))


if __name__ == "__main__":
    main()
