"""Write the names and colours of a label map for ITK-SNAP."""

from collections.abc import Sequence
from pathlib import Path

from ..common.atomic import replacing
from .structures import Structure


def write_itksnap(structures: Sequence[Structure], path: Path) -> None:
    """Write a label description file, which ITK-SNAP imports after the label map."""
    lines = [
        "# ITK-SNAP label descriptions: id, red, green, blue, opacity, visible, mesh visible, name",
        '0 0 0 0 0 0 0 "Clear Label"',
    ]
    for structure in structures:
        red, green, blue = structure.colour
        name = " ".join(structure.name.split()).replace('"', "'")  # the format has no escape for a quote
        lines.append(f'{structure.class_id} {red} {green} {blue} 1 1 1 "{name}"')
    with replacing(path) as temporary:
        temporary.write_text("\n".join(lines) + "\n", encoding="utf-8")
