"""Making one engine: the reference and the export here; the build or refit, and its check, in a child process."""

import dataclasses
import io
import logging
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..backends.protocol import Job
from ..errors import EngineError, LastingError, MismatchError, UnsupportedError, summarise
from ..export.flat import Flat, require_fp16_range
from ..export.taps import Tapped
from ..export.trace import blame, to_onnx, tracing
from ..modules import reference
from ..modules.contents import any_weight_among, named_weights
from ..modules.fingerprint import fingerprint
from ..modules.measure import mismatch
from ..options import PRECISIONS
from . import diagnosis, process
from .cache import Entry
from .engine import Header, Interface
from .key import Request
from .progress import Progress
from .task import KERNELS, PLAN, TENSORS, Failure, Task, Verdict

log = logging.getLogger("trt_wrapper")
_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|MemoryAllocation|MemoryError|bad_alloc|ALLOC_FAILED|failed to allocate", re.IGNORECASE
)
_COMPLAINT = re.compile(r"^.*\[E\].*$", re.MULTILINE)


class Built(NamedTuple):
    """An engine that has matched the reference, with all that is needed to call it."""

    header: Header
    plan: bytes
    kernels: bytes
    by_products: dict[str, bytes]  # cache entries that will speed up other builds, by name


def build(request: Request, progress: Progress, onnx_folder: Path | None = None) -> Built:
    """Build or refit an engine and check it. Its ONNX files are put into `onnx_folder`, if that is given."""
    try:
        with (
            process.borrow(request.options.backend) as child,
            tempfile.TemporaryDirectory(prefix="trt_wrapper-") as folder,
        ):
            built = _Build(request, child, Path(folder), progress).run()
            for path in Path(folder).glob("model.onnx*") if onnx_folder else ():
                shutil.copy(path, str(onnx_folder))
            return built
    except OSError as failure:
        raise EngineError(
            f"The build's temporary files cannot be written ({summarise(failure)}). Point TMPDIR at a folder with room."
        ) from failure


class _Build:
    def __init__(self, request: Request, child: process.Child, folder: Path, progress: Progress) -> None:
        self._start = time.perf_counter()
        self._request = request
        self._child = child
        self._progress = progress
        options = request.options
        self._job = Job(
            folder,
            request.call.device,
            ranges={f"input_{index}": tuple(shapes) for index, shapes in request.ranges.items()},
            tf32=options.precision == "tf32",
            refittable=request.refit,
            workspace=options.workspace,
            optimization_level=options.optimization_level,
        )
        self._by_products: dict[str, bytes] = {}
        self._latest = self._latest_relative()
        # What an engine for other weights needed, this one will most likely need too.
        self._fp32_layers: list[str] = self._latest.header["fp32_layers"] if self._latest else []
        self._report: str | None = self._latest.header["report"] if self._latest else None
        progress.stage = "running the module in PyTorch"
        self._expected = reference.compute(request.module, request.call, options, timed=True)
        if options.precision == "fp16":
            require_fp16_range(request.module, request.call, self._expected)

    def run(self) -> Built:
        request = self._request
        name = type(request.module).__name__
        precision = request.options.precision
        library = request.backend.library()
        log.info("Building a %s engine for %s with %s. Later runs will reuse it.", precision, name, library)
        layout = self._export()
        earlier = self._inherit(layout)
        refitted = self._refit(earlier) if earlier and request.refit else None
        verdict = refitted or self._build()
        if not verdict.error <= self._expected.tolerance:
            layout, verdict = self._repair(verdict.error)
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
            fp32_layers=self._fp32_layers,
            report=self._report,
        )
        folder = self._job.folder
        return Built(header, (folder / PLAN).read_bytes(), (folder / KERNELS).read_bytes(), self._by_products)

    def _flat(self) -> Flat:
        request = self._request
        precision = request.options.precision
        return Flat.converted(
            request.module, request.call, self._expected, precision, "cpu", fp32_layers=self._fp32_layers
        )

    def _export(self) -> str:
        """Write the job's model, from an earlier trace if there is one, and its check. Returns the model's layout."""
        self._progress.stage = "exporting to ONNX"
        from ..export import graph

        request = self._request
        flat = self._flat()
        weights = named_weights(flat.module)
        name = f"{fingerprint(request.trace_key, flat.conversion.extreme_weights, self._fp32_layers)}.graph"
        self._write_check(self._expected.outputs)
        with tracing(flat, request.call):
            if known := request.store.read(name):
                request.store.mark_used(name)
                outline = bytes(known.payload)
            else:
                model = to_onnx(flat, request.call, request.ranges, request.options)
                holds_weights = any_weight_among(graph.constants(model, weights), flat, request.module)
                outline = graph.outline(model, weights)
                if not holds_weights:
                    self._by_products[name] = outline
            return graph.fill(outline, weights, self._adapt_and_guard, self._job.model)

    def _adapt(self, model: Any) -> None:
        self._request.backend.adapt(model.graph, bool(self._request.ranges))

    def _adapt_and_guard(self, model: Any) -> None:
        from ..export import overflow

        self._adapt(model)
        if self._request.options.exposes_overflows:
            overflow.guard(model)

    def _write_check(self, outputs: Sequence[torch.Tensor]) -> None:
        """Give the child the call's inputs, and the outputs to expect."""
        tensors = [[t.detach().to("cpu", copy=True) for t in group] for group in (self._request.call.tensors, outputs)]
        buffer = io.BytesIO()  # torch.save would report a full disk as a RuntimeError
        torch.save(tensors, buffer)
        (self._job.folder / TENSORS).write_bytes(buffer.getbuffer())

    def _latest_relative(self) -> Entry | None:
        """The latest engine that differs from this one only in its weights."""
        store = self._request.store
        latest = store.read(f"{self._request.family_key}.latest")
        self._latest_key = latest.header["key"] if latest else None
        return store.read(f"{self._latest_key}.engine") if latest else None

    def _inherit(self, layout: str) -> Entry | None:
        """The latest relative, if it has this layout. Its compiled kernels serve a refit and a build alike."""
        earlier = self._latest if self._latest and self._latest.header["layout"] == layout else None
        kernels = self._request.store.read(f"{self._latest_key}.kernels") if earlier else None
        (self._job.folder / KERNELS).write_bytes(kernels.payload if kernels else b"")
        return earlier

    def _refit(self, earlier: Entry) -> Verdict | None:
        """Put the new weights into an earlier engine. After any mishap, a build is still to be tried."""
        self._progress.stage = "refitting an earlier engine"
        (self._job.folder / PLAN).write_bytes(earlier.payload)
        # After a small update the old weights would pass the tolerance too, so the bar is the earlier engine's.
        tolerance = self._expected.tolerance
        tolerance = min(tolerance, max(4 * earlier.header["error"], tolerance / 50))
        try:
            verdict = self._run_child(self._job, refit=True)
            if not verdict.error <= tolerance:
                raise EngineError(mismatch(verdict.error, tolerance))
        except EngineError as error:
            log.info("An earlier engine cannot be refitted, so a new one is built: %s", error)
            return None
        return verdict

    def _build(self) -> Verdict:
        self._progress.stage = "building and checking"
        name = f"{fingerprint(self._request.platform)}.timings"
        if tuning := self._request.store.read(name):
            self._job.tuning.write_bytes(tuning.payload)
        verdict = self._run_child(self._job)
        if self._job.tuning.exists():
            self._by_products[name] = self._job.tuning.read_bytes()
        return verdict

    def _repair(self, error: float) -> tuple[str, Verdict]:
        """Find the layer at fault, and build once more with it in FP32. Returns the new layout and verdict."""
        tolerance = self._expected.tolerance
        complaint = mismatch(error, tolerance)
        if not diagnosis.is_available():
            raise MismatchError(f"{complaint} Choose a higher precision. {diagnosis.INSTALL}")
        try:
            found = self._diagnose()
        except EngineError as failure:
            raise MismatchError(f"{complaint} Choose a higher precision. No layer can be blamed: {failure}") from None
        summary, _, table = found.report.partition("\n")
        log.info("%s %s", complaint, found.report)
        if PRECISIONS[self._request.options.precision].dtype != torch.float32:
            feeders = [found.feeder] if found.feeder else []
            self._fp32_layers = sorted({*self._fp32_layers, *found.suspects, *feeders})
            kept = "all of the module" if "" in self._fp32_layers else f"{len(self._fp32_layers)} layers"
            self._report = f"The first engine was {error:.3g} off. {summary} It now keeps {kept} in FP32.\n{table}"
            layout = self._export()
            verdict = self._build()
            if verdict.error <= tolerance:
                return layout, verdict
        raise MismatchError(f"{complaint} {found.report}", found.suspects)

    def _diagnose(self) -> diagnosis.Diagnosis:
        """Build an engine that returns every submodule's result, and have the child compare them with PyTorch's."""
        self._progress.stage = "looking for the layer that makes the engine wrong"
        from ..export import graph

        request = self._request
        call = request.call

        def run_in_pytorch(dtype: torch.dtype | None) -> tuple[list[str], Sequence[torch.Tensor]]:
            tapped = Tapped(Flat(reference.copy_to(request.module, call.device, dtype), call, self._expected))
            samples = tapped(*call.cloned().tensors)
            return tapped.paths(), samples

        with reference.probing():
            paths, expected = reference.run_matching(request.module, call.tensors, run_in_pytorch)
        self._write_check(expected)
        flat = self._flat()
        tapped = Tapped(flat)
        weights = named_weights(flat.module)
        with tracing(flat, call):
            outline = graph.outline(to_onnx(tapped, call, {}, request.options), weights)
            graph.fill(outline, weights, self._adapt, self._job.model)
        if tapped.paths() != paths:
            raise EngineError("The module runs other layers when it is exported.")
        job = dataclasses.replace(self._job, ranges={}, refittable=False)
        errors = self._run_child(job, by_layer=True).layer_errors
        return diagnosis.diagnose(request.module, paths, errors, self._expected.tolerance)

    def _run_child(self, job: Job, refit: bool = False, by_layer: bool = False) -> Verdict:
        outcome = self._child.run(Task(job, refit, torch.get_num_threads(), by_layer), self._request.options.timeout)
        if isinstance(outcome, Failure):
            raise self._explain(outcome)
        return outcome

    def _explain(self, failure: Failure) -> Exception:
        """The error for a child's failure, from its exception and the library's own messages."""
        complaints = _COMPLAINT.findall(failure.log)
        evidence = "\n".join([*complaints, failure.cause])
        if _OUT_OF_MEMORY.search(evidence):
            return torch.OutOfMemoryError("Ran out of memory while building an engine. Free some GPU memory and retry.")
        first_complaint = complaints[0][:800] if complaints else ""
        detail = " ".join(f"{failure.cause[:500]} {first_complaint}".split())
        message = f"{self._request.backend.library()} failed to build or run the engine: {detail.rstrip('.')}."
        blamed = blame(evidence, self._request.module) if failure.lasting else None
        if blamed:
            sentence, path = blamed
            return UnsupportedError(f"{message} {sentence}", path)
        kind = LastingError if failure.lasting else EngineError
        return kind(f"{message} Try another precision, or another version of the library.")
