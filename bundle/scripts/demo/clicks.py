"""The demo's weights with a click branch that knows the phantom. In `demo.pt`, that branch is random."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from ..common.paths import DEMO_CHECKPOINT

HEAD = DEMO_CHECKPOINT.with_name("demo_clicks.npy")
"""The head's tensors, end to end, in the order of their names."""


def head_names(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if name.startswith("point_head."))


def save_with_clicks(checkpoint: Path) -> Path:
    state = torch.load(DEMO_CHECKPOINT, weights_only=True)
    state |= {name.replace("up_layers_auto", "up_layers"): tensor for name, tensor in state.items() if "_auto" in name}
    names = head_names(state)
    parts = torch.from_numpy(np.load(HEAD)).split_with_sizes([state[name].numel() for name in names])
    state |= {name: part.view_as(state[name]) for name, part in zip(names, parts, strict=True)}
    torch.save(state, checkpoint)
    return checkpoint
