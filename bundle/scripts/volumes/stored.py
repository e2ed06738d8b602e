"""Until server/routes.py imports from geometry."""

from .geometry import header_for

__all__ = ["header_for"]
