"""Networks through the fusion pass: on the reference operators where there is no GPU, and else on the kernels."""

import copy
import threading

import pytest
import torch
from monai.bundle import ConfigParser
from monai.networks import nets
from torch import nn

from tests.fusion.networks import random_unet
from tests.networks import fresh_network, relative_error
from trt_wrapper import EngineError, TRTWrapper, status, trt_compile
from trt_wrapper.engines import fused
from trt_wrapper.export.operations import Operation, Slot, TensorType
from trt_wrapper.fusion.replay import can_capture

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
TOLERANCE = 1e-2 if ON_GPU else 1e-4
pytestmark = [pytest.mark.gpu] if ON_GPU else []


@pytest.fixture(autouse=True)
def _inference(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


@pytest.fixture
def options(tmp_path):
    return {"backend": "kernels", "precision": "fp16" if ON_GPU else "fp32", "fallback": False, "cache_dir": tmp_path}


def wrapped_and_checked(module, options, *inputs):
    module, inputs = module.eval().to(DEVICE), [x.to(DEVICE) for x in inputs]
    fast = TRTWrapper(module, **options)
    for given in (inputs, [x.flip(2) for x in inputs]):
        own, theirs = [x.clone() for x in given], [x.clone() for x in given]
        results, expected = (torch.utils._pytree.tree_leaves(y) for y in (fast(*own), module(*theirs)))
        for result, wanted in zip([*results, *own], [*expected, *theirs], strict=True):
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
            assert result.is_contiguous() or not wanted.is_contiguous()
            assert relative_error(result, wanted) < TOLERANCE
    assert status(fast)[0].backend == "kernels"
    return fast


def part_names(model):
    (engine,) = status(model)[0].engines
    return [part.name for part in engine.parts]


@pytest.mark.parametrize("seed", range(20 if ON_GPU else 10))
def test_a_random_unet_equals_pytorch(options, seed):
    network, x = random_unet(seed, largest_side=40 if ON_GPU else 9)
    (engine,) = status(wrapped_and_checked(network, options, x))[0].engines
    assert not engine.pytorch_operators
    assert [part.name for part in engine.parts].count("To channels last") == 1


@pytest.fixture(autouse=True)
def _no_kernel_fails(caplog):
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if "in place of" in record.getMessage()]


NETWORKS = {
    "DynUNet": lambda: nets.DynUNet(3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], [16, 32, 32]),
    "SegResNet": lambda: nets.SegResNet(3, 16, 1, 5, blocks_down=(1, 1), blocks_up=(1,)),
    "SegResNetDS": lambda: nets.SegResNetDS(3, 16, 1, 2, norm="instance", blocks_down=(1, 1)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_monais_networks_are_nothing_but_convolutions(options, name):
    names = part_names(wrapped_and_checked(NETWORKS[name](), options, torch.randn(1, 1, 8, 12, 16)))
    assert [name for name in names if "convolution" not in name and "Upsampling" not in name] == ["To channels last"]


def test_vista3d_is_wrapped_whole(options, tmp_path):
    network = fresh_network().to(DEVICE)
    x, ids = torch.rand(1, 1, 8, 8, 12, device=DEVICE), torch.tensor([[1], [3], [9]], device=DEVICE)
    expected = network(x, class_vector=ids, transpose=True), network(x, class_vector=ids + 1, transpose=True)
    trt_compile(network, tmp_path / "model.pt", options)
    results = network(x, class_vector=ids, transpose=True), network(x, class_vector=ids + 1, transpose=True)
    assert max(map(relative_error, results, expected)) < TOLERANCE
    assert not any("conv" in name for name in status(network)[0].engines[0].pytorch_operators)


def test_the_model_zoos_config_wraps_the_encoder_and_the_class_head(options, tmp_path):
    """With the submodules and batch ranges of the VISTA3D bundle's inference_trt.json."""
    network, x = fresh_network().to(DEVICE), torch.rand(1, 1, 8, 8, 12, device=DEVICE)
    prompts = [torch.arange(1, 1 + count, device=DEVICE)[:, None] for count in (3, 2)]
    expected = [network(x, class_vector=ids) for ids in prompts]
    config = {"imports": ["$from trt_wrapper import trt_compile"], "path": str(tmp_path / "model.pt")}
    for name, largest in (("image_encoder.encoder", 1), ("class_head", 8)):
        arguments = f"args=options | {{'dynamic_batchsize': [1, 1, {largest}]}}, submodule=['{name}']"
        config[name.replace(".", "_")] = f"$trt_compile(network, @path, {arguments})"
    parser = ConfigParser(config, globals={"torch": "torch"})
    parser.globals |= {"network": network, "options": options}
    assert parser.get_parsed_content("image_encoder_encoder") is parser.get_parsed_content("class_head") is network
    assert (
        max(relative_error(network(x, class_vector=ids), y) for ids, y in zip(prompts, expected, strict=True))
        < TOLERANCE
    )
    assert [record.backend for record in status(network)] == ["kernels", "kernels"]


class Around(nn.Module):
    """Two convolutions, and any code that uses them."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Conv3d(16, 16, 3, padding=1), nn.Conv3d(16, 16, 3, padding=1), function
        self.gate = nn.Linear(16, 16)

    def forward(self, x):
        return self.function(self, x)


def write_through_a_view(net, x):
    y = net.a(x)
    y[:, :4] *= 3
    z = net.b(net.b(y))
    y[:, 4:].zero_()
    return z + y


def read_an_alias_after_a_write(net, x):
    y = net.a(x)
    half = y[:, :8]
    y.relu_()
    return net.b(net.b(y)), half


def write_through_an_undeclared_view(net, x):
    y = net.a(x)
    torch.einsum("bcxyz->bcxzy", y).clamp_(min=-0.5)
    return net.b(net.b(y))


def write_through_an_unsafe_chunk(net, x):
    y = net.a(x)
    y.unsafe_chunk(2, dim=1)[0].zero_()
    return net.b(net.b(y))


def write_through_the_second_of_two_views(net, x):
    y = net.a(x)
    torch.broadcast_tensors(x, y)[1].clamp_(min=-0.5)
    return net.b(net.b(y))


def write_to_the_input(net, x):
    x += net.a(x)
    return net.b(x)


def squeeze_and_excite(net, x):
    y = net.a(x)
    return net.b(y * net.gate(y.mean((2, 3, 4))).sigmoid()[..., None, None, None])


def use_a_sum_and_its_terms(net, x):
    y = net.a(x)
    total = net.b(y) + y
    return total, y, net.b(total.relu()) + y, (y + y).float(), x


@pytest.mark.parametrize(
    "function",
    [
        write_through_a_view,
        read_an_alias_after_a_write,
        write_through_an_undeclared_view,
        write_through_an_unsafe_chunk,
        write_through_the_second_of_two_views,
        write_to_the_input,
        squeeze_and_excite,
        use_a_sum_and_its_terms,
        lambda net, x: net.b(torch.add(net.a(x), x, alpha=2) + net.gate.bias[:, None, None, None]),
        lambda net, x: net.b(torch.conv3d(x, net.a.weight * 2, padding=1)).softmax(1),
        lambda net, x: nn.functional.interpolate(net.a(x), scale_factor=1.7, mode="trilinear"),
        lambda net, x: net.b(torch.cat([net.a(x), x], 2)).contiguous(memory_format=torch.channels_last_3d),
    ],
)
def test_other_code_between_the_layers_keeps_its_meaning(options, function):
    wrapped_and_checked(Around(function), options, torch.randn(2, 16, 3, 4, 6))


@pytest.mark.parametrize("value", [-1e9, -torch.inf])
def test_a_padding_that_fp16_cannot_hold_costs_only_its_own_layers(options, value):
    def pool(net, x):
        return net.b(torch.max_pool3d(nn.functional.pad(net.a(x), (0, 1) * 3, value=value), 2, 1))

    module, x = Around(pool).eval().to(DEVICE), torch.randn(1, 16, 3, 4, 6, device=DEVICE)
    assert relative_error(TRTWrapper(module, **options | {"precision": "fp16"})(x), module(x)) < 1e-2


@pytest.mark.parametrize("order", [1, -1])
def test_a_later_input_may_have_other_strides(options, order):
    def view_both_layouts(net, x):
        planar = x.contiguous().view(2, -1).softmax(1)
        channels_last = x.movedim(1, -1).contiguous().view(2, -1)
        return net.a((planar + channels_last).view(x.shape))

    module = Around(view_both_layouts).eval().to(DEVICE)
    fast = TRTWrapper(module, **options)
    cropped = torch.randn(2, 16, 3, 4, 9, device=DEVICE)[..., :6]
    for x in [cropped.contiguous(), cropped, cropped.contiguous(memory_format=torch.channels_last_3d)][::order]:
        assert relative_error(fast(x), module(x)) < TOLERANCE
    assert [engine.backend for engine in status(fast)[0].engines] == ["kernels"]


def test_results_are_never_overwritten_nor_shared_with_the_wrapper(options):
    x = torch.randn(1, 16, 4, 4, 4, device=DEVICE)
    fast = wrapped_and_checked(Around(lambda net, x: (y := x.exp(), net.b(net.a(y)), net.a.bias[:])), options, x)
    first = fast(x)
    kept = copy.deepcopy(first)
    for result in fast(x + 1):
        result.zero_()
    assert all(map(torch.equal, first, kept))
    assert all(map(torch.equal, fast(x), kept))


def test_under_autocast_the_types_are_the_modules(options):
    with torch.autocast(DEVICE, torch.float16):
        module, x = Around(squeeze_and_excite).eval().to(DEVICE), torch.randn(1, 16, 3, 4, 6, device=DEVICE)
        result, expected = TRTWrapper(module, **options)(x), module(x)
    assert result.dtype == expected.dtype == torch.float16
    assert relative_error(result, expected) < 1e-2


def test_new_weights_need_no_export_and_leave_the_old_ones_alone(options, monkeypatch):
    network, x = random_unet(3, largest_side=8)
    fast, x = wrapped_and_checked(network, options, x), x.to(DEVICE)
    monkeypatch.setattr(fused, "Executor", None)
    old = network.state_dict()
    before = copy.deepcopy(old)
    with torch.inference_mode():
        expected = network(x)
        new = {name: t * (1 + 0.3 * torch.rand_like(t)) if t.is_floating_point() else t for name, t in old.items()}
    network.load_state_dict({name: tensor.clone() for name, tensor in new.items()}, assign=True)
    assert relative_error(network(x), expected) > 0.1
    assert relative_error(fast(x), network(x)) < TOLERANCE
    assert all(torch.equal(old[name], before[name]) for name in old)


def test_a_later_wrapper_finds_the_trace_whatever_the_weights(options, monkeypatch):
    x = torch.randn(1, 16, 3, 4, 6)
    assert not status(wrapped_and_checked(Around(squeeze_and_excite), options, x))[0].from_cache
    monkeypatch.setattr(fused, "trace_call", None)
    assert status(wrapped_and_checked(Around(squeeze_and_excite), options, x))[0].from_cache


def test_a_module_with_no_3d_convolution_is_refused(options):
    with pytest.raises(EngineError, match="no 3D convolution"):
        TRTWrapper(nn.Conv2d(3, 4, 3).eval().to(DEVICE), **options)(torch.rand(1, 3, 5, 5, device=DEVICE))


def test_the_refusal_of_a_weight_norm_names_it(options):
    module = nn.utils.parametrizations.weight_norm(nn.Conv3d(16, 16, 1)).eval().to(DEVICE)
    with pytest.raises(EngineError, match="weight norm"):
        TRTWrapper(module, **options)(torch.rand(1, 16, 3, 4, 6, device=DEVICE))


@pytest.mark.parametrize(
    ("operator", "device", "expected"),
    [
        ("aten.linalg_vector_norm.default", "cuda", True),
        ("aten.masked_fill_.Scalar", "cuda", True),
        ("aten.masked_fill_.Tensor", "cuda", False),
        ("aten.linalg_inv.default", "cuda", False),
        ("aten.index_put_.default", "cuda", False),
        ("aten.arange.default", "cpu", False),
    ],
)
def test_no_capture_is_tried_that_is_known_to_fail(operator, device, expected):
    operation = Operation("y", operator, (Slot("mask"),), {}, None, TensorType((1,), (1,), torch.float32, device))
    assert can_capture(operation, {"mask": TensorType((1,), (1,), torch.bool, device)}) == expected


@pytest.mark.gpu
def test_an_overflow_is_computed_again_by_the_module(options):
    network, x = NETWORKS["DynUNet"](), torch.randn(1, 1, 16, 16, 16, device=DEVICE)
    fast = wrapped_and_checked(network, options | {"fallback": True}, x)
    assert relative_error(fast(x * 1e5), network(x * 1e5)) < 1e-4
    assert status(fast)[0].backend == "pytorch"
    fast(x)
    assert status(fast)[0].backend == "kernels"


@pytest.mark.gpu
def test_threads_streams_and_the_callers_own_graph(options):
    network, inputs = NETWORKS["SegResNet"](), torch.randn(4, 1, 1, 32, 32, 32, device=DEVICE)
    fast = wrapped_and_checked(network, options, inputs[0])
    expected, errors = [network(x) for x in inputs], []
    torch.cuda.synchronize()

    def work(x, wanted):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            errors.extend(relative_error(fast(x), wanted) for _ in range(20))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(inputs, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 80
    assert max(errors) < TOLERANCE

    staged = inputs[0].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fast(staged)
    staged.copy_(inputs[1])
    graph.replay()
    assert relative_error(result, expected[1]) < TOLERANCE


@pytest.mark.gpu
def test_by_default_the_kernels_run_a_unet_and_no_engine_is_built(tmp_path):
    network = nets.DynUNet(3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], [32, 64, 128])
    fast = wrapped_and_checked(network, {"cache_dir": tmp_path}, torch.randn(1, 1, 64, 64, 64))
    (engine,) = status(fast)[0].engines
    assert engine.speedup > 1
    assert sum(part.runs_on.startswith("our") for part in engine.parts) >= 10
    assert not list(tmp_path.glob("*.engine"))


def mostly_pointwise(net, x):
    y = net.a(x)
    for _ in range(12):
        y = (y * 1.1 + 0.1).tanh()
    return net.b(y)


@pytest.mark.gpu
def test_by_default_a_slow_remainder_goes_to_an_engine(tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr("trt_wrapper.engines.choice.KERNELS_SUFFICE", 0)
    fast = wrapped_and_checked(Around(mostly_pointwise), {"cache_dir": tmp_path}, torch.randn(1, 16, 96, 96, 96))
    (engine,) = status(fast)[0].engines
    assert [part.name for part in engine.parts if "TensorRT" in part.runs_on] == ["mul, add, tanh"]
