"""Times clicks: `scan.click` on a base, and `InferClass.infer` against stock."""

import statistics
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from vista3d_trt import Result
from vista3d_trt.scripts.runtime.scan import OpenScan

from . import workload
from .contenders import Baseline, Product, Work
from .timer import timed

CORRECTIONS = 10
INFER_CLICKS = 6

Click = tuple[list[int], bool]
"""A voxel of the file, and whether it is marked as inside."""


def choose_clicks(base: Result, count: int, seed: int = 0) -> tuple[int, list[Click]]:
    """The largest structure's id, and random voxels from all over it, marked as inside and outside in turn."""
    sample = base.labels[::2, ::2, ::2]
    structure = int(np.bincount(sample.ravel())[1:].argmax()) + 1
    voxels = 2 * np.random.default_rng(seed).choice(np.argwhere(sample == structure), count)
    return structure, [(voxel, index % 2 == 0) for index, voxel in enumerate(voxels.tolist())]


def corrections(scan: OpenScan, base: Result, structure: int, clicks: Sequence[Click]) -> list[Callable[[], Result]]:
    """The calls that a user makes, each with one point more."""
    calls: list[Callable[[], Result]] = []
    for count in range(1, len(clicks) + 1):
        inside = [voxel for voxel, is_inside in clicks[:count] if is_inside]
        outside = [voxel for voxel, is_inside in clicks[:count] if not is_inside]
        calls.append(partial(scan.click, inside, outside, structure, base))
    return calls


def time_corrections(work: Work, product: Product) -> dict[str, Any]:
    """`scan.click(..., base=result)` for each of ten points, after ten other points have warmed up every kernel."""
    scan = product.open(work.scan)
    base = scan.segment()
    for call in corrections(scan, base, *choose_clicks(base, CORRECTIONS, seed=1)):
        call()
    product.forget()
    times = []
    for call in corrections(scan, base, *choose_clicks(base, CORRECTIONS)):
        elapsed, result = timed(call)
        times.append(1000 * elapsed)
    began = time.perf_counter()
    labels = result.labels
    array_ms = 1000 * (time.perf_counter() - began)
    return {
        "correction_ms": times,
        "correction_array_ms": array_ms,
        "corrected_voxels": int(np.count_nonzero(labels != base.labels)),
    }


def time_infer(work: Work, contender: Baseline | Product) -> dict[str, Any]:
    """Inside points around the scan's middle, one more each call, as upstream takes them. The first two warm up."""
    shape = np.array(workload.shape(work.scan))
    offsets = np.random.default_rng(0).uniform(-0.08, 0.08, (INFER_CLICKS, 3)) * shape
    points = (shape // 2 + offsets).astype(int).tolist()
    times = []
    for count in range(1, INFER_CLICKS + 1):
        elapsed, labels = timed(partial(contender.click, work.scan, points[:count]))
        times.append(1000 * elapsed)
    mask = labels.cpu().float().nan_to_num(-1).char().numpy()  # Stock has NaN outside its first click's window.
    path = work.folder / f"{uuid.uuid4().hex}.npy"
    np.save(path, mask)
    return {"click_ms": statistics.median(times[2:]), "click_mask": str(path), "click_voxels": int((mask > 0).sum())}


def dice_with_stock(mask: Path, stock_mask: Path) -> float:
    """The Dice of two masks that `time_infer` saved, where stock has a result."""
    stock = np.load(stock_mask)
    ours = np.load(mask)[stock >= 0] > 0
    theirs = stock[stock >= 0] > 0
    return 2 * int((ours & theirs).sum()) / max(int(ours.sum() + theirs.sum()), 1)
