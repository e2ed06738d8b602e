"""A module and a call as one function from tensors to tensors."""

from typing import Self

import torch
from torch import nn

from ..calls import results
from ..calls.arguments import Call
from ..modules import stores
from ..modules.contents import replicate
from ..modules.reference import Reference, overflow_error, probing
from ..options import PRECISIONS
from .precision import MixedPrecision, convert_weight


class Flat(nn.Module):
    """Runs a copy of a module in `dtype`, or as it is, with the original's dtypes outside."""

    def __init__(
        self, copy: nn.Module, call: Call, reference: Reference, dtype: torch.dtype | None = None, emulate: bool = False
    ) -> None:
        super().__init__()
        self.module = copy
        written = [index for index, _ in reference.writes]
        dtypes = [tensor.dtype for tensor in reference.outputs]

        def run(copy: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            mode = MixedPrecision(dtype, emulate)
            narrow = [mode.narrow(x.clone() if index in written else x) for index, x in enumerate(inputs)]
            with stores.intercepted(copy) as stored, mode:
                result = call.apply(copy, narrow)
            _, outputs = results.split(result)
            for index in written:
                results.slot(outputs, narrow[index])
            for tensor in stored.values():
                results.slot(outputs, tensor)
            return tuple(mode.best(tensor).to(kind) for tensor, kind in zip(outputs, dtypes, strict=True))

        self._run = run  # a closure, so that the exporter does not take the call's tensors for constants

    @classmethod
    def converted(
        cls, module: nn.Module, call: Call, reference: Reference, precision: str, device: str, emulate: bool = False
    ) -> Self:
        dtype = PRECISIONS[precision].dtype
        copy = replicate(module, lambda tensor: convert_weight(tensor, dtype).to(device))
        return cls(copy, call, reference, dtype, emulate)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._run(self.module, inputs)


def require_fp16_range(module: nn.Module, call: Call, reference: Reference) -> None:
    """Refuse an input that overflows FP16 in PyTorch too: an engine that fails on it is not at fault."""
    if all(t.dtype == torch.float16 for t in (*module.parameters(), *call.tensors) if t.is_floating_point()):
        return  # the reference was that very run
    with probing(), torch.autocast(call.device.type, enabled=False):
        try:
            flat = Flat.converted(module, call, reference, "fp16", str(call.device), call.device.type == "cpu")
            outputs = flat(*(x.detach().clone() for x in call.tensors))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # PyTorch may lack an FP16 kernel that the engine has; the export will tell
            return
    if any(
        want.isfinite().all() and not got.isfinite().all() for got, want in zip(outputs, reference.outputs, strict=True)
    ):
        raise overflow_error()
