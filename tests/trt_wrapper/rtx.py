"""With no GPU, TensorRT-RTX can still build each graph that ONNX Runtime goes on to run."""

import sys

import pytest

from trt_wrapper.backends import onnxruntime, tensorrt
from trt_wrapper.engines import process

CHILD = """
from trt_wrapper.backends import onnxruntime, tensorrt
from trt_wrapper.engines import child
build = onnxruntime.build
onnxruntime.build = lambda job: len(tensorrt.build(job)) and build(job)
child.main()
"""


def also_build_with_rtx(monkeypatch):
    """The backend "onnxruntime" gets TensorRT's rewrites of the graph, and fails unless TensorRT-RTX builds it."""
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(process, "CHILD", [sys.executable, "-c", CHILD])
    monkeypatch.setattr(onnxruntime, "adapt", tensorrt.adapt)
