"""Delete the scratch folders of a process that was killed, so that no copy of a scan outlasts it.

This file also runs as a script, in a process that waits for its owner to end. It imports only the standard library.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

_COMMAND = (sys.executable, "-I", "-S", __file__)


@cache
def swept_prefix(parent: str) -> str:
    """A prefix for names in `parent`. The folders that have it are deleted when this process ends, however it does."""
    prefix = f"vista3d-{secrets.token_hex(8)}-"
    lifeline, _ = os.pipe()  # The other end stays open for as long as this process lives.
    subprocess.run([*_COMMAND, "start", parent, prefix], stdin=lifeline, check=True)
    os.close(lifeline)
    return prefix


def _start(parent: str, prefix: str) -> None:
    """Start the sweeper as a grandchild, in a session of its own. Ray kills a worker's children, and Ctrl-C a group."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The sweeper inherits this. Slurm sends it to all of a job.
    command = [*_COMMAND, "sweep", parent, prefix]
    subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=parent, start_new_session=True)


def _sweep(parent: str, prefix: str) -> None:
    """Wait until the owner's end of the lifeline closes, and delete its folders."""
    sys.stdin.read()
    for folder in Path(parent).glob(f"{prefix}*"):
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    {"start": _start, "sweep": _sweep}[sys.argv[1]](*sys.argv[2:])
