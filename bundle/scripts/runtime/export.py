"""Save outputs for labels that were made or edited elsewhere. Runs no network."""

import time
from collections.abc import Mapping
from pathlib import Path

from ..common.logs import log
from ..config.settings import Settings
from ..outputs.given import given_result
from ..outputs.result import Result
from .job import Job, check_job, save_timed
from .reading import ScanInput, read_scan


def export_labels(job: Job, labels: Path, names: Mapping[int, str] | None, settings: Settings) -> Result:
    """Read the job's scan and a file of its labels, and save them as the job's result. The job's prompt is not used."""
    began = time.perf_counter()
    job = check_job(job)
    assert job.label_map is not None
    output = job.output or settings.output
    volume, origin, _ = read_scan(ScanInput(job.image, job.name, job.series, identity=job.identity), settings)
    result = given_result(volume, origin, labels, names)
    if output.clean:
        result = result.cleaned()
    for warning in result.warnings:
        log.warning("%s: %s", volume, warning)
    return save_timed(result, job.label_map, output, began)
