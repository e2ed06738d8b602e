"""The weights and the segmenter that runs them, loaded when they are first needed."""

import gc
import logging
import os
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

from ..common import identity
from ..common.background import in_background
from ..common.errors import InputError
from ..config.settings import ModelSettings
from ..network.download import download
from . import lean

if TYPE_CHECKING:
    from ..segment.segmenter import Segmenter

log = logging.getLogger("vista3d")


class Model:
    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._sha256: Future[str] | None = None
        self._segmenter: Segmenter | None = None
        self._device = ""

    @property
    def is_loaded(self) -> bool:
        return self._segmenter is not None

    def sha256(self) -> Future[str]:
        """The checkpoint's hash, computed once in the background. Downloads the checkpoint if need be."""
        if self._sha256 is None:
            checkpoint, source = self._settings.checkpoint, self._settings.hub_file
            if source is not None and not checkpoint.exists():
                download(source, checkpoint)
            self._sha256 = in_background(lambda: identity.sha256(checkpoint))
        return self._sha256

    def segmenter(self, rank: int | None = None) -> "Segmenter":
        """The segmenter on GPU `rank`. With no rank: the one that is loaded, or else one on the configured device."""
        if self._segmenter is not None and (rank is None or choose_device(self._settings.device, rank) == self._device):
            return self._segmenter
        self._segmenter = None
        self.sha256()
        collecting = gc.isenabled()
        gc.disable()  # Importing torch and MONAI makes objects by the million and next to no garbage.
        try:
            self._segmenter = self._load(rank)
        except BaseException:
            self._sha256 = None  # The user may put another file there and call again.
            raise
        finally:
            if collecting:
                gc.enable()
        return self._segmenter

    def _load(self, rank: int | None) -> "Segmenter":
        import torch

        settings = replace(self._settings, device=choose_device(self._settings.device, rank))
        if settings.device.startswith("cuda:") and torch.cuda.is_available():
            # The driver creates its context while MONAI imports. If it cannot, the segmenter will say why.
            in_background(lambda: torch.empty(1, device=settings.device))

        from ..network.weights import load_network
        from ..segment.segmenter import Segmenter

        lean.reveal_optional_packages()
        if settings.transforms is not None:
            log.info("transforms_infer is edited, so it runs through MONAI, on the volume that our reader gives.")
        self._device = settings.device
        return Segmenter(settings, load_network(settings.architecture, settings.checkpoint))


def choose_device(device: str, rank: int | None) -> str:
    """The setting `device`, with the GPU that `rank` or torchrun names where it leaves that open."""
    import torch

    if rank is not None and device not in ("auto", "cuda", f"cuda:{rank}") and (device, rank) != ("cpu", 0):
        raise InputError(f"rank {rank} asks for GPU {rank}, but device is {device}. Give only one of them.")
    if device not in ("auto", "cuda") or not (torch.cuda.is_available() or rank):
        return device
    if rank is None:
        rank = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None
    if rank is None:
        rank = torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
    return f"cuda:{rank}"
