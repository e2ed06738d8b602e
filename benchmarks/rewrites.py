"""What each speed-up gains on this GPU, for one window with seeded weights: `python -m benchmarks.rewrites`."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from monai.networks.nets.vista3d import vista3d132
from vista3d_trt.scripts.config.settings import REWRITES, ModelSettings
from vista3d_trt.scripts.network.runner import FeatureRunner, Means

from .timer import Worker, milliseconds

PYTORCH = ["", "graph", "stem", "subpixel", "hopper", "hopper paired", "kernels"]
TENSORRT = ["", "split", "split stem", "split subpixel", "split paired", "split pooled_norm"]


def seeded() -> tuple[Any, torch.Tensor]:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    return vista3d132().eval(), torch.rand(ModelSettings().patch_size).cuda()


def runner_for(network: Any, trt: bool, off: str, cache: Path | None) -> tuple[FeatureRunner, Means]:
    settings = ModelSettings(trt=trt, rewrites=REWRITES - set(off.split()), engine_cache=cache)
    means = Means.available(settings, torch.device("cuda", 0), network.image_encoder.init_filters)
    return FeatureRunner(network, "classes", settings, means), means


def build(trt: bool, variants: list[str], cache: Path | None) -> None:
    network, window = seeded()
    for off in variants:
        runner_for(network, trt, off, cache)[0].prime(window)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rewrites", description=__doc__)
    parser.add_argument("--cache-dir", type=Path, help="for the engines; by default, the user's cache")
    parser.add_argument("--build-at-once", action="store_true", help="build side by side; for a large GPU")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and PyTorch sees none.")
    if args.build_at_once:
        builds = [(False, PYTORCH), *((True, [off]) for off in TENSORRT)]
        for job in [Worker().run(build, *which, args.cache_dir) for which in builds]:
            job.result()

    network, window = seeded()
    truth = runner_for(network, False, "", None)[0].exact(window)
    print("| trt | Switched off | ms | Error against FP32 | What ran |\n|---|---|---|---|---|")
    for trt, variants in ((False, PYTORCH), (True, TENSORRT)):
        for off in variants:
            runner, means = runner_for(network, trt, off, args.cache_dir)
            error = float((runner(window) - truth).norm() / truth.norm())
            time = milliseconds(lambda: runner(window), calls=8, rounds=3)  # noqa: B023 - called at once
            print(f"| {str(trt).lower()} | {', '.join(off.split())} | {time:.1f} | {error:.2%} | {means} |", flush=True)


if __name__ == "__main__":
    main()
