"""A module and a call as one function from tensors to tensors."""

import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from ..calls import results
from ..calls.arguments import Call
from ..modules import stores
from ..modules.contents import Contents, named_weights, replicate
from ..modules.reference import Reference, overflow_error, probing
from ..options import PRECISIONS
from .precision import MixedPrecision, is_extreme

_LAYER_WEIGHT = re.compile(r"weight|bias|running_")
_SMALL_EMBEDDING = 2**16  # elements; one that is no larger may be a table of exact values


@dataclass(frozen=True)
class Conversion:
    """How a copy of a module runs in an engine's precision."""

    dtype: torch.dtype | None = None  #: None leaves the module as it is.
    fp32_layers: Collection[str] = ()  #: The paths of submodules that stay in FP32; "" for all of the module.
    extreme_weights: Collection[str] = ()  #: The names of weights that FP16 cannot hold, which stay in FP32.
    emulate: bool = False  #: See `MixedPrecision`.


class Flat(nn.Module):
    """Runs a copy of a module on a call's tensors, and returns the outputs of its `Reference`, in their dtypes."""

    def __init__(self, copy: nn.Module, call: Call, reference: Reference, conversion: Conversion | None = None) -> None:
        super().__init__()
        self.module = copy
        self.conversion = conversion = conversion or Conversion()
        written = [index for index, _ in reference.writes]
        dtypes = [tensor.dtype for tensor in reference.outputs]

        def run(copy: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            mode = MixedPrecision(conversion.dtype, _tables(copy, conversion), conversion.emulate)
            narrow = [mode.narrow(x.clone() if index in written else x) for index, x in enumerate(inputs)]
            if "" in conversion.fp32_layers:
                narrow = mode.enter_fp32(narrow)
            with stores.intercepted(copy) as stored, _kept_in_fp32(copy, conversion.fp32_layers, mode), mode:
                result = call.apply(copy, narrow)
            # What is one tensor in PyTorch may be two in a trace, as after a dropout. So they are matched by position.
            _, distinct, slots = results.split(result)
            tensors = [*(distinct[slot] for slot in slots), *(narrow[index] for index in written), *stored.values()]
            outputs = dict(zip(reference.slots, tensors, strict=True))
            return tuple(mode.best(outputs[slot]).to(dtype) for slot, dtype in enumerate(dtypes))

        self._run = run  # a closure, so that the exporter does not take the call's tensors for constants

    @classmethod
    def converted(
        cls,
        module: nn.Module,
        call: Call,
        reference: Reference,
        precision: str,
        device: str,
        *,
        fp32_layers: Collection[str] = (),
        emulate: bool = False,
    ) -> Self:
        """Make it from a copy whose layers' weights are in this precision. Its other tensors, the tables, stay FP32."""
        dtype = PRECISIONS[precision].dtype
        extreme = {name: t for name, t in named_weights(module).items() if dtype == torch.float16 and _is_extreme(t)}
        spared = [tensor for path in fp32_layers for tensor in named_weights(module.get_submodule(path)).values()]
        spared_ids = set(map(id, [*extreme.values(), *spared]))
        layer_ids = set(map(id, _layer_weights(module)))

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor.to(device)
            is_narrowed = (id(tensor) in layer_ids or tensor.dtype == dtype) and id(tensor) not in spared_ids
            return tensor.to(device, dtype if is_narrowed else torch.float32)

        conversion = Conversion(dtype, tuple(fp32_layers), tuple(extreme), emulate)
        return cls(replicate(module, convert), call, reference, conversion)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._run(self.module, inputs)


def _is_extreme(tensor: torch.Tensor) -> bool:
    is_wide = tensor.dtype in (torch.float32, torch.float64, torch.bfloat16)
    return is_wide and tensor.numel() > 0 and is_extreme(float(tensor.detach().abs().max()))


def _layer_weights(module: nn.Module) -> Iterator[torch.Tensor]:
    """The tensors that layers compute with, by PyTorch's names for them."""
    for part in Contents([module], owned=True).modules:
        for name, tensor in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
            is_table = isinstance(part, nn.Embedding) and tensor.numel() <= _SMALL_EMBEDDING
            if _LAYER_WEIGHT.search(name) and not is_table:
                yield tensor


def _tables(copy: nn.Module, conversion: Conversion) -> list[torch.Tensor]:
    """The copy's FP32 tensors that it is to see in 16 bits. The exporter swaps them, so they are found in each run."""
    if conversion.dtype in (None, torch.float32):
        return []
    extreme = {id(tensor) for name, tensor in named_weights(copy).items() if name in conversion.extreme_weights}
    tensors = Contents([copy], owned=True).tensors
    return [tensor for tensor in tensors if tensor.dtype == torch.float32 and id(tensor) not in extreme]


@contextmanager
def _kept_in_fp32(copy: nn.Module, paths: Collection[str], mode: MixedPrecision) -> Iterator[None]:
    def before(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return mode.enter_fp32((args, kwargs))

    def after(_: nn.Module, args: Any, result: Any) -> Any:
        return mode.leave_fp32(result)

    with ExitStack() as hooks:
        for layer in {copy.get_submodule(path) for path in paths if path}:
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(after))
        yield


def require_fp16_range(module: nn.Module, call: Call, reference: Reference) -> None:
    """Refuse an input that overflows FP16 in PyTorch too: an engine that fails on it is not at fault."""
    if all(t.dtype == torch.float16 for t in (*module.parameters(), *call.tensors) if t.is_floating_point()):
        return  # the reference was that very run
    with probing(), torch.autocast(call.device.type, enabled=False):
        try:
            flat = Flat.converted(module, call, reference, "fp16", str(call.device), emulate=call.device.type == "cpu")
            outputs = flat(*(x.detach().clone() for x in call.tensors))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # PyTorch may lack an FP16 kernel that the engine has; the export will tell
            return
    for got, want in zip(outputs, reference.outputs, strict=True):
        if want.isfinite().all() and not got.isfinite().all():
            raise overflow_error()
