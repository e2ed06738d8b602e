"""Runs the network's class decoder over a whole scan."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..config.settings import ModelSettings
from ..network.backend import Backend
from ..network.features import class_vectors
from ..network.runner import FeatureRunner
from ..network.tensors import Network
from .blend import blend_program, fastest_blending
from .grid import pad_to_window
from .lru import LRUCache
from .windows import Progress, Sweep


class ClassBranch:
    """Labels classes by sliding windows. Images are unpadded working grids, and results lie on the padded grid."""

    def __init__(self, network: Network, settings: ModelSettings, backend: Backend) -> None:
        self.runner = FeatureRunner(network, "classes", settings, backend)
        self.has_run = False
        """Whether it has labelled a scan, so that nothing is left to set up."""
        self._network = network
        self._settings = settings
        self._backend = backend
        self._logits: LRUCache[tuple[Tensor, int]] = LRUCache(3)
        self._started: Sweep | None = None
        backend.operators.expect(programs=[blend_program(self.runner.channels)])

    def prime(self) -> None:
        """Set up now, and not with the first scan."""
        self.runner.prime()
        fastest_blending(self._backend.operators, self._settings.patch_size, self.runner.channels)

    def forget(self) -> None:
        """Empty the cache, and drop a sweep that was started early."""
        self._logits.clear()
        self.drop_early_start()

    def start_early(self, first_planes: Tensor, depth: int) -> None:
        """Run the first windows of an image of `depth` planes, of which only the first `patch_size[2]` are known yet.

        No prompt affects a window's features, so the next sweep can go on from there. It does so only if its own image
        has those very planes: a wrong guess costs time, and changes no label.
        """
        self.drop_early_start()
        sweep = Sweep(self._padded(first_planes), self.runner, self._backend, self._settings, depth=depth)
        sweep.start()
        self._started = sweep

    def drop_early_start(self) -> None:
        self._started = None

    def labels(self, image: Tensor, layers: Sequence[Tensor], progress: Progress | None) -> tuple[list[Tensor], Sweep]:
        """A label map for each tensor of class ids, and the one sweep that made them all."""
        classes = [(class_vectors(self._network, ids.tolist()), ids) for ids in layers]
        sweep = self._sweep(image, progress)
        labels = sweep.labels(classes)
        self.has_run = True
        return labels, sweep

    def logits(self, scan_key: Hashable, image: Tensor, class_id: int, progress: Progress | None) -> tuple[Tensor, int]:
        """One class's logits, cached for further clicks, and how many windows ran again in FP32."""

        def compute() -> tuple[Tensor, int]:
            sweep = self._sweep(image, progress)
            return sweep.logits(class_vectors(self._network, [class_id])[0]), sweep.overflowed

        logits, overflowed = self._logits.get((scan_key, class_id), compute)
        return logits.to(image.device), overflowed

    def _sweep(self, image: Tensor, progress: Progress | None) -> Sweep:
        """The sweep that was started early, if it ran on this image's first planes, or else a new one."""
        image = self._padded(image)
        started = self._started
        self.drop_early_start()
        if started is None or not _continues(started, image):
            return Sweep(image, self.runner, self._backend, self._settings, progress)
        started.image = image
        started.progress = progress
        return started

    def _padded(self, image: Tensor) -> Tensor:
        """NVIDIA's bundles repeat the edge of a scan that is shorter than a window. The research code adds zeros."""
        replicate = self._settings.pipeline != "research"
        return pad_to_window(image, self._settings.patch_size, replicate).image


def _continues(started: Sweep, image: Tensor) -> bool:
    """Whether `image` has the shape that a sweep was started for, and begins with the planes that it ran on."""
    guess = started.image
    if (started.shape, guess.device) != (image.shape, image.device):
        return False
    return torch.equal(guess, image[..., : guess.shape[2]])
