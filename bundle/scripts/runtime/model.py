"""The model in this process: its weights, and the thread that runs them."""

import gc
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trt_wrapper.garbage import collector_paused
from trt_wrapper.kernels import driver

from ..common.background import in_background
from ..common.logs import log
from ..config.settings import ModelSettings, Settings
from ..network.checkpoint import Checkpoint
from ..network.download import check_weights, download
from ..outputs.record import Origin
from ..volumes.volume import Volume
from .device import device_for_rank, rank_from_environment
from .early_start import EarlyStart
from .local_scan import LocalScan
from .reading import Reading, ScanInput, read_scan
from .worker import Worker

if TYPE_CHECKING:
    from ..segment.segmenter import PreparedScan, Segmenter


class Model:
    """VISTA3D in this process. It loads once, when it is first needed, and threads may share it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._worker = Worker()
        self._lock = threading.RLock()
        self._checkpoint: Checkpoint | None = None
        self._segmenter: Segmenter | None = None
        self._rank: int | None = None
        self._loaded_for = ""
        """The device that the segmenter was asked to use. Under `auto`, it may have taken the CPU."""

    @property
    def backend(self) -> str:
        """What runs the network, with its device and precision."""
        return self.segmenter().backend

    @property
    def has_weights(self) -> bool:
        """Whether the weights can be had without a download."""
        return self._segmenter is not None or self.settings.model.checkpoint.is_file()

    def check(self) -> None:
        """Refuse weights that are neither on disk nor to be downloaded. Quick, and creates nothing."""
        if self._segmenter is None:
            check_weights(self.settings.model)

    def load(self) -> None:
        """Load the model now, if it is not loaded yet."""
        self.segmenter()

    def sha256(self) -> Future[str]:
        """The hash of the weights that are loaded, or else that would be. Downloads the checkpoint if need be."""
        with self._lock:
            return self._current_checkpoint().sha256

    def segmenter(self) -> "Segmenter":
        """The loaded network, with all that runs it."""
        with self._lock:
            if self._segmenter is None:
                try:
                    with _sparing_torch_the_collector():
                        self._segmenter = self._load()
                finally:
                    self._rank = None
            return self._segmenter

    def use_gpu(self, rank: int) -> None:
        """Run on this GPU from now on. A model that lies on another device loads again."""
        with self._lock:
            device = device_for_rank(self.settings.model.device, rank)
            if self._segmenter is None or self._loaded_for != device:
                self._segmenter = None
                self._rank = rank

    def build_engines(self) -> None:
        """Build the TensorRT engines, or fail if they cannot run."""
        segmenter = self.segmenter()
        self._worker.run(lambda _: segmenter.build_engines())

    def build(self) -> None:
        """Autotune afresh, and build whatever a first scan would wait for."""
        segmenter = self.segmenter()
        self._worker.run(lambda _: segmenter.build())

    def forget(self) -> None:
        """Give back the memory that would have made further clicks quicker."""
        segmenter = self._segmenter
        if segmenter is not None:
            self._worker.run(lambda _: segmenter.forget(), urgent=True)

    def open(self, image: Any, **options: Any) -> LocalScan:
        """Read and prepare a scan, with the `options` of `ScanInput`. A model that is not loaded loads meanwhile."""
        source = ScanInput(image, **options).identified()
        if self._segmenter is None:
            return self._open_while_loading(source)
        on_planes = self.early_start(self.settings.scan.hu_offset) if source.for_classes else None
        reading = read_scan(source, self.settings, on_planes)
        segmenter, origin = self._segmenter_for(reading)
        prepared, prepare_seconds = self._prepare(segmenter, reading.volume)
        seconds = {"read": reading.seconds, "prepare": prepare_seconds}
        return LocalScan(prepared, origin, seconds, segmenter, self._worker)

    def _open_while_loading(self, source: ScanInput) -> LocalScan:
        """Read the scan while the model loads, and prepare it while the weights go to the GPU."""
        began = time.perf_counter()
        self.check()
        being_read = in_background(lambda: read_scan(source, self.settings))
        if not self.settings.model.checkpoint.exists():
            being_read.result()  # A bad scan is refused before a long download.
        self.load()
        load_seconds = time.perf_counter() - began

        reading = being_read.result()
        segmenter, origin = self._segmenter_for(reading)
        if source.for_classes and segmenter.device.type == "cuda":
            began = time.perf_counter()
            being_prepared = in_background(lambda: self._prepare(segmenter, reading.volume))
            self._worker.run(lambda _: segmenter.prime_classes())
            load_seconds += time.perf_counter() - began
            prepared, prepare_seconds = being_prepared.result()
        else:
            prepared, prepare_seconds = self._prepare(segmenter, reading.volume)
        seconds = {"load": load_seconds, "read": reading.seconds, "prepare": prepare_seconds}
        return LocalScan(prepared, origin, seconds, segmenter, self._worker)

    def _segmenter_for(self, reading: Reading) -> tuple["Segmenter", Origin]:
        """The segmenter that will label a scan, and the scan's origin with the hash of that very one's weights."""
        with self._lock:
            return self.segmenter(), replace(reading.origin, weights_sha256=self.sha256().result)

    def _prepare(self, segmenter: "Segmenter", volume: Volume) -> tuple["PreparedScan", float]:
        """The scan on its working grid, and the seconds that this took."""
        began = time.perf_counter()
        if self.settings.model.transforms is None:
            prepared = segmenter.prepare(volume)  # In this thread, beside another scan's windows.
        else:  # MONAI's transforms keep state.
            prepared = self._worker.run(lambda _: segmenter.prepare(volume))
        return prepared, time.perf_counter() - began

    def early_start(self, hu_offset: float = 0) -> EarlyStart | None:
        """What starts the windows of a scan that is still arriving. None where that would not be quick."""
        segmenter = self._segmenter
        if segmenter is None or not segmenter.can_start_early:
            return None
        return EarlyStart(segmenter, self._worker, self.settings.model, hu_offset)

    def _current_checkpoint(self) -> Checkpoint:
        """The checkpoint that is loaded. Until one is, the file as it is now."""
        if self._segmenter is not None and self._checkpoint is not None:
            return self._checkpoint
        self.check()
        settings = self.settings.model
        if settings.hub_file is not None and not settings.checkpoint.exists():
            download(settings.hub_file, settings.checkpoint)
        if self._checkpoint is None or not self._checkpoint.is_current():
            self._checkpoint = Checkpoint(settings.checkpoint)
        return self._checkpoint

    def _load(self) -> "Segmenter":
        checkpoint = self._current_checkpoint()
        device = self.settings.model.device
        is_cold = device != "cpu" and "torch" not in sys.modules
        if is_cold:
            # The driver makes its context while torch loads. If it cannot, the segmenter will say why.
            rank = rank_from_environment() if self._rank is None else self._rank
            in_background(lambda: driver.wake(int(device.partition(":")[2] or rank or 0)))
        settings = replace(self.settings.model, device=device_for_rank(device, self._rank))
        if is_cold and settings.device.startswith("cuda:"):
            _start_rehearsal(settings)

        from ..network.weights import load_network
        from ..segment.segmenter import Segmenter

        if settings.transforms is not None:
            log.info("transforms_infer is edited, so it runs through MONAI, on the volume that our reader gives.")
        self._checkpoint = None  # If it cannot be loaded, the next call reads the file again.
        segmenter = Segmenter(settings, load_network(settings.architecture, checkpoint), device == "auto")
        self._checkpoint = checkpoint
        self._loaded_for = settings.device
        return segmenter


def _start_rehearsal(settings: ModelSettings) -> None:
    """Have CUDA load PyTorch's kernels while the network is loaded. A failure here costs only that gain."""
    import torch

    from ..segment.grid import rehearse

    thread = ThreadPoolExecutor(1)  # The interpreter must not exit under PyTorch, and waits for this kind of thread.
    thread.submit(rehearse, settings, torch.device(settings.device))
    thread.shutdown(wait=False)


@contextmanager
def _sparing_torch_the_collector() -> Iterator[None]:
    """Keep the garbage collector from walking the many lasting objects that importing torch makes in this block."""
    was_imported = "torch" in sys.modules
    with collector_paused():
        yield
        if not was_imported:  # This moves them to the oldest generation, or the next collection would walk them all.
            gc.freeze()
            gc.unfreeze()
