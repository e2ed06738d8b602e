"""Networks with seeded random weights, on which `trt_wrapper` is tested and measured."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from monai.networks.nets.dynunet import DynUNet
from monai.networks.nets.segresnet import SegResNet
from monai.networks.nets.swin_unetr import SwinUNETR
from monai.networks.nets.unet import UNet
from monai.networks.nets.vista3d import vista3d132
from torch import Tensor, nn

VISTA3D_PARTS = ["image_encoder.encoder", "class_head.image_post_mapping"]


class Operators(nn.Module):
    """One output for each of 29 common operators, so that no error hides behind another's magnitude."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(8)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x: Tensor, index: Tensor) -> dict[str, Tensor]:
        return {
            "adaptive_avg_pool2d": F.adaptive_avg_pool2d(x, 4),
            "add": torch.add(x, x.flip(1), alpha=2),
            "avg_pool2d": F.avg_pool2d(x, 3, stride=2, padding=1),
            "batch_norm": self.norm(x),
            "chunk": x.chunk(2, dim=1)[1],
            "clone": x.clone(),
            "contiguous": x.permute(0, 2, 3, 1).contiguous(),
            "cos": x.cos(),
            "div": x / (x.abs() + 1),
            "dropout": self.dropout(x),
            "elu": F.elu(x, alpha=0.5),
            "flatten": x.flatten(1),
            "hardtanh_": F.hardtanh_(x.clone(), -0.5, 0.5),
            "index_select": x.index_select(1, index),
            "leaky_relu_": F.leaky_relu_(x.clone(), 0.2),
            "matmul": x @ x.transpose(2, 3),
            "max_pool2d": F.max_pool2d(x, 3, stride=2, padding=1),
            "neg": -x,
            "relu_": x.clone().relu_(),
            "repeat": x.repeat(1, 2, 1, 1),
            "sigmoid": x.sigmoid(),
            "size": x * x.size(1),
            "softplus": F.softplus(x),
            "softsign": F.softsign(x),
            "tanh": x.tanh(),
            "to": index.to(x.dtype),
            "transpose": x.transpose(1, 3),
            "unsqueeze": x.unsqueeze(2),
            "view": x.view(x.size(0), 2, -1),
        }


class PillarFeatures(nn.Module):
    """PointPillars' feature net.

    Takes points (1, 4, P, N) as x, y, z in metres and reflectance, counts (1, P), each pillar's grid cell (1, 2, P)
    and a mask (1, 1, P, N) of the real points. Returns (1, 64, P).
    """

    def __init__(self, cell: float = 0.16) -> None:
        super().__init__()
        self.cell = cell
        self.layers = nn.Sequential(nn.Conv2d(9, 64, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU())

    def forward(self, points: Tensor, counts: Tensor, cells: Tensor, mask: Tensor) -> Tensor:
        xyz = points[:, :3]
        mean = xyz.sum(3, keepdim=True) / counts[:, None, :, None]
        centre = (cells[..., None] + 0.5) * self.cell
        features: Tensor = self.layers(torch.cat([points, xyz - mean, xyz[:, :2] - centre], 1) * mask)
        return features.amax(3)


@torch.library.custom_op("benchmarks::unit_pairs", mutates_args=())
def unit_pairs(pairs: Tensor) -> Tensor:
    """L2 normalisation over a last axis of 2: an operator with no ONNX form, and on a GPU a CUDA kernel of its own."""
    if not pairs.is_cuda:
        return F.normalize(pairs, dim=-1)
    return torch.stack(_unit_pairs_kernel()(*pairs.unbind(-1)), -1)


@unit_pairs.register_fake
def _(pairs: Tensor) -> Tensor:
    return pairs.new_empty(pairs.shape)


@cache
def _unit_pairs_kernel() -> Callable[..., tuple[Tensor, Tensor]]:
    """PyTorch compiles it with NVRTC, and launches it on the current stream."""
    source = """template <typename T> void unit_pairs(T x, T y, T& u, T& v) {
        float scale = 1.0f / fmaxf(hypotf(float(x), float(y)), 1e-12f);
        u = T(float(x) * scale);
        v = T(float(y) * scale);
    }"""
    return torch.cuda.jiterator._create_multi_output_jit_fn(source, num_outputs=2)


class BoxRegressor(nn.Module):
    """From images (B, 3, H, W) to a 3D box: dimensions (B, 3), unit orientations (B, 2, 2), confidences (B, 2)."""

    def __init__(self, width: int, own_kernel: bool = False) -> None:
        super().__init__()
        self.own_kernel = own_kernel
        self.backbone = nn.Sequential()
        channels = [3, width, 2 * width, 4 * width, 8 * width, 8 * width]
        for before, after in pairwise(channels):
            self.backbone.extend(
                [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
            )
        self.dimensions, self.orientation, self.confidence = (
            nn.Sequential(nn.Linear(8 * width * 49, 4 * width), nn.LeakyReLU(0.1), nn.Linear(4 * width, outputs))
            for outputs in (3, 4, 2)
        )
        # As after training, each bin's (cos, sin) is near unit length. Normalising a random one magnifies any rounding.
        self.get_parameter("orientation.2.bias").data = torch.tensor([1.0, 0.0, 1.0, 0.0])

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.backbone(images).flatten(1)
        pairs = self.orientation(features).view(-1, 2, 2)
        orientation = unit_pairs(pairs) if self.own_kernel else F.normalize(pairs, dim=2)
        return self.dimensions(features), orientation, self.confidence(features).softmax(1)


@dataclass
class Case:
    """A network, its inputs, and the options of `TRTWrapper` that it needs."""

    module: nn.Module
    inputs: tuple[Tensor, ...]
    shapes: dict[str, list[tuple[int, ...]]] = field(default_factory=dict)
    partition: bool = False


def _operators(small: bool) -> Case:
    side = 16 if small else 256
    return Case(Operators(), (torch.randn(2, 8, side, side), torch.tensor([5, 0, 5])))


def _pillars(small: bool) -> Case:
    pillars, slots = (200, 20) if small else (12000, 100)
    counts = torch.randint(1, slots + 1, (1, pillars))
    cells = torch.randint(0, 432, (1, 2, pillars)).float()
    mask = (torch.arange(slots) < counts[:, None, :, None]).float()
    points = torch.rand(1, 4, pillars, slots)
    points[:, :2] = (cells[..., None] + points[:, :2]) * 0.16
    return Case(PillarFeatures(), (points * mask, counts, cells, mask))


def _boxes(small: bool) -> Case:
    shapes: list[tuple[int, ...]] = [(batch, 3, 224, 224) for batch in (1, 8, 16)]
    return Case(BoxRegressor(4 if small else 64), (torch.rand(2 if small else 16, 3, 224, 224),), {"images": shapes})


def _boxes_with_kernel(small: bool) -> Case:
    return Case(BoxRegressor(4 if small else 64, own_kernel=True), _boxes(small).inputs, partition=True)


def _unet(small: bool) -> Case:
    channels, side = ((4, 8, 16), 16) if small else ((16, 32, 64, 128, 256), 96)
    network = UNet(3, 1, 2, channels, strides=(2,) * (len(channels) - 1), num_res_units=2)
    return Case(network, (torch.rand(1, 1, side, side, side),))


def _segresnet(small: bool) -> Case:
    if small:
        return Case(SegResNet(blocks_down=(1, 1), blocks_up=(1,)), (torch.rand(1, 1, 16, 16, 16),))
    return Case(SegResNet(init_filters=16), (torch.rand(1, 1, 96, 96, 96),))


def _dynunet(small: bool) -> Case:
    filters, side = ([16, 32, 64], 16) if small else ([32, 64, 128, 256, 320], 96)
    strides = [1] + [2] * (len(filters) - 1)
    network = DynUNet(3, 1, 2, [3] * len(filters), strides, strides[1:], filters)
    return Case(network, (torch.rand(1, 1, side, side, side),))


def _swin(small: bool) -> Case:
    if small:
        return Case(SwinUNETR(1, 2, feature_size=12, depths=(2, 1, 1, 1), spatial_dims=2), (torch.rand(1, 1, 64, 64),))
    return Case(SwinUNETR(1, 14, feature_size=48), (torch.rand(1, 1, 96, 96, 96),))


def _vista3d_part(index: int, channels: int) -> Callable[[bool], Case]:
    def make(small: bool) -> Case:
        side = 32 if small else 128
        return Case(vista3d132().get_submodule(VISTA3D_PARTS[index]), (torch.rand(1, channels, side, side, side),))

    return make


CASES: dict[str, Callable[[bool], Case]] = {
    "operators": _operators,
    "pointpillars": _pillars,
    "box-regressor": _boxes,
    "box-own-kernel": _boxes_with_kernel,
    "unet": _unet,
    "segresnet": _segresnet,
    "dynunet": _dynunet,
    "vista3d-encoder": _vista3d_part(0, 1),
    "vista3d-class-head": _vista3d_part(1, 48),
    "swin-unetr": _swin,
}


def make_case(name: str, small: bool) -> Case:
    """A network in eval mode and its inputs, both in FP32 on the CPU."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        case = CASES[name](small)
        for module in case.module.modules():
            if isinstance(module, nn.BatchNorm2d):  # a fresh one does nothing
                module.get_buffer("running_mean").normal_(0, 0.1)
                module.get_buffer("running_var").uniform_(0.1, 1)
    case.module.eval()
    return case
