"""Time the stock pipeline, its rivals and ours in one run: `python -m benchmarks`."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import monai
import numpy as np
import torch

from . import jobs, paths, report, workload
from .contenders import CONTENDERS, STOCK, TRUTH, Work
from .fit import fit
from .timer import Worker

DATA = Path(__file__).parents[2] / "shared" / "data"
BEGAN = time.perf_counter()


def say(step: str) -> None:
    print(f"[{time.perf_counter() - BEGAN:4.0f} s] {step}", file=sys.stderr, flush=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--scan", type=Path, help="a NIfTI CT; by default, the standard scan")
    parser.add_argument("--checkpoint", type=Path, help="weights with MONAI's key names; by default, fitted ones")
    parser.add_argument("--data", type=Path, default=DATA, help="the example scans; without them, a phantom serves")
    parser.add_argument("--device", choices=CONTENDERS, default="cuda")
    parser.add_argument("--patch", type=int, default=128, help="the window's side")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--fit-seconds", type=float, default=45)
    parser.add_argument("--only", nargs="+", metavar="PIPELINE", help="the pipelines to time")
    parser.add_argument(
        "--quick", action="store_true", help="no long scan, cohort, clicks, whole commands or other paths"
    )
    parser.add_argument("--folder", type=Path, help="keep scans, weights and engines here; it takes about 6 GB")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
    args = parser.parse_args()
    for path in filter(None, (args.scan, args.checkpoint)):
        if not path.is_file():
            parser.error(f"There is no file {path}.")
    if unknown := set(args.only or ()) - set(CONTENDERS[args.device]):
        parser.error(f"There is no pipeline {min(unknown)!r}. Choose from {list(CONTENDERS[args.device])}.")
    if args.repeats < 1 or args.patch < 32 or args.patch % 16:
        parser.error("--repeats must be 1 or more, and --patch a multiple of 16 from 32 on.")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Use --device cpu, with a small --scan.")
    return args


def make_work(args: argparse.Namespace, folder: Path, setup: dict[str, str]) -> Work:
    say("Making the scans and the weights")
    scan, checkpoint = args.scan, args.checkpoint or folder / "model.pt"
    fitting = not args.checkpoint and args.device == "cuda"
    if fitting or not scan:
        standard, labels = workload.standard(args.data, folder)
        scan = scan or standard
    fitted = Worker().run(fit, standard, labels, args.fit_seconds, checkpoint) if fitting else None
    workload.small(scan, 1.5 * (args.patch - 2), folder / "small.nii.gz")
    if args.device == "cuda" and not args.quick:
        workload.lengthened(scan, 10, folder / "long.nii.gz")
    if not args.checkpoint and not fitting:
        torch.manual_seed(0)
        torch.save(monai.networks.nets.vista3d132().state_dict(), checkpoint)
    origin = "standard" if (args.data / "abdomen_ct.nii.gz").exists() else "phantom"
    setup["scan"] = f"{args.scan.name if args.scan else origin}, {workload.shape(scan)}, windows of {args.patch}"
    setup["weights"] = args.checkpoint.name if args.checkpoint else "seeded"
    if fitted:
        setup["weights"] = f"fitted for {args.fit_seconds:g} s, {fitted.result()} steps"
    return Work(folder, scan.resolve(), checkpoint.resolve(), args.device, args.patch, args.repeats)


def compare(work: Work, figures: dict[str, Any], stock_mask: Any) -> None:
    if labels := figures.pop("labels", None):
        differ = workload.load(Path(labels))[0] != workload.load(work.folder / "truth.nii.gz")[0]
        figures |= {"differing": int(differ.sum()), "agreement": 1 - float(differ.mean())}
    if (path := figures.pop("click_mask", None)) and stock_mask and path != stock_mask:
        stock = np.load(stock_mask)
        ours, theirs = np.load(path)[stock >= 0] > 0, stock[stock >= 0] > 0
        figures["click_dice"] = 2 * int((ours & theirs).sum()) / max(int(ours.sum() + theirs.sum()), 1)


def run(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH"):
        os.environ[variable] = str(folder / variable.lower())
    gpu, setup = args.device == "cuda", dict[str, str]()
    names = [name for name in CONTENDERS[args.device] if name in (args.only or [name]) and not (gpu and name == TRUTH)]
    cached = [name for name in names if gpu and name not in (STOCK, "trt: false", "fast.yaml")]
    extras = gpu and not args.quick
    described, labeller, warmers = Worker().run(jobs.describe, args.device), Worker(), [Worker() for _ in cached]
    whole = Worker()
    work = make_work(args, folder, setup)
    pipelines: dict[str, dict[str, Any]] = {name: {} for name in names}
    results: dict[str, Any] = {"format_version": 1, "setup": described.result() | setup, "pipelines": pipelines}

    def record(name: str, job: Callable[[], dict[str, Any]]) -> None:
        try:
            pipelines[name] |= job()
        except Exception as error:  # The other pipelines' figures are still worth having.
            pipelines[name]["error"] = f"failed: {error!r}"
            say(f"{name} failed: {error.__cause__ or error}")

    say("Stock FP32's labels, engines and compiled kernels, side by side")
    truth, timers = labeller.run(jobs.truth, work), {name: Worker() for name in names}
    warming = {name: worker.run(jobs.warm_up, work, name) for name, worker in zip(cached, warmers, strict=True)}
    built = whole.run(paths.build_whole_engine, work) if extras else truth
    truth.result()
    built.exception()  # Measuring that path will say what is wrong.
    for name, job in warming.items():
        record(name, job.result)

    planner, pathfinder = Worker(), Worker()
    if extras and "trt: false" in names:
        say("The first command")
        record("trt: false", partial(jobs.command, work, "trt: false", "first_command_s"))
    if gpu and "trt: true" in names:
        say("The plan with engines")
        record("trt: true", planner.run(jobs.plan, work, "trt: true").result)

    stock_mask = None
    for name in names:
        say(f"Timing {name}")
        record(name, timers[name].run(jobs.measure, work, name, extras).result)
        if extras and name in (STOCK, *jobs.OURS):
            record(name, partial(jobs.command, work, name, runs=1 if name == STOCK else 3))
        stock_mask = pipelines[name].get("click_mask") if name == STOCK else stock_mask
        compare(work, pipelines[name], stock_mask)
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    if extras:
        say("The other paths")
        results["paths"] = pathfinder.run(paths.measure, work).result()
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    return results


def main() -> None:
    args = parse()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (args.folder or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        results = run(args, folder)
    if any("seconds" in figures for figures in results["pipelines"].values()):
        print(report.table(results))
    sys.exit(any("error" in figures for figures in results["pipelines"].values()))


if __name__ == "__main__":
    main()
