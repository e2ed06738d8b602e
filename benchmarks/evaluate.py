"""How long `vista3d evaluate` takes for 117 classes of the standard scan: `python -m benchmarks.evaluate`.

The truth is the standard scan's label map, whose largest structures are halved until there are 117. The result is the
truth moved by a few voxels. MONAI measures a sample of the classes too, each in its bounding box, as the baseline.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.metrics.hausdorff_distance import compute_hausdorff_distance
from monai.metrics.meandice import compute_dice
from monai.metrics.surface_dice import compute_surface_dice
from vista3d_trt.scripts.anatomy.classes import EVERYTHING
from vista3d_trt.scripts.evaluation.metrics import compare_masks
from vista3d_trt.scripts.outputs.pieces import locate_labels
from vista3d_trt.scripts.outputs.segments import bounding_box

from .workload import SPACING, StandardScan, load, save

DATA = Path(__file__).parents[2] / "shared" / "data"
CLASSES = EVERYTHING["CT_BODY"]
SHIFT_VOXELS = (3, 2, 1)
TOLERANCE_MM = 2.0
COMMAND = "import sys; from vista3d_trt.scripts.cli import main; sys.exit(main())"


def with_all_classes(labels: Any) -> Any:
    """A copy of a label map, in which each absent class takes the upper half of what is then the largest structure."""
    labels = np.array(labels, order="F")
    located = locate_labels(labels)
    for class_id in sorted({*CLASSES} - located.keys()):
        largest = max(located, key=lambda other: located[other][0])
        voxels, (x, y, z) = located[largest]
        middle = (z.start + z.stop) // 2
        upper_half = labels[x, y, middle : z.stop]
        moved = upper_half == largest
        upper_half[moved] = class_id
        located[class_id] = int(moved.sum()), (x, y, slice(middle, z.stop))
        located[largest] = voxels - int(moved.sum()), (x, y, slice(z.start, middle))
    return labels


def time_command(result: Path, truth: Path) -> tuple[float, float]:
    """The CPU seconds and the wall seconds of the whole command, in a new process."""
    options = ["--names", "vista3d", "--truth-names", "vista3d", "--quiet", "-o", str(result.parent)]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", COMMAND, "evaluate", result, truth, *options], check=True)
    wall_seconds = time.perf_counter() - start
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, wall_seconds


def monai_metrics(result: Any, truth: Any) -> list[float]:
    """MONAI's Dice, surface Dice and HD95 of two masks."""
    ours, theirs = (torch.tensor(mask)[None, None] for mask in (result, truth))
    return [
        float(compute_dice(ours, theirs)),
        float(compute_surface_dice(ours, theirs, [TOLERANCE_MM], include_background=True, spacing=SPACING)),
        float(compute_hausdorff_distance(ours, theirs, include_background=True, percentile=95, spacing=SPACING)),
    ]


def against_monai(result: Any, truth: Any, class_ids: tuple[int, ...]) -> tuple[float, float]:
    """MONAI's CPU time for these classes as a multiple of ours, and the largest difference in any metric."""
    our_seconds = monai_seconds = difference = 0.0
    for class_id in class_ids:
        box = bounding_box((result == class_id) | (truth == class_id))
        result_mask = result[box] == class_id
        truth_mask = truth[box] == class_id
        start = time.process_time()
        metrics = compare_masks(result_mask, truth_mask, np.diag(SPACING), TOLERANCE_MM)
        between = time.process_time()
        expected = monai_metrics(result_mask, truth_mask)
        monai_seconds += time.process_time() - between
        our_seconds += between - start
        difference = max(difference, np.abs(np.array(metrics[:3], float) - expected).max())
    return monai_seconds / our_seconds, difference


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.evaluate", description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="the example scans; without them, a phantom serves")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--every", type=int, default=10, metavar="N", help="MONAI measures every Nth class")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        labels, affine = load(StandardScan(args.data, Path(scratch)).for_fitting()[1])
        truth = with_all_classes(labels)
        result = np.roll(truth, SHIFT_VOXELS, axis=(0, 1, 2))
        result_path = save(result, affine, Path(scratch, "result.nii.gz"))
        truth_path = save(truth, affine, Path(scratch, "truth.nii.gz"))
        cpu_seconds, wall_seconds = np.median([time_command(result_path, truth_path) for _ in range(args.rounds)], 0)
    sample = CLASSES[:: args.every]
    ratio, difference = against_monai(result, truth, sample)
    print(f"{len(locate_labels(truth))} classes: {cpu_seconds:.1f} s of CPU time, {wall_seconds:.1f} s of wall time.")
    print(f"For {len(sample)} of them, MONAI takes {ratio:.1f} times as long, and differs by at most {difference:.1g}.")


if __name__ == "__main__":
    main()
