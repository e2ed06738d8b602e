"""Choosing the device, and meeting its failures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from ..common.errors import DeviceError, ResourceError

T = TypeVar("T")

HOST = torch.device("cpu")


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return HOST
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    asked = name.partition(":")[2]
    if int(asked or 0) >= count:
        raise DeviceError(f"There is no device {name}: PyTorch sees {count} CUDA GPUs. Choose another, or `cpu`.")
    return torch.device("cuda", int(asked) if asked else torch.cuda.current_device())


@contextmanager
def _default_stream(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.default_stream(device)):
        yield


def attempt(work: Callable[[torch.device], T], device: torch.device, free: Callable[[], None] = lambda: None) -> T:
    """Run `work` with its large tensors on `device`; if memory runs out, `free` some and keep them on the host."""
    for place in (device, HOST):
        try:
            # One thread prepares a scan and another uses it, so both take the device's default stream.
            with torch.no_grad(), _default_stream(device):
                return work(place)
        except torch.OutOfMemoryError:
            pass  # The traceback holds the failed attempt's tensors until this clause ends.
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            if "DefaultCPUAllocator" in cause:
                raise ResourceError(
                    "The host is out of memory. Free some, crop the scan, or choose a smaller patch_size."
                ) from error
            if not any(library in cause for library in ("CUDA", "cuDNN")):
                raise
            if "out of memory" not in cause:
                raise DeviceError(f"{cause}, on {device}. Start again; if it recurs, try `--trt false`.") from error
        free()
        torch.cuda.empty_cache()
    raise ResourceError(
        f"{device} is out of memory even with the scan kept on the host. "
        "Free the GPU, choose a smaller patch_size, or use `--device cpu`."
    )
