"""Choosing the device, copying to it, and recovering from its failures."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from trt_wrapper.kernels.transfer import copy_to_device

from ..common.errors import DeviceError, ResourceError
from ..common.logs import log

T = TypeVar("T")

HOST = torch.device("cpu")


def choose_device(name: str, automatic: bool = False) -> torch.device:
    """The device for a setting such as `cuda:1`. `automatic` says that the user's own setting was `auto`.

    A GPU that PyTorch has no code for is refused, or under `auto` gives way to the CPU with a warning.
    """
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return HOST
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    number = name.partition(":")[2]
    if int(number or 0) >= count:
        raise DeviceError(f"There is no device {name}: PyTorch sees {count} CUDA GPUs. Choose another, or `cpu`.")
    index = int(number) if number else torch.cuda.current_device()
    problem = missing_gpu_code(index)
    if problem is None:
        return torch.device("cuda", index)
    if name != "auto" and not automatic:
        raise DeviceError(f"{problem} Install a build of PyTorch for that GPU, or use `--device cpu`.")
    log.warning(
        "%s Running on the CPU, which is far slower. To use the GPU, install a build of PyTorch for it.", problem
    )
    return HOST


def missing_gpu_code(index: int) -> str | None:
    """A sentence that says why this build of PyTorch cannot run on a GPU. None if it can."""
    capability = torch.cuda.get_device_capability(index)
    targets = torch.cuda.get_arch_list()
    if torch.version.hip or not targets or any(_runs_on(target, capability) for target in targets):
        return None
    major, minor = capability
    return (
        f"PyTorch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)} (sm_{major}{minor}), "
        f"only for {', '.join(targets)}."
    )


def _runs_on(target: str, capability: tuple[int, int]) -> bool:
    """Whether code for a target such as `sm_80` or `compute_90` runs on a GPU of this compute capability."""
    built_for = divmod(int(re.sub(r"\D", "", target)), 10)
    if target.endswith("a"):  # It uses the instructions of that one architecture.
        return built_for == capability
    if target.startswith("compute_"):  # The driver compiles PTX for any later GPU.
        return built_for <= capability
    return built_for[0] == capability[0] and built_for[1] <= capability[1]


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a large host tensor to `device`, beside the windows that may be running there and not after them."""
    if device.type != "cuda":
        return tensor
    # Only for a contiguous tensor is the copy complete on return. For any other, it leaves a kernel running.
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    contiguous = tensor.permute(order).contiguous()
    with torch.cuda.stream(_copy_stream(device)):
        copy = copy_to_device(contiguous, device)
    copy.record_stream(torch.cuda.current_stream(device))
    return copy.permute([order.index(axis) for axis in range(tensor.ndim)])


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    # PyTorch hands out streams from a small pool for each priority. No CUDA graph is captured on one of this priority.
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


@contextmanager
def _default_stream(device: torch.device) -> Iterator[None]:
    """Make `device` and its default stream current."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.default_stream(device)):
        yield


def attempt(work: Callable[[torch.device], T], device: torch.device, free: Callable[[], None] = lambda: None) -> T:
    """Call `work(device)`. If the GPU's memory runs out, call `free`, and then `work` with the host.

    Other failures of CUDA, and a lack of host memory, become messages.
    """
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
                raise DeviceError(
                    f"{cause}, on {device}. Start again. If it recurs, run `vista3d doctor`, and try the settings "
                    "trt=false and rewrites#kernels=false, or `--device cpu`."
                ) from error
        free()
        torch.cuda.empty_cache()
    raise ResourceError(
        f"{device} is out of memory even with the scan kept on the host. "
        "Free the GPU, choose a smaller patch_size, or use `--device cpu`."
    )
