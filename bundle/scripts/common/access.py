"""Who may read a file. What is made from a patient's scan is given no more readers than the scan has."""

import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .logs import log


@dataclass(frozen=True)
class Access:
    """The accounts that may read something, besides its owner."""

    everybody: bool = False
    group: int | None = None
    """The id of the one group that may, where not everybody may."""

    def __and__(self, other: "Access") -> "Access":
        """The accounts that may read both."""
        if self.everybody:
            return other
        if other.everybody or self == other:
            return self
        return PRIVATE

    def restrict(self, path: Path) -> None:
        """Take a file or folder of ours away from every other account. No permission is ever added."""
        if self.everybody:
            return
        removed = stat.S_IRWXO | stat.S_IRWXG
        if self.group is not None:
            with suppress(OSError):  # We may not be in that group.
                os.chown(path, -1, self.group)
                removed = stat.S_IRWXO
        try:
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~removed)
        except PermissionError:
            log.warning("The file system of %s keeps no permissions, so others may be able to read it.", path)

    def make_folders(self, folder: Path) -> None:
        """Create a folder and its missing parents, each of them restricted."""
        missing = [path for path in (folder, *folder.parents) if not path.is_dir()]
        for path in reversed(missing):
            path.mkdir(exist_ok=True)
            self.restrict(path)


PUBLIC = Access(everybody=True)
PRIVATE = Access()


def access_to(files: Mapping[Path, os.stat_result], destination: Path) -> Access:
    """The accounts that can read all these files, and pass through the folders above them.

    A folder that lies above `destination` too is left out: it guards what is written there just as well.
    """
    access = PUBLIC
    for state in files.values():
        access &= _permitted(state, stat.S_IRGRP, stat.S_IROTH)
    for folder in _folders_above(files) - _folders_above([destination / "file"]):
        with suppress(OSError):
            access &= _permitted(folder.stat(), stat.S_IXGRP, stat.S_IXOTH)
    return access


def _permitted(state: os.stat_result, group_bit: int, others_bit: int) -> Access:
    if not state.st_mode & group_bit:
        return PRIVATE
    return PUBLIC if state.st_mode & others_bit else Access(group=state.st_gid)


def _folders_above(files: Iterable[Path]) -> set[Path]:
    """Every folder on the way to these files, with links resolved."""
    targets = [Path(os.path.realpath(file)) if os.path.islink(file) else file for file in files]  # noqa: PTH114
    parents = {Path(os.path.realpath(parent)) for parent in {target.parent for target in targets}}
    return {folder for parent in parents for folder in (parent, *parent.parents)}
