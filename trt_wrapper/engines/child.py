"""The process that builds an engine and tries it, so that a crash or a dead CUDA context stays out of the caller's.

It works in the folder named on its command line: job.pt and model.onnx in; plan, kernels and verdict.json out.
"""

import json
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from ..backends import BACKENDS
from ..modules.reference import relative_error


def _build_and_check(folder: Path) -> float:
    job = torch.load(folder / "job.pt", mmap=True, weights_only=True)
    backend, device = BACKENDS[job["backend"]], torch.device(job["device"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize()  # creates the context that TensorRT builds in
    plan = backend.build(folder / "model.onnx", job["ranges"], job["tf32"], folder / "timings")
    (folder / "plan").write_bytes(plan)
    runner = backend.load(plan, None, device)
    error = relative_error(runner([tensor.to(device) for tensor in job["inputs"]]), job["outputs"])
    (folder / "kernels").write_bytes(runner.kernels())
    return error


def _leave_with_parent(folder: Path) -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _finish(folder: Path, **verdict: Any) -> None:
    (folder / "verdict.json").write_text(json.dumps(verdict))
    sys.stdout.flush()
    os._exit(0)  # with a dead CUDA context, a library's teardown would crash and hide the verdict


def main() -> None:
    folder = Path(sys.argv[1])
    threading.Thread(target=_leave_with_parent, args=(folder,), daemon=True).start()
    try:
        _finish(folder, error=_build_and_check(folder))
    except Exception as error:
        lasting = not isinstance(error, OSError | ImportError | MemoryError)
        _finish(folder, failure=f"{type(error).__name__}: {error}", lasting=lasting)


if __name__ == "__main__":
    main()
