"""What passes between a process and the child that builds for it: pickles in the job's folder."""

from dataclasses import dataclass, field

from ..backends.protocol import Job

TASK = "task"
OUTCOME = "outcome"
EXIT = "exit"  # the exit status of the fork that did the task
LOCK = "caller.lock"
PLAN = "plan"  # the serialised engine
KERNELS = "kernels"  # what the library compiled when it loaded the engine
TENSORS = "tensors"  # the inputs, and the outputs to expect


@dataclass(frozen=True)
class Task:
    """Make the files `PLAN` and `KERNELS`, and try them on `TENSORS`."""

    job: Job
    refit: bool  #: Whether `PLAN` starts as an earlier engine, as `KERNELS` may in any case.
    threads: int
    by_layer: bool = False  #: Whether the outputs are those of the layers, to be compared one by one.


@dataclass(frozen=True)
class Verdict:
    """How an engine compares with PyTorch."""

    error: float
    seconds: float  #: For one call.
    layer_errors: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Failure:
    """Why no engine was made or run."""

    cause: str
    lasting: bool  #: Whether the same task would fail again.
    log: str = ""
