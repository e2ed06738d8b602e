"""Run a cohort's jobs on a Ray cluster, with one actor for each GPU. The driver holds no voxels."""

import logging
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from ..anatomy.prompts import Prompt
from ..common.errors import ResourceError
from ..common.logs import log
from ..config.settings import Settings
from .actors import ActorPool
from .scans import Entry, Outcome

_CONNECT_SECONDS = 20.0


def segment_on_ray(
    address: str,
    entries: Sequence[Entry],
    prompt: Prompt,
    settings: Settings,
    finish: Callable[[Entry, Outcome], None],
) -> list[str]:
    """Segment the entries on the cluster at `address`, or on a new `local` one. Returns each worker's backend."""
    with _connected(address) as ray, tqdm(total=len(entries), unit="scan", leave=False, disable=None) as bar:

        def report(entry: Entry, outcome: Outcome) -> None:
            with tqdm.external_write_mode():
                for warning in outcome.warnings:
                    if warning not in prompt.warnings:
                        log.warning("%s: %s", entry.scan.path, warning)
                finish(entry, outcome)
            bar.update()

        if address == "local" and settings.model.device == "cuda" and "GPU" not in ray.cluster_resources():
            raise ResourceError("device is cuda, but Ray finds no GPU on this machine. Use auto or cpu.")
        return ActorPool(ray, settings, prompt, report).run(entries)


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected to a cluster. A local one listens on loopback only, and reports no usage."""
    options: dict[str, Any] = {}
    if address == "local":
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps Ray to a single machine.
        os.environ.setdefault("RAY_worker_niceness", "0")  # Ray's 15 would make way for every other program.
        os.environ.setdefault("RAY_TMPDIR", "/tmp")  # A job's TMPDIR may be too long for the paths of Ray's sockets.
        options = {"include_dashboard": False, "object_store_memory": 100 << 20, "_node_ip_address": "127.0.0.1"}
    try:
        import ray
    except ImportError as error:
        raise ResourceError("--ray needs Ray. Run: pip install 'vista3d-trt[ray]'") from error
    try:
        _check_listening(address)
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if address == "local":
            raise ResourceError(f"Cannot start Ray: {cause}. Check RAY_TMPDIR, or leave out --ray.") from error
        raise ResourceError(
            f"Cannot reach a Ray cluster at {address}: {cause}. "
            "Give the address that `ray start --head` printed, auto or local."
        ) from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _check_listening(address: str) -> None:
    """Raise `OSError` if nothing listens at an address with a port. Ray itself would keep trying for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if host and port.isdecimal():
        socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_SECONDS).close()
