"""Recognising the layers that can be fused, by their PyTorch operators and never by a module's class."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from ..export.operations import Operation, Slot
from ..kernels.convolution import Geometry
from . import graph
from .remainder import ChannelsLastOperation

#: The operators that may be a 3D convolution.
CONVOLUTIONS = {"conv3d", "conv_transpose3d", "convolution"}
#: Operators that change at most a tensor's layout or float type.
_COPIES = {"alias", "clone", "contiguous", "detach", "to", "_to_copy", "type_as"}
#: Operators with no kernel of ours, that PyTorch runs on a sample as it lies, channels last.
_ANY_LAYOUT = {
    *("max_pool3d", "avg_pool3d", "upsample_nearest3d", "_upsample_nearest_exact3d", "pad"),
    *("elu", "gelu", "hardswish", "mish", "relu6", "selu", "silu"),
}


class NoMatchError(Exception):
    """The operation is no layer that can be fused."""


class Arguments(Protocol):
    """What a trace's slots stand for. The methods raise `NoMatchError` where a slot is something else."""

    def is_volume(self, slot: Any) -> bool:
        """Whether the value is channels last already."""

    def volume(self, slot: Any) -> graph.Volume:
        """The value as a volume, converted if need be."""

    def weight(self, slot: Any) -> str:
        """The name of a parameter or a buffer."""

    def shape_of(self, slot: Any) -> tuple[int, ...]: ...


def recognise(operation: Operation, shape: graph.Shape, arguments: Arguments) -> graph.Volume:
    """The layer that computes the operation's result, which has that shape.

    A convolution starts the channels-last part of a network. Any other layer only continues it.
    """
    name = operation.short_name.removesuffix("_")
    given = operation.named_arguments()
    match = _Match(given, shape, arguments)
    if name in CONVOLUTIONS:
        return match.conv(transposed=given.get("transposed", name == "conv_transpose3d"))
    slots = list(map(Slot, operation.reads()))
    _require(any(map(arguments.is_volume, slots)))
    if name in _COPIES or ("dropout" in name and not given["train"]):
        _require(arguments.is_volume(slots[0]))
        return arguments.volume(slots[0])
    _require(shape.channels % 8 == 0)  # Other counts, as of class scores, go on in the module's own precision.
    _require(name != "pad" or _pads_within_a_sample(given))
    if name in _ANY_LAYOUT and len(slots) == 1:
        return graph.OpaqueLayer((arguments.volume(slots[0]),), shape, ChannelsLastOperation(operation.out_of_place()))
    _require(name in _LAYERS)
    return _LAYERS[name](match)


def _pads_within_a_sample(given: dict[str, Any]) -> bool:
    """Whether a padding leaves the batch axis alone, and has a value that a sample's FP16 can hold."""
    pads_the_batch = len(given["pad"]) > 8  # It has two numbers for each axis, from the last one backwards.
    return not pads_the_batch and abs(given["value"] or 0) <= torch.finfo(torch.float16).max


def _require(condition: object) -> None:
    if not condition:
        raise NoMatchError


class _Match:
    """One operation's arguments, by their names in its schema, and the layers that they can make."""

    def __init__(self, given: dict[str, Any], shape: graph.Shape, arguments: Arguments) -> None:
        self._given = given
        self._shape = shape
        self._arguments = arguments

    def conv(self, transposed: bool) -> graph.Volume:
        given = self._given
        weight = self._arguments.weight(given["weight"])
        bias = self._optional_weight("bias")
        kernel = self._arguments.shape_of(given["weight"])[2:]
        stride, dilation = _triple(given["stride"]), _triple(given["dilation"])
        padding = given["padding"]
        if isinstance(padding, str):
            reaches = [
                step * (taps - 1) if padding == "same" else 0 for step, taps in zip(dilation, kernel, strict=True)
            ]
            _require(all(reach % 2 == 0 for reach in reaches))
            padding = [reach // 2 for reach in reaches]
        output_padding = _triple(given["output_padding"] if transposed else 0)
        geometry = Geometry(kernel, stride, _triple(padding), dilation, transposed, output_padding, given["groups"])
        return graph.Conv(self._volumes("input"), self._shape, geometry, weight, bias)

    def instance_or_batch_norm(self) -> graph.Volume:
        if self._given.get("use_input_stats"):
            _require(self._given["running_mean"] is None)
            return self._norm()
        _require(not self._given.get("training"))
        mean, variance = (self._arguments.weight(self._given[name]) for name in ("running_mean", "running_var"))
        return self._norm(running=(mean, variance))

    def group_norm(self) -> graph.Volume:
        return self._norm(self._shape.channels // self._given["num_groups"])

    def relu(self) -> graph.Volume:
        return graph.Activation(self._volumes("self"), self._shape, float(self._given.get("negative_slope", 0)))

    def prelu(self) -> graph.Volume:
        slopes = self._arguments.weight(self._given["weight"])
        return graph.Activation(self._volumes("self"), self._shape, slopes=slopes)

    def add(self) -> graph.Volume:
        _require(self._given.get("alpha") == 1)
        terms = self._volumes("self", "other")
        _require(all(term.shape == self._shape for term in terms))
        return graph.Add(terms, self._shape)

    def cat(self) -> graph.Volume:
        _require(self._given["dim"] in (1, -4))
        return graph.Concat(tuple(map(self._arguments.volume, self._given["tensors"])), self._shape)

    def upsample(self) -> graph.Volume:
        (x,) = self._volumes("input" if "input" in self._given else "self")
        factors = self._given.get("scale_factors") or [self._given.get(f"scales_{axis}") for axis in "dhw"]
        # PyTorch places the samples by the factor, which may differ from the ratio of the sizes.
        axes = zip(factors, x.shape.size, self._shape.size, strict=True)
        _require(all(factor is None or factor * before == after for factor, before, after in axes))
        return graph.Upsample((x,), self._shape, self._given["align_corners"])

    def _norm(self, group_channels: int = 1, running: tuple[str, str] | None = None) -> graph.Volume:
        gamma, beta = self._optional_weight("weight"), self._optional_weight("bias")
        eps = self._given["eps"]
        return graph.Normalisation(self._volumes("input"), self._shape, gamma, beta, eps, group_channels, running)

    def _volumes(self, *names: str) -> tuple[graph.Volume, ...]:
        return tuple(self._arguments.volume(self._given[name]) for name in names)

    def _optional_weight(self, name: str) -> str | None:
        return None if self._given[name] is None else self._arguments.weight(self._given[name])


_LAYERS: dict[str, Callable[[_Match], graph.Volume]] = {
    "instance_norm": _Match.instance_or_batch_norm,
    "batch_norm": _Match.instance_or_batch_norm,
    "group_norm": _Match.group_norm,
    "relu": _Match.relu,
    "leaky_relu": _Match.relu,
    "prelu": _Match.prelu,
    "add": _Match.add,
    "cat": _Match.cat,
    "concat": _Match.cat,
    "concatenate": _Match.cat,
    "upsample_trilinear3d": _Match.upsample,
}


def _triple(value: int | Sequence[int]) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * 3 if len(values) == 1 else values
