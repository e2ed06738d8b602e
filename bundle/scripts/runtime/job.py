"""A scan's way from file to file, written once. Several at a time make a pipeline."""

import contextvars
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Event
from typing import Any

from ..anatomy.prompts import Prompt
from ..common import identity
from ..common.errors import Cancelled, InputError
from ..outputs.result import Result
from ..outputs.save import check_destination, save_result, set_aside_stale
from ..outputs.writers import check_outputs
from ..volumes.read import data_files
from .model import Model
from .progress import console_bar
from .scan import History, OpenScan

log = logging.getLogger("vista3d")

IN_FLIGHT = 4
"""Jobs at a time: one has the GPU while the others read ahead or write behind. It bounds a cohort's memory."""


@dataclass(frozen=True)
class Job:
    image: Path
    prompt: Prompt
    label_map: Path | None
    """None saves nothing."""
    name: str | None = None
    series: Any = None


@dataclass
class Kept:
    """The scan that `InferClass.infer` keeps open for as long as its file stays the same."""

    stamp: str = ""
    scan: OpenScan | None = None
    history: History = field(default_factory=History)


def check_job(job: Job) -> str:
    """Refuse a missing scan or an unfit destination. Returns the scan's stamp."""
    stamp = identity.stamp(job.image, *data_files(job.image))
    if job.label_map is not None:
        check_destination(job.label_map, job.image)
    return stamp


def run_job(model: Model, job: Job, cancel: Event | None = None, kept: Kept | None = None) -> Result:
    """Check, read, segment and save, and log the scan's warnings. The result's seconds have every stage."""
    began, output, stamp = time.perf_counter(), model.settings.output, check_job(job)
    state, seconds = kept or Kept(), {"read": 0.0, "prepare": 0.0}
    if state.scan is None or state.stamp != stamp:
        state.scan, state.history = None, History()  # The last scan's memory goes before the next one's comes.
        try:
            state.scan, state.stamp = model.open(job.image, name=job.name, series=job.series), stamp
        except InputError:
            if job.label_map is not None:
                set_aside_stale(job.label_map, job.image, output)
            raise
        seconds = dict(state.scan.seconds)
        _warn(job, state.scan.volume.warnings)
    of_outputs = [] if job.label_map is None else check_outputs(output.outputs, state.scan.volume)

    transient = kept is None or job.prompt.clicks is not None  # A click's box is copied into a new array.
    with console_bar() as progress:
        result = state.scan.answer(job.prompt, progress, cancel, history=state.history, transient=transient)
    del state
    _warn(job, result.warnings[len(job.prompt.warnings) + len(result.volume.warnings) :])
    result, segmented = replace(result, seconds={**seconds, **result.seconds}), time.perf_counter()
    if job.label_map is not None:
        others = save_result(result, job.label_map, output)[1:]
        for path in sorted({file if file.parent == job.label_map.parent else file.parent for file in others}):
            log.info("Wrote %s", path)
    end = time.perf_counter()
    seconds = {**result.seconds, "write": end - segmented, "total": end - began}
    return replace(result, seconds=seconds, warnings=(*result.warnings, *of_outputs))


def run_reported(model: Model, job: Job, kept: Kept | None = None) -> Result:
    """A job on its own, which ends by logging its label map, backend and times."""
    for warning in job.prompt.warnings:
        log.warning("%s", warning)
    result = run_job(model, job, kept=kept)
    if job.label_map is not None:
        log.info("Label map: %s", job.label_map)
    log.info("Backend: %s", result.backend)
    log.info("Seconds: %s", ", ".join(f"{stage} {value:.2f}" for stage, value in result.seconds.items()))
    return result


def run_jobs(model: Model, jobs: Iterable[Job], finished: Callable[[Job, Result | Exception], None]) -> None:
    """`finished` hears of each job from that job's thread. Whatever goes wrong with one scan, the others go on.

    On Ctrl-C, results that are being written are finished and reported, and the other jobs are dropped.
    """
    model.segmenter()
    cancel = Event()

    def run(job: Job) -> None:
        try:
            result = run_job(model, job, cancel)
        except Cancelled:
            return
        except Exception as error:
            finished(job, error)
        else:
            finished(job, result)

    pool = ThreadPoolExecutor(IN_FLIGHT, "vista3d-job")
    try:
        for future in [pool.submit(contextvars.copy_context().run, run, job) for job in jobs]:
            future.result()
    finally:
        cancel.set()
        pool.shutdown(cancel_futures=True)


def _warn(job: Job, warnings: Iterable[str]) -> None:
    for warning in warnings:
        log.warning("%s: %s", job.image, warning)
