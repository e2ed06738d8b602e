"""Segment one scan that is not part of a cohort. It is apart from `run.py`, whose imports would slow the start."""

from ..anatomy.prompts import Prompt
from ..common import logs
from ..common.errors import InputError
from ..runtime.job import ModelLike, check_job, run_reported
from .jobs import staged_job
from .listing import Listing
from .summary import Summary, summarise_one


def segment_alone(listing: Listing, prompt: Prompt, model: ModelLike) -> Summary:
    """Segment the only scan of a listing, even if it has a result. No summary is written."""
    (entry,) = listing.entries
    if entry.scan.error:
        raise InputError(entry.scan.error)
    output = model.settings.output
    with staged_job(entry, prompt, output) as job:
        check_job(job)
        model.check()
        with logs.to_file(output.log_file):
            listing.announce(everything=True)
            result = run_reported(model, job)
    return summarise_one(result, entry.label_map, listing.passed_over)
