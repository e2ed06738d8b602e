"""Making one engine: the reference and the export here; the build or refit, and its check, in a child process."""

import io
import logging
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from ..backends.protocol import Job
from ..errors import EngineError, LastingError, UnsupportedError, summarise
from ..export.flat import Flat, require_fp16_range
from ..export.trace import blame, to_onnx, tracing
from ..modules import reference
from ..modules.contents import any_weight_among, named_weights
from ..modules.fingerprint import fingerprint
from ..modules.measure import mismatch
from . import process
from .cache import Entry
from .engine import Header, Interface
from .key import Request
from .progress import Progress
from .task import Failure, Task, Verdict

log = logging.getLogger("trt_wrapper")
_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|MemoryAllocation|MemoryError|bad_alloc|ALLOC_FAILED|failed to allocate", re.IGNORECASE
)
_COMPLAINT = re.compile(r"^.*\[E\].*$", re.MULTILINE)


class Built(NamedTuple):
    header: Header
    plan: bytes
    kernels: bytes
    by_products: dict[str, bytes]  # cache entries that will speed up other builds, by name


def build(request: Request, progress: Progress) -> Built:
    """An engine that has matched the reference, with all that is needed to call it."""
    try:
        with (
            process.borrow(request.options.backend) as child,
            tempfile.TemporaryDirectory(prefix="trt_wrapper-") as folder,
        ):
            return _Build(request, child, Path(folder), progress).run()
    except OSError as failure:
        raise EngineError(
            f"The build's temporary files cannot be written ({summarise(failure)}). Point TMPDIR at a folder with room."
        ) from failure


class _Build:
    def __init__(self, request: Request, child: process.Child, folder: Path, progress: Progress) -> None:
        self._start = time.perf_counter()
        self._request, self._child, self._progress = request, child, progress
        module, call, options = request.module, request.call, request.options
        ranges = {f"input_{index}": tuple(shapes) for index, shapes in request.ranges.items()}
        self._job = Job(folder, call.device, ranges, options.precision == "tf32", options.refit)
        self._by_products: dict[str, bytes] = {}
        progress.stage = "running the module in PyTorch"
        self._expected = reference.compute(module, call, options, timed=True)
        if options.precision == "fp16":
            require_fp16_range(module, call, self._expected)

    def run(self) -> Built:
        request, folder = self._request, self._job.folder
        name, precision, library = type(request.module).__name__, request.options.precision, request.backend.library()
        log.info("Building a %s engine for %s with %s. Later runs will reuse it.", precision, name, library)
        layout = self._export()
        inputs = [tensor.detach().to("cpu", copy=True) for tensor in request.call.tensors]
        outputs = [tensor.to("cpu", copy=True) for tensor in self._expected.outputs]
        buffer = io.BytesIO()  # torch.save would report a full disk as a RuntimeError
        torch.save((inputs, outputs), buffer)
        (folder / "tensors").write_bytes(buffer.getbuffer())
        earlier = self._inherit(layout)
        refitted = self._refit(earlier) if earlier and request.options.refit else None
        verdict = refitted or self._build()
        header = Header(
            module=name,
            signature=request.signature,
            precision=precision,
            library=library,
            interface=Interface.of(request.call, self._expected),
            layout=layout,
            error=verdict.error,
            speedup=self._expected.seconds / verdict.seconds,
            refitted=refitted is not None,
            build_seconds=time.perf_counter() - self._start,
        )
        return Built(header, (folder / "plan").read_bytes(), (folder / "kernels").read_bytes(), self._by_products)

    def _export(self) -> str:
        """Write the job's model, from an earlier trace if there is one. Returns its layout."""
        self._progress.stage = "exporting to ONNX"
        from ..export import graph

        request, call, options = self._request, self._request.call, self._request.options
        flat = Flat.converted(request.module, call, self._expected, options.precision, "cpu")
        weights = named_weights(flat.module)
        # A weight that FP16 cannot hold stays in FP32, so values can change a dtype.
        name = f"{fingerprint(request.trace_key, [tensor.dtype for tensor in weights.values()])}.graph"
        with tracing(flat, call):
            if known := request.store.read(name):
                request.store.mark_used(name)
                outline = bytes(known.payload)
            else:
                model = to_onnx(flat, call, request.ranges, options)
                bound = any_weight_among(graph.constants(model, weights), flat, request.module)
                outline = graph.outline(model, weights)
                self._by_products |= {} if bound else {name: outline}
            return graph.fill(
                outline, weights, lambda g: request.backend.adapt(g, bool(request.ranges)), self._job.model
            )

    def _inherit(self, layout: str) -> Entry | None:
        """The latest engine that differs only in its weights. Its compiled kernels serve a refit and a build alike."""
        store = self._request.store
        latest = store.read(f"{self._request.family_key}.latest")
        earlier = store.read(f"{latest.header['key']}.engine") if latest else None
        if earlier and earlier.header["layout"] != layout:
            earlier = None
        kernels = store.read(f"{latest.header['key']}.kernels") if latest and earlier else None
        (self._job.folder / "kernels").write_bytes(kernels.payload if kernels else b"")
        return earlier

    def _refit(self, earlier: Entry) -> Verdict | None:
        """After any mishap, a build is still to be tried."""
        self._progress.stage = "refitting an earlier engine"
        (self._job.folder / "plan").write_bytes(earlier.payload)
        header = Header.from_json(earlier.header)
        tolerance = self._expected.tolerance
        try:
            # After a small update the old weights would pass the tolerance too, so the bar is the earlier engine's.
            return self._check(refit=True, tolerance=min(tolerance, max(4 * header.error, tolerance / 50)))
        except EngineError as error:
            log.info("An earlier engine cannot be refitted, so a new one is built: %s", error)
            return None

    def _build(self) -> Verdict:
        self._progress.stage = "building and checking"
        name, file = f"{fingerprint(self._request.platform)}.timings", self._job.tuning
        if tuning := self._request.store.read(name):
            file.write_bytes(tuning.payload)
        verdict = self._check(refit=False, tolerance=self._expected.tolerance)
        self._by_products |= {name: file.read_bytes()} if file.exists() else {}
        return verdict

    def _check(self, refit: bool, tolerance: float) -> Verdict:
        options = self._request.options
        outcome = self._child.run(Task(self._job, refit, torch.get_num_threads()), options.timeout)
        if isinstance(outcome, Failure):
            raise self._explain(outcome)
        if not outcome.error <= tolerance:
            raise LastingError(mismatch(outcome.error, tolerance))
        return outcome

    def _explain(self, failure: Failure) -> Exception:
        complaints = _COMPLAINT.findall(failure.log)
        evidence = "\n".join([*complaints, failure.cause])
        if _OUT_OF_MEMORY.search(evidence):
            return torch.OutOfMemoryError("Ran out of memory while building an engine. Free some GPU memory and retry.")
        detail = " ".join(" ".join([failure.cause[:500], *(line[:800] for line in complaints[:1])]).split())
        message = f"{self._request.backend.library()} failed to build or run the engine: {detail.rstrip('.')}."
        if failure.lasting and (blamed := blame(evidence, self._request.module)):
            return UnsupportedError(f"{message} {blamed[0]}", blamed[1])
        kind = LastingError if failure.lasting else EngineError
        return kind(f"{message} Try another precision, or another version of the library.")
