"""Serving a short batch, such as the last of a sliding window, from the engine for a full one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import nn

from ..calls import results
from ..calls.arguments import Call
from ..modules.measure import relative_error
from ..modules.reference import copy_to, probing, without_tf32

_TOLERANCE = 1e-4  # between two runs in FP32


@dataclass(frozen=True)
class Padding:
    """How a short batch is filled up with copies of its last row, and its results are cut back."""

    missing: list[int]  # rows to add to each input
    rows: list[int | None]  # rows to keep of each output; None for all of it

    def run(
        self, engine: Callable[[list[torch.Tensor]], list[torch.Tensor]], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        outputs = engine(_fill(inputs, self.missing, lambda row: row))
        # `rows` has no entry for an overflow flag, which is kept whole.
        return [tensor if rows is None else tensor[:rows] for tensor, rows in zip_longest(outputs, self.rows)]


def missing_rows(short: Sequence[tuple[int, ...]], full: Sequence[tuple[int, ...]]) -> list[int] | None:
    """What each input lacks, if the shapes differ only in one smaller size of their first axes."""
    differing = [(have, need) for have, need in zip(short, full, strict=True) if have != need]
    if any(len(have) != len(need) or have[1:] != need[1:] or have > need for have, need in differing):
        return None
    if len({(have[0], need[0]) for have, need in differing}) != 1:
        return None
    return [0 if have == need else need[0] - have[0] for have, need in zip(short, full, strict=True)]


def prove(module: nn.Module, call: Call, missing: list[int]) -> Padding | None:
    """The padding, if PyTorch gives the call's rows the same results beside other, very different rows.

    This runs in FP32, since a slight effect of the batch would hide within an FP16 engine's tolerance.
    """
    with probing(), without_tf32(call.device.type == "cuda"), torch.autocast(call.device.type, enabled=False):
        try:
            copy = copy_to(module, call.device, torch.float32)
            inputs = [x.float() if x.is_floating_point() else x for x in call.cloned().tensors]
            filled = _fill([x.clone() for x in inputs], missing, _very_different)
            short_template, short, _ = results.split(call.apply(copy, inputs))
            full_template, full, _ = results.split(call.apply(copy, filled))
        except Exception:  # it needs its own precision, or more memory: an engine of its own is always right
            return None
    same_ranks = [tensor.dim() for tensor in short] == [tensor.dim() for tensor in full]
    if not short or not same_ranks or len(short_template) != len(full_template):
        return None
    rows = [None if cut.shape == whole.shape else len(cut) for cut, whole in zip(short, full, strict=True)]
    padding = Padding(missing, rows)
    return padding if relative_error(padding.run(lambda _: full, inputs), short) <= _TOLERANCE else None


def _very_different(row: torch.Tensor) -> torch.Tensor:
    return 3 * row + 1 if row.is_floating_point() else row


def _fill(
    inputs: Sequence[torch.Tensor], missing: list[int], alter: Callable[[torch.Tensor], torch.Tensor]
) -> list[torch.Tensor]:
    """Append to each input its missing rows, as altered copies of its last one."""
    return [
        torch.cat([x, alter(x[-1:]).expand(rows, *x.shape[1:])]) if rows else x
        for x, rows in zip(inputs, missing, strict=True)
    ]
