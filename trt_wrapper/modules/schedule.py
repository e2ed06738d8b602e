"""Growing intervals between checks."""

from dataclasses import dataclass


@dataclass
class Schedule:
    """Says on which calls a check is due: the 1st, 2nd, 6th, 22nd, 86th and so on. It stays due until postponed."""

    calls: int = 0
    due_at: int = 1

    def count_call(self) -> bool:
        """Count one call, and return whether it is due for a check."""
        self.calls += 1
        return self.calls >= self.due_at

    def postpone(self) -> None:
        self.due_at = 4 * self.calls - 2
