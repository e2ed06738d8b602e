"""Fit a click head for the demo's weights. From `bundle/`: `python -m scripts.demo.fit_clicks`."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ..common.atomic import replacing
from ..common.paths import DEMO_CHECKPOINT
from ..network.architecture import build_network
from .clicks import HEAD, head_names
from .fit import FITTED_SEEDS, _example, _window

_STEPS, _PROMPTS = 4500, 4
_FREQUENCIES = [[0.3, 0, 0, 0.15], [0, 0.3, 0, 0.15], [0, 0, 0.3, 0.15]]
"""Low ones, in place of random ones, let a head with eight channels tell what is near a point."""


def fit_head(steps: int) -> dict[str, torch.Tensor]:
    """The head learns to find the clicked organ in the class decoder's features, which `clicks` lends it."""
    torch.manual_seed(0)
    rng, network = np.random.default_rng(0), build_network("vista3d_demo").eval()
    network.load_state_dict(torch.load(DEMO_CHECKPOINT, weights_only=True))
    examples = [_features(network, _window(_example(seed, rng), 64, rng)) for seed in (*FITTED_SEEDS, *FITTED_SEEDS)]
    head: Any = network.point_head
    torch.nn.utils.convert_conv3d_weight_memory_format(head.output_upscaling, torch.channels_last_3d)
    head.pe_layer.positional_encoding_gaussian_matrix.copy_(torch.tensor(_FREQUENCIES))
    optimizer = torch.optim.Adam(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)

    for step in range(steps):
        features, organs = examples[rng.integers(len(examples))]
        present = np.unique(organs.numpy())[1:]
        wanted = rng.choice(present, (_PROMPTS, 1))
        # The first point lies in the organ, and every third step adds one in any organ. Now and then none is inside.
        clicked = wanted.copy() if step % 3 else np.hstack([wanted, rng.choice(present, (_PROMPTS, 1))])
        if step % 5 == 0:
            wanted[0] = -1
        points = [[rng.choice(np.argwhere(organs.numpy() == organ)) for organ in row] for row in clicked]
        logits = head(features, torch.tensor(np.array(points)).float(), torch.tensor(clicked == wanted).long())[:, 0]
        truth, shares = (organs == torch.tensor(wanted)[..., None, None]).float(), logits.sigmoid()
        dice = (2 * (shares * truth).sum((1, 2, 3)) + 20) / ((shares + truth).sum((1, 2, 3)) + 20)
        optimizer.zero_grad()
        torch.autograd.backward(1 - dice.mean() + 3 * functional.binary_cross_entropy_with_logits(logits, truth))
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step} of {steps}: Dice {dice.mean().item():.3f}", flush=True)
    return dict(network.state_dict())


def _features(network: Any, window: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Of every other voxel, which is eight times as quick, with the organs there."""
    with torch.no_grad():
        _, features = network.image_encoder(window[None, :1], with_point=False, with_label=True)
    return features[..., ::2, ::2, ::2].contiguous(), window[1, ::2, ::2, ::2].long()


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    state = fit_head(_STEPS)
    with replacing(HEAD) as temporary, temporary.open("wb") as file:
        np.save(file, torch.cat([state[name].flatten() for name in head_names(state)]).half().numpy())


if __name__ == "__main__":
    main()
