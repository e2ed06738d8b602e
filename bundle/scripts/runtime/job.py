"""A job: check, read, segment and save one scan. The commands, the API, the server and cohorts all run this."""

import contextvars
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import Any, Protocol, TypeVar

from ..anatomy.prompts import Prompt
from ..common.errors import InputError
from ..common.logs import log
from ..config.settings import OutputSettings, Settings
from ..outputs.checks import load_anatomy
from ..outputs.destination import check_destination
from ..outputs.result import Result
from ..outputs.save import set_aside_stale
from ..outputs.writers import check_outputs
from ..volumes.dicom.series import Series
from ..volumes.identity import ScanIdentity
from .progress import console_bar
from .reading import ScanInput
from .scan import OpenScan
from .worker import Progress

_Item = TypeVar("_Item")

IN_FLIGHT = 4
"""Jobs at a time: one has the GPU while the others read ahead or write behind. It bounds a cohort's memory."""

Question = Callable[[OpenScan, Progress | None, Event | None], Result]
"""Makes the result from the open scan, where a prompt cannot be known before the scan is read."""


class ModelLike(Protocol):
    """What a job needs of a model, whether that runs in this process or on a server. `Model` documents each member."""

    settings: Settings

    @property
    def backend(self) -> str: ...

    @property
    def has_weights(self) -> bool: ...

    def check(self) -> None: ...

    def load(self) -> None: ...

    def sha256(self) -> Future[str]: ...

    def open(self, image: Any, **options: Any) -> OpenScan: ...


@dataclass(frozen=True, eq=False)
class Job:
    """One scan, what is asked of it, and where the result goes. `ScanInput` describes the fields on reading it."""

    image: Any
    """A path, an image in memory, or a scan that is open already."""
    prompt: Prompt | Question
    label_map: Path | None = None
    """Where to save the label map. With None, nothing is saved."""
    name: str | None = None
    series: Series | str | int | None = None
    affine: Any = None
    identity: ScanIdentity | None = None
    output: OutputSettings | None = None
    """Output settings that replace the model's. Their outputs are checked even if the job saves nothing."""
    transient: bool = True
    """Whether the result is soon dropped, so that its labels may stay in pinned memory."""


def check_job(job: Job) -> Job:
    """Refuse a missing scan or an unfit destination, before anything slow. Returns the job with its scan's identity."""
    source = ScanInput(job.image, job.name, job.series, job.affine, job.identity).identified()
    if job.label_map is not None:
        check_destination(job.label_map, source.path)
    return replace(job, identity=source.identity)


def run_job(
    model: ModelLike,
    job: Job,
    progress: Progress | None = None,
    cancel: Event | None = None,
    warn: Callable[[str], None] | None = None,
) -> Result:
    """Run a job and return its result, whose seconds have every stage. `warn` hears of the scan's warnings at once."""
    began = time.perf_counter()
    job = check_job(job)
    output = job.output or model.settings.output

    if isinstance(job.image, OpenScan):
        scan = job.image
        seconds = {"read": 0.0, "prepare": 0.0}
    else:
        scan = _open(model, job, output)
        seconds = scan.seconds
        _tell(warn, scan.volume.warnings)
    will_write = job.label_map is not None or job.output is not None
    output_warnings = check_outputs(output.outputs, scan.volume) if will_write else []

    if job.label_map is not None:
        progress = _readying_meanwhile(progress)
    if isinstance(job.prompt, Prompt):
        result = scan.answer(job.prompt, progress, cancel, transient=job.transient)
        if output.clean and job.prompt.clicks is None:
            result = result.cleaned()
        known = (*job.prompt.warnings, *scan.volume.warnings)
    else:
        result = job.prompt(scan, progress, cancel)
        known = scan.volume.warnings
    del scan  # The next scan may have its memory while this one is written.
    _tell(warn, [warning for warning in result.warnings if warning not in known])

    result = replace(result, seconds={**seconds, **result.seconds})
    if job.label_map is not None:
        result = save_timed(result, job.label_map, output, began)
    return replace(result, warnings=(*result.warnings, *output_warnings))


def run_logged(model: ModelLike, job: Job, cancel: Event | None = None) -> Result:
    """Run a job with a progress bar, and log its scan's warnings."""
    scan = job.image.volume if isinstance(job.image, OpenScan) else job.identity and job.identity.location
    with console_bar() as progress:
        return run_job(model, job, progress, cancel, lambda warning: log.warning("%s: %s", scan or job.image, warning))


def run_reported(model: ModelLike, job: Job) -> Result:
    """Run a job on its own, and then log its label map, backend and times."""
    began = time.perf_counter()
    if isinstance(job.prompt, Prompt):
        for warning in job.prompt.warnings:
            log.warning("%s", warning)
    result = run_logged(model, job)
    if job.label_map is None:
        result = replace(result, seconds={**result.seconds, "write": 0.0, "total": time.perf_counter() - began})
    else:
        log.info("Label map: %s", job.label_map)
    log.info("Backend: %s", result.backend)
    log.info("Seconds: %s", ", ".join(f"{stage} {value:.2f}" for stage, value in result.seconds.items()))
    return result


def run_pipelined(run: Callable[[_Item, Event], None], items: Iterable[_Item]) -> None:
    """Call `run`, which runs a job, for `IN_FLIGHT` items at a time. Its second argument is the job's `cancel`.

    On Ctrl-C, results that are being written are finished, and the other jobs are dropped.
    """
    cancel = Event()
    pool = ThreadPoolExecutor(IN_FLIGHT, "vista3d-job")
    try:
        for future in [pool.submit(contextvars.copy_context().run, run, item, cancel) for item in items]:
            future.result()
    finally:
        cancel.set()
        pool.shutdown(cancel_futures=True)


def save_timed(result: Result, label_map: Path, output: OutputSettings, began: float) -> Result:
    """Save a result, and return it with the seconds that writing took and the total since `began`."""
    start = time.perf_counter()
    _, *others = result.save_as(label_map, output)
    for path in sorted({file if file.parent == label_map.parent else file.parent for file in others}):
        log.info("Wrote %s", path)
    end = time.perf_counter()
    return replace(result, seconds={**result.seconds, "write": end - start, "total": end - began})


def _open(model: ModelLike, job: Job, output: OutputSettings) -> OpenScan:
    for_classes = isinstance(job.prompt, Prompt) and job.prompt.clicks is None
    try:
        return model.open(
            job.image,
            name=job.name,
            series=job.series,
            affine=job.affine,
            identity=job.identity,
            for_classes=for_classes,
        )
    except InputError:
        if job.label_map is not None and job.identity is not None:
            set_aside_stale(job.label_map, job.identity, output)
        raise


def _readying_meanwhile(progress: Progress | None) -> Progress:
    """`progress`, which also loads what saving needs once half the windows are queued and the GPU is busy."""

    def report(done: int, total: int) -> None:
        if progress is not None:
            progress(done, total)
        if 2 * done >= total:
            import filelock  # noqa: F401

            load_anatomy()

    return report


def _tell(warn: Callable[[str], None] | None, warnings: Iterable[str]) -> None:
    if warn is not None:
        for warning in warnings:
            warn(warning)
