"""A cohort's rate with `--ray local`, against a plain run on the same device: `python -m benchmarks.cluster`.

Words that this does not know go to `vista3d segment`, such as `--weights FILE`. `--demo` needs no weights, and is quick
enough for a CPU. With several GPUs, set CUDA_VISIBLE_DEVICES to one. To keep Ray off the network, put
`python -m tests.isolated` before the command.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT
from vista3d_trt.scripts.demo.phantom import make_phantom
from vista3d_trt.scripts.runtime.job import IN_FLIGHT

from .workload import StandardScan, load, save

BUNDLE = Path(__file__).parents[1] / "bundle"
MODES = {"plain": [], "--ray local": ["--ray", "local"]}
DEMO = [f"--weights={DEMO_CHECKPOINT}", "--set=model=vista3d_demo", "--set=patch_size=64", "--classes=liver,spleen"]
DEMO += ["--set=resample_to_spacing=3"]  # One window, so that a CPU is about as quick as a GPU on the standard scan.


@dataclass(frozen=True)
class Run:
    """The timings of one run of a cohort."""

    seconds: float
    """The time from the start of the process to its end."""
    scans_per_second: float
    """The rate once the pipeline is full: from the end of the first few scans to the end of the last."""
    label_maps: list[Path]


def segment(scans: Path, output: Path, words: list[str]) -> Run:
    command = [sys.executable, "-m", "scripts.infer", "segment", str(scans), "-o", str(output), "--json", "-q", *words]
    command.append(f"--set=infer#log_output_file={output}.log")
    folders = [str(BUNDLE), str(BUNDLE.parent), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(done.returncode)  # The command has said why.
    label_maps = [Path(row["label_map"]) for row in json.loads(done.stdout)["scans"]]
    ends = sorted(label_map.stat().st_mtime for label_map in label_maps)[IN_FLIGHT - 1 :]
    return Run(seconds, (len(ends) - 1) / (ends[-1] - ends[0]), label_maps)


def agreement(runs: list[Run], reference: Path) -> float:
    """The share of voxels that have the label of the file `reference`, in the label map where that is least."""
    distinct = {label_map.read_bytes(): label_map for run in runs for label_map in run.label_maps}
    labels = load(reference)[0]
    return min(float((load(label_map)[0] == labels).mean()) for label_map in distinct.values())


def make_scan(folder: Path, *, demo: bool) -> Path:
    """A phantom: the demo's own, or one of the standard size."""
    if not demo:
        return StandardScan(folder, folder).compressed()
    hu, _, affine = make_phantom(0)
    return save(hu, affine, folder / "phantom.nii.gz")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__, allow_abbrev=False)
    parser.add_argument("--scan", type=Path, help="the scan of which the cohort holds copies; by default a phantom")
    parser.add_argument("--demo", action="store_true", help="run the demo's model, by default on its small phantom")
    parser.add_argument("--count", type=int, default=32, help="how many copies")
    parser.add_argument("--rounds", type=int, default=3)
    args, words = parser.parse_known_args()
    if args.count < 2 * IN_FLIGHT:
        parser.error(f"--count must be at least {2 * IN_FLIGHT}.")
    if args.demo:
        words = DEMO + words

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        scan = args.scan or make_scan(folder, demo=args.demo)
        (folder / "scans").mkdir()
        for number in range(args.count):
            shutil.copy(scan, folder / "scans" / f"{number}_{scan.name}")
        runs: dict[str, list[Run]] = {mode: [] for mode in MODES}
        for round_number in range(args.rounds):
            for index, (mode, own_words) in enumerate(MODES.items()):
                run = segment(folder / "scans", folder / f"{round_number}-{index}", words + own_words)
                runs[mode].append(run)
                print(f"{mode}: {run.scans_per_second:.3f} scans a second", file=sys.stderr)

        rates = {mode: statistics.median(run.scans_per_second for run in runs[mode]) for mode in MODES}
        print("| Run | Scans a second | Against plain | Seconds with start-up | Voxels as in the plain run |")
        print("|---|---|---|---|---|")
        for mode, rate in rates.items():
            seconds = statistics.median(run.seconds for run in runs[mode])
            same = agreement(runs[mode], runs["plain"][0].label_maps[0])
            print(f"| {mode} | {rate:.3f} | {rate / rates['plain']:.1%} | {seconds:.1f} | {same:.4%} |")


if __name__ == "__main__":
    main()
