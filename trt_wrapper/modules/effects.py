"""Running a call for real while watching what it does besides return a result, which an engine would not do."""

import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import nn

from ..calls.arguments import Call
from ..errors import OutsideError, SideEffectError
from ..garbage import collector_paused
from . import stores
from .contents import Code, Contents
from .libraries import is_installed_package
from .outside import unreadable_object
from .profiler import Profiler
from .reference import standing_aside
from .watch import Finding, Snapshot, Watch


class Cause(Enum):
    """Where a call had a side effect."""

    NONE = auto()
    STORES = auto()  #: It only replaced tensors that the module keeps, which an engine can do as well.
    OWN_STATE = auto()  #: In the module, or in a library's globals. A copy of the module can safely repeat the call.
    GLOBAL_STATE = auto()  #: In a global, a class or a closure.
    OUTSIDE = auto()  #: Outside Python, where nothing can be watched. Reading there counts too.
    ELSEWHERE = auto()  #: In its arguments or a random generator.


@dataclass(frozen=True)
class Observation:
    """What one real call did."""

    result: Any
    code: dict[int, Code]  #: Each function that ran, by the id of its code.
    settings: dict[Any, Callable[[], bool]]  #: A lookup for each setting of PyTorch's that it read.
    cause: Cause = Cause.NONE
    effect: str | None = None  #: What an engine could not imitate, with the remedy.
    tentative: bool = False  #: Whether the effect may be that of a first call alone, which fills a cache.

    @property
    def error_kind(self) -> type[SideEffectError]:
        return OutsideError if self.cause is Cause.OUTSIDE else SideEffectError


@collector_paused()  # what an old object's finaliser does would be taken for the module's doing
def observe(module: nn.Module, call: Call) -> Observation:
    """Run the module's `forward` on the caller's own arguments, so that all its effects happen, and happen once."""
    seen: dict[int, Any] = {id(tensor): tensor for tensor in call.given}
    arguments = Snapshot(Contents([call.args, call.kwargs], owned=True))
    owned = Contents([module], seen=seen, owned=True)
    own_state = Watch(owned)
    writes = _count_writes(owned)
    shared_state = Watch(Contents(owned.shared.values(), seen=seen))
    generators = _generator_states(call.device)
    profiler = Profiler(seen)
    with stores.intercepted(module) as stored, standing_aside(), profiler.running():
        result = module.forward(*call.args, **call.kwargs)
    # A write that changed nothing this time, as to a running maximum, may do so for the next input.
    changed_itself = _has_changed(own_state) or _count_writes(owned) != writes
    for place, tensor in stored.items():
        place.set(module, tensor)
    changed_scopes = [code.scope for code, watch in profiler.globals if _has_changed(watch)]

    def found(cause: Cause, effect: str) -> Observation:
        reason = f"The module {effect}. Wrap the submodules that do not."
        return Observation(result, profiler.code, profiler.settings, cause, reason)

    if _generator_states(call.device) != generators and profiler.may_have_drawn():
        return found(Cause.ELSEWHERE, "draws random numbers")
    if arguments.changed():
        return found(Cause.ELSEWHERE, "changes a list or dict among its arguments")
    if _has_changed(shared_state) or not all(map(is_installed_package, changed_scopes)):
        return found(Cause.GLOBAL_STATE, "changes a global, a class or a closure")
    if changed_itself or changed_scopes:
        # A copy would have to repeat the call to show that this is only a cache, and with it what it does outside.
        cause = Cause.GLOBAL_STATE if profiler.outside else Cause.OWN_STATE
        return found(cause, "changes its own buffers or attributes on every call")
    if profiler.outside:
        return found(Cause.OUTSIDE, f"calls {profiler.outside}(), which may reach outside Python")
    if (native := unreadable_object(module, profiler.own_code)) is not None:
        return found(Cause.OUTSIDE, f"uses a {type(native).__name__}, whose state is hidden in native code")
    if profiler.skips_padding:
        return found(Cause.OUTSIDE, "has a TransformerEncoder that skips padding, unless enable_nested_tensor=False")
    return Observation(result, profiler.code, profiler.settings, Cause.STORES if stored else Cause.NONE)


def _has_changed(watch: Watch) -> bool:
    return watch.check() is not Finding.NOTHING


def _count_writes(contents: Contents) -> list[int]:
    """How often each tensor has been written to. Instance norm is left out: it rewrites its statistics unchanged."""
    norms = [module for module in contents.modules if isinstance(module, nn.modules.instancenorm._InstanceNorm)]
    statistics = {id(buffer) for norm in norms for buffer in norm.buffers()}
    tensors = [
        tensor for tensor in contents.tensors if id(tensor) not in statistics and not nn.parameter.is_lazy(tensor)
    ]
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _generator_states(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    numpy_state = pickle.dumps(np.random.get_state(legacy=False))
    return [random.getstate(), numpy_state, *(state.numpy().tobytes() for state in states)]
