"""Which scans a cohort holds, where the result of each one goes, and what else was found."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..common import values
from ..common.errors import InputError
from ..common.identity import common_folder
from ..common.logs import log
from ..common.urls import Url
from ..config.settings import Settings
from .dicom_index import DicomIndex
from .garbage import rare_collections
from .lists import LIST_SUFFIXES, read_list
from .places import place_scans
from .scans import Entry, PassedOver
from .search import Search

_MOST_ANNOUNCED = 20


@dataclass(frozen=True)
class Listing:
    """A cohort, before anything has run."""

    given: Sequence[Path]
    """The scans, folders and lists that the user named."""
    root: Path
    """The folder that the results mirror."""
    entries: Sequence[Entry]
    """Each scan once, in an order that does not change from run to run."""
    passed_over: Sequence[PassedOver]
    searched: Sequence[Path]
    """The folders that were looked through."""
    index: DicomIndex
    """What the DICOM headers said. A run saves it for the next."""
    is_one_scan: bool
    """Whether one path was given, and that is the scan."""

    def announce(self, *, everything: bool = False) -> None:
        """Warn of what is passed over and may be a scan. With `everything`, name the rest too."""
        shown = [other for other in self.passed_over if other.notable]
        if everything:
            shown += [other for other in self.passed_over if not other.notable]
        for other in shown[:_MOST_ANNOUNCED]:
            say = log.warning if other.notable else log.info
            say("Passed over %s: %s.", other.path, other.reason)
        if len(shown) > _MOST_ANNOUNCED:
            log.warning("Passed over %d more. --dry-run lists them all.", len(shown) - _MOST_ANNOUNCED)


@rare_collections()
def list_cohort(datalist: object, basedir: object, input_dir: object, glob: object, settings: Settings) -> Listing:
    """List the cohort that the arguments of `batch_infer_everything` name."""
    if values.is_unset(datalist) == values.is_unset(input_dir):
        raise InputError("Give either datalist, a list of scans, or input_dir, a folder of them.")
    search = Search(settings)
    if values.is_unset(datalist):
        if not values.is_unset(basedir):
            raise InputError("basedir goes with datalist, not with input_dir. Leave it out.")
        root = _folder("input_dir", input_dir)
        search.add_folder(root, None if values.is_unset(glob) else values.text("input_suffix", glob))
        return _listing(search, root, [root], may_be_one_scan=False)
    if not values.is_unset(glob):
        raise InputError("input_suffix goes with input_dir, not with datalist. Leave it out.")
    source = values.location("datalist", datalist)
    return _listing(search, _add_list(search, source, basedir), [source], may_be_one_scan=False)


@rare_collections()
def list_paths(
    paths: Sequence[Path], settings: Settings, basedir: Path | None = None, glob: str | None = None
) -> Listing:
    """List the cohort of any scans, folders and lists. Results mirror the deepest folder that holds them all."""
    search = Search(settings)
    paths = [path.resolve() if ".." in path.parts else path for path in paths]
    roots = []
    for path in paths:
        if _is_folder(path):
            search.add_folder(path, glob)
            roots.append(path if len(paths) == 1 else path.parent)
        elif path.name.lower().endswith(LIST_SUFFIXES):
            roots.append(_add_list(search, path, basedir))
        else:
            search.add_scan(path)
            roots.append(path.parent)
    return _listing(search, common_folder(roots), paths, may_be_one_scan=True)


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError as error:
        remedy = "Check the URL and your credentials." if isinstance(path, Url) else "Check the path."
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from error


def _folder(name: str, value: object) -> Path:
    folder = values.location(name, value)
    if not _is_folder(folder):
        raise InputError(f"{name} {folder} is not a folder. Check the path.")
    return folder.resolve()


def _add_list(search: Search, source: Path, basedir: object) -> Path:
    """Add the scans of a list, and return the folder that its paths start from."""
    root = source.parent.resolve() if values.is_unset(basedir) else _folder("basedir", basedir)
    for listed in read_list(source, root, search.settings.scan.image_key):
        if listed.left_out:
            search.pass_over(listed.scan, listed.left_out, notable=True)
        else:
            search.add_scan(listed.scan, listed.series)
    return root


def _listing(search: Search, root: Path, given: Sequence[Path], *, may_be_one_scan: bool) -> Listing:
    scans = list(search.scans.values())
    passed_over = [other for key, other in search.passed_over.items() if key not in search.scans]
    if not scans:
        notable_first = sorted(passed_over, key=lambda other: not other.notable)
        reasons = "".join(f" {other.path.name}: {other.reason}." for other in notable_first[:3])
        where = given[0] if len(given) == 1 else root
        raise InputError(f"{where} holds no scan to segment.{reasons} Give scans, or a folder that holds them.")
    is_one_scan = may_be_one_scan and len(scans) == 1 and list(given) == [scans[0].path]
    output = search.settings.output
    try:
        entries = place_scans(scans, root, output, alone=is_one_scan)
    except OSError as error:
        remedy = "Check the URL and your credentials." if isinstance(output.path, Url) else "Choose another folder."
        raise InputError(f"Cannot read {output.path}: {error.strerror}. {remedy}") from error
    return Listing(given, root, entries, passed_over, search.folders, search.index, is_one_scan)
