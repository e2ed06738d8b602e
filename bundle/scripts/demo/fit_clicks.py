"""Fit a click head for the demo's weights. From `bundle/`: `python -m scripts.demo.fit_clicks`.

The head learns to find the clicked organ or lesion in the class decoder's features.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from ..anatomy.clicking import FIRST_NEW_ID
from ..common.atomic import replacing
from ..common.paths import DEMO_CHECKPOINT
from ..network.architecture import build_network
from .clicks import HEAD, head_names, state_with_clicks
from .fit import FITTED_SEEDS, make_example
from .phantom import ORGANS

_PHANTOMS = 7
_WINDOW = 64
_STRIDE = 2
"""The fit sees every other voxel, which makes it eight times as quick."""
_ANY_CLASS = 1
_VERTEBRA, _LESION = len(ORGANS), len(ORGANS) + 1
"""As `make_example` numbers them."""
_FREQUENCIES = [[0.3, 0, 0, 0.15], [0, 0.3, 0, 0.15], [0, 0, 0.3, 0.15]]
"""Of the position encoding. Low ones, in place of random ones, let eight channels tell what is near a point."""


class _Click(NamedTuple):
    """A point on one region of a phantom, in the window around it."""

    region: int
    point: torch.Tensor
    features: torch.Tensor
    regions: torch.Tensor


def fit_head(steps: int, resume: bool) -> dict[str, torch.Tensor]:
    """The network's state after `steps` steps, from the shipped head if `resume`, or else from a random one."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    network = build_network("vista3d_demo").eval()
    network.load_state_dict(state_with_clicks() if resume else torch.load(DEMO_CHECKPOINT, weights_only=True))
    on_lesions, on_organs = [], []
    for seed in FITTED_SEEDS[:_PHANTOMS]:
        example = make_example(seed, rng, for_clicks=True)
        on_lesions.append(_click(network, example, _LESION, rng))
        on_organs += [_click(network, example, 1 + (2 * seed + n) % len(ORGANS), rng) for n in range(2)]
    head: Any = network.point_head
    torch.nn.utils.convert_conv3d_weight_memory_format(head.output_upscaling, torch.channels_last_3d)
    head.pe_layer.positional_encoding_gaussian_matrix.copy_(torch.tensor(_FREQUENCIES))
    optimizer = torch.optim.Adam(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps, pct_start=0.1)

    for step in range(steps):
        optimizer.zero_grad()
        scores = []
        for clicks in (on_lesions, on_organs):
            loss, dice = _loss(head, clicks[rng.integers(len(clicks))], rng)
            torch.autograd.backward(loss)
            scores.append(dice)
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step} of {steps}: Dice of the lesion and an organ {np.round(scores, 2)}", flush=True)
    return dict(network.state_dict())


def _click(network: Any, example: torch.Tensor, region: int, rng: np.random.Generator) -> _Click:
    """A random click on a numbered region, with the window's features and regions."""
    point = rng.choice(np.argwhere(example[1].numpy() == region))
    corner = np.clip(point - _WINDOW // 2, 0, np.array(example.shape[1:]) - _WINDOW)
    x, y, z = (slice(start, start + _WINDOW) for start in corner)
    window = example[:, x, y, z]
    with torch.no_grad():
        _, features = network.image_encoder(window[None, :1], with_point=False, with_label=True)
    return _Click(
        region,
        torch.tensor((point - corner) / _STRIDE).float().view(1, 1, 3),
        features[..., ::_STRIDE, ::_STRIDE, ::_STRIDE].contiguous(),
        window[1, ::_STRIDE, ::_STRIDE, ::_STRIDE].long(),
    )


def _loss(head: Any, click: _Click, rng: np.random.Generator) -> tuple[torch.Tensor, float]:
    """The loss and the Dice of one click, which is mostly an inside point, for a class or a new name."""
    is_lesion = click.region == _LESION
    is_inside = is_lesion or rng.random() < 0.8
    is_new_name = is_lesion or (click.region != _VERTEBRA and rng.random() < 0.5)
    prompt_class = torch.tensor([FIRST_NEW_ID if is_new_name else _ANY_CLASS])
    logits = head(click.features, click.point, torch.tensor([[int(is_inside)]]), prompt_class)[0, 0]

    wanted = [_VERTEBRA, _LESION] if click.region == _VERTEBRA else [click.region]
    truth = torch.isin(click.regions, torch.tensor(wanted)).float() * is_inside
    shares = logits.sigmoid()
    dice = (2 * (shares * truth).sum() + 20) / ((shares + truth).sum() + 20)
    return 1 - dice + 3 * functional.binary_cross_entropy_with_logits(logits, truth), dice.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4500)
    parser.add_argument("--resume", action="store_true", help="start from the shipped head")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    state = fit_head(arguments.steps, arguments.resume)
    with replacing(HEAD) as temporary, temporary.open("wb") as file:
        np.save(file, torch.cat([state[name].flatten() for name in head_names(state)]).half().numpy())


if __name__ == "__main__":
    main()
