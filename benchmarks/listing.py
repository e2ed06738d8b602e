"""How listing and resuming a finished cohort grows with its size: `python -m benchmarks.listing`.

The scans lie in one folder, each beside an earlier run's JSON record, label map and folder of masks.
"""

import argparse
import json
import logging
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from vista3d_trt import InferClass, Vista3d
from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT
from vista3d_trt.scripts.demo.phantom import make_phantom
from vista3d_trt.scripts.outputs.destination import label_map_path
from vista3d_trt.scripts.volumes.identity import identify_scan
from vista3d_trt.scripts.volumes.write import write_labels

SETTINGS: dict[str, Any] = {"model": "vista3d_demo", "trt": False, "device": "cpu", "patch_size": 32}
SETTINGS |= {"infer#ckpt_name": DEMO_CHECKPOINT, "infer#log_output_file": None}


def make_cohort(folder: Path, count: int) -> None:
    """The scans are copies of one small phantom, so the network runs once. Each result is saved the usual way."""
    image, _, affine = make_phantom(0, (24, 20, 16), (1.5, 1.5, 1.5))
    result = Vista3d(**SETTINGS).segment(image, "liver", affine=affine)
    output = replace(result.origin.settings.output, path=folder / "results")
    earlier = replace(output, path=folder / "scans", separate_folder=False, outputs=("masks",))
    for number in range(count):
        write_labels(image, result.volume, scan := folder / "scans" / f"P{number}.nii.gz")
        origin = replace(result.origin, scan=identify_scan(scan))
        own = replace(result, volume=replace(result.volume, name=f"P{number}"), origin=origin)
        for where in (output, earlier):
            own.save_as(label_map_path(where, own.volume.name), where)


def resume(folder: Path, count: int) -> float:
    """CPU seconds, from the call to the written summary."""
    model = InferClass(**SETTINGS, infer={"output_path": folder / "results"})
    start = time.process_time()
    summary = model.batch_infer_everything(input_dir=folder / "scans", label_prompt="liver")
    seconds = time.process_time() - start
    if [row["outcome"] for row in json.loads(summary.read_text())["scans"]] != ["skipped"] * count:
        raise SystemExit(f"Not exactly {count} scans were skipped.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.listing", description=__doc__)
    parser.add_argument("--scans", type=int, nargs="+", default=[1000, 10000], help="the cohorts' sizes")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {count: Path(scratch, str(count)) for count in args.scans}
        for count, folder in folders.items():
            make_cohort(folder, count)
        rounds = [[resume(folder, count) for count, folder in folders.items()] for _ in range(args.rounds)]
    medians = [sorted(times)[len(times) // 2] for times in zip(*rounds, strict=True)]
    print("| Scans | CPU seconds | Against the first |\n|---|---|---|")
    for count, seconds in zip(folders, medians, strict=True):
        print(f"| {count:,} | {seconds:.2f} | {seconds / medians[0]:.1f} |")


if __name__ == "__main__":
    main()
