"""What PyTorch makes of a call: the result that an engine has to match."""

import itertools
import math
import pickletools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from ..calls import metadata, results
from ..calls.arguments import Call
from ..errors import InputOverflowError, LastingError
from ..options import PRECISIONS, Options
from . import stores
from .checksum import all_finite
from .contents import named_weights, replicate
from .measure import seconds_per_call
from .recorder import Recorder
from .stores import Place

T = TypeVar("T")
_thread = threading.local()


@dataclass(frozen=True)
class Reference:
    """One run of a module in PyTorch."""

    template: bytes  #: The result without its tensors.
    outputs: list[torch.Tensor]  #: The result's tensors, the written inputs and the stored tensors.
    slots: list[int]  #: Which output each of those is, in order. `return y, y` has one output and two slots.
    writes: list[tuple[int, int]]  #: (input, output) for each input that the module changes in place.
    stores: list[tuple[Place, int]]  #: (place, output) for each tensor that the module keeps.
    reads: list[Place]  #: The places whose tensors the result depends on.
    sources: list[int | None]  #: For each output, the input whose metadata it carries.
    structure: str  #: A digest of what was computed, the values of inputs and weights apart.
    tolerance: float
    seconds: float  #: For one call, if it was timed.


def wrappers_stand_aside() -> bool:
    """Whether this thread is running a module to check or export it, so that nested wrappers must use PyTorch."""
    return getattr(_thread, "standing_aside", False)


@contextmanager
def standing_aside() -> Iterator[None]:
    previous = wrappers_stand_aside()
    _thread.standing_aside = True
    try:
        yield
    finally:
        _thread.standing_aside = previous


@contextmanager
def probing() -> Iterator[None]:
    """Set PyTorch up for a check or an export. This leaves inference mode, where tensors do not count their writes."""
    with standing_aside(), torch.inference_mode(False), torch.no_grad():
        yield


def run_matching(module: nn.Module, inputs: list[torch.Tensor], run: Callable[[torch.dtype | None], T]) -> T:
    """Return `run(None)`; or, if PyTorch refuses inputs of another precision than the weights, `run(their dtype)`."""
    try:
        return run(None)
    except RuntimeError as error:
        given = {tensor.dtype for tensor in inputs if tensor.is_floating_point()}
        held = {tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()}
        if isinstance(error, torch.OutOfMemoryError) or len(given) != 1 or not held or given <= held:
            raise
    return run(given.pop())


def copy_to(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    """Copy the module to a device, and convert it if a dtype is given."""
    return replicate(module, lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None))


def runnable(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    """The module itself, or a copy if it must be converted, or is on the CPU while the inputs are on a GPU."""
    left_behind = False
    if device.type == "cuda":
        on_cpu = (tensor.is_cpu for tensor in itertools.chain(module.parameters(), module.buffers()))
        left_behind = next(on_cpu, False) and all(on_cpu)
    return copy_to(module, device, dtype) if dtype is not None or left_behind else module


def compute(
    module: nn.Module,
    call: Call,
    options: Options,
    *,
    timed: bool = False,
    with_metadata: bool = False,
    as_called: bool = False,
) -> Reference:
    """Run a module that is known to have no side effects, on copies of the call's tensors.

    By default its operators are recorded, which sends PyTorch down the paths that a trace takes. With `as_called` or
    `with_metadata` they are not, so `structure` and `reads` stay empty. `as_called` also keeps the caller's inference
    mode and gradient mode.
    """
    modes = (torch.is_inference_mode_enabled(), torch.is_grad_enabled()) if as_called else None

    def run(dtype: torch.dtype | None) -> Reference:
        return _run(runnable(module, call.device, dtype), call, options, timed, with_metadata, modes)

    with probing(), without_tf32(options.precision == "fp32" and call.device.type == "cuda"):
        return run_matching(module, call.tensors, run)


@contextmanager
def _in_modes(inference: bool, gradients: bool) -> Iterator[None]:
    with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
        yield


def _run(
    module: nn.Module, call: Call, options: Options, timed: bool, with_metadata: bool, modes: tuple[bool, bool] | None
) -> Reference:
    is_recorded = not with_metadata and modes is None
    tracker = metadata.Tracker(call.given if with_metadata else call.tensors)
    inputs = tracker.mark([tensor.detach().clone() for tensor in call.tensors])
    versions = [tensor._version for tensor in inputs]
    recorder = Recorder(inputs, named_weights(module))
    with stores.intercepted(module) as stored, recorder if is_recorded else _in_modes(*modes or (False, False)):
        result = call.apply(module, inputs)
    template, outputs, slots = results.split(result)
    writes = [(index, results.slot(outputs, x)) for index, x in enumerate(inputs) if x._version != versions[index]]
    kept = [(where, results.slot(outputs, tensor)) for where, tensor in stored.items()]
    slots += [output for _, output in (*writes, *kept)]
    interface = pickletools.optimize(template), writes, kept
    structure = recorder.digest(outputs, interface) if is_recorded else ""
    held = set(map(id, recorder.held))
    reads = [where for where, tensor in stores.kept_tensors(module).items() if id(tensor) in held]
    outputs, sources = tracker.strip(outputs)
    if not outputs or any(type(t) not in (torch.Tensor, nn.Parameter) or t.device != call.device for t in outputs):
        raise LastingError(f"The module does not return plain tensors on {call.device}. Wrap a part of it that does.")

    dtypes = {call.autocast, *(tensor.dtype for tensor in (*module.parameters(), *call.tensors, *outputs))}
    # Outside FP16, an infinity is the module's own choice, as in a mask.
    if not all_finite(outputs) and (torch.float16 in dtypes or any(tensor.isnan().any() for tensor in outputs)):
        raise overflow_error()
    coarse = [PRECISIONS[name].tolerance for name in ("fp16", "bf16") if PRECISIONS[name].dtype in dtypes]
    tolerance = options.tolerance or max([PRECISIONS[options.precision].tolerance, *coarse])
    seconds = _time(module, call) if timed else math.nan
    outputs = [tensor.detach() for tensor in outputs]
    return Reference(template, outputs, slots, writes, kept, reads, sources, structure, tolerance, seconds)


def _time(module: nn.Module, call: Call) -> float:
    inputs = [tensor.detach().clone() for tensor in call.tensors]
    with stores.intercepted(module):
        return seconds_per_call(lambda: call.apply(module, inputs), call.device)


def overflow_error() -> InputOverflowError:
    return InputOverflowError(
        "PyTorch's own result for this input is not finite in this precision, so it cannot check an engine. "
        "Call again with another input, or choose precision 'bf16' or 'tf32'."
    )


@contextmanager
def without_tf32(enabled: bool) -> Iterator[None]:
    """If `enabled`, make cuDNN and cuBLAS compute FP32 in full for a while."""
    backends: Any = torch.backends
    switches = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul] if enabled else []
    switches = [switch for switch in switches if switch.fp32_precision == "tf32"]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch in switches:
            switch.fp32_precision = "tf32"
