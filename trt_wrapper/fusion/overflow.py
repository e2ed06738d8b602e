"""Exposing an FP16 overflow that an operator outside our kernels would turn into a finite, wrong result.

Our kernels keep every overflow: what they compute from an infinity or a NaN is not finite either. Where a value goes on
to an operator that may not, such as a sigmoid, it is summed into a further output, the overflow flag.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from ..export.operations import Operation
from ..modules.measure import FLAG_SIZE

_KEEPING = {
    *("getitem", "alias", "cat", "chunk", "clone", "concat", "contiguous", "detach", "dropout", "expand", "flatten"),
    *("flip", "movedim", "pad", "permute", "repeat", "reshape", "select", "slice", "split", "squeeze", "stack"),
    *("transpose", "unbind", "unsqueeze", "view", "upsample_nearest3d", "upsample_trilinear3d"),
    *("add", "sub", "mul", "neg", "mean", "sum", "avg_pool3d", "adaptive_avg_pool3d", "linear", "matmul", "einsum"),
    *("conv3d", "conv_transpose3d", "batch_norm", "group_norm", "instance_norm", "layer_norm"),
    *("gelu", "hardswish", "leaky_relu", "mish", "prelu", "silu"),
}
_CASTS = {"to", "_to_copy", "type_as"}


def keeps_overflow(operation: Operation) -> bool:
    """Whether each element that PyTorch computes from an infinity or a NaN is known not to be finite either."""
    if not operation.operator.startswith(("aten.", "getitem")):
        return False
    if operation.short_name in _CASTS:
        return operation.result is not None and operation.result.dtype.is_floating_point
    return operation.short_name.removesuffix("_") in _KEEPING


def hidden_by(operations: Sequence[Operation], suspects: Iterable[str], aliased: Collection[str]) -> list[str]:
    """The suspects whose overflow these operations could hide. A write to an `aliased` value cannot be followed."""
    sources = {name: {name} for name in suspects}
    hidden: set[str] = set()
    for operation in operations:
        reads = operation.reads()
        sources[operation.name] = set().union(*(sources.get(name, ()) for name in reads))
        if not keeps_overflow(operation) or any(name in aliased for name in reads):
            hidden |= sources[operation.name]
    return sorted(hidden)


def total(value: Any) -> torch.Tensor:
    """The sum of a tensor or of a volume's samples. In FP32 it is finite if they are."""
    tensors = [value] if isinstance(value, torch.Tensor) else [sample.values for sample in value]
    first, *others = (tensor.sum(dtype=torch.float32) for tensor in tensors)
    return sum(others, first)


def flag(*totals: torch.Tensor) -> torch.Tensor:
    """An overflow flag that is finite if these sums are."""
    return sum(totals[1:], totals[0]).repeat(FLAG_SIZE)
