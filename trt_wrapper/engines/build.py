"""Building one engine: the reference and the export here, the build and its check in a child process."""

import base64
import gc
import io
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..backends import BACKENDS
from ..calls.arguments import Call
from ..errors import EngineError, LastingError, summarise
from ..export.trace import blame, export
from ..modules.reference import Reference
from ..options import Options, ShapeRange

CHILD = [sys.executable, "-P", "-m", "trt_wrapper.engines.child"]
_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|MemoryAllocation|bad_alloc|ALLOC_FAILED|failed to allocate", re.IGNORECASE
)
_COMPLAINT = re.compile(r"^.*\[E\].*$", re.MULTILINE)


class Built(NamedTuple):
    header: dict[str, Any]
    plan: bytes
    kernels: bytes
    timings: bytes


def build(
    module: nn.Module,
    call: Call,
    reference: Reference,
    ranges: Mapping[int, ShapeRange],
    options: Options,
    timings: memoryview | None,
) -> Built:
    """An engine that has matched the reference, with all that is needed to call it."""
    start = time.perf_counter()
    try:
        with tempfile.TemporaryDirectory(prefix="trt_wrapper-") as name:
            folder = Path(name)
            export(module, call, reference, ranges, options, folder / "model.onnx")
            job = {
                "backend": options.backend,
                "device": str(call.device),
                "tf32": options.precision == "tf32",
                "ranges": {f"input_{index}": tuple(shapes) for index, shapes in ranges.items()},
                "inputs": [tensor.detach().to("cpu", copy=True) for tensor in call.tensors],
                "outputs": reference.outputs,
            }
            torch.save(job, buffer := io.BytesIO())  # torch.save would report a full disk as a RuntimeError
            (folder / "job.pt").write_bytes(buffer.getbuffer())
            if timings:
                (folder / "timings").write_bytes(timings)
            error = _judge(_run_child(folder, options), module, options)
            if not error <= reference.tolerance:
                raise LastingError(mismatch(error, reference.tolerance))
            files = [folder / name for name in ("plan", "kernels", "timings")]
            blobs = [file.read_bytes() if file.exists() else b"" for file in files]
    except OSError as failure:
        raise EngineError(
            f"The build's temporary files cannot be written ({summarise(failure)}). Point TMPDIR at a folder with room."
        ) from failure
    header = {
        "template": base64.b64encode(reference.template).decode(),
        "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in reference.outputs],
        "writes": reference.writes,
        "checked_shapes": [list(tensor.shape) for tensor in call.tensors],
        "error": error,
        "build_seconds": time.perf_counter() - start,
    }
    return Built(header, *blobs)


def mismatch(error: float, tolerance: float) -> str:
    found = f"differs from PyTorch's by {error:.3g} (relative L2), above the tolerance of {tolerance:g}"
    if not math.isfinite(error):
        found = "differs from PyTorch's by a NaN, an infinity or its shape"
    return f"The engine's result {found}. Choose a higher precision, and make sure that the module is deterministic."


def _run_child(folder: Path, options: Options) -> dict[str, Any]:
    """The child's verdict, with its log."""
    paths = os.pathsep.join([*map(str, sys.path), str(Path(__file__).parents[2])])
    environment = os.environ | BACKENDS[options.backend].environment() | {"PYTHONPATH": paths}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        gc.collect()
        torch.cuda.empty_cache()  # the child needs the memory that the reference used
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen([*CHILD, folder], stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment) as child,
    ):
        try:
            code = child.wait(options.timeout)
        except subprocess.TimeoutExpired:
            raise LastingError(
                f"Building and checking the engine timed out after {options.timeout:g} s. Raise `timeout`."
            ) from None
        finally:
            child.kill()
    text = (folder / "log").read_text(errors="replace")
    if code == 0 and (folder / "verdict.json").exists():
        return {**json.loads((folder / "verdict.json").read_text()), "log": text}
    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    # SIGHUP, SIGINT, SIGKILL and SIGTERM come from outside, and status 1 is Python failing to start or to write.
    lasting = code not in (1, -1, -2, -9, -15)
    return {"failure": f"the process crashed ({cause}). {text.strip()[-300:]}", "lasting": lasting, "log": text}


def _judge(verdict: dict[str, Any], module: nn.Module, options: Options) -> float:
    if "error" in verdict:
        return float(verdict["error"])
    complaints = _COMPLAINT.findall(verdict["log"])
    evidence = "\n".join([*complaints, verdict["failure"]])
    if _OUT_OF_MEMORY.search(evidence):
        raise torch.OutOfMemoryError("Ran out of memory while building an engine. Free some GPU memory and retry.")
    detail = " ".join(" ".join([verdict["failure"][:500], *(line[:400] for line in complaints[:1])]).split())
    remedy = blame(evidence, module) or "Try another precision, or another version of the library."
    kind = LastingError if verdict["lasting"] else EngineError
    raise kind(
        f"{BACKENDS[options.backend].library()} failed to build or run the engine: {detail.rstrip('.')}. {remedy}"
    )
