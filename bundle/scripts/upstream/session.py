"""The state behind `InferClass.infer`, where each call may build on the one before. The rest of the code has none."""

from dataclasses import replace
from threading import Event
from typing import TYPE_CHECKING

from ..anatomy.prompts import Prompt
from ..outputs.result import Result
from ..runtime.job import Job, run_reported
from ..runtime.local_scan import LocalScan
from ..runtime.model import Model
from ..runtime.scan import OpenScan
from ..runtime.worker import Progress

if TYPE_CHECKING:
    from ..segment.segmenter import Clicked, Scan, Segmentation, Segmenter


class Session:
    """Keeps one scan open for as long as its files stay the same, along with the last clicks on it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._stamp: str | None = None
        self._scan: LocalScan | None = None
        self._clicked: Clicked | None = None

    def run(self, job: Job, prompt: Prompt) -> Result:
        """Run a checked job. Clicks that extend the previous call's refine its mask."""
        stamp = job.identity.stamp if job.identity else None
        if stamp != self._stamp:
            self._stamp = stamp
            self._scan = None  # The last scan's memory goes before the next one's comes.
            self._clicked = None

        def answer(scan: OpenScan, progress: Progress | None, cancel: Event | None) -> Result:
            assert isinstance(scan, LocalScan)
            self._scan = scan
            return self._answer(scan, prompt, progress, cancel)

        return run_reported(self._model, replace(job, image=self._scan or job.image, prompt=answer))

    def _answer(self, scan: LocalScan, prompt: Prompt, progress: Progress | None, cancel: Event | None) -> Result:
        clicks = prompt.clicks
        if clicks is None:
            return scan.answer(prompt, progress, cancel)

        def refine(segmenter: "Segmenter", prepared: "Scan", step: Progress) -> "Segmentation":
            made = segmenter.click(prepared, clicks, step, self._clicked)
            self._clicked = made.clicked
            return made

        return scan.run(refine, prompt, progress, cancel, transient=True)  # The caller gets a copy of the click's box.
