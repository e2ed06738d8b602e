"""One model, and the scan that it last prepared."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..anatomy.prompts import Prompt
from ..common import identity, logs
from ..common.background import in_background
from ..config.settings import Settings
from ..network.download import check_weights
from ..outputs.writers import check_settings
from ..volumes.read import stem_of
from .model import Model
from .progress import console_bar
from .results import Input, Result, check_destination, label_map_path, make_result, read_input, write_result

if TYPE_CHECKING:
    from ..segment.segmenter import Scan

log = logging.getLogger("vista3d")


class Session:
    def __init__(self, settings: Settings) -> None:
        check_settings(settings.output)
        self.settings = settings
        self.model = Model(settings.model)
        self.last_seconds: dict[str, float] = {}
        self._kept: tuple[Input, Scan] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """The frame of any verb that needs the model. The weights are checked before the log creates their folder."""
        if not self.model.is_loaded:
            check_weights(self.settings.model)
        with logs.to_file(self.settings.output.log_file):
            yield

    def forget(self) -> None:
        self._kept = None

    def label_map_of(self, scan: Path) -> Path:
        return label_map_path(self.settings, stem_of(scan))

    def segment(self, path: Path, prompt: Prompt, *, save: bool, keep: bool, rank: int | None = None) -> Result:
        """Segment one scan. With `keep`, it stays on the device for the next call on the same, unchanged file."""
        start = time.perf_counter()
        stamp = identity.stamp(path)
        label_map = self.label_map_of(path)
        if save:
            check_destination(label_map, path)
        if not keep or (self._kept is not None and self._kept[0].stamp != stamp):
            self.forget()

        with self.running():
            for warning in prompt.warnings:
                log.warning("%s", warning)
            seconds: dict[str, float] = {}
            source = replace(self._kept[0], seconds=0.0) if self._kept else self._read(path, rank, seconds)
            if prompt.clicks is not None:
                prompt.clicks.check_inside(source.volume.voxels.shape)

            segmenter = self.model.segmenter(rank)
            scan = self._kept[1] if self._kept else segmenter.prepare(source.volume)
            if keep:
                self._kept = source, scan
            with console_bar() as progress:
                if prompt.clicks is None:
                    segmentation = segmenter.label(scan, prompt.class_ids, progress)
                else:
                    segmentation = segmenter.click(scan, prompt.clicks, progress)

            result = make_result(source, prompt, segmentation, segmenter.backend)
            seconds |= result.seconds | {"write": 0.0}
            if save:
                seconds["write"] = write_result(result, label_map, self.settings, self.model.sha256())
                log.info("Label map: %s", label_map)
            self.last_seconds = seconds | {"total": time.perf_counter() - start}
            log.info("Backend: %s", result.backend)
            log.info("Seconds: %s", ", ".join(f"{stage} {value:.2f}" for stage, value in self.last_seconds.items()))
            return result

    def _read(self, path: Path, rank: int | None, seconds: dict[str, float]) -> Input:
        """Read the scan. A model that is not loaded yet loads meanwhile, and its time goes into `seconds`."""
        if self.model.is_loaded:
            return read_input(path, self.settings)
        start = time.perf_counter()
        reading = in_background(lambda: read_input(path, self.settings))
        if not self.settings.model.checkpoint.exists():
            reading.result()  # A bad scan is refused before a long download.
        self.model.segmenter(rank)
        seconds["load"] = time.perf_counter() - start
        return reading.result()
