"""The process that builds engines and tries them, so that a crash or a dead CUDA context stays out of the caller's.

Its argument names the backend, and each line on its standard input a job's folder. On Linux a fresh fork does each
job, so that PyTorch is imported once for all of them. Elsewhere the process does one job and ends.
"""

import dataclasses
import importlib
import json
import math
import os
import pickle
import shutil
import sys
import threading
from pathlib import Path
from typing import NoReturn

import filelock
import torch

from ..backends import BACKENDS
from ..errors import EngineError
from ..modules.measure import engine_error, seconds_per_call
from .diagnosis import layer_errors
from .task import EXIT, KERNELS, LOCK, OUTCOME, PLAN, TASK, TENSORS, Failure, Task, Verdict

FORKS = sys.platform == "linux"


def perform(task: Task) -> Verdict | Failure:
    """Build or refit the task's engine, run it, and compare its outputs with the expected ones."""
    backend = BACKENDS[sys.argv[1]]
    job = task.job
    folder = job.folder
    device = job.device
    torch.set_num_threads(task.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize()  # creates the context that TensorRT builds in
    plan = backend.refit(job, (folder / PLAN).read_bytes()) if task.refit else backend.build(job)
    if plan is None:
        return Failure("it cannot refit this engine", lasting=False)
    kernels = memoryview((folder / KERNELS).read_bytes())
    try:
        runner = backend.load(memoryview(plan), kernels, device)
    except EngineError:
        if task.refit:
            raise
        # TensorRT-RTX picks its kernels at load, and may have none for an engine that asks more of it.
        plan = backend.build(dataclasses.replace(job, refittable=False, specialised=False))
        runner = backend.load(memoryview(plan), None, device)
    (folder / PLAN).write_bytes(plan)
    inputs, expected = torch.load(folder / TENSORS, mmap=True, weights_only=True)
    inputs = [tensor.to(device) for tensor in inputs]
    if task.by_layer:
        errors = layer_errors(runner(inputs), expected)
        return Verdict(max(errors), math.nan, errors)
    error = engine_error(runner(inputs), expected)
    seconds = seconds_per_call(lambda: runner(inputs), device)
    (folder / KERNELS).write_bytes(runner.kernels())
    return Verdict(error, seconds)


def _leave_with_caller(folder: Path) -> None:
    """End when the caller's lock is released. To wait on standard input would hang Windows while it loads a library."""
    with filelock.FileLock(folder / LOCK):
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)


def _work(folder: Path) -> NoReturn:
    """Perform the task in this folder, and end the process."""
    try:
        threading.Thread(target=_leave_with_caller, args=(folder,), daemon=True).start()
        try:
            _finish(folder, perform(pickle.loads((folder / TASK).read_bytes())))
        except Exception as error:  # Its traceback keeps the engine alive until the process has ended.
            lasting = not isinstance(error, OSError | ImportError | MemoryError)
            _finish(folder, Failure(f"{type(error).__name__}: {error}", lasting))
    finally:
        os._exit(1)


def _finish(folder: Path, outcome: Verdict | Failure) -> NoReturn:
    """Write the outcome and end at once. With a dead CUDA context, a library's teardown would crash and hide it."""
    (folder / OUTCOME).write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    os._exit(0)


def main() -> None:
    for module in BACKENDS[sys.argv[1]].PRELOAD:
        importlib.import_module(module)
    for line in sys.stdin:
        name, environment = json.loads(line)
        os.environ.clear()
        os.environ.update(environment)
        worker = os.fork() if FORKS else 0
        if worker == 0:
            _work(Path(name))
        code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        partial = Path(name, "exit.partial")
        partial.write_text(str(code))
        partial.replace(Path(name, EXIT))


if __name__ == "__main__":
    main()
