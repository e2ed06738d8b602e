"""What only TensorRT on a GPU can show."""

import gc
import random
import warnings

import pytest
import torch
from monai.networks.nets import SegResNetDS, UNet
from torch import nn

from benchmarks.models import make_case
from trt_wrapper import EngineError, TRTWrapper
from trt_wrapper.backends import tensorrt
from trt_wrapper.modules.checksum import Checksum
from trt_wrapper.modules.measure import relative_error

from .conftest import close, record
from .networks import Apply, small_net

pytestmark = pytest.mark.gpu


def test_tensorrt_serves_a_frozen_module_on_the_cpu_with_no_gpu_copy_and_no_host_synchronisation(tmp_path):
    module = nn.Sequential(nn.Conv2d(8, 256, 3), nn.ReLU(), nn.Conv2d(256, 256, 3), nn.Conv2d(256, 8, 1)).eval()
    fast = TRTWrapper(module, cache_dir=tmp_path, fallback=False, frozen=True)
    x = torch.randn(1, 8, 64, 64, device="cuda")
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
        "import torch; from trt_wrapper.engines import child; from trt_wrapper.backends.tensorrt.runner import Runner\n"
        "Runner.__call__ = lambda self, inputs: inputs[0][torch.tensor([10**6], device='cuda')].cpu()\n"
        "child.main()"
    )
    module, x = small_net(), torch.randn(2, 4)
    fast = TRTWrapper(module, cache_dir=tmp_path)
    close(fast(x.cuda()).cpu(), module(x))
    assert "CUDA error" in record(fast).reason
    assert not module.linear.weight.is_cuda


def capture(fast, x, **options):
    fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), **options):
        result = fast(x)
    return graph, result


@pytest.mark.parametrize("ranged", [False, True])
def test_cuda_graphs_of_one_wrapper_replay_side_by_side_and_outlive_its_weights(tmp_path, ranged):
    case = make_case("box-regressor" if ranged else "segresnet", small=True)
    module = case.module.cuda()
    fast = TRTWrapper(module, cache_dir=tmp_path, backend="tensorrt", fallback=False, shapes=case.shapes)
    inputs = [torch.rand(rows if ranged else 2, *case.inputs[0].shape[1:], device="cuda") for rows in (2, 5)]
    graphs = [
        capture(fast, x, capture_error_mode=mode) for x, mode in zip(inputs, ("global", "thread_local"), strict=True)
    ]
    streams = [torch.cuda.Stream() for _ in graphs]

    def replay():
        torch.cuda.synchronize()
        for (graph, _), stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        return [result for _, result in graphs]

    for step in range(20):
        want = [fast(x.uniform_(-(step % 4), 1)) for x in inputs]
        close(replay(), want)
    next(module.parameters()).neg_()
    fast(inputs[0])
    gc.collect()
    close(replay(), want)


def test_a_capture_with_no_call_before_it_is_refused_and_harms_nothing(tmp_path):
    module, x = small_net(), torch.randn(2, 4, device="cuda")
    fast = TRTWrapper(module, cache_dir=tmp_path, fallback=False)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(EngineError, match="before the capture"):
        fast(x + 1)
    close(fast(x).cpu(), module(x.cpu()), tolerance=3e-2)


def test_running_out_of_memory_in_a_build_gives_the_memory_back(tmp_path):
    module = nn.Sequential(nn.Linear(4096, 4096), Apply(lambda x: x.new_empty(2**40))).eval()
    before = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError) as caught:
        TRTWrapper(module, cache_dir=tmp_path, fallback=False)(torch.randn(2, 4096, device="cuda"))
    gc.collect()
    assert caught.tb and torch.cuda.memory_allocated() - before < module[0].weight.nbytes


def test_a_network_that_tensorrt_rtx_cannot_load_runs_in_pytorch_with_the_library_s_own_reason(tmp_path):
    if "RTX 1.4" not in tensorrt.library():
        pytest.skip("the fault is of TensorRT-RTX 1.4")
    module = UNet(3, 1, 2, (16, 32, 64), strides=(2, 2), num_res_units=2).eval().cuda()
    fast, x = TRTWrapper(module, cache_dir=tmp_path, backend="tensorrt"), torch.rand(1, 1, 16, 16, 16, device="cuda")
    close(fast(x), module(x))
    assert "cuDNN graph compilation failed" in record(fast).reason


def test_a_watched_call_waits_for_the_gpu_once(tmp_path):
    module, x = small_net().cuda(), torch.randn(2, 4, device="cuda")
    fast = TRTWrapper(module, cache_dir=tmp_path, backend="tensorrt", fallback=False)
    for _ in range(6):  # the next recheck is far off
        fast(x)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            fast(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def test_the_gpu_s_checksum_sees_any_bit_a_swap_and_a_negation():
    tensors = [torch.randn(size, device="cuda") for size in (1, 6, 4099, 2**24 + 2)]
    tensors += [torch.randn(7, device="cuda").half()[1:], torch.rand(5, device="cuda") > 0.5]
    checksum, rng = Checksum(tensors), random.Random(0)
    seen = {tuple(checksum().tolist())}
    assert tuple(checksum().tolist()) in seen
    edits = [lambda t=t: t.view(torch.uint8)[rng.randrange(t.nbytes)].bitwise_xor_(1) for t in tensors]
    edits += [lambda t=t: t.copy_(t.flip(0)) for t in tensors[1:5]] + [t.neg_ for t in tensors[:5]]
    for edit in edits:
        edit()
        seen.add(tuple(checksum().tolist()))
    assert len(seen) == len(edits) + 1


def test_an_engine_replays_from_its_own_cuda_graph_on_any_input(tmp_path):
    module = small_net().cuda()
    options = {"backend": "tensorrt", "fallback": False, "cuda_graph": True, "batch": (1, 2, 4)}
    fast = TRTWrapper(module, cache_dir=tmp_path, **options)
    inputs = [torch.randn(rows, 4, device="cuda") for rows in (2, 3, 2, 3, 2, 2)]
    with torch.inference_mode():
        results = [fast(x) for x in inputs[:3]]
    results += [fast(x) for x in inputs[3:]]
    close(results, [module(x) for x in inputs], tolerance=3e-2)


def test_segresnetds_with_instance_norm_on_a_large_window_runs_in_tensorrt_within_the_tolerance(tmp_path):
    module = SegResNetDS(init_filters=32, out_channels=14, norm="instance", blocks_down=(1, 2, 2, 4, 4)).eval().cuda()
    fast = TRTWrapper(module, cache_dir=tmp_path, backend="tensorrt", fallback=False)
    for _ in range(2):
        x = torch.rand(1, 1, 224, 224, 144, device="cuda")
        assert relative_error([fast(x)], [module(x)]) < 0.05
