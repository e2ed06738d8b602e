"""What is measured of a pipeline inside its own process. Each job returns a dict of figures."""

import platform
import shutil
import statistics
import threading
import traceback
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import monai
import numpy as np
import torch
from vista3d_trt.scripts.segment.windows import window_boxes

from trt_wrapper import EngineError
from trt_wrapper.backends import BACKENDS

from . import clicks, stages, workload
from .contenders import CONTENDERS, DEFAULT, STOCK, UPSTREAM, Baseline, Product, Work
from .timer import GpuMemory, milliseconds, seconds, timed

Figures = dict[str, Any]

COHORT_SCANS = 20


def describe(device: str) -> dict[str, str]:
    """The hardware, and the versions of the libraries."""
    setup = {
        "device": torch.cuda.get_device_name() if device == "cuda" else f"the CPU ({platform.machine()})",
        "CPU threads": str(torch.get_num_threads()),
        "PyTorch": torch.__version__,
        "MONAI": monai.__version__,
    }
    if device == "cuda":
        setup["cuDNN"] = str(torch.backends.cudnn.version())  # type: ignore[no-untyped-call]
        try:
            setup["TensorRT"] = BACKENDS["tensorrt"].library()
        except EngineError as error:
            setup["TensorRT"] = str(error)
    return setup


def warm_up(work: Work, name: str) -> Figures:
    """Fill a rival's caches on disk, and time its first window."""
    with work.cache(name):  # Nothing that is autotuned beside other work may reach the timed runs.
        return {"cold_start_s": seconds(partial(_open(work, name).window, work.window()))}


def label_untimed(work: Work, name: str) -> Figures:
    """Make a pipeline's label map without timing it, to measure agreement."""
    contender = _open(work, name)
    return {"labels": str(contender.segment(work.scan)[0]), "backend": contender.backend}


def measure(work: Work, name: str, interactive: bool, at_scale: bool) -> Figures:
    """Time a pipeline with its model loaded. `interactive` adds clicks, and `at_scale` a long scan and a cohort."""
    with work.cache_of(name):
        memory = GpuMemory() if work.device == "cuda" else None
        contender = _open(work, name)
        figures: Figures = {"warm_start_s": seconds(partial(contender.window, work.window()))}
        contender.segment(work.folder / "small.nii.gz")
        figures |= _file_to_file(work, contender, repeats=1 if name == UPSTREAM else work.repeats)
        window_seconds = figures["seconds"]["windows"]

        if memory:
            figures["blended_ms"] = 1000 * window_seconds / _window_count(work, work.scan)
            figures["memory_gib"] = memory.peak_gib()
            calls = 5 if isinstance(contender, Baseline) else 40
            figures["window_ms"] = milliseconds(partial(contender.window, work.window()), calls)
        if isinstance(contender, Product) and name == DEFAULT:
            if memory and at_scale:
                figures |= _long_scan(work, contender, window_seconds)
                figures["long_memory_gib"] = memory.peak_gib()
                figures |= _cohort(work, contender, window_seconds)
            if interactive:
                figures |= clicks.time_corrections(work, contender)
            if work.stages:
                figures["stages"] = _stages(work, contender)
        if interactive and name in (STOCK, DEFAULT):
            figures |= clicks.time_infer(work, contender)
        return figures | {"backend": contender.backend, "engines": [asdict(engine) for engine in contender.engines()]}


def _open(work: Work, name: str) -> Baseline | Product:
    return CONTENDERS[work.device][name](work, work.new_output())


def _file_to_file(work: Work, contender: Baseline | Product, repeats: int) -> Figures:
    """Each stage's median seconds, on new copies of the scan, and the path of a label map."""
    runs = []
    for _ in range(repeats):
        total, (written, stage_seconds) = timed(partial(contender.segment, work.new_copy()))
        runs.append({**stage_seconds, "total": total})
    medians = {stage: statistics.median(run[stage] for run in runs) for stage in runs[0]}
    return {"runs": runs, "seconds": medians, "labels": str(written)}


def _stages(work: Work, contender: Product) -> list[str]:
    try:
        return stages.profile(work, contender)
    except Exception:  # It reaches into private names, and must not cost the figures.
        return traceback.format_exc().splitlines()


def _window_count(work: Work, scan: Path) -> int:
    shape = [max(size, work.patch) for size in workload.working_shape(scan)]
    return len(window_boxes(shape, [work.patch] * 3, 0.625))


def _long_scan(work: Work, contender: Product, window_seconds: float) -> Figures:
    """The time per window on a scan ten times as long, divided by that on the usual one."""
    long = work.folder / "long.nii.gz"
    count = _window_count(work, work.scan)
    long_count = _window_count(work, long)
    _, stage_seconds = contender.segment(long)
    ratio = (stage_seconds["windows"] / long_count) / (window_seconds / count)
    return {"windows": count, "long_windows": long_count, "long_seconds": stage_seconds, "long_per_window": ratio}


def _cohort(work: Work, contender: Product, window_seconds: float) -> Figures:
    """A cohort's time, and the host's peak memory in each quarter of it."""
    import psutil

    for _ in range(COHORT_SCANS):
        folder = work.new_copy("cohort").parent
    resident_gib = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            resident_gib.append(psutil.Process().memory_info().rss / 2**30)

    threading.Thread(target=watch, daemon=True).start()
    total = seconds(partial(contender.model.batch_infer_everything, input_dir=folder))
    done.set()
    shutil.rmtree(folder)
    quarters = [float(part.max()) for part in np.array_split(np.array(resident_gib), 4)]
    return {"cohort_s": total, "cohort_ratio": total / (COHORT_SCANS * window_seconds), "cohort_host_gib": quarters}
