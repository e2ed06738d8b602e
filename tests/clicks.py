"""A stand-in for the click head, for tests of what clicks mean."""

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
