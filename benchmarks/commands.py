"""Times whole commands, from the start of their process to its end."""

import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from vista3d_trt.scripts.common.paths import CONFIGS

from .contenders import ENGINE, Work
from .timer import seconds

VISTA3D = [sys.executable, "-c", "from vista3d_trt.scripts.cli import main; main()"]  # All that its script holds.
RUNS = 3
SERVER_START_SECONDS = 120


def first_command(work: Work, name: str) -> dict[str, float]:
    """`vista3d segment` with no kernels, plan or engines cached. It fills the caches of the pipeline's later runs."""
    return {"first_command_s": _segment(work, name)}


def later_commands(work: Work, name: str) -> dict[str, float]:
    """`vista3d segment` with its caches warm."""
    return {"command_s": statistics.median(_segment(work, name) for _ in range(RUNS))}


def bare_start(work: Work) -> dict[str, float]:
    """A process that only imports PyTorch and wakes the device, which shows how quick this host is."""
    command: list[object] = [sys.executable, "-c", f"import torch; torch.zeros(1, device={work.device!r})"]
    return {"bare_start_s": statistics.median(_time(command) for _ in range(RUNS))}


def stock_command(work: Work) -> dict[str, float]:
    """A script that runs the stock pipeline."""
    arguments = [work.checkpoint, work.new_copy(), work.new_output()]
    return {"command_s": _time([sys.executable, "-m", "benchmarks.stock", *arguments])}


def commands_through_a_server(work: Work) -> dict[str, float]:
    """`vista3d segment --server`, with a server on this machine that has already segmented one scan."""
    with _server(work) as url:
        command = [*VISTA3D, "segment", "--server", url]
        times = [_time([*command, work.new_copy(), "--output", work.new_output()]) for _ in range(RUNS + 1)]
    return {"server_command_s": statistics.median(times[1:])}


def _segment(work: Work, name: str) -> float:
    config = ["--config", CONFIGS / "infer.yaml"] if name == ENGINE else []
    with work.cache_of(name):
        return _time([*VISTA3D, "segment", work.new_copy(), *config, *_flags(work)])


def _flags(work: Work) -> list[str]:
    return [f"--set={key}={value}" for key, value in work.settings(work.new_output()).items()]


def _time(command: list[object]) -> float:
    return seconds(lambda: subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr))


@contextmanager
def _server(work: Work) -> Iterator[str]:
    """Run `vista3d serve` on a free port, and yield its URL once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*VISTA3D, "serve", f"--port={port}", f"--data-dir={work.folder / 'server'}", *_flags(work)]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            deadline = time.monotonic() + SERVER_START_SECONDS
            while not _is_ready(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("The server did not start.")
                time.sleep(0.1)
            yield url
        finally:
            process.terminate()


def _is_ready(url: str) -> bool:
    try:
        return httpx.get(f"{url}/v1/health/ready", trust_env=False).is_success
    except httpx.TransportError:
        return False
