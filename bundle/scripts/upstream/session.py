"""The state behind `InferClass.infer`, where each call may build on the one before. The rest of the code has none."""

from dataclasses import replace
from threading import Event
from typing import TYPE_CHECKING

from ..anatomy.prompts import Clicks, Prompt
from ..outputs.result import Result
from ..runtime.job import Job, run_reported
from ..runtime.local_scan import LocalScan
from ..runtime.model import Model
from ..runtime.scan import OpenScan
from ..runtime.worker import Progress

if TYPE_CHECKING:
    from torch import Tensor


class Session:
    """Keeps one scan open for as long as its files stay the same, along with the last clicks on it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._stamp: str | None = None
        self._scan: LocalScan | None = None
        self._clicked: tuple[Clicks, Tensor] | None = None
        """The last clicks on that scan, and the logits that they gave."""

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

        from ..segment.segmenter import Prior

        prior = None
        if self._clicked is not None and refines(clicks, self._clicked[0]):
            prior = Prior(self._clicked[1], clicks.start)
        labelling, logits = scan.refine_logits(clicks, prior, progress, cancel)
        self._clicked = None if logits is None else (clicks, logits)
        return scan.result_of(prompt, labelling)


def refines(clicks: Clicks, previous: Clicks) -> bool:
    """Whether `clicks` are the previous ones and more, for the same object."""
    count = len(previous.points)
    first = replace(clicks, points=clicks.points[:count], labels=clicks.labels[:count], start=previous.start)
    return first == previous and len(clicks.points) > count
