"""The command line."""

from .verbs import main, run

__all__ = ["main", "run"]
