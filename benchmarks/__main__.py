"""Time the stock pipeline, its rivals and ours in one run: `python -m benchmarks`."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch

from . import report
from .contenders import CONTENDERS, NO_ENGINE, TRUTH
from .schedule import CPU_WINDOW, PATHS, Benchmark, Options

DATA = Path(__file__).parents[2] / "shared" / "data"
EXTRAS = {"cuda": [PATHS, CPU_WINDOW], "cpu": []}
CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--scan", type=Path, help="a NIfTI CT; by default, the standard scan")
    parser.add_argument("--checkpoint", type=Path, help="weights with MONAI's key names; by default, fitted ones")
    parser.add_argument("--data", type=Path, default=DATA, help="the example scans; without them, a phantom serves")
    parser.add_argument("--device", choices=CONTENDERS, default="cuda")
    parser.add_argument("--patch", type=int, default=128, help="the window's side")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--fit-steps", type=int, default=80, help="how long the weights are fitted")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the fit")
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="PIPELINE",
        help=f"the pipelines to time, and {PATHS!r} or {CPU_WINDOW!r}; stock always runs, for the agreement",
    )
    parser.add_argument(
        "--quick", action="store_true", help="no long scan, cohort, clicks, whole commands, other paths or CPU window"
    )
    parser.add_argument("--stages", action="store_true", help="also show where our default's time goes")
    parser.add_argument(
        "--folder", type=Path, help="keep the files here, about 6 GB; a later run reuses the scan and the weights"
    )
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
    args = parser.parse_args()
    for path in filter(None, (args.scan, args.checkpoint)):
        if not path.is_file():
            parser.error(f"There is no file {path}.")
    known = [*CONTENDERS[args.device], *EXTRAS[args.device]]
    if unknown := set(args.only or ()) - set(known):
        parser.error(f"There is no pipeline {min(unknown)!r}. Choose from {known}.")
    if args.repeats < 1 or args.patch < 32 or args.patch % 16:
        parser.error("--repeats must be 1 or more, and --patch a multiple of 16 from 32 on.")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Use --device cpu, with a small --scan.")
    return args


def pipelines_to_time(args: argparse.Namespace) -> list[str]:
    if args.only:
        return [name for name in CONTENDERS[args.device] if name in args.only]
    # `trt: false` differs from the default only after `vista3d build`. On a GPU, stock FP32 only gives the true labels.
    left_out = (NO_ENGINE, TRUTH) if args.device == "cuda" else ()
    return [name for name in CONTENDERS[args.device] if name not in left_out]


def extras_to_time(args: argparse.Namespace) -> list[str]:
    if args.only:
        return [name for name in EXTRAS[args.device] if name in args.only]
    return [] if args.quick else EXTRAS[args.device]


def main() -> None:
    args = parse()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each command may spend seconds compiling PyTorch's source.
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for variable in CACHE_VARIABLES:  # Always empty, since first runs are timed.
            os.environ[variable] = str(Path(scratch, variable.lower()))
        options = Options(
            scan=args.scan,
            checkpoint=args.checkpoint,
            data=args.data,
            folder=folder,
            scratch=Path(scratch),
            device=args.device,
            patch=args.patch,
            repeats=args.repeats,
            fit_steps=args.fit_steps,
            seed=args.seed,
            interactive=not args.quick,
            at_scale=not args.quick and args.device == "cuda",
            extras=extras_to_time(args),
            stages=args.stages,
            json=args.json,
        )
        results = Benchmark(options, pipelines_to_time(args)).run()
    print(report.markdown(results))
    sys.exit(bool(results["errors"]))


if __name__ == "__main__":
    main()
