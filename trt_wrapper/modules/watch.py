"""Noticing, on every call and at little cost, that a module has changed.

PyTorch counts most writes to a tensor, but not those of a fused optimiser, through `.data` or NumPy, or to a tensor
made in inference mode. So optimisers report their steps, and a few bytes of each tensor are compared as well.
"""

import ctypes
import weakref
from collections.abc import Collection
from functools import cache
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .contents import Contents

_SAMPLE = 64  # bytes, from the start, the middle and the end of a tensor
_version = attrgetter("_version")
_watches: set[weakref.ref["Watch"]] = set()


class Watch:
    """A snapshot of a module. `changed` runs on every call, so all its loops are inside C."""

    def __init__(self, module: nn.Module) -> None:
        contents = Contents(module)
        hooks = [table for part in contents.modules for table in (part._forward_hooks, part._forward_pre_hooks)]
        self.training = any(part.training for part in contents.modules)
        self.hooked = any(hooks)
        self.tensors = contents.tensors
        own = {id(t) for part in contents.modules for t in (vars(part), part._parameters, part._buffers, part._modules)}
        keyed = [table for table in contents.dicts if id(table) not in own]
        containers: list[Collection[Any]] = [
            *(table.values() for table in contents.dicts),
            *keyed,
            *contents.collections,
        ]
        self._views = [container for container in containers if container]
        self._empty = [container for container in containers + hooks if not container]
        self._hooks = [table for table in hooks if table]
        self._values = list(chain.from_iterable(self._views))
        self._dense = [
            tensor for tensor in self.tensors if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
        ]
        self._counted = [tensor for tensor in self._dense if not tensor.is_inference()]
        self._memory = [tensor.untyped_storage() for tensor in self._dense]  # held, so that no address is reused
        self._marks = self._mark()
        self._samples = _Samples(self._dense)
        self._stepped = self._doubted = False
        _follow_optimisers()
        _watches.add(weakref.ref(self, _watches.discard))

    def _mark(self) -> tuple[list[int], list[int], list[int], bool]:
        sizes = list(map(len, self._views + self._hooks))
        addresses = list(map(torch.Tensor.data_ptr, self._dense))
        return sizes, addresses, list(map(_version, self._counted)), any(self._empty)

    def doubt(self) -> None:
        """Training goes on, so the next call looks at weights on a GPU too, although it has to wait for that."""
        self._doubted = True

    def note_step(self, updated: set[int]) -> None:
        self._stepped = self._stepped or not updated.isdisjoint(map(id, self.tensors))
        self.doubt()

    def changed(self) -> bool:
        if self._stepped or self._mark() != self._marks:  # first: the samples are read from these addresses
            return True
        if not all(map(is_, chain.from_iterable(self._views), self._values)) or self._samples.differ_on_host():
            return True
        if self._doubted and self._samples.on_gpus and not torch.cuda.is_current_stream_capturing():
            self._doubted = self._samples.differ_on_gpus()
            return self._doubted
        return False


class _Samples:
    """Enough of each tensor to show an update of all of it."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._on_host: list[Any] = []
        self.on_gpus: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in tensors:
            memory = tensor.untyped_storage()
            for start, size in _spans(tensor, memory.nbytes()):
                if tensor.is_cuda:
                    view = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(memory, start, (size,), (1,))
                    self.on_gpus.setdefault(tensor.device, []).append(view)
                elif tensor.is_cpu and tensor.data_ptr():
                    self._on_host.append((ctypes.c_char * size).from_address(memory.data_ptr() + start))
        self._host_bytes = b"".join(self._on_host)
        self._gpu_bytes = [torch.cat(views) for views in self.on_gpus.values()]

    def differ_on_host(self) -> bool:
        return b"".join(self._on_host) != self._host_bytes

    def differ_on_gpus(self) -> bool:
        return not all(map(torch.equal, map(torch.cat, self.on_gpus.values()), self._gpu_bytes))


def _spans(tensor: torch.Tensor, limit: int) -> list[tuple[int, int]]:
    """(start, size) in the bytes of the tensor's storage."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    size = min(tensor.nbytes, limit - start)
    if size <= 3 * _SAMPLE:
        return [(start, size)] if size > 0 else []
    return [(start + offset, _SAMPLE) for offset in (0, size // 2, size - _SAMPLE)]


@cache
def _follow_optimisers() -> None:
    register_optimizer_step_post_hook(_note_step)


def _note_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():  # a compiled step counts its writes
        return
    updated = {id(weight) for group in optimiser.param_groups for weight in group["params"] if weight.requires_grad}
    for reference in list(_watches):
        if watch := reference():
            watch.note_step(updated)
