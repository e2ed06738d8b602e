"""Where our time goes, for `python -m benchmarks --stages`: a timeline of one scan, and the parts of each click."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from . import clicks
from .contenders import Product, Work

SCAN_STAGES = [
    "runtime.reading.read_volume",
    "volumes.read.to_volume",
    "segment.first_planes.FirstPlanes.prepare",
    "segment.windows.Sweep.start",
    "segment.segmenter.Segmenter.prepare",
    "segment.class_branch.ClassBranch.labels",
    "segment.segmenter.bring_to_host",
    "outputs.result.check_anatomy",
    "outputs.result.save_labels",
    "outputs.save.write_labels",
]
CLICK_STAGES = [
    "segment.click_branch.ClickBranch._embed",
    "segment.click_branch.ClickBranch._predict",
    "segment.corrections.Corrector.base",
    "segment.grid.WorkingGrid.sample",
    "segment.corrections.clicked_changes",
    "segment.corrections._vote",
    "segment.grid.WorkingGrid.undo",
    "segment.corrections._relabelled",
    "segment.segmenter.bring_to_host",
]


class Call(NamedTuple):
    """One call of a function, in milliseconds since recording began."""

    name: str
    start: float
    stop: float


def profile(work: Work, product: Product) -> list[str]:
    """Lines of text. A click's parts each wait for the GPU, so their sum exceeds a click's own time."""
    copy = work.new_copy()
    with _recording(SCAN_STAGES, synchronise=False) as calls:
        began = time.perf_counter()
        product.segment(copy)
        lines = [f"One scan, in {1000 * (time.perf_counter() - began):.0f} ms. Start and end of each call, ms:"]
    lines += [f"{call.start:7.1f} {call.stop:7.1f}  {call.name}" for call in sorted(calls, key=lambda call: call.start)]

    scan = product.open(work.scan)
    base = scan.segment()
    lines.append("Each click: its ms, and the ms (and calls) of its parts:")
    for click in clicks.corrections(scan, base, *clicks.choose_clicks(base, clicks.CORRECTIONS)):
        with _recording(CLICK_STAGES, synchronise=work.device == "cuda") as calls:
            began = time.perf_counter()
            click()
            total = 1000 * (time.perf_counter() - began)
        parts = defaultdict(list)
        for call in calls:
            parts[call.name].append(call.stop - call.start)
        lines.append(f"{total:6.1f}: " + ", ".join(f"{name} {sum(ms):.1f} ({len(ms)})" for name, ms in parts.items()))
    return lines


@contextmanager
def _recording(targets: list[str], synchronise: bool) -> Iterator[list[Call]]:
    """Record the calls of these functions of `vista3d_trt.scripts`, from any thread."""
    calls: list[Call] = []

    def now() -> float:
        if synchronise:
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - began)

    def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = now()
            result = function(*args, **kwargs)
            calls.append(Call(function.__name__, start, now()))
            return result

        return wrapper

    with ExitStack() as stack:
        for target in targets:
            name = f"vista3d_trt.scripts.{target}"
            stack.enter_context(patch(name, recorded(resolve_name(name))))
        began = time.perf_counter()
        yield calls
