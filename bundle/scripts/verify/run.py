"""Runs one scan through our pipeline and through stock MONAI in FP32."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from ..anatomy.prompts import Prompt
from ..common.errors import InputError, ResourceError
from ..common.logs import log
from ..config.settings import Settings
from ..network.architecture import build_network
from ..network.weights import load_network
from ..outputs.result import Result
from ..runtime.job import Job, run_job, run_logged
from ..runtime.model import Model
from ..segment.device import attempt
from .agreement import Agreement, compare
from .stock import StockPipeline, preparation
from .stock_input import stock_input


@dataclass(frozen=True, eq=False)
class Verification:
    """Our result, and how it compares with stock's."""

    result: Result
    agreement: Agreement
    device: torch.device
    our_seconds: float
    stock_seconds: float
    stock_read_the_file: bool
    """Whether stock MONAI read the file. If not, it got our reader's voxels, and its time leaves out the reading."""
    stock_got_it_upright: bool
    """Whether stock got the scan without its rotation and origin, so that both sides have one working grid."""


def verify(model: Model, path: Path, prompt: Prompt) -> Verification:
    """Segment a scan both ways, and write nothing. Times run from the file to the labels, with the model loaded.

    Stock gets the settings that define a result: the pipeline, window size, spacing and edited transforms. It gets
    none that trade accuracy for speed.
    """
    job = Job(path, prompt, transient=False)
    result = run_logged(model, job)
    device = model.segmenter().device
    our_seconds = sum(seconds for stage, seconds in result.seconds.items() if stage != "load")
    if device.type == "cuda":  # Setting up took most of that time.
        began = time.perf_counter()
        result = run_job(model, job)
        our_seconds = time.perf_counter() - began

    log.info("Running stock MONAI in FP32, which takes longer.")
    stock = _stock_pipeline(model.settings, device)
    if device.type == "cuda":
        blank = torch.zeros(1, 1, *stock.patch_size)
        attempt(lambda _: stock.window(blank.to(device), prompt.class_ids).cpu(), device)
    began = time.perf_counter()
    given = stock_input(path, result.volume, model.settings)
    theirs = attempt(lambda place: _stock_layers(stock, given.image, prompt, place), device)
    stock_seconds = time.perf_counter() - began

    agreement = compare([(result.layers.arrays[level], labels) for level, labels in theirs.items()])
    return Verification(result, agreement, device, our_seconds, stock_seconds, given.read_by_monai, given.set_upright)


def _stock_pipeline(settings: Settings, device: torch.device) -> StockPipeline:
    """MONAI's module with the user's weights, and the transforms that the settings define."""
    model = settings.model
    network = build_network(model.architecture).eval()
    network.load_state_dict(load_network(model.architecture, model.checkpoint).tensors)
    if model.transforms is None:
        steps = preparation(model.pipeline, model.spacing)
    elif model.transforms.key == "image":
        steps = [model.transforms.compose]
    else:
        raise InputError("With an edited transforms_infer, verify needs the image_key `image`. Rename the key.")
    on_device = attempt(lambda _: network.to(device), device)
    return StockPipeline(on_device, str(device), False, model.patch_size, model.pipeline, steps)


def _stock_layers(stock: StockPipeline, loaded: Any, prompt: Prompt, place: torch.device) -> dict[int, NDArray[Any]]:
    """Stock's labels for each layer of the prompt, by level. The logits are blended on `place`."""
    image = stock.prepare(loaded.clone()).to(place)
    class_ids = [class_id for layer in prompt.layers.values() for class_id in layer]
    if place.type == "cpu":
        _check_host_memory(len(class_ids) * math.prod(image.shape))
    logits = stock.class_logits(image, class_ids)
    layers = {}
    first = 0
    for level, ids in prompt.layers.items():
        labels = stock.labels(image, logits[:, first : first + len(ids)], label_prompt=torch.tensor(ids))
        layers[level] = labels.as_tensor()[0].nan_to_num().short().cpu().numpy()
        first += len(ids)
    return layers


def _check_host_memory(logits: int) -> None:
    """Refuse a run that the system would kill. Stock holds every class's FP32 logits at once, with temporaries."""
    needed = 2 * 4 * logits
    if hasattr(os, "sysconf") and needed > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise ResourceError(
            f"Stock MONAI would need about {needed / 1e9:.0f} GB of memory for this scan, more than this machine has. "
            "Name fewer classes with --classes, or use a shorter scan."
        )
