"""Noticing, on every call, that a module has changed."""

import gc
import itertools
import pickle
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from operator import attrgetter, call, is_
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from .checksum import Checksum, all_finite
from .contents import Contents

_BOUNDARY = (object(),)  # between two holders, so that an item cannot pass unseen from one to the next
_version = attrgetter("_version")
_shape = attrgetter("shape")


class Finding(Enum):
    """What a `Watch` has found. An earlier member hides the later ones."""

    STRUCTURE = auto()  #: An attribute, a container, a global or code has changed, or a tensor's memory or shape.
    WEIGHTS = auto()  #: Only the values of tensors have changed.
    NOT_FINITE = auto()  #: Nothing has changed, but an output holds a NaN or an infinity.
    NOTHING = auto()


class Snapshot:
    """The state of some contents, the values of tensors apart. `changed` runs on every call, so its loops are in C."""

    def __init__(self, contents: Contents) -> None:
        self._holders = [item for holder in contents.holders for item in (holder, _BOUNDARY)]
        self._tables = [holder for holder in contents.holders if type(holder) is dict] + contents.hooks
        self._lookups = contents.lookups
        self._natives = contents.natives
        self.retake()

    def retake(self) -> None:
        """Accept the present state."""
        self._references = self._list_references()  # held, so that no address is reused
        self._values = self._list_values()

    def changed(self) -> bool:
        references = self._list_references()
        if len(references) != len(self._references) or not all(map(is_, references, self._references)):
            return True
        return self._list_values() != self._values

    def _list_references(self) -> list[Any]:
        references = gc.get_referents(*self._holders)
        references += itertools.chain.from_iterable(self._tables)  # the collector leaves out keys that are strings
        references += map(call, self._lookups)
        return references

    def _list_values(self) -> list[Any]:
        return list(map(_native_state, self._natives))


class Watch:
    """A snapshot of some contents, with checksums of their tensors on the devices where those are."""

    def __init__(self, contents: Contents, unread: Iterable[Any] = ()) -> None:
        """The values of the `unread` tensors do not matter."""
        ignored = set(map(id, unread))
        self.tensors = [tensor for tensor in contents.tensors if id(tensor) not in ignored]
        self.snapshot = Snapshot(contents)
        self._dense = dense_parts(self.tensors)
        self._counted = [tensor for tensor in self._dense if not tensor.is_inference()]
        self._layout = self._list_layout()
        devices = sorted({tensor.device for tensor in self._dense}, key=str)  # the CPU first
        self._checksums = [Checksum([t for t in self._dense if t.device == device]) for device in devices]
        self.accept_weights()

    def accept_weights(self) -> None:
        """Take the tensors' present values as those to compare with."""
        self.sums = _read_back([checksum() for checksum in self._checksums])  #: Of the memory of all tensors.
        self._versions = list(map(_version, self._counted))

    @property
    def weights_identity(self) -> object:
        """A value that is equal for equal tensors. The checksums alone miss a transposition, which moves no bytes."""
        return self.sums, [tensor.stride() for tensor in self._dense]

    def check(self, outputs: Sequence[torch.Tensor] = ()) -> Finding:
        """Look for changes, and at the outputs of an engine that may still be running. This waits for a GPU once."""
        if self._structure_changed():  # first, since the checksums must not read memory that was freed
            return Finding.STRUCTURE
        versions = list(map(_version, self._counted))
        pending = [checksum() for checksum in self._checksums]
        if outputs:
            pending.append(all_finite(outputs))
        values = _read_back(pending)
        finite = values.pop() if outputs else True
        if values != self.sums:
            return Finding.WEIGHTS
        self._versions = versions  # a write that changed no value is no change
        return Finding.NOTHING if finite else Finding.NOT_FINITE

    def changed_without_waiting(self) -> bool:
        """Whether anything has changed, going by PyTorch's count of writes to each tensor, which misses some."""
        return self._structure_changed() or list(map(_version, self._counted)) != self._versions

    def _structure_changed(self) -> bool:
        return self.snapshot.changed() or self._list_layout() != self._layout

    def _list_layout(self) -> list[list[Any]]:
        return [list(map(read, self._dense)) for read in (torch.Tensor.data_ptr, _shape, torch.Tensor.stride)]


def dense_parts(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that have memory to read, with the indices and values of each sparse one in its place."""
    parts = []
    for tensor in tensors:
        if tensor.layout == torch.sparse_coo:
            parts += [tensor._indices(), tensor._values()]
        elif tensor.layout != torch.strided:
            parts.append(tensor.values())
        elif not nn.parameter.is_lazy(tensor) and not tensor.is_meta:
            parts.append(tensor)
    return [part for part in parts if part.numel() and _has_memory(part)]


def _has_memory(tensor: torch.Tensor) -> bool:
    try:
        return tensor.untyped_storage().nbytes() > 0 and tensor.data_ptr() != 0
    except RuntimeError:  # a subclass that only wraps other tensors
        return False


def _read_back(pending: list[torch.Tensor]) -> list[int]:
    """The values of small vectors, with one copy and one wait for each run of them that is on one GPU."""
    values: list[int] = []
    for device, group in itertools.groupby(pending, attrgetter("device")):
        on_host = torch.cat(list(group)).to("cpu", non_blocking=device.type == "cuda")
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        values += on_host.tolist()
    return values


def _native_state(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        plain = value.flags.c_contiguous and value.dtype.kind in "biufc"
        return value.shape, value.dtype, xxhash.xxh3_64_intdigest(value.data if plain else value.tobytes())
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, itertools.count):
        return repr(value)
    try:
        return pickle.dumps(value)
    except NotImplementedError:  # the system's generator has no state
        return None
