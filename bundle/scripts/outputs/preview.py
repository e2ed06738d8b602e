"""A PNG of the labels over the scan: three planes at one scale, with side markers and a legend."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from ..common.atomic import replacing
from ..volumes.volume import Volume
from .lettering import drawable, load_font
from .segments import box_corner
from .structures import Labelled, Structure

# Sizes are in pixels.
_LONGEST_SIDE = 360
_MARGIN = 24
_LINE = 20
_FONT_SIZE = 14

_WINDOW_HU = (-200.0, 400.0)
_OPACITY = 0.55
_SAMPLES = 300
"""How many voxels of each structure are used to choose the three planes."""


class _Plane(NamedTuple):
    """One of the three views."""

    title: str
    across: int
    """The RAS axis that falls from the picture's left to its right."""
    down: int
    """The RAS axis that falls from its top to its bottom."""


# As radiologists look at scans: from the feet, from the front, and from the patient's left.
_PLANES = (_Plane("axial", 0, 1), _Plane("coronal", 0, 2), _Plane("sagittal", 1, 2))
_SIDES = ("RL", "AP", "SI")
"""For each RAS axis, the letters of its high and its low end."""


def write_preview(scan: Labelled, path: Path) -> None:
    """Draw the patient's three planes, however the scan is stored. Each cuts as many structures as it can."""
    labels = scan.labels
    volume = scan.volume
    structures = scan.structures
    corners = apply_affine(volume.affine, list(itertools.product(*((-0.5, size - 0.5) for size in labels.shape))))
    low = corners.min(axis=0)
    high = corners.max(axis=0)
    pixel_mm = (high - low).max() / _LONGEST_SIDE
    sizes = np.maximum(np.rint((high - low) / pixel_mm).astype(int), 1)
    window = _WINDOW_HU if scan.hu else np.percentile(volume.voxels[::2, ::2, ::2], [1, 99]).tolist()
    palette = np.zeros((max((structure.class_id for structure in structures), default=0) + 1, 3))
    for structure in structures:
        palette[structure.class_id] = structure.colour

    centre = _busiest_point(labels, volume.affine, structures)
    panels = []
    shown = set()
    for plane in _PLANES:
        points = np.tile(centre, (sizes[plane.down], sizes[plane.across], 1))
        points[..., plane.across] = high[plane.across] - (np.arange(sizes[plane.across]) + 0.5) * pixel_mm
        points[..., plane.down] = high[plane.down] - (np.arange(sizes[plane.down])[:, None] + 0.5) * pixel_mm
        values, ids = _sample(labels, volume, points)
        panels.append(_overlay(np.interp(values, window, (0, 255)), ids, palette))
        shown |= set(np.unique(ids).tolist())

    visible = [structure for structure in structures if structure.class_id in shown]
    if structures:
        caption = f"In these planes: {len(visible)} of {len(structures)} structures"
    else:
        caption = "The result is empty: no structure was found"
    picture = _compose(panels, visible, volume.name, caption)
    with replacing(path) as temporary:
        picture.save(temporary, "PNG")


def _busiest_point(labels: NDArray[Any], affine: NDArray[np.float64], structures: Sequence[Structure]) -> NDArray[Any]:
    """The RAS point whose three planes pass near the middle of many structures. Large ones count for more."""
    if not structures:
        return np.asarray(apply_affine(affine, np.array(labels.shape) // 2))
    clouds = []
    for structure in structures:
        step = structure.voxels // _SAMPLES + 1
        indices = np.argwhere(structure.mask.T)[::step, ::-1]  # Searched as (Z, Y, X), the order in memory.
        clouds.append(apply_affine(affine, indices + box_corner(structure.box)))
    # Each sampled coordinate is scored on its own axis, by how near it lies to each structure's middle.
    candidates = np.concatenate(clouds)
    scores = np.zeros_like(candidates)
    for structure, cloud in zip(structures, clouds, strict=True):
        distances = (candidates - cloud.mean(axis=0)) / (2 * cloud.std(axis=0) + 1)
        scores += math.log1p(structure.voxels) * np.maximum(1 - distances**2, 0)
    return np.asarray(candidates[scores.argmax(axis=0), range(3)])


def _sample(labels: NDArray[Any], volume: Volume, points: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The scan's value and the label nearest to each of (H, W, 3) RAS points. Outside the scan: -inf and 0."""
    indices = np.floor(apply_affine(np.linalg.inv(volume.affine), points) + 0.5).astype(np.intp)
    inside = ((indices >= 0) & (indices < labels.shape)).all(axis=-1)
    where = tuple(np.moveaxis(indices * inside[..., None], -1, 0))
    return np.where(inside, volume.voxels[where], -np.inf), np.where(inside, labels[where], 0)


def _overlay(grey: NDArray[Any], ids: NDArray[Any], palette: NDArray[Any]) -> Image.Image:
    """Tint each structure, and draw its outline in the legend's full colour."""
    around = np.pad(ids, 1, mode="edge")
    neighbours = (around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:])
    outline = np.any([ids != neighbour for neighbour in neighbours], axis=0)
    opacity = np.where(ids == 0, 0, np.where(outline, 1, _OPACITY))[..., None]
    return Image.fromarray(np.rint(grey[..., None] * (1 - opacity) + palette[ids] * opacity).astype(np.uint8))


def _compose(panels: Sequence[Image.Image], legend: Sequence[Structure], title: str, caption: str) -> Image.Image:
    """Lay out the three panels side by side with their letters, and the legend in columns below."""
    font = load_font(_FONT_SIZE)
    names = [drawable(structure.name, font) for structure in legend]
    column_width = math.ceil(max(map(font.getlength, names), default=0)) + 2 * _LINE
    panels_width = sum(panel.width + 2 * _MARGIN for panel in panels)
    width = max(panels_width, _LONGEST_SIDE + _MARGIN, column_width + _MARGIN)
    columns = (width - _MARGIN) // column_width
    rows = math.ceil(len(legend) / columns)
    tallest = max(panel.height for panel in panels)
    legend_top = tallest + 4 * _MARGIN
    picture = Image.new("RGB", (width, legend_top + (rows + 2) * _LINE), (24, 24, 24))
    draw = ImageDraw.Draw(picture)

    left = _MARGIN
    gap = _MARGIN / 2
    draw.text((left, gap), drawable(title, font), "white", font, anchor="lm")
    for plane, panel in zip(_PLANES, panels, strict=True):
        top = 3 * _MARGIN + (tallest - panel.height) // 2
        picture.paste(panel, (left, top))
        x = left + panel.width / 2
        y = top + panel.height / 2
        draw.text((x, _MARGIN + gap), plane.title, "silver", font, anchor="mm")
        places = ((left - gap, y), (left + panel.width + gap, y), (x, top - gap), (x, top + panel.height + gap))
        for place, side in zip(places, _SIDES[plane.across] + _SIDES[plane.down], strict=True):
            draw.text(place, side, "yellow", font, anchor="mm")
        left += panel.width + 2 * _MARGIN

    draw.text((_MARGIN, legend_top + _LINE / 2), caption, "silver", font, anchor="lm")
    for index, structure in enumerate(legend):
        x = _MARGIN + index // rows * column_width
        y = legend_top + (index % rows + 1.5) * _LINE
        draw.rectangle((x, y - 6, x + 12, y + 6), structure.colour)
        draw.text((x + _LINE, y), names[index], "white", font, anchor="lm")
    return picture
