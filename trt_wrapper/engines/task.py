"""What passes between a process and the child that builds for it: pickles in the job's folder."""

from dataclasses import dataclass

from ..backends.protocol import Job

TASK, OUTCOME, EXIT, LOCK = "task", "outcome", "exit", "caller.lock"


@dataclass(frozen=True)
class Task:
    """Make the files "plan" and "kernels", and try them on the inputs and expected outputs in "tensors"."""

    job: Job
    refit: bool  # then "plan" starts as an earlier engine, as "kernels" may in any case
    threads: int


@dataclass(frozen=True)
class Verdict:
    error: float
    seconds: float  # for one call


@dataclass(frozen=True)
class Failure:
    cause: str
    lasting: bool
    log: str = ""
