"""Sends the clicks on an edited structure through `OpenScan.click`, and reads the answer as flipped voxels."""

from collections.abc import Sequence

import numpy as np

from ..outputs.result import Result
from ..runtime.scan import OpenScan
from ..volumes.layers import Layers
from .mask import Mask
from .structures import Structures, flipped_voxels, paint_layer, prompt_of


class ClickBase:
    """What a series of clicks on one structure corrects: the structures before its first point.

    The model caches its work by the base's identity, so the series keeps one. Starting from the `previous` base spares
    painting every structure again.
    """

    def __init__(self, structures: Structures, class_id: int, scan: OpenScan, previous: "ClickBase | None") -> None:
        self.structures = structures
        self.class_id = class_id
        self._scan = scan
        self._level: int = structures[class_id].level
        self._in_layer: Structures = {i: each for i, each in structures.items() if each.level == self._level}
        if previous and previous._level == self._level and max(structures) <= np.iinfo(previous._layer.dtype).max:
            self._layer: np.ndarray = previous._layer.copy("F")
            flips = flipped_voxels(previous._in_layer, self._in_layer)
            for flipped in flips.values():
                flipped.paint(self._layer, 0)
            for changed in flips.keys() & self._in_layer.keys():
                (flips[changed] & self._in_layer[changed].mask).paint(self._layer, changed)
        else:
            self._layer = paint_layer(structures, self._level, scan.shape)
        layers = Layers.of({self._level: self._layer})
        self._result = Result(scan.volume, layers, prompt_of(self._in_layer), scan.origin)

    @property
    def nbytes(self) -> int:
        return self._layer.nbytes

    def click(self, inside: Sequence[Sequence[float]], outside: Sequence[Sequence[float]]) -> tuple[Mask, list[str]]:
        """The voxels that all these points add to the structure or remove from it, and the run's warnings."""
        result = self._scan.click(inside, outside, self.class_id, self._result)
        changed = result.layers.maps[self._level]
        flipped = Mask.of(changed.values != self._layer[changed.box], [span.start for span in changed.box])
        return flipped, [warning for warning in result.warnings if warning not in self._scan.volume.warnings]
