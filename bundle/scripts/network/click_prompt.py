"""The click head's prompt: a table with a row for each token, which holds the token's kind and its place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .architecture import LAST_SUPPORTED

MASK, SUPPORTED, ZERO_SHOT, PADDING = range(4, 8)
"""The kinds of token that are no points. A point's kind is its label, from 0 to 3. The head ignores padding."""
_NOWHERE = (0, 0, 0)


def prompt_table(
    places: Sequence[Sequence[float]], labels: Sequence[int], prompt_class: int | None, size: Sequence[int]
) -> Tensor:
    """(tokens, 4) on the host, with the mask's token first: each kind, and x, y and z as fractions of the window.

    `places` are voxel indices of a window of `size`. No `prompt_class` counts as a supported one.
    """
    class_kind = SUPPORTED if (prompt_class or 0) <= LAST_SUPPORTED else ZERO_SHOT
    rows: list[Sequence[float]] = [(MASK, *_NOWHERE), (class_kind, *_NOWHERE)]
    for place, label in zip(places, labels, strict=True):
        fractions = [(index + 0.5) / side for index, side in zip(place, size, strict=True)]
        rows.append((label, *fractions))
    return torch.tensor(rows, dtype=torch.float32)


def padded(prompt: Tensor, tokens: int) -> Tensor:
    """The prompt, filled up to that many tokens."""
    padding = prompt.new_tensor((PADDING, *_NOWHERE))
    return torch.cat([prompt, padding.expand(tokens - len(prompt), -1)])
