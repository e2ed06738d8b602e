"""Class names, groups and clicks, as checked prompts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Clicks:
    """The clicks on one object."""

    points: tuple[tuple[float, float, float], ...]
    """Voxel indices of the input's own array."""
    labels: tuple[int, ...]
    """One per point: 1 inside, 0 outside, -1 ignored; 3 and 2 in place of 1 and 0 for the special classes."""
    start: int = 0
    """The first point that gets a window when the call refines the previous mask."""
    class_id: int | None = None
    """A class to segment over the whole scan before the clicks apply."""
    prompt_class: int | None = None
    """Tells the click head what is being clicked on. Above 132 means a class that it has not seen."""
