"""The pipelines that are compared, behind one interface."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from vista3d_trt import InferClass
from vista3d_trt.scripts.common.paths import CONFIGS
from vista3d_trt.scripts.network.features import FeatureNet, InstanceNorm, placed
from vista3d_trt.scripts.network.runner import FeatureRunner
from vista3d_trt.scripts.network.window import Features

from trt_wrapper import status, trt_wrap

from . import stock
from .models import VISTA3D_PARTS


@dataclass(frozen=True)
class Work:
    folder: Path
    scan: Path
    checkpoint: Path
    device: str
    patch: int
    repeats: int

    def window(self) -> Tensor:
        return torch.rand([self.patch] * 3, generator=torch.Generator().manual_seed(0)).to(self.device)

    def cache(self, name: str) -> AbstractContextManager[Any]:
        """Other kernels and plans than the run's own. Engines stay shared."""
        return patch.dict(os.environ, XDG_CACHE_HOME=str(self.folder / "caches" / name))

    def settings(self, output: Path, **overrides: Any) -> dict[str, Any]:
        """For `InferClass`, or for its command."""
        paths = {
            "infer#ckpt_name": self.checkpoint,
            "infer#output_path": output,
            "engine_cache": self.folder / "engines",
        }
        paths["infer#log_output_file"] = self.folder / "inference.log"
        return {"device": self.device, "patch_size": [self.patch] * 3, **paths, **overrides}


class Baseline:
    """The stock pipeline. With `engines`, upstream's design: plain engines for two of its submodules."""

    def __init__(self, work: Work, output: Path, amp: bool, engines: bool = False) -> None:
        self.network = stock.load(work.checkpoint, work.device)
        if engines:
            # Upstream checks no engine, and the table has its agreement.
            trt_wrap(self.network, VISTA3D_PARTS, cache_dir=work.folder / "engines", fallback=False, tolerance=0.2)
        self.backend = f"{'TensorRT' if engines else 'PyTorch'} on {work.device}, {'FP16 autocast' if amp else 'FP32'}"
        self._stock, self._output = stock.Stock(self.network, work.device, amp, [work.patch] * 3), output
        self._image: Any = None

    def segment(self, scan: Path) -> tuple[Path, dict[str, float]]:
        return self._stock.segment(scan, self._output)

    def window(self, window: Tensor) -> Tensor:
        logits: Tensor = self._stock.window(window[None, None])
        return logits

    def click(self, scan: Path, points: list[list[int]]) -> Tensor:
        if len(points) == 1:
            self._image, self._previous = self._stock.prepare(scan), None
        options = {"prev_mask": self._previous, "point_start": len(points) - 1}
        self._previous, prompt = self._stock.click_logits(self._image, points, [1] * len(points), **options)
        mask: Tensor = self._stock.labels(self._image, self._previous.to(self._stock.device, copy=True), **prompt)
        return mask

    def engines(self) -> list[Any]:
        return [engine for record in status(self.network) for engine in record.engines]


class Product:
    """`InferClass`, as users call it."""

    def __init__(self, work: Work, output: Path, overlay: str | None = None, **overrides: Any) -> None:
        configs = [CONFIGS / "infer.yaml", *([CONFIGS / overlay] if overlay else [])]
        self.model = InferClass(configs, **work.settings(output, **overrides))
        self.segmenter = self.model._model.segmenter()

    @property
    def backend(self) -> str:
        return self.model.backend

    def segment(self, scan: Path) -> tuple[Path, dict[str, float]]:
        written, s = self.model.infer_everything(scan), self.model.last_seconds
        return written, {
            "prepare": s["read"] + s["prepare"],
            "windows": s["windows"],
            "finish": s["restore"] + s["write"],
        }

    def window(self, window: Tensor) -> Tensor:
        with torch.no_grad():
            return self.segmenter.features(window)

    def click(self, scan: Path, points: list[list[int]]) -> Tensor:
        return self.model.infer(scan, points, [1] * len(points), point_start=len(points) - 1)

    def engines(self) -> list[Any]:
        return [engine for record in status(self.segmenter.features.wrapped) for engine in record.engines]


class _VarMeanNorm(nn.Module):
    """Instance norm in the form that `torch.compile` fuses, and that keeps channels last."""

    def __init__(self, norm: InstanceNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x.float(), (2, 3, 4), correction=0, keepdim=True)
        y = (x - mean) * torch.rsqrt(variance + 1e-5)
        if self.norm.weight is not None and self.norm.bias is not None:
            y = y * self.norm.weight[:, None, None, None] + self.norm.bias[:, None, None, None]
        return y.to(x.dtype)


class _CompiledRunner(FeatureRunner):
    def _build(self) -> Callable[[Tensor], Features]:
        net: Any = placed(self._net, self._backend.device, self._backend.dtype)
        for parent in list(net.modules()):
            for name, child in parent.named_children():
                if isinstance(child, InstanceNorm):
                    setattr(parent, name, _VarMeanNorm(child))
        layers: FeatureNet = net.to(memory_format=torch.channels_last_3d)
        torch.backends.cudnn.benchmark = True
        compiled = torch.compile(
            lambda x: layers(x[None, ..., None].permute(0, 4, 1, 2, 3))[0].permute(1, 2, 3, 0).contiguous()
        )
        return lambda window: Features.of(compiled(window))


class Compiled(Product):
    """The rival: our pipeline, with `torch.compile` running the network."""

    def __init__(self, work: Work, output: Path) -> None:
        super().__init__(work, output, trt=False, rewrites={"graph": False})
        self.segmenter.features.__class__ = _CompiledRunner

    @property
    def backend(self) -> str:
        return super().backend.replace("PyTorch with fused kernels", "torch.compile")


TRUTH, STOCK = "stock FP32", "stock FP16"
Contenders = dict[str, Callable[[Work, Path], Baseline | Product]]
CONTENDERS: dict[str, Contenders] = {
    "cuda": {
        TRUTH: partial(Baseline, amp=False),
        STOCK: partial(Baseline, amp=True),
        "upstream's design": partial(Baseline, amp=True, engines=True),
        "torch.compile": Compiled,
        "trt: true": partial(Product, trt=True),
        "trt: false": partial(Product, trt=False),
        "fast.yaml": partial(Product, overlay="fast.yaml", trt=False),
    },
    "cpu": {
        TRUTH: partial(Baseline, amp=False),
        "trt: false": partial(Product, trt=False),
        "BF16": partial(Product, trt=False, cpu_precision="bf16"),
    },
}
