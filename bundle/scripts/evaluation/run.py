"""Evaluate results against their truth, and write the table, the page and their record."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..common.access import PUBLIC, Access, access_to
from ..common.errors import InputError, Vista3dError
from ..common.logs import log
from ..outputs.destination import check_destination, record_path
from ..outputs.label_files.grid import Grid, fill_grid
from ..outputs.label_files.pairing import find_label_files, key_of, pair_by_name, without_variants
from ..outputs.label_files.read import UnnamedLabelsError
from ..outputs.place import Place
from ..outputs.record import is_of_scan
from ..outputs.record_file import FORMAT_VERSION, Record, read_record
from ..outputs.statistics import write_csv
from ..volumes.identity import identify_scan
from ..volumes.read import read_volume
from .compare import Side, compare_files
from .metrics import Metrics
from .page import write_page
from .pictures import draw_section
from .summary import Evaluation

TABLE = "evaluation.csv"
PAGE = "evaluation.html"
RECORD = "evaluation.json"
_MOST_LOGGED = 10


def evaluate(results: Side, truth: Side, folder: Path, tolerance_mm: float) -> tuple[Evaluation, list[Path]]:
    """Compare two files or two folders, and write into `folder`. Returns the evaluation and the files written."""
    check_destination(folder / RECORD, None)
    evaluation = Evaluation(tolerance_mm)
    pairs = _pair_scans(results.path, truth.path, evaluation)
    for number, (scan, (result_path, truth_path)) in enumerate(pairs.items(), start=1):
        try:
            comparison = compare_files(
                replace(results, path=result_path), replace(truth, path=truth_path), tolerance_mm
            )
        except InputError as error:
            lacks_names = isinstance(error, UnnamedLabelsError) and not evaluation.scans  # As all the rest will.
            if len(pairs) == 1 or lacks_names:
                raise
            evaluation.failed[result_path] = str(error)
            log.error("[%d/%d] %s", number, len(pairs), error)
            continue
        for warning in comparison.warnings:
            log.warning("%s: %s", scan, warning)
        evaluation.add(scan, result_path, comparison)
        log.info("[%d/%d] %s", number, len(pairs), scan)
    _log_unpaired(evaluation)
    if not evaluation.scans:
        raise InputError("No scan could be evaluated. The messages above have the causes.")
    if not evaluation.rows:
        raise InputError("The results and the truth have no name in common. Check --names and --truth-names.")

    files = [path for pair in pairs.values() for path in pair]
    access = access_to({path: path.stat() for path in files if path.exists()}, folder)
    sources = {"results": str(results.path), "truth": str(truth.path)}
    return evaluation, _write(evaluation, sources, folder, access)


def _pair_scans(results: Path, truth: Path, evaluation: Evaluation) -> dict[str, tuple[Path, Path]]:
    """The two files of each scan, by the scan's name. The evaluation is told of the files that are left over."""
    for path in (results, truth):
        if not path.exists():
            raise InputError(f"{path} does not exist. Give two label maps, or two folders of them.")
    if results.is_dir() != truth.is_dir():
        raise InputError(f"Of {results} and {truth}, only one is a folder. Give two label maps, or two folders.")
    if not results.is_dir():
        return {key_of(Path(results.name))[-1]: (results, truth)}

    result_files, variants = without_variants(find_label_files(results, excluded=[truth]))
    truth_files = find_label_files(truth, excluded=[results])
    pairs = pair_by_name(result_files, truth_files, "result", "file of the truth")
    evaluation.unpaired_files = {**pairs.lone_items, **pairs.lone_files, **variants}
    if not pairs.paired:
        _log_unpaired(evaluation)
        raise InputError(
            f"None of the {len(result_files)} label maps in {results} pairs with one of the {len(truth_files)} in "
            f"{truth}. Give each the name of its scan."
        )
    return {"/".join(result_files[result]): (result, partner) for result, partner in pairs.paired.items()}


def _log_unpaired(evaluation: Evaluation) -> None:
    """Warn of the first few files and structures that found no partner."""
    for path, reason in list(evaluation.unpaired_files.items())[:_MOST_LOGGED]:
        log.warning("Not paired: %s: %s.", path, reason)
    if len(evaluation.unpaired_files) > _MOST_LOGGED:
        log.warning("%d more files were not paired.", len(evaluation.unpaired_files) - _MOST_LOGGED)
    for side, names in (("results", evaluation.only_in_results), ("truth", evaluation.only_in_truth)):
        if names:
            more = f", and {len(names) - _MOST_LOGGED} more" if len(names) > _MOST_LOGGED else ""
            log.warning(
                "Not paired, as only the %s can name them: %s%s.", side, ", ".join([*names][:_MOST_LOGGED]), more
            )


def _write(evaluation: Evaluation, sources: Mapping[str, str], folder: Path, access: Access) -> list[Path]:
    """Put the three files in place. They replace an evaluation of the same files, and set any other aside."""
    pictures: dict[int, str] = {}
    for result_path in {case.result_path for case in evaluation.worst}:
        cases = {index: case for index, case in enumerate(evaluation.worst) if case.result_path == result_path}
        grid = next(iter(cases.values())).grid
        voxels, scan_access = _recorded_scan(result_path, grid, folder)
        access &= scan_access
        pictures |= {
            index: draw_section(case.section, grid.shape, grid.affine, voxels) for index, case in cases.items()
        }

    record: Record = {"format_version": FORMAT_VERSION, "evaluated": dict(sources), **evaluation.describe()}
    place = Place(folder / RECORD, "evaluation", access)
    with place.staging() as staged:
        rows = ({"scan": row.scan, "name": row.name, **_rounded(row.metrics)} for row in evaluation.rows)
        write_csv(["scan", "name", *Metrics._fields], rows, staged / TABLE)
        write_page(evaluation, [pictures[index] for index in sorted(pictures)], staged / PAGE)
        place.publish(staged, [TABLE, PAGE], record, lambda earlier: earlier.get("evaluated") == sources)
    return [folder / name for name in (TABLE, PAGE, RECORD)]


def _recorded_scan(label_map: Path, grid: Grid, folder: Path) -> tuple[NDArray[Any] | None, Access]:
    """The CT that a result's record names, and who may see it in `folder`. None if it is gone or has changed."""
    with suppress(Vista3dError, LookupError, TypeError):
        record = read_record(record_path(label_map)) or {}
        if label_map.name in record["files"] and record["settings"]["modality"] in (None, "CT_BODY"):
            path = Path(record["input"]["path"])
            volume = read_volume(path, series=record["settings"]["series"])
            identity = identify_scan(path, volume.series)
            if is_of_scan(record, identity, record["settings"]["series"]):
                return fill_grid(volume.voxels, volume.affine, grid, path), identity.access(folder)
    return None, PUBLIC


def _rounded(metrics: Metrics) -> dict[str, float | None]:
    return {name: None if value is None else round(value, 6) for name, value in metrics._asdict().items()}
