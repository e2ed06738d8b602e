"""Show what a run would do. Nothing is written, no weights are downloaded, and no voxel is read."""

from dataclasses import replace
from functools import cache

from ..anatomy.prompts import Prompt
from ..common.errors import InputError, Vista3dError
from ..common.logs import log
from ..common.urls import Url
from ..config.settings import Settings
from ..outputs.destination import check_destination
from ..outputs.record import describe_settings
from ..outputs.writers import DICOM_ONLY
from ..runtime.job import ModelLike
from ..volumes.geometry import MAX_WORKING_VOXELS, spacing_text
from ..volumes.read import check_headers
from .folders import map_at
from .listing import Listing
from .resume import Wanted, decide
from .scans import Entry, Outcome
from .summary import Summary, summarise


def foresee_cohort(listing: Listing, prompt: Prompt, model: ModelLike, *, resume: bool) -> Summary:
    """The summary that is to be expected, with an error if a scan would fail. Without `resume`, nothing is skipped."""
    settings = model.settings

    def weights_sha256() -> str | None:
        return model.sha256().result() if model.has_weights else None

    def foresee(entry: Entry) -> Outcome:
        outcome = outcomes[entry]
        if outcome.has_result and not resume:
            outcome = Outcome("to do", "a scan on its own always runs")
        try:
            if outcome.status == "to do":
                _check(entry, settings)
        except Vista3dError as error:
            return Outcome("failed", str(error))
        return outcome

    wanted = Wanted(describe_settings(settings, prompt), cache(weights_sha256), settings.output.path)
    outcomes = decide(listing.entries, wanted)
    foreseen = map_at([entry.scan.path for entry in outcomes], foresee, outcomes)
    summary = Summary(summarise(dict(zip(outcomes, foreseen, strict=True)), listing.passed_over))
    log.info("Scans: %s. Nothing was written.", summary.counts)
    if summary.failed:
        return replace(summary, error=f"{summary.failed} of {len(outcomes)} scans would fail.")
    return summary


def _check(entry: Entry, settings: Settings) -> None:
    """Raise what the entry's job would, as far as that shows without reading voxels."""
    scan = entry.scan
    series = scan.dicom.read_series(scan.dicom.path, scan.dicom.stamp) if scan.dicom else scan.series_setting
    size_mm = check_headers(scan.path, series, "CT" if settings.scan.expects_hu else "MR")
    if size_mm is not None and (size_mm / settings.model.spacing).prod() > MAX_WORKING_VOXELS:
        raise InputError(
            f"{scan.path} measures {spacing_text(size_mm)} mm, so its working grid would exceed "
            f"{MAX_WORKING_VOXELS:,} voxels. Check the file's voxel size and units, and resample_to_spacing."
        )
    if not isinstance(entry.label_map, Url):
        check_destination(entry.label_map, scan.path)
    for kind in settings.output.outputs:
        if kind in DICOM_ONLY and scan.dicom is None:
            raise InputError(f"{scan.path} is not DICOM, which {kind} needs. Leave that output out.")
