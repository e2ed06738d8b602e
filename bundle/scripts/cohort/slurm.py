"""Share a cohort among the tasks of one `srun`, which need no connection to each other.

While a task runs, a marker in the output folder says which cohort it was given. It segments its own share, and then
whatever is left of the shares that have no such marker. So no scan is left out if the tasks were given different
cohorts, or if only one of them runs this program.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import xxhash

from ..common.logs import log
from .scans import Entry


@dataclass(frozen=True)
class SlurmTask:
    """This process's place among the tasks of a job step."""

    step: str
    index: int
    count: int

    def share(self, entries: Sequence[Entry], index: int | None = None) -> Sequence[Entry]:
        """The entries that fall to a task, by default to this one."""
        return entries[self.index if index is None else index :: self.count]

    @contextmanager
    def announced(self, entries: Sequence[Entry], folder: Path) -> Iterator[None]:
        """Show the other tasks that this one is at work on its share of these entries."""
        log.info("srun task %d of %d: its share is %d scans.", self.index, self.count, len(self.share(entries)))
        marker = folder / f"{self._marker_name(entries)}-{self.index}"
        marker.write_bytes(b"")
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)

    def unattended(self, entries: Sequence[Entry], folder: Path) -> Iterator[Sequence[Entry]]:
        """Yield the shares of the other tasks that are not at work: they have finished, or never had this cohort."""
        name = self._marker_name(entries)
        for offset in range(1, self.count):
            index = (self.index + offset) % self.count
            if not (folder / f"{name}-{index}").is_file():
                yield self.share(entries, index)

    def _marker_name(self, entries: Sequence[Entry]) -> str:
        scans = [(str(entry.scan.path), entry.scan.key) for entry in entries]
        return f".task-{xxhash.xxh64_hexdigest(ascii((self.step, self.count, scans)).encode())}"


def slurm_task() -> SlurmTask | None:
    """The task that Slurm's environment variables describe, or None if this is the only one."""
    index = os.environ.get("SLURM_PROCID", "")
    count = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "")
    if not (index.isdecimal() and count.isdecimal()) or int(count) < 2 or int(index) >= int(count):
        return None
    step = ".".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID"))
    return SlurmTask(step, int(index), int(count))
