"""A cohort's rate with `--ray local`, against a plain run on the same device: `python -m benchmarks.cluster`.

Words that this does not know go to `vista3d segment`, such as `--weights FILE`. With several GPUs, set
CUDA_VISIBLE_DEVICES to one. `python -m tests.isolated python -m benchmarks.cluster` keeps Ray off the network.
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

from vista3d_trt.scripts.runtime.job import IN_FLIGHT

from .workload import StandardScan, load

BUNDLE = Path(__file__).parents[1] / "bundle"
MODES = {"plain": [], "--ray local": ["--ray", "local"]}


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
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(BUNDLE), str(BUNDLE.parent)])}
    start = time.perf_counter()
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    seconds = time.perf_counter() - start
    label_maps = [Path(row["label_map"]) for row in json.loads(printed)["scans"]]
    ends = sorted(label_map.stat().st_mtime for label_map in label_maps)[IN_FLIGHT - 1 :]
    return Run(seconds, (len(ends) - 1) / (ends[-1] - ends[0]), label_maps)


def agreement(run: Run, reference: Run) -> float:
    """The share of voxels with the reference's label, in the scan where that is least."""
    pairs = zip(run.label_maps, reference.label_maps, strict=True)
    differing = [(own, other) for own, other in pairs if own.read_bytes() != other.read_bytes()]
    return min((float((load(own)[0] == load(other)[0]).mean()) for own, other in differing), default=1.0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__, allow_abbrev=False)
    parser.add_argument("--scan", type=Path, help="the scan of which the cohort holds copies; by default a phantom")
    parser.add_argument("--count", type=int, default=32, help="how many copies")
    parser.add_argument("--rounds", type=int, default=3)
    args, words = parser.parse_known_args()
    if args.count < 2 * IN_FLIGHT:
        parser.error(f"--count must be at least {2 * IN_FLIGHT}.")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        scan = args.scan or StandardScan(folder, folder).compressed()
        (folder / "scans").mkdir()
        for number in range(args.count):
            shutil.copy(scan, folder / "scans" / f"{number}_{scan.name}")
        runs: dict[str, list[Run]] = {mode: [] for mode in MODES}
        for round_number in range(args.rounds):
            for index, (mode, own_words) in enumerate(MODES.items()):
                runs[mode].append(segment(folder / "scans", folder / f"{round_number}-{index}", words + own_words))

        rates = {mode: statistics.median(run.scans_per_second for run in runs[mode]) for mode in MODES}
        print("| Run | Scans a second | Against plain | Seconds with start-up | Voxels as in the plain run |")
        print("|---|---|---|---|---|")
        for mode, rate in rates.items():
            seconds = statistics.median(run.seconds for run in runs[mode])
            same = agreement(runs[mode][-1], runs["plain"][0])
            print(f"| {mode} | {rate:.2f} | {rate / rates['plain']:.1%} | {seconds:.1f} | {same:.4%} |")


if __name__ == "__main__":
    main()
