"""The pipelines that are compared, behind one interface."""

import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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
from vista3d_trt.scripts.runtime.scan import OpenScan

from trt_wrapper import status, trt_wrap

from . import stock
from .models import VISTA3D_PARTS

TRUTH = "stock FP32"
STOCK = "stock FP16"
UPSTREAM = "upstream's design"
COMPILED = "torch.compile"
DEFAULT = "default"
ENGINE = "trt: true"
NO_ENGINE = "trt: false"
NEEDS_WARM_CACHES = (UPSTREAM, COMPILED)
"""The rivals, whose engines and kernels are built before anything is timed. Ours are built by a timed first command."""


@dataclass(frozen=True)
class Work:
    """What every pipeline of a run is given."""

    folder: Path
    """The folder for copies, results and caches."""
    scan: Path
    checkpoint: Path
    device: str
    patch: int
    """The window's side."""
    repeats: int
    stages: bool = False
    """Whether to profile the default pipeline."""

    def window(self) -> Tensor:
        """A seeded random window on the device."""
        return torch.rand([self.patch] * 3, generator=torch.Generator().manual_seed(0)).to(self.device)

    def new_copy(self, folder: str = "copies") -> Path:
        """The scan under a new name, so that no pipeline has seen the file."""
        (self.folder / folder).mkdir(exist_ok=True)
        suffix = ".nii.gz" if self.scan.suffix.lower() == ".gz" else ".nii"
        return Path(shutil.copyfile(self.scan, self.folder / folder / f"{uuid.uuid4().hex}{suffix}"))

    def new_output(self) -> Path:
        """A folder for results that does not exist yet."""
        return self.folder / "results" / uuid.uuid4().hex

    def cache(self, name: str) -> AbstractContextManager[Any]:
        """Within this block, kernels and plans go to a cache of that name. Engines stay shared."""
        return patch.dict(os.environ, XDG_CACHE_HOME=str(self.folder / "caches" / name))

    def cache_of(self, pipeline: str) -> AbstractContextManager[Any]:
        """The cache for a pipeline's timed runs. `trt: true` has its own, so that its first command finds it empty."""
        return self.cache(ENGINE) if pipeline == ENGINE else nullcontext()

    def settings(self, output: Path, **overrides: Any) -> dict[str, Any]:
        """Our settings, as keywords of `InferClass` or values of `--set`."""
        return {
            "device": self.device,
            "patch_size": [self.patch] * 3,
            "infer#ckpt_name": self.checkpoint,
            "infer#output_path": output,
            "infer#log_output_file": self.folder / "inference.log",
            "engine_cache": self.folder / "engines",
            **overrides,
        }


class Baseline:
    """The stock pipeline. With `engines`, upstream's design: plain engines for two of its submodules."""

    def __init__(self, work: Work, output: Path, amp: bool, engines: bool = False) -> None:
        self.network = stock.load(work.checkpoint, work.device)
        if engines:
            # Upstream checks no engine, and the table has its agreement.
            trt_wrap(
                self.network,
                VISTA3D_PARTS,
                backend="tensorrt",
                cache_dir=work.folder / "engines",
                fallback=False,
                tolerance=0.2,
            )
        self.backend = f"{'TensorRT' if engines else 'PyTorch'} on {work.device}, {'FP16 autocast' if amp else 'FP32'}"
        self._stock = stock.Stock(self.network, work.device, amp, [work.patch] * 3)
        self._output = output
        self._previous: Any = None
        self._image: Any = None

    def segment(self, scan: Path) -> tuple[Path, dict[str, float]]:
        return self._stock.segment(scan, self._output)

    def window(self, window: Tensor) -> Tensor:
        logits: Tensor = self._stock.window(window[None, None], stock.EVERYTHING)
        return logits

    def click(self, scan: Path, points: list[list[int]]) -> Tensor:
        """Refine the last mask with the last of `points`. A lone point starts afresh."""
        if len(points) == 1:
            self._image = self._stock.prepare(scan)
            self._previous = None
        options = {"prev_mask": self._previous, "point_start": len(points) - 1}
        self._previous, prompt = self._stock.click_logits(self._image, points, [1] * len(points), **options)
        mask: Tensor = self._stock.labels(self._image, self._previous.to(self._stock.device, copy=True), **prompt)
        return mask

    def engines(self) -> list[Any]:
        return [engine for record in status(self.network) for engine in record.engines]


class Product:
    """Our pipeline, with the default settings but for those of `config`, a file of the bundle, and `overrides`."""

    def __init__(self, work: Work, output: Path, config: str | None = None, **overrides: Any) -> None:
        self.model = InferClass(CONFIGS / config if config else None, **work.settings(output, **overrides))
        self.segmenter = self.model._model.segmenter()

    @property
    def backend(self) -> str:
        return self.model.backend

    def segment(self, scan: Path) -> tuple[Path, dict[str, float]]:
        """Segment from file to file. Reading overlaps the windows, so `prepare` is only the time before the first."""
        written = self.model.infer_everything(scan)
        seconds = self.model.last_seconds
        finish = seconds["restore"] + seconds["write"]
        prepare = seconds["total"] - seconds["windows"] - finish
        return written, {"prepare": prepare, "windows": seconds["windows"], "finish": finish}

    def open(self, scan: Path) -> OpenScan:
        """What `Vista3d.open` returns, on this pipeline's loaded model."""
        return self.model._model.open(scan)

    def forget(self) -> None:
        """Empty the caches of earlier clicks."""
        self.model._model.forget()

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
    """Runs a window through `torch.compile`, channels last."""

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
        return lambda window: Features.of(compiled(window.to(self._backend.dtype)))


class Compiled(Product):
    """The rival: our pipeline, with `torch.compile` running the network."""

    def __init__(self, work: Work, output: Path) -> None:
        super().__init__(work, output, trt=False, rewrites={"graph": False})
        self.segmenter.features.__class__ = _CompiledRunner

    @property
    def backend(self) -> str:
        return super().backend.replace("PyTorch with fused kernels", "torch.compile")


Contenders = dict[str, Callable[[Work, Path], Baseline | Product]]
CONTENDERS: dict[str, Contenders] = {
    "cuda": {
        STOCK: partial(Baseline, amp=True),
        TRUTH: partial(Baseline, amp=False),
        UPSTREAM: partial(Baseline, amp=True, engines=True),
        COMPILED: Compiled,
        DEFAULT: Product,
        ENGINE: partial(Product, config="infer.yaml"),
        NO_ENGINE: partial(Product, trt=False),
        "fast.yaml": partial(Product, config="fast.yaml"),
    },
    "cpu": {
        TRUTH: partial(Baseline, amp=False),
        DEFAULT: Product,
        "BF16": partial(Product, cpu_precision="bf16"),
    },
}
"""By device and name, what makes each pipeline from the work and an output folder."""
