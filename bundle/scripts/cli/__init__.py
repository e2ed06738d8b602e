"""The command line."""

from .entry import main, run

__all__ = ["main", "run"]
