"""What PyTorch makes of a call: the result that an engine has to match."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..calls import metadata, results
from ..calls.arguments import Call
from ..errors import InputOverflowError, LastingError, StatefulError
from ..options import PRECISIONS, Options
from .contents import replicate
from .measure import seconds_per_call
from .watch import Watch

_thread = threading.local()


@dataclass(frozen=True)
class Reference:
    template: bytes
    outputs: list[torch.Tensor]  # on the CPU: the result's tensors, then other inputs that were written to
    writes: list[tuple[int, int]]  # (input, output) for each input that the module changes in place
    tolerance: float
    sources: list[int | None]  # for each output, the input whose metadata it carries
    seconds: float  # for one call, if it was timed


def is_probing() -> bool:
    """Whether this thread is running a copy of a module, in which nested wrappers must stand aside."""
    return getattr(_thread, "probing", False)


@contextmanager
def probing() -> Iterator[None]:
    _thread.probing = True
    try:
        with torch.inference_mode(False), torch.no_grad():  # tensors count their writes only outside inference mode
            yield
    finally:
        _thread.probing = False


def run_matching(module: nn.Module, inputs: list[torch.Tensor], run: Callable[[torch.dtype | None], Any]) -> Any:
    """`run(None)`; or, if PyTorch refuses inputs of another precision than the weights, `run(their dtype)`."""
    try:
        return run(None)
    except RuntimeError as error:
        given = {tensor.dtype for tensor in inputs if tensor.is_floating_point()}
        held = {tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()}
        if isinstance(error, torch.OutOfMemoryError) or len(given) != 1 or not held or given <= held:
            raise
    return run(given.pop())


def place(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    return replicate(module, lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None))


def compute(
    module: nn.Module, call: Call, options: Options, *, timed: bool = False, with_metadata: bool = False
) -> Reference:
    """Run a temporary copy of the module on the call's device. The module and the inputs are left untouched."""
    tracker = metadata.Tracker(call.given if with_metadata else call.tensors)
    with probing():
        with without_tf32(options.precision == "fp32" and call.device.type == "cuda"):
            copy, result, written = run_matching(
                module, call.tensors, lambda dtype: _run(place(module, call.device, dtype), call, tracker)
            )
        template, outputs = results.split(result)
        writes = [(index, results.slot(outputs, tensor)) for index, tensor in written]
        outputs, sources = tracker.strip(outputs)
        seconds = math.nan
        if timed:
            inputs = [tensor.detach().clone() for tensor in call.tensors]
            seconds = seconds_per_call(lambda: call.apply(copy, inputs), call.device)
    if not outputs or any(type(t) not in (torch.Tensor, nn.Parameter) or t.device != call.device for t in outputs):
        raise LastingError(f"The module does not return plain tensors on {call.device}. Wrap a part of it that does.")
    dtypes = {call.autocast, *(tensor.dtype for tensor in (*module.parameters(), *call.tensors, *outputs))}
    if any(t.isnan().any() or (torch.float16 in dtypes and t.isinf().any()) for t in outputs):
        raise overflow_error()
    coarse = [PRECISIONS[name].tolerance for name in ("fp16", "bf16") if PRECISIONS[name].dtype in dtypes]
    tolerance = options.tolerance or max([PRECISIONS[options.precision].tolerance, *coarse])
    return Reference(template, [tensor.detach().cpu() for tensor in outputs], writes, tolerance, sources, seconds)


def overflow_error() -> InputOverflowError:
    return InputOverflowError(
        "PyTorch's own result for this input is not finite in this precision, so it cannot check an engine. "
        "Call again with another input, or choose precision 'bf16' or 'tf32'."
    )


def _run(
    copy: nn.Module, call: Call, tracker: metadata.Tracker
) -> tuple[nn.Module, Any, list[tuple[int, torch.Tensor]]]:
    """The copy, its result, and the inputs that were written to."""
    for _ in range(2):  # a module may fill a cache on its first call
        watch, inputs = Watch(copy), tracker.mark([tensor.detach().clone() for tensor in call.tensors])
        versions = [tensor._version for tensor in inputs]
        result = call.apply(copy, inputs)
        if not watch.changed():
            return copy, result, [(i, tensor) for i, tensor in enumerate(inputs) if tensor._version != versions[i]]
    raise StatefulError(
        "The module changes its own buffers or attributes on every call. Wrap the submodules that hold no state."
    )


@contextmanager
def without_tf32(enabled: bool) -> Iterator[None]:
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
