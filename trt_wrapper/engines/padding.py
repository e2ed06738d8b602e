"""Serving a short batch, such as the last of a sliding window, from the engine for a full one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ..calls import results
from ..calls.arguments import Call
from ..modules.measure import relative_error
from ..modules.reference import place, probing, without_tf32

_TOLERANCE = 1e-4  # between two runs in FP32


@dataclass(frozen=True)
class Padding:
    missing: list[int]  # rows to add to each input
    rows: list[int | None]  # rows to keep of each output; None for all of it

    def run(
        self, engine: Callable[[list[torch.Tensor]], list[torch.Tensor]], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        outputs = engine(_fill(inputs, self.missing, lambda row: row))
        return [tensor if rows is None else tensor[:rows] for tensor, rows in zip(outputs, self.rows, strict=True)]


def missing_rows(short: Sequence[tuple[int, ...]], full: Sequence[tuple[int, ...]]) -> list[int] | None:
    """What each input lacks, if the shapes differ only in one smaller size of their first axes."""
    pairs = list(zip(short, full, strict=True))
    if any(len(a) != len(b) or a[1:] != b[1:] or a > b for a, b in pairs):
        return None
    if len({(a[0], b[0]) for a, b in pairs if a != b}) != 1:
        return None
    return [0 if a == b else b[0] - a[0] for a, b in pairs]


def prove(module: nn.Module, call: Call, missing: list[int]) -> Padding | None:
    """The padding, if PyTorch gives the call's rows the same results beside other, very different rows.

    This runs in FP32, since a slight effect of the batch would hide within an FP16 engine's tolerance.
    """
    gpu = call.device.type == "cuda"
    with probing(), without_tf32(gpu), torch.autocast(call.device.type, enabled=False):
        try:
            copy = place(module, call.device, torch.float32)
            inputs = [
                x.detach().to(torch.float32 if x.is_floating_point() else x.dtype, copy=True) for x in call.tensors
            ]
            filled = _fill([x.clone() for x in inputs], missing, lambda x: 3 * x + 1 if x.is_floating_point() else x)
            (template, short), (other, full) = (results.split(call.apply(copy, batch)) for batch in (inputs, filled))
        except Exception:  # it needs its own precision, or more memory: an engine of its own is always right
            return None
    if len(short) != len(full) or len(template) != len(other) or [t.dim() for t in short] != [t.dim() for t in full]:
        return None
    padding = Padding(missing, [None if a.shape == b.shape else len(a) for a, b in zip(short, full, strict=True)])
    return padding if short and relative_error(padding.run(lambda _: full, inputs), short) <= _TOLERANCE else None


def _fill(
    inputs: Sequence[torch.Tensor], missing: list[int], alter: Callable[[torch.Tensor], torch.Tensor]
) -> list[torch.Tensor]:
    return [
        torch.cat([x, alter(x[-1:]).expand(rows, *x.shape[1:])]) if rows else x
        for x, rows in zip(inputs, missing, strict=True)
    ]
