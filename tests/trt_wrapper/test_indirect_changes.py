"""Changes that neither the module's attributes nor the bytes of its weights show."""

from types import ModuleType

import pytest
import torch
from torch import nn

from trt_wrapper.modules.contents import Code, Contents
from trt_wrapper.modules.watch import Finding, Watch

SETTINGS = ModuleType("settings")
SETTINGS.gain = gain = 2.0


@pytest.mark.parametrize(
    ("read", "namespace"),
    [(lambda self: getattr(SETTINGS, self.key), vars(SETTINGS)), (lambda self: globals()[self.key], globals())],
)
def test_a_global_whose_name_the_module_holds_is_watched(read, namespace, monkeypatch):
    module = nn.Identity()
    module.key = "gain"
    watch = Watch(Contents([module], [Code(read.__code__, globals())]))
    assert watch.check() is Finding.NOTHING
    monkeypatch.setitem(namespace, "gain", 3.0)
    assert watch.check() is Finding.STRUCTURE


def test_the_default_dtype_is_watched():
    watch = Watch(Contents([nn.Identity()]))
    torch.set_default_dtype(torch.float64)
    try:
        assert watch.check() is Finding.STRUCTURE
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_transposed_weight_is_another_weight():
    module = nn.Linear(4, 4)
    before = Watch(Contents([module])).weights_identity
    module.weight.data = module.weight.data.t()
    assert Watch(Contents([module])).weights_identity != before
