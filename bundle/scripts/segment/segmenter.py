"""From a volume to labels on its own grid."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..anatomy.prompts import Clicks
from ..common.errors import DeviceError
from ..config.settings import ModelSettings
from ..network.features import class_vectors
from ..network.runner import FeatureRunner, Means
from ..volumes.volume import Volume
from .clicks import ClickBranch, clicked_pieces, locate, refines, window_at
from .device import attempt, choose_device
from .grid import WorkingGrid, prepare
from .windows import Progress, Sweep, pad_to_window

log = logging.getLogger("vista3d")


@dataclass(eq=False)
class Scan:
    """A prepared volume, with what the last clicks on it gave."""

    volume: Volume
    grid: WorkingGrid
    seconds: float
    """What preparing took, until a result has reported it."""
    clicked: tuple[Clicks, Tensor] | None = None
    class_logits: tuple[int, Tensor] | None = None

    def move(self, device: torch.device) -> None:
        self.grid = WorkingGrid(self.grid.image.to(device), self.grid.steps)
        self.clicked = self.clicked and (self.clicked[0], self.clicked[1].to(device))
        self.class_logits = self.class_logits and (self.class_logits[0], self.class_logits[1].to(device))


@dataclass(frozen=True, eq=False)
class Segmentation:
    labels: Tensor
    """(X, Y, Z) uint8 or uint16 on the file's grid: on the CPU, in Fortran order."""
    seconds: dict[str, float]
    warnings: tuple[str, ...]


class Segmenter:
    def __init__(self, settings: ModelSettings, network: Any) -> None:
        """`network` is a MONAI `VISTA3D` on the CPU, where it stays."""
        self.device = choose_device(settings.device)
        self._settings, self._network = settings, network
        self._means = Means.available(settings, self.device, network.image_encoder.init_filters)
        self.features = FeatureRunner(network, "classes", settings, self._means)
        self._clicks = ClickBranch(network, settings, self._means)

    @property
    def backend(self) -> str:
        """What ran the last window, with its device and precision."""
        return str(self._means)

    def prepare(self, volume: Volume) -> Scan:
        began = time.perf_counter()
        grid = attempt(lambda place: prepare(volume, self._settings, place), self.device)
        return Scan(volume, grid, time.perf_counter() - began)

    def label(self, scan: Scan, class_ids: Sequence[int], progress: Progress | None = None) -> Segmentation:
        def work(place: torch.device) -> Segmentation:
            began = time.perf_counter()
            scan.move(place)
            image, inner = pad_to_window(scan.grid.image, self._settings.patch_size)
            sweep = self._sweep(image, progress)
            labels = sweep.labels(class_vectors(self._network, class_ids), self._ids(class_ids))
            return self._finish(scan, labels[inner], began, sweep.redone)

        return attempt(work, self.device, self._release)

    def click(self, scan: Scan, clicks: Clicks, progress: Progress | None = None) -> Segmentation:
        def work(place: torch.device) -> Segmentation:
            began = time.perf_counter()
            scan.move(place)
            image, inner = pad_to_window(scan.grid.image, self._settings.patch_size)
            points = locate(clicks, scan.grid, inner)
            before: Tensor | None
            if scan.clicked and refines(clicks, scan.clicked[0]):
                start, before, swept = clicks.start, scan.clicked[1], 0
            else:
                start, (before, swept) = 0, self._class_logits(scan, image, clicks.class_id, progress)
            logits, redone = self._clicks.logits(image, points, start, clicks.prompt_class, before)
            mask = logits[inner] > 0
            if clicks.class_id is None:
                mask = clicked_pieces(mask, [inside for point in points if (inside := point.within(inner))])
            labels = mask * self._ids([clicks.class_id or clicks.foreground]).to(place)
            result = self._finish(scan, labels, began, swept + redone)
            scan.clicked = (clicks, logits)
            return result

        return attempt(work, self.device, self._release)

    def build_engines(self) -> None:
        """Build, check and cache the engines of both branches."""
        window = torch.rand(self._settings.patch_size, generator=torch.Generator().manual_seed(0))
        runners = [self.features] if self._settings.recipe.ctmr else [self.features, self._clicks.runner]

        def work(_: torch.device) -> None:
            for runner in runners:
                runner.prime(window)

        attempt(work, self.device, self._release)
        if not self._means.engines:
            raise DeviceError(f"No engines were built. {self._means.engine_failure or 'Set `trt: true`.'}")

    def _sweep(self, image: Tensor, progress: Progress | None) -> Sweep:
        # The first window is often air, which would prove nothing about a new engine.
        centre = [size / 2 for size in image.shape]
        self.features.prime(image[window_at(centre, image.shape, self._settings.patch_size)])
        return Sweep(image, self.features, self._means, self._settings, progress)

    def _class_logits(
        self, scan: Scan, image: Tensor, class_id: int | None, progress: Progress | None
    ) -> tuple[Tensor | None, int]:
        """What clicks start from, and how many windows were redone for it."""
        if class_id is None:
            return None, 0
        if scan.class_logits and scan.class_logits[0] == class_id:
            return scan.class_logits[1], 0
        sweep = self._sweep(image, progress)
        scan.class_logits = (class_id, sweep.logits(class_vectors(self._network, [class_id])[0]))
        return scan.class_logits[1], sweep.redone

    def _ids(self, class_ids: Sequence[int]) -> Tensor:
        # PyTorch has few operators for uint16, so wide labels are int16 until they leave.
        wide = self._settings.recipe.ctmr or max(class_ids) > 255
        return torch.tensor(class_ids, dtype=torch.int16 if wide else torch.uint8)

    def _finish(self, scan: Scan, labels: Tensor, began: float, redone: int) -> Segmentation:
        if labels.is_cuda:
            torch.cuda.current_stream().synchronize()
        labelled = time.perf_counter()
        restored = scan.grid.restore(labels)
        seconds = {"prepare": scan.seconds, "windows": labelled - began, "restore": time.perf_counter() - labelled}
        scan.seconds = 0.0
        warnings = []
        if redone:
            warnings.append(f"{redone} windows overflowed in reduced precision and were redone in FP32.")
        if labels.device != self.device:
            warnings.append("The GPU ran out of memory, so the scan was blended in host memory, which is slower.")
        for warning in warnings:
            log.warning("%s: %s", scan.volume, warning)
        restored = restored.view(torch.uint16) if restored.dtype == torch.int16 else restored
        return Segmentation(restored, seconds, tuple(warnings))

    def _release(self) -> None:
        self.features.release()
        self._clicks.runner.release()
