"""MONAI's `MetaTensor`: an engine gets its values, and the results get the metadata that the module would give them."""

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..errors import LastingError

_MARK = "_trt_source"
_REMEDY = "Wrap the submodules that do not, or pass plain tensors (x.as_tensor())."


def is_carried_by(value: Any) -> bool:
    """Whether the value is a MetaTensor. Whoever holds one has imported MONAI, so we never have to."""
    return type(value) is getattr(sys.modules.get("monai.data.meta_tensor"), "MetaTensor", None)


def manner(tensor: Any) -> Hashable:
    """What decides how MONAI passes this tensor's metadata on."""
    return tensor.is_batch, sys.modules["monai.data.meta_obj"].get_track_meta()


def attach(values: torch.Tensor, source: Any, kind: Any = None) -> torch.Tensor:
    """The values with the source's metadata, as after any operation on the source."""
    tensor: Any = values.as_subclass(kind or type(source))
    result: torch.Tensor = tensor.copy_meta_from(source, copy_attr=not source.is_batch)
    return result


class Tracker:
    """Follows metadata through one run of a module, to learn which input's each output gets."""

    def __init__(self, given: Sequence[Any]) -> None:
        self._given = {index: tensor for index, tensor in enumerate(given) if is_carried_by(tensor)}
        self._depth = 0  # how many of MONAI's own operations are running
        self._used = False  # whether anything else has read metadata
        self._kind = self._watched(type(next(iter(self._given.values())))) if self._given else None

    def _watched(self, base: Any) -> type:
        """A MetaTensor that tells us when its metadata is read by anything but MONAI's own passing on."""
        tracker = self

        class Watched(base):  # type: ignore[misc]
            def __getattribute__(self, name: str) -> Any:
                if not tracker._depth and (name == "__dict__" or name in object.__getattribute__(self, "__dict__")):
                    tracker._used = True
                return super().__getattribute__(name)

            @classmethod
            def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
                with tracker._passing_on():
                    return super().__torch_function__(*args, **kwargs)

            def clone(self, **kwargs: Any) -> torch.Tensor:
                with tracker._passing_on():
                    return attach(self.as_tensor().clone(**kwargs), self)

        return Watched

    @contextmanager
    def _passing_on(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def mark(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Give the inputs their metadata, and a mark that MONAI passes on with it."""
        with self._passing_on():
            for index, given in self._given.items():
                inputs[index] = attach(inputs[index], given, self._kind)
                vars(inputs[index]).update({_MARK: index, "_meta": dict(given.meta)})  # the module may write to it
        return inputs

    def strip(self, outputs: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[int | None]]:
        """The outputs' values; and for each, the input whose metadata it has."""
        if self._used:
            raise LastingError(f"The module uses the metadata of a MetaTensor, which an engine cannot. {_REMEDY}")
        sources = [self._source(tensor) if type(tensor) is self._kind else None for tensor in outputs]
        values = [tensor.as_subclass(torch.Tensor) if type(tensor) is self._kind else tensor for tensor in outputs]
        return values, sources

    def _source(self, output: torch.Tensor) -> int:
        state = dict(vars(output))
        index: int = state.pop(_MARK, -1)
        if index < 0 or not _same(state, vars(self._given[index])):
            raise LastingError(f"The module changes the metadata of a MetaTensor, which an engine cannot. {_REMEDY}")
        return index


def _same(copy: Any, original: Any, depth: int = 2) -> bool:
    """Whether metadata is as MONAI passes it on: the containers may be copies, but what is in them is the same."""
    if depth and type(copy) is type(original) is dict:
        return copy.keys() == original.keys() and all(_same(copy[key], original[key], depth - 1) for key in copy)
    if depth and type(copy) is type(original) is list:
        return len(copy) == len(original) and all(a is b for a, b in zip(copy, original, strict=True))
    if depth and isinstance(copy, torch.Tensor) and isinstance(original, torch.Tensor):
        return copy.equal(original)
    return copy is original
