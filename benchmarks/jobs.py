"""What is measured of each pipeline. A job takes the work and a pipeline's name, and returns figures."""

import platform
import shutil
import statistics
import subprocess
import sys
import threading
import uuid
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import monai
import numpy as np
import torch
from vista3d_trt.scripts.network import advice
from vista3d_trt.scripts.segment.windows import window_boxes

from trt_wrapper import EngineError
from trt_wrapper.backends import BACKENDS

from . import workload
from .contenders import CONTENDERS, STOCK, TRUTH, Baseline, Product, Work
from .timer import GpuMemory, milliseconds, seconds, timed

Figures = dict[str, Any]

OURS = ("trt: true", "trt: false")
COHORT, CLICKS = 20, 6


def _open(work: Work, name: str) -> Baseline | Product:
    return CONTENDERS[work.device][name](work, work.folder / "results" / uuid.uuid4().hex)


def _unseen(work: Work, folder: str = "copies") -> Path:
    (work.folder / folder).mkdir(exist_ok=True)
    suffix = ".nii.gz" if work.scan.suffix.lower() == ".gz" else ".nii"
    return Path(shutil.copyfile(work.scan, work.folder / folder / f"{uuid.uuid4().hex}{suffix}"))


def describe(device: str) -> dict[str, str]:
    setup = {"device": torch.cuda.get_device_name() if device == "cuda" else f"the CPU ({platform.machine()})"}
    setup |= {"CPU threads": str(torch.get_num_threads()), "PyTorch": torch.__version__, "MONAI": monai.__version__}
    if device == "cuda":
        setup["cuDNN"] = str(torch.backends.cudnn.version())  # type: ignore[no-untyped-call]
        try:
            setup["TensorRT"] = BACKENDS["tensorrt"].library()
        except EngineError as error:
            setup["TensorRT"] = str(error)
    return setup


def warm_up(work: Work, name: str) -> Figures:
    """Fill the caches on disk."""
    with work.cache(name):  # A plan that is measured beside other work is worth nothing.
        return {"cold_start_s": seconds(partial(_open(work, name).window, work.window()))}


def plan(work: Work, name: str) -> Figures:
    """Make the plan, with the GPU to itself."""
    contender = _open(work, name)
    assert isinstance(contender, Product)
    contender.model._model.build()
    return {"plan": advice.describe(contender.model._model.settings.model)}


def truth(work: Work) -> Figures:
    """The labels that all others are compared with."""
    contender = _open(work, TRUTH)
    shutil.copyfile(contender.segment(work.scan)[0], work.folder / "truth.nii.gz")
    return {}


def measure(work: Work, name: str, extras: bool) -> Figures:
    memory = GpuMemory() if work.device == "cuda" else None
    contender = _open(work, name)
    figures: Figures = {"warm_start_s": seconds(partial(contender.window, work.window()))}
    contender.segment(work.folder / "small.nii.gz")

    runs = []
    for _ in range(work.repeats):
        total, (written, stages) = timed(partial(contender.segment, _unseen(work)))
        runs.append({**stages, "total": total})
    figures["runs"] = runs
    figures["seconds"] = {stage: statistics.median(run[stage] for run in runs) for stage in runs[0]}
    figures["labels"] = str(written)
    if memory:
        figures["blended_ms"] = 1000 * figures["seconds"]["windows"] / _window_count(work, work.scan)
        figures["memory_gib"] = memory.peak_gib()
        figures["window_ms"] = milliseconds(
            partial(contender.window, work.window()), 5 if isinstance(contender, Baseline) else 40
        )
    if memory and extras and isinstance(contender, Product) and name in OURS:
        figures |= _long_scan(work, contender, figures["seconds"]["windows"]) | {"long_memory_gib": memory.peak_gib()}
        figures |= _cohort(work, contender, figures["seconds"]["windows"])
    if memory and extras and name in (STOCK, *OURS):
        figures |= _clicks(work, contender)
    return figures | {"backend": contender.backend, "engines": [asdict(engine) for engine in contender.engines()]}


def _window_count(work: Work, scan: Path) -> int:
    shape = [max(size, work.patch) for size in workload.working_shape(scan)]
    return len(window_boxes(shape, [work.patch] * 3, 0.625))


def _long_scan(work: Work, contender: Product, window_seconds: float) -> Figures:
    long = work.folder / "long.nii.gz"
    counts = [_window_count(work, scan) for scan in (work.scan, long)]
    stages = contender.segment(long)[1]
    per_window = (stages["windows"] / counts[1]) / (window_seconds / counts[0])
    return {"windows": counts[0], "long_windows": counts[1], "long_seconds": stages, "long_per_window": per_window}


def _cohort(work: Work, contender: Product, window_seconds: float) -> Figures:
    import psutil

    folder = work.folder / "cohort"
    for _ in range(COHORT):
        _unseen(work, folder.name)
    resident, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            resident.append(psutil.Process().memory_info().rss / 2**30)

    threading.Thread(target=watch, daemon=True).start()
    total = seconds(partial(contender.model.batch_infer_everything, input_dir=folder))
    done.set()
    shutil.rmtree(folder)
    quarters = [float(part.max()) for part in np.array_split(np.array(resident), 4)]
    return {"cohort_s": total, "cohort_ratio": total / (COHORT * window_seconds), "cohort_host_gib": quarters}


def _clicks(work: Work, contender: Baseline | Product) -> Figures:
    """Positive clicks around the scan's middle, one more each call. The first two warm up."""
    shape = np.array(workload.shape(work.scan))
    points = (shape // 2 + np.random.default_rng(0).uniform(-0.08, 0.08, (CLICKS, 3)) * shape).astype(int).tolist()
    times = []
    for count in range(1, CLICKS + 1):
        elapsed, labels = timed(partial(contender.click, work.scan, points[:count]))
        times.append(elapsed)
    mask = labels.cpu().float().nan_to_num(-1).char().numpy()  # Stock has NaN outside its first click's window.
    np.save(kept := work.folder / f"{uuid.uuid4().hex}.npy", mask)
    return {
        "click_ms": 1000 * statistics.median(times[2:]),
        "click_mask": str(kept),
        "click_voxels": int((mask > 0).sum()),
    }


def command(work: Work, name: str, key: str = "command_s", runs: int = 1) -> Figures:
    """The whole command, from the start of its process."""

    def run() -> float:
        output, scan = work.folder / "results" / uuid.uuid4().hex, _unseen(work)
        if name == STOCK:
            words = ["-m", "benchmarks.stock", work.checkpoint, scan, output]
        else:
            flags = [f"--set={key}={value}" for key, value in work.settings(output, trt=name == "trt: true").items()]
            entry = "from vista3d_trt.scripts.cli import main; main()"  # All that the `vista3d` script holds.
            words = ["-c", entry, "segment", scan, *flags]
        launch = [sys.executable, *map(str, words)]
        return seconds(lambda: subprocess.run(launch, check=True, stdout=sys.stderr))

    return {key: statistics.median(run() for _ in range(runs))}
