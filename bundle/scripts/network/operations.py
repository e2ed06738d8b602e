"""The operations that a fused network is made of, as their plain twins."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..kernels import plain
from ..kernels.values import Convolution, Kind

Size = tuple[int, ...]


class Operations:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    @cached_property
    def sums(self) -> plain.Sums:
        return plain.Sums()

    @cached_property
    def ends(self) -> plain.Ends:
        return plain.Ends()

    @cached_property
    def blending(self) -> plain.Blending:
        return plain.Blending()

    def convolution(self, kind: Kind, weight: Tensor, size: Size) -> Convolution:
        """For inputs of `size`."""
        return plain.Library(kind, self.placed(weight), self.sums)

    def headed(self, weight: Tensor, head: Sequence[Tensor], size: Size) -> Convolution:
        """A convolution of stride 1 and then the head, a weight and a bias. It gives no moments."""
        convolve, ends, placed = self.convolution("same", weight, size), self.ends, list(map(self.placed, head))
        return lambda x, norm, skip, moments: ends.head(convolve(x, norm, skip, None), *placed)

    def placed(self, weight: Tensor) -> Tensor:
        return weight.detach().to(self.device).to(self.dtype).contiguous()
