"""The entry point of this package: from a volume and a prompt to labels on the volume's own grid."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ..anatomy.prompts import Clicks
from ..common.errors import DeviceError, Vista3dError
from ..config.settings import ModelSettings
from ..network.backend import Backend
from ..network.tensors import Network
from ..volumes.label_map import LabelMap
from ..volumes.volume import Volume
from .class_branch import ClassBranch
from .click_branch import ClickBranch
from .clicks import Prior, combined_logits, keep_clicked_pieces
from .corrections import Corrector
from .device import attempt, choose_device
from .first_planes import FirstPlanes
from .grid import WorkingGrid, inner_box, pad_to_window, prepare
from .points import locate, place_windows, points_in
from .resample import Patch
from .segmentation import Segmentation, bring_to_host, pinning_meanwhile
from .windows import Progress

__all__ = ["PreparedScan", "Prior", "Segmentation", "Segmenter"]

T = TypeVar("T")


@dataclass(eq=False)
class PreparedScan:
    """A volume that is ready for the network."""

    volume: Volume
    grid: WorkingGrid
    """The resampled scan. Its image moves to the host if the GPU runs out of memory."""
    key: object = field(default_factory=object)
    """Identifies the scan in caches, without keeping it alive."""


class Segmenter:
    """Runs one network on one device. It serves one call at a time, but `prepare` may run beside another."""

    def __init__(self, settings: ModelSettings, network: Network, automatic_device: bool = False) -> None:
        """Set up for `network`, which stays on the CPU. With `automatic_device`, the CPU replaces an unusable GPU."""
        self.device = choose_device(settings.device, automatic_device)
        self._settings = settings
        self._backend = Backend.available(settings, self.device)
        self._classes = ClassBranch(network, settings, self._backend)
        self._clicks = ClickBranch(network, settings, self._backend)
        self._corrector = Corrector()
        self.features = self._classes.runner
        """Runs one window through the class decoder."""

    @property
    def backend(self) -> str:
        """What runs the network, with its device and precision."""
        return str(self._backend)

    def prepare(self, volume: Volume) -> PreparedScan:
        """Resample a volume to the working grid."""
        return PreparedScan(volume, attempt(lambda device: prepare(volume, self._settings, device), self.device))

    @property
    def can_start_early(self) -> bool:
        """Whether `start_early` would be quick: on a GPU that is set up, it only queues work."""
        return self.device.type == "cuda" and self._classes.has_run

    def prime_classes(self) -> None:
        """Set the class decoder up now, and not in `label`. A failure is left for `label` to meet and to report."""
        with suppress(Vista3dError):
            attempt(lambda _: self._classes.prime(), self.device, self._release)

    def start_early(self, planes: FirstPlanes) -> None:
        """Start the windows of a scan that is still being read. The next `label` goes on from there if it can."""

        def work(device: torch.device) -> None:
            if device == self.device:
                self._classes.start_early(planes.prepare(device), depth=planes.grid_shape[2])

        attempt(work, self.device, self.forget)

    def label(self, scan: PreparedScan, *layers: Sequence[int], progress: Progress | None = None) -> Segmentation:
        """A label map for each list of class ids, from one pass. Classes compete only within their own list."""

        def work() -> Segmentation:
            dtype = self._label_dtype(max(map(max, layers)))
            ids = [torch.tensor(layer, dtype=dtype) for layer in layers]
            report = progress
            if scan.grid.image.is_cuda:
                report = pinning_meanwhile(scan.volume.voxels.size * dtype.itemsize, progress)
            padded_labels, sweep = self._classes.labels(scan.grid.image, ids, report)
            inner = inner_box(scan.grid.image.shape, self._settings.patch_size)
            patches = (scan.grid.undo(Patch.of(labels[inner])) for labels in padded_labels)
            warnings = self._warnings(scan, sweep.overflowed)
            return bring_to_host(patches, sweep.began, warnings, self.device, whole=True)

        return self._attempt(scan, work)

    def probability(self, scan: PreparedScan, class_id: int, progress: Progress | None = None) -> NDArray[np.float32]:
        """One class's probability on the file's grid."""

        def work() -> NDArray[np.float32]:
            logits, _ = self._classes.logits(scan.key, scan.grid.image, class_id, progress)
            inner = inner_box(scan.grid.image.shape, self._settings.patch_size)
            return scan.grid.restore(logits[inner].sigmoid()).numpy()

        return self._attempt(scan, work)

    def click(
        self,
        scan: PreparedScan,
        clicks: Clicks,
        start: LabelMap | Prior | None = None,
        progress: Progress | None = None,
    ) -> Segmentation:
        """Apply all the clicks on one structure to `start`.

        - A label map on the file's grid: the result is a box over it, in which `clicks.foreground` has changed.
          A point well inside an earlier point's window shares that window.
        - An earlier result's logits: the result is the refined object alone.
        - None: the same, starting from the class `clicks.class_id` if there is one, and otherwise from nothing.
        """
        return self._attempt(scan, lambda: self._click(scan, clicks, start, progress))

    def _click(
        self, scan: PreparedScan, clicks: Clicks, start: LabelMap | Prior | None, progress: Progress | None
    ) -> Segmentation:
        began = time.perf_counter()
        patch_size = self._settings.patch_size
        padded = pad_to_window(scan.grid.image, patch_size)
        points = locate(clicks, scan.grid, padded.inner)
        overflowed = 0
        if start is None and clicks.class_id is not None:
            class_logits, overflowed = self._classes.logits(scan.key, scan.grid.image, clicks.class_id, progress)
            start = Prior(class_logits)
            progress = None  # Beside the sweep, the clicks' windows take no time.

        new_points = points[start.first_new_point :] if isinstance(start, Prior) else points
        boxes = place_windows(new_points, padded.image.shape, patch_size, share=isinstance(start, LabelMap))
        windows = self._clicks.windows(scan.key, padded.image, boxes, points, clicks.prompt_class, progress)
        warnings = self._warnings(scan, overflowed + sum(window.overflowed for window in windows))

        if isinstance(start, LabelMap):
            base = self._corrector.base(start, clicks.foreground, padded.image.device)
            changed = self._corrector.correct(base, clicks, windows, scan.grid, padded)
            return bring_to_host([changed], began, warnings, self.device, under=base.on_host)

        logits = combined_logits(windows, start, padded.image)
        mask = Patch.around(logits[padded.inner] > 0)
        if clicks.class_id is None:
            mask = keep_clicked_pieces(mask, points_in(padded.inner, points))
        class_id = clicks.class_id or clicks.foreground
        labels = replace(mask, values=mask.values.to(self._label_dtype(class_id)) * class_id)
        return replace(bring_to_host([scan.grid.undo(labels)], began, warnings, self.device), logits=logits)

    def build(self) -> None:
        """Autotune every part again and store the plan, and unless `trt` is false, try engines for both branches."""
        self._release()
        self._backend.forget_plan()
        self._prime()

    def build_engines(self) -> None:
        """Build, check and cache the engines of both branches. From then on, `trt: auto` counts as true."""
        if self._backend.engines == "auto":
            self._release()
            self._backend.require_engines()
        self._prime()
        if not self._backend.engines:
            raise DeviceError(f"No engines were built. {self._backend.engine_failure or 'Set `trt: true`.'}")

    def forget(self) -> None:
        """Empty the caches that make further clicks quick."""
        self._classes.forget()
        self._clicks.forget()
        self._corrector.clear()

    def _prime(self) -> None:
        def work(_: torch.device) -> None:
            self._classes.prime()
            if not self._settings.ctmr:
                self._clicks.prime()

        attempt(work, self.device, self._release)

    def _release(self) -> None:
        """Give back all of the device's memory."""
        self.forget()
        self._classes.runner.release()
        self._clicks.release()

    def _attempt(self, scan: PreparedScan, work: Callable[[], T]) -> T:
        """Run `work` with the scan's image on the device. If memory runs out, run it again with that on the host."""

        def with_image_on(device: torch.device) -> T:
            scan.grid = replace(scan.grid, image=scan.grid.image.to(device))
            return work()

        return attempt(with_image_on, self.device, self._release)

    def _label_dtype(self, largest_id: int) -> torch.dtype:
        return torch.int16 if self._settings.ctmr or largest_id > 255 else torch.uint8

    def _warnings(self, scan: PreparedScan, overflowed: int) -> tuple[str, ...]:
        warnings = []
        if overflowed:
            warnings.append(f"{overflowed} windows overflowed in reduced precision and were redone in FP32.")
        if scan.grid.image.device != self.device:
            warnings.append("The GPU ran out of memory, so the scan was blended in host memory, which is slower.")
        return tuple(warnings)
