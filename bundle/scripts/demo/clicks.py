"""The demo's weights with a click branch that knows the phantom. In `demo.pt`, that branch is random."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from ..common.paths import DEMO_CHECKPOINT

HEAD = DEMO_CHECKPOINT.with_name("demo_clicks.npy")
"""The click head's tensors, end to end, in the order of their names."""


def head_names(names: Iterable[str]) -> list[str]:
    """The names of the click head's tensors, in the order in which `HEAD` holds them."""
    return sorted(name for name in names if name.startswith("point_head."))


def state_with_clicks() -> dict[str, torch.Tensor]:
    """The demo's tensors, with the fitted click head and a copy of the class decoder as the click decoder."""
    state: dict[str, torch.Tensor] = torch.load(DEMO_CHECKPOINT, weights_only=True)
    state |= {name.replace("up_layers_auto", "up_layers"): tensor for name, tensor in state.items() if "_auto" in name}
    names = head_names(state)
    parts = torch.from_numpy(np.load(HEAD)).split_with_sizes([state[name].numel() for name in names])
    return state | {name: part.view_as(state[name]) for name, part in zip(names, parts, strict=True)}


def save_with_clicks(checkpoint: Path) -> Path:
    """Write `state_with_clicks` as a checkpoint, and return its path."""
    torch.save(state_with_clicks(), checkpoint)
    return checkpoint
