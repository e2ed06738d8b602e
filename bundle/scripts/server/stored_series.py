"""Which slices of a DICOM upload are a stored scan's volume.

They are written down once, so that the labels stay on their voxels however a later release sorts the upload.
"""

from pathlib import Path

from ..common.atomic import write_json
from ..common.errors import ResourceError
from ..volumes.dicom.series import Series
from ..volumes.filesystem import open_filesystem
from ..volumes.read import find_contents
from .data_folder import read_json

_FILE_NAME = "slices.json"


def save_series(upload: Path, series: Series) -> None:
    """Write, beside the upload, the file and the frame index of each slice at each position of `series`."""
    stack = [
        [(frame.path.relative_to(upload).as_posix(), frame.index) for frame in at_position]
        for at_position in series.stack
    ]
    write_json({"key": series.key, "notes": series.notes, "stack": stack}, upload.with_name(_FILE_NAME))


def has_saved_series(upload: Path) -> bool:
    return upload.with_name(_FILE_NAME).exists()


def load_series(upload: Path) -> Series:
    """Read the headers of the slices that `save_series` wrote down."""
    path = upload.with_name(_FILE_NAME)
    saved = read_json(path)
    try:
        slots = [[(upload / name, index) for name, index in at_position] for at_position in saved["stack"]]
        files = dict.fromkeys(file for at_position in slots for file, _ in at_position)
        with open_filesystem(upload) as fs:
            frames = {(frame.path, frame.index): frame for frame in find_contents(upload, list(files), fs).frames}
        stack = [[frames[slot] for slot in at_position] for at_position in slots]
        return Series(upload, saved["key"], True, stack, tuple(saved["notes"]))
    except (LookupError, TypeError, ValueError) as error:
        raise ResourceError(f"{path} does not fit its upload. Restore both from a backup.") from error
