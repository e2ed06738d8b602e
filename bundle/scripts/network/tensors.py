"""A network as its tensors, under MONAI's names."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Network(Protocol):
    """`Weights`, or MONAI's `VISTA3D`."""

    def state_dict(self, *, keep_vars: bool) -> Mapping[str, Tensor]: ...


@dataclass(frozen=True, eq=False)
class Weights:
    """The tensors of a network, or with `/`, of one of its modules."""

    tensors: Mapping[str, Tensor]

    @classmethod
    def of(cls, network: Network) -> "Weights":
        return cls(network.state_dict(keep_vars=True))

    def state_dict(self, *, keep_vars: bool = False) -> Mapping[str, Tensor]:
        return self.tensors

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __truediv__(self, module: str) -> "Weights":
        prefix = f"{module}."
        return Weights({key.removeprefix(prefix): t for key, t in self.tensors.items() if key.startswith(prefix)})

    def numbered(self, modules: str) -> "list[Weights]":
        """The members of a list of modules."""
        members = (self / f"{modules}.{n}" for n in itertools.count())
        return list(itertools.takewhile(lambda member: member.tensors, members))

    def pair(self) -> tuple[Tensor, Tensor]:
        return self["weight"], self["bias"]

    def linear(self, module: str, x: Tensor) -> Tensor:
        # `functional.linear` searches for a kernel for each new number of rows, which takes longer than the product.
        return x @ self[f"{module}.weight"].T + self[f"{module}.bias"]
