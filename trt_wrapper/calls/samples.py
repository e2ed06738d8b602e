"""Inputs that can tell a wrong engine from a right one, which a warm-up on zeros cannot."""

import torch

from .arguments import Call

_SAMPLED = 4099  # about how many elements are looked at; a prime, so that they seldom fall in one column
_FLAT_SHARE = 0.9


def varied(call: Call) -> Call:
    """The call itself; or, if some of its tensors hold nearly one value throughout, one with noise in their place."""
    flat = [_is_flat(tensor) for tensor in call.tensors]
    if not any(flat):
        return call
    generator = torch.Generator(call.device).manual_seed(0)  # the caller's random numbers are left alone
    return call.with_tensors(
        [_noise(tensor, generator) if is_flat else tensor for tensor, is_flat in zip(call.tensors, flat, strict=True)]
    )


def any_varies(outputs: list[torch.Tensor]) -> bool:
    """Whether a result could show a fault, which one that is a single value throughout may not."""
    return any(tensor.numel() < 2 or bool((tensor != tensor.flatten()[0]).any()) for tensor in outputs)


def _is_flat(tensor: torch.Tensor) -> bool:
    if tensor.numel() < 2 or tensor.is_complex():
        return False
    values = tensor.detach().flatten()[:: tensor.numel() // _SAMPLED | 1].float()
    return bool((values == values.median()).float().mean() > _FLAT_SHARE)


def _noise(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Values between 0 and the tensor's own extreme, so that an index stays valid. Zeros get values from 0 to 1."""
    uniform = torch.rand(tensor.shape, generator=generator, device=tensor.device)
    low, high = (float(value) for value in torch.aminmax(tensor.detach().float()))
    extreme = max(low, high, key=abs)
    if tensor.is_floating_point():
        return (uniform * (extreme or 1)).to(tensor.dtype)
    if tensor.dtype in (torch.bool, torch.uint8):  # masks and images
        extreme = max(extreme, 1)
    return (uniform * extreme).round().to(tensor.dtype)


def resized(call: Call, shapes: dict[int, tuple[int, ...]]) -> Call:
    """The call with some tensors, by index, cut or repeated to these shapes."""
    tensors = list(call.tensors)
    for index, shape in shapes.items():
        for axis, size in enumerate(shape):
            positions = torch.arange(size, device=call.device) % tensors[index].shape[axis]
            tensors[index] = tensors[index].index_select(axis, positions)
    return call.with_tensors(tensors)
