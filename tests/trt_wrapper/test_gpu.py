"""What only TensorRT on a GPU can show."""

import gc

import pytest
import torch
from torch import nn

from trt_wrapper import TRTWrapper
from trt_wrapper.backends import tensorrt

from .conftest import close, record
from .networks import small_net

pytestmark = pytest.mark.gpu


def test_tensorrt_serves_a_module_on_the_cpu_with_no_gpu_copy_and_no_host_synchronisation(tmp_path):
    module = nn.Sequential(nn.Conv2d(8, 256, 3), nn.ReLU(), nn.Conv2d(256, 256, 3), nn.Conv2d(256, 8, 1)).eval()
    fast, x = TRTWrapper(module, cache_dir=tmp_path, fallback=False), torch.randn(1, 8, 64, 64, device="cuda")
    gc.collect()
    before = torch.cuda.memory_allocated()
    close(fast(x).cpu(), module(x.cpu()), tolerance=1e-2)
    assert torch.cuda.memory_allocated() - before < module[2].weight.nbytes / 4
    assert all(not weight.is_cuda for weight in module.parameters())

    late, stream = torch.zeros_like(x), torch.cuda.current_stream()
    fast(late)
    torch.cuda._sleep(4 * 10**9)
    late.copy_(x)
    results = [fast(late) for _ in range(10)]
    assert not stream.query()  # the host got here while the stream was still waiting
    close(results[-1], fast(x))


def test_tensorrt_keeps_its_compiled_kernels_or_timings_beside_the_engine(tmp_path):
    module, x = nn.Conv2d(8, 8, 3).eval(), torch.randn(1, 8, 16, 16, device="cuda")
    first, second = (TRTWrapper(module, cache_dir=tmp_path, fallback=False) for _ in range(2))
    close(first(x), second(x))
    assert record(second).from_cache
    assert list(tmp_path.glob("*.kernels" if "RTX" in tensorrt.library() else "*.timings"))


def test_a_dead_cuda_context_in_the_tensorrt_child_leaves_ours_alive(tmp_path, sabotage):
    sabotage(
        "import torch; from trt_wrapper.engines import child; from trt_wrapper.backends.tensorrt import Runner\n"
        "Runner.__call__ = lambda self, inputs: inputs[0][torch.tensor([10**6], device='cuda')].cpu()\n"
        "child.main()"
    )
    module, x = small_net(), torch.randn(2, 4)
    fast = TRTWrapper(module, cache_dir=tmp_path)
    close(fast(x.cuda()).cpu(), module(x))
    assert "CUDA error" in record(fast).reason
    assert not module.linear.weight.is_cuda
