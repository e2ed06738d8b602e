"""A stand-in for the click head, for tests of what clicks mean."""

import torch
from vista3d_trt.scripts.segment.click_branch import ClickBranch


def stand_in_head(monkeypatch, head, embedded=lambda: None):
    """`head(image, points, prompt_class)` gives a window's logits. `embedded` hears of each run of the decoder."""

    def embed(self, window, exact=False):
        embedded()
        return window

    monkeypatch.setattr(ClickBranch, "_embed", embed)
    monkeypatch.setattr(
        ClickBranch, "_predict", lambda self, image, asked: head(image, asked.points, asked.prompt_class)
    )


def balls(image, points, prompt_class):
    """A head that marks a small ball round each inside point, and nothing else."""
    voxels = torch.cartesian_prod(*map(torch.arange, image.shape)).float()
    inside = [point.place for point in points if point.label in (1, 3)] or [(-9, -9, -9)]
    return 3.2 - torch.cdist(voxels, torch.tensor(inside).float()).amin(1).view(image.shape)
