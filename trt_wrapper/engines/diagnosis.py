"""Finding the layer at which an engine leaves its module, with Polygraphy."""

import importlib.util
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

INSTALL = "Run `pip install polygraphy` to have the layer at fault found and repaired."
_CONTEXT = 2  # layers that the report shows on each side of the one at fault


def is_available() -> bool:
    return importlib.util.find_spec("polygraphy") is not None


def layer_errors(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> list[float]:
    """The relative L2 error of each layer's sample. Only the child imports Polygraphy, which takes over logging."""
    from polygraphy.comparator import Comparator, IterationResult, L2CompareFunc, RunResults
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    expected = [tensor.double() for tensor in expected]
    masks = [tensor.isfinite() for tensor in expected]
    norms = [float(tensor[mask].norm()) or 1.0 for tensor, mask in zip(expected, masks, strict=True)]
    runs = RunResults()
    for name, tensors in (("engine", actual), ("PyTorch", expected)):
        scaled = [t.cpu().double().where(mask, 0) / norm for t, mask, norm in zip(tensors, masks, norms, strict=True)]
        outputs = {f"layer_{index}": tensor.numpy() for index, tensor in enumerate(scaled)}
        runs.append((name, [IterationResult(outputs, runner_name=name)]))
    (accuracy,) = Comparator.compare_accuracy(runs, compare_func=L2CompareFunc())
    (layers,) = accuracy["engine", "PyTorch"]
    errors = [float(result.l2_norm) for result in layers.values()]
    return [math.inf if math.isnan(error) else error for error in errors]


@dataclass(frozen=True)
class Diagnosis:
    """Where an engine diverges."""

    report: str  #: A sentence that names the layer, and then the errors of the layers around it, one on each line.
    suspects: list[str]  #: The paths of that layer and of the others of its class, whose faults it would hide.
    feeder: str | None  #: The layer that ran just before it, whose rounding it may only have magnified.


def diagnose(module: nn.Module, paths: list[str], errors: list[float], tolerance: float) -> Diagnosis:
    """Blame the layer that multiplies the error most, among those that run before it passes the tolerance."""
    layers = dict(module.named_modules())
    past = next((index for index, error in enumerate(errors) if error > tolerance), len(errors) - 1)
    noise = tolerance / 10
    growth = [errors[index] / max([noise, *errors[:index]]) for index in range(past + 1)]
    culprit = growth.index(max(growth))

    def describe(path: str) -> str:
        kind = type(layers[path]).__name__
        return f"'{path}' ({kind})" if path else f"the forward of {kind} itself"

    before = max(errors[:culprit], default=0)
    lines = [
        f"Polygraphy finds that it first diverges in {describe(paths[culprit])}, "
        f"where the error grows from {before:.2g} to {errors[culprit]:.2g}."
    ]
    shown = range(max(culprit - _CONTEXT, 0), min(culprit + _CONTEXT + 1, len(paths)))
    lines += [f"  {errors[index]:8.2g}  {describe(paths[index])}" for index in shown]
    suspects = [path for path in dict.fromkeys(paths) if type(layers[path]) is type(layers[paths[culprit]]) and path]
    return Diagnosis("\n".join(lines), suspects if paths[culprit] else [""], paths[culprit - 1] if culprit else None)
