"""The weights and the segmenter that runs them, loaded once, when they are first needed. Safe among threads."""

import gc
import logging
import os
import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..common import identity
from ..common.background import in_background
from ..common.errors import InputError, ResourceError
from ..config.settings import Settings
from ..kernels import driver
from ..network.download import check_weights, download
from .reading import check_image, read_scan
from .scan import OpenScan
from .worker import Worker

if TYPE_CHECKING:
    from ..segment.segmenter import Segmenter

log = logging.getLogger("vista3d")


class Model:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._worker = Worker()
        self._lock = threading.RLock()
        self._hashed: tuple[str, Future[str]] | None = None
        """The checkpoint's stamp, and the hash of the file that had it."""
        self._segmenter: Segmenter | None = None
        self._rank: int | None = None

    @property
    def backend(self) -> str:
        return self.segmenter().backend

    def check(self) -> None:
        """Refuse weights that are neither on disk nor to be downloaded. Quick, and creates nothing."""
        if self._segmenter is None:
            check_weights(self.settings.model)

    def sha256(self) -> Future[str]:
        """Of the weights that are loaded, or else that would be. Downloads the checkpoint if need be."""
        with self._lock:
            return self._hash()[1]

    def segmenter(self) -> "Segmenter":
        with self._lock:
            if self._segmenter is None:
                collecting = gc.isenabled()
                gc.disable()  # Importing torch makes objects by the million and next to no garbage.
                try:
                    self._segmenter = self._load()
                finally:
                    self._rank = None
                    if collecting:
                        gc.enable()
            return self._segmenter

    def use_gpu(self, rank: int) -> None:
        """From now on. A model that lies on another device loads again."""
        with self._lock:
            device = choose_device(self.settings.model.device, rank)
            if self._segmenter is None or str(self._segmenter.device) != device:
                self._segmenter, self._rank = None, rank

    def build_engines(self) -> None:
        segmenter = self.segmenter()
        self._worker.run(lambda _: segmenter.build_engines())

    def build(self) -> None:
        segmenter = self.segmenter()
        self._worker.run(lambda _: segmenter.build())

    def forget(self) -> None:
        """Give back the memory that would have made further clicks quicker."""
        if (segmenter := self._segmenter) is not None:
            self._worker.run(lambda _: segmenter.forget(), urgent=True)

    def open(self, image: Any, *, affine: Any = None, name: str | None = None, series: Any = None) -> OpenScan:
        """Read and prepare a scan. A model that is not loaded yet loads meanwhile."""
        check_image(image)
        began, seconds = time.perf_counter(), {}

        def read() -> Any:
            scan = read_scan(image, self.settings, affine, name, series)
            return *scan, time.perf_counter() - began

        if self._segmenter is None:
            self.check()
            reading = in_background(read)
            if not self.settings.model.checkpoint.exists():
                reading.result()  # A bad scan is refused before a long download.
            self.segmenter()
            seconds["load"] = time.perf_counter() - began
            volume, origin, seconds["read"] = reading.result()
        else:
            volume, origin, seconds["read"] = read()

        with self._lock:
            segmenter, origin = self.segmenter(), replace(origin, weights_sha256=self.sha256().result)
        began = time.perf_counter()
        if self.settings.model.transforms is None:
            prepared = segmenter.prepare(volume)  # In the caller's thread, beside another scan's windows.
        else:  # MONAI's transforms keep state.
            prepared = self._worker.run(lambda _: segmenter.prepare(volume))
        return OpenScan(prepared, origin, segmenter, self._worker, seconds | {"prepare": time.perf_counter() - began})

    def _hash(self) -> tuple[str, Future[str]]:
        settings = self.settings.model
        if self._segmenter is None or self._hashed is None:
            self.check()
            if settings.hub_file is not None and not settings.checkpoint.exists():
                download(settings.hub_file, settings.checkpoint)
            stamp = identity.stamp(settings.checkpoint)
            if self._hashed is None or self._hashed[0] != stamp:
                self._hashed = stamp, in_background(lambda: identity.sha256(settings.checkpoint))
        return self._hashed

    def _load(self) -> "Segmenter":
        stamp, _ = self._hash()
        name = self.settings.model.device
        if name != "cpu" and "torch" not in sys.modules:
            # The driver makes its context while torch loads. If it cannot, the segmenter will say why.
            rank = os.environ.get("LOCAL_RANK", 0) if self._rank is None else self._rank
            in_background(lambda: driver.wake(int(name.partition(":")[2] or rank)))
        settings = replace(self.settings.model, device=choose_device(name, self._rank))

        from ..network.weights import load_network
        from ..segment.segmenter import Segmenter

        if settings.transforms is not None:
            log.info("transforms_infer is edited, so it runs through MONAI, on the volume that our reader gives.")
        network = load_network(settings.architecture, settings.checkpoint)
        if identity.stamp(settings.checkpoint) != stamp:
            raise ResourceError(f"The checkpoint {settings.checkpoint} changed while it was loading. Try again.")
        return Segmenter(settings, network)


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
