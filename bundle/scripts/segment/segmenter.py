"""From a volume to labels on its own grid. Only `prepare` may run beside another call."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..anatomy.prompts import Clicks
from ..common.errors import DeviceError
from ..config.settings import ModelSettings
from ..network.backend import Backend
from ..network.features import class_vectors
from ..network.runner import FeatureRunner
from ..network.tensors import Network
from ..volumes.label_map import LabelMap
from ..volumes.slabs import Box
from ..volumes.volume import Volume
from .click_branch import ClickBranch
from .clicks import clicked_pieces, locate, merge, refines
from .corrections import Base, Corrections, corrected
from .device import attempt, choose_device
from .grid import WorkingGrid, on_host, prepare, unsigned
from .lru import LRUCache
from .resample import Patch
from .windows import Progress, Sweep, pad_to_window

T = TypeVar("T")
Clicked = tuple[Clicks, Tensor]
"""Clicks, and their logits on the padded working grid: NaN where nothing ran."""


@dataclass(eq=False)
class Scan:
    volume: Volume
    grid: WorkingGrid
    """Its image moves to the host if the GPU runs out of memory."""
    key: object = field(default_factory=object)
    """Stands for the scan in what is kept for reuse, without keeping the scan alive."""


@dataclass(frozen=True, eq=False)
class Segmentation:
    label_map: LabelMap
    seconds: dict[str, float]
    warnings: tuple[str, ...]
    pinned: bool = False
    """The labels lie in pinned memory, which is quick to fill and too scarce to hand out."""
    clicked: Clicked | None = None

    @property
    def labels(self) -> Tensor:
        """(X, Y, Z) uint8 or uint16 on the file's grid: on the CPU, in Fortran order."""
        return torch.from_numpy(self.label_map.array())


class Segmenter:
    def __init__(self, settings: ModelSettings, network: Network) -> None:
        """`network` is on the CPU, where it stays."""
        self.device = choose_device(settings.device)
        self._settings, self._network = settings, network
        self._backend = Backend.available(settings, self.device, network)
        self.features = FeatureRunner(network, "classes", settings, self._backend)
        self._clicks = ClickBranch(network, settings, self._backend)
        self._swept: LRUCache[tuple[Tensor, int]] = LRUCache(3)
        self._corrections = Corrections()

    @property
    def backend(self) -> str:
        """What ran the last window, with its device and precision."""
        return str(self._backend)

    def prepare(self, volume: Volume) -> Scan:
        return Scan(volume, attempt(lambda place: prepare(volume, self._settings, place), self.device))

    def label(self, scan: Scan, class_ids: Sequence[int], progress: Progress | None = None) -> Segmentation:
        def work(image: Tensor, inner: Box) -> Segmentation:
            began, sweep = time.perf_counter(), self._sweep(image, progress)
            labels = sweep.labels(class_vectors(self._network, class_ids), self._ids(class_ids))

            def restore() -> LabelMap:
                return LabelMap.of(unsigned(scan.grid.restore(labels[inner], pin=True)))

            return replace(self._finish(restore, labels, began, sweep.redone), pinned=labels.is_cuda)

        return self._on(scan, work)

    def probability(self, scan: Scan, class_id: int, progress: Progress | None = None) -> NDArray[np.float32]:
        def work(image: Tensor, inner: Box) -> NDArray[np.float32]:
            logits, _ = self._class_logits(scan, image, class_id, progress)
            return scan.grid.restore(logits[inner].sigmoid()).numpy()

        return self._on(scan, work)

    def click(
        self, scan: Scan, clicks: Clicks, progress: Progress | None = None, previous: Clicked | None = None
    ) -> Segmentation:
        """The clicked object, or the clicks' class with their changes. They refine `previous` if they extend it."""

        def work(image: Tensor, inner: Box) -> Segmentation:
            began, points = time.perf_counter(), locate(clicks, scan.grid, inner)
            start, before, redone = 0, None, 0
            if previous is not None and refines(clicks, previous[0]):
                start, before = clicks.start, previous[1].to(image.device)
            elif clicks.class_id is not None:
                before, redone = self._class_logits(scan, image, clicks.class_id, progress)
            counted = progress if clicks.class_id is None else None  # Beside a sweep, these windows are nothing.
            windows = self._clicks.windows(scan.key, image, points, start, clicks.prompt_class, counted)

            logits = torch.full_like(image, torch.nan) if before is None else before.clone()
            for window in windows:
                logits[window.box] = 0
            for window in windows:
                logits[window.box] += window.logits if before is None else merge(before[window.box], window)
            mask = Patch.around(logits[inner] > 0)
            if clicks.class_id is None:
                mask = clicked_pieces(mask, [inside for point in points if (inside := point.within(inner))])
            labels = replace(
                mask, values=mask.values * self._ids([clicks.class_id or clicks.foreground]).to(image.device)
            )

            redone += sum(window.redone for window in windows)
            made = self._finish(lambda: _label_map(scan.grid.undo(labels)), logits, began, redone)
            return replace(made, clicked=(clicks, logits), pinned=logits.is_cuda)

        return self._on(scan, work)

    def correct(
        self, scan: Scan, clicks: Clicks, base: NDArray[Any], base_key: object, progress: Progress | None = None
    ) -> Segmentation:
        """`base`, labels on the file's grid, with the clicks' changes to their foreground. `base_key` stands for it."""
        wide = base.itemsize > 1 or clicks.foreground > 255

        def work(image: Tensor, inner: Box) -> Segmentation:
            began, place = time.perf_counter(), image.device
            placed = self._corrections.bases.get((base_key, wide, place), lambda: Base.of(base, wide, place))
            patch, redone = self._corrected(scan, image, inner, clicks, placed, progress)
            made = self._finish(lambda: _label_map(patch, base), image, began, redone)
            return replace(made, pinned=image.is_cuda)

        return self._on(scan, work)

    def correct_on_device(self, scan: Scan, clicks: Clicks, base: Base) -> tuple[Tensor, tuple[str, ...]]:
        """The same for labels that stay on the device: all the new ones, and the warnings."""

        def work(image: Tensor, inner: Box) -> tuple[Tensor, tuple[str, ...]]:
            placed = replace(base, labels=base.labels.to(image.device))
            patch, redone = self._corrected(scan, image, inner, clicks, placed, None)
            return placed.under(patch), self._warnings(image, redone)

        return self._on(scan, work)

    def build(self) -> None:
        """Time every choice afresh and store the plan, with the engines of both branches if `trt` is on."""
        self._release()
        self._backend.forget_plan()
        self._prime()

    def build_engines(self) -> None:
        """Build, check and cache the engines of both branches."""
        self._prime()
        if not self._backend.engines:
            raise DeviceError(f"No engines were built. {self._backend.engine_failure or 'Set `trt: true`.'}")

    def _prime(self) -> None:
        def work(_: torch.device) -> None:
            self.features.prime()
            self._backend.operations.blending  # noqa: B018 - settles that part of the plan
            if not self._settings.recipe.ctmr:
                self._clicks.prime()

        attempt(work, self.device, self._release)

    def forget(self) -> None:
        """Drop all that is kept to make further clicks quick."""
        for kept in (self._swept, self._corrections, self._clicks.features, self._clicks.logits):
            kept.clear()

    def _on(self, scan: Scan, work: Callable[[Tensor, Box], T]) -> T:
        """`work` gets the padded image, and where the scan lies in it."""

        def placed(place: torch.device) -> T:
            scan.grid = replace(scan.grid, image=scan.grid.image.to(place))
            return work(*pad_to_window(scan.grid.image, self._settings.patch_size))

        return attempt(placed, self.device, self._release)

    def _sweep(self, image: Tensor, progress: Progress | None) -> Sweep:
        self._clicks.features.clear()  # The blend needs their memory.
        return Sweep(image, self.features, self._backend, self._settings, progress)

    def _class_logits(self, scan: Scan, image: Tensor, class_id: int, progress: Progress | None) -> tuple[Tensor, int]:
        """Also how many windows were redone for them."""

        def run() -> tuple[Tensor, int]:
            sweep = self._sweep(image, progress)
            return sweep.logits(class_vectors(self._network, [class_id])[0]), sweep.redone

        logits, redone = self._swept.get((scan.key, class_id), run)
        return logits.to(image.device), redone

    def _corrected(
        self, scan: Scan, image: Tensor, inner: Box, clicks: Clicks, base: Base, progress: Progress | None
    ) -> tuple[Patch, int]:
        """Also how many windows were redone."""
        points = locate(clicks, scan.grid, inner)
        windows = self._clicks.windows(scan.key, image, points, 0, clicks.prompt_class, progress)
        votes = self._corrections.votes(scan.grid, image, base, clicks.foreground, windows)
        return corrected(scan.grid, votes[inner], base, clicks), sum(window.redone for window in windows)

    def _ids(self, class_ids: Sequence[int]) -> Tensor:
        wide = self._settings.recipe.ctmr or max(class_ids) > 255
        return torch.tensor(class_ids, dtype=torch.int16 if wide else torch.uint8)

    def _finish(self, restore: Callable[[], LabelMap], made: Tensor, began: float, redone: int) -> Segmentation:
        if made.is_cuda:
            torch.cuda.current_stream().synchronize()
        labelled = time.perf_counter()
        label_map = restore()
        seconds = {"windows": labelled - began, "restore": time.perf_counter() - labelled}
        return Segmentation(label_map, seconds, self._warnings(made, redone))

    def _warnings(self, made: Tensor, redone: int) -> tuple[str, ...]:
        warnings = []
        if redone:
            warnings.append(f"{redone} windows overflowed in reduced precision and were redone in FP32.")
        if made.device != self.device:
            warnings.append("The GPU ran out of memory, so the scan was blended in host memory, which is slower.")
        return tuple(warnings)

    def _release(self) -> None:
        self.forget()
        self.features.release()
        self._clicks.release()


def _label_map(patch: Patch, under: NDArray[Any] | None = None) -> LabelMap:
    """A box that is the whole grid is handed out as it is, so it is never pinned."""
    return LabelMap(patch.shape, patch.box, unsigned(on_host(patch.values, patch.values.shape != patch.shape)), under)
