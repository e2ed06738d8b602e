"""A network as its tensors, under MONAI's names."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Network(Protocol):
    """Anything that holds VISTA3D's tensors: `Weights`, or MONAI's `VISTA3D`."""

    def state_dict(self, *, keep_vars: bool) -> Mapping[str, Tensor]: ...


@dataclass(frozen=True, eq=False)
class Weights:
    """The tensors of a network, by name. `weights / "encoder"` gives those of one of its modules."""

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
        """The weights of each member of a list of modules."""
        members = (self / f"{modules}.{n}" for n in itertools.count())
        return list(itertools.takewhile(lambda member: member.tensors, members))

    def linear(self, module: str, x: Tensor) -> Tensor:
        """Apply the linear layer of that name to `x`."""
        # `functional.linear` searches for a kernel for each new number of rows, which takes longer than the product.
        return x @ self[f"{module}.weight"].T + self[f"{module}.bias"]
