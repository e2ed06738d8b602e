"""An exported folder runs without the module's source, and under Polygraphy."""

import shutil
import subprocess
import sys
import types

import pytest
import torch

import trt_wrapper
from trt_wrapper import EngineError

from .conftest import close
from .networks import Apply

SOURCE = """
import collections, torch
Result = collections.namedtuple("Result", "logits best")
class Net(torch.nn.Linear):
    def forward(self, x, negate=False):
        logits = super().forward(-x if negate else x)
        return Result(logits, logits.amax(1))
"""


def test_an_export_runs_without_its_source_and_refuses_what_it_was_not_checked_for(rig, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "private_source", source := types.ModuleType("private_source"))
    exec(SOURCE, vars(source))
    module, x, folder = source.Net(4, 3).eval().to(rig.device), rig.randn(3, 4), tmp_path / "export"
    trt_wrapper.export(module, x[:2], folder, **rig.options(batch=(1, 2, 4), precision="tf32"))
    want = module(x)
    assert type(trt_wrapper.load(folder)(x)) is source.Result
    monkeypatch.delitem(sys.modules, "private_source")
    loaded = trt_wrapper.load(folder)
    close([loaded(x), loaded(x=x, negate=False)], [tuple(want)] * 2, tolerance=1e-2)
    for args, reason in ((x, True), "serves x=<x>;"), ((x.double(),), "float64"), ((rig.randn(5, 4),), "outside"):
        with pytest.raises(EngineError, match=reason):
            loaded(*args)

    if polygraphy := shutil.which("polygraphy"):
        command = [polygraphy, "run", folder / "model.onnx", "--onnxrt"]
        if rig.backend == "onnxruntime":
            assert "PASSED" in subprocess.check_output(command, text=True)
    (folder / "model.engine").write_bytes((folder / "model.engine").read_bytes()[:-1])
    with pytest.raises(EngineError, match="damaged"):
        trt_wrapper.load(folder)


def test_nothing_is_written_for_a_module_that_no_engine_can_stand_for(rig, tmp_path):
    folder = tmp_path / "export"
    with pytest.raises(EngineError, match="random"):
        trt_wrapper.export(Apply(torch.rand_like).eval(), rig.randn(2), folder, **rig.options())
    assert not list(folder.iterdir())
    with pytest.raises(EngineError, match="holds no export"):
        trt_wrapper.load(folder)
