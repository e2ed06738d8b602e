"""How every protocol segments a scan: with `run_job`, as the command does, on an upload or on a stored scan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from threading import Event

from ..anatomy.prompts import Prompt
from ..common.errors import InputError
from ..outputs.result import Result
from ..runtime.job import Job, Question, run_job
from ..runtime.worker import Progress
from .service import Service
from .uploads import renamed_in_errors
from .workspace import Workspace


def segment_upload(
    service: Service,
    path: Path,
    name: str,
    prompt: Prompt | Question,
    cancel: Event,
    series: str | None = None,
    outputs: Sequence[str] = (),
) -> Result:
    """Read and segment a file that is not kept. A scan that cannot have these `outputs` is refused beforehand."""
    output = replace(service.model.settings.output, outputs=tuple(outputs))
    with service.within_memory(), renamed_in_errors(path, name):
        result = run_job(service.model, Job(path, prompt, name=name, series=series, output=output), cancel=cancel)
    service.metrics.count_stages(result.seconds)
    return result


def segment_stored(
    service: Service, workspace: Workspace, prompt: Prompt | Question, cancel: Event, progress: Progress | None = None
) -> Result:
    """Segment a stored scan. Its stored labels play no part, and stay as they are."""
    with service.using(workspace):
        scan = workspace.scan()
    if workspace.facts.get("is_striped"):
        raise InputError("This stored volume mixes the slices of several passes. To segment one, upload it again.")
    with renamed_in_errors(workspace.upload, workspace.facts["name"]):
        result = run_job(service.model, Job(scan, prompt), progress, cancel)
    # The scan was open already, so its reading and preparing are not counted as instant.
    service.metrics.count_stages({stage: seconds for stage, seconds in result.seconds.items() if seconds})
    return result
