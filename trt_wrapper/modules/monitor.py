"""What a wrapper knows about its module between calls: whether it has changed, and which calls have side effects."""

import dataclasses
from collections.abc import Callable, Hashable

import torch
from torch import nn

from ..calls.arguments import Call
from ..errors import EngineError, SideEffectError
from .contents import Code, Contents, named_weights
from .effects import Cause, Observation, observe
from .reference import Reference, copy_to
from .schedule import Schedule
from .stores import Place, kept_tensors
from .watch import Finding, Watch


class Monitor:
    """Tracks one module's changes and side effects. Only `watch` and `require_no_known_effect` are thread-safe.

    A call is pure if it does nothing that an engine cannot do too. An engine can store a tensor in an attribute,
    such as an attention map, as long as no call reads it back.
    """

    def __init__(self, module: nn.Module, frozen: bool, on_change: Callable[[], None] = lambda: None) -> None:
        """Start with nothing known. A `frozen` module is not watched for changes.

        `on_change` is called before a change is accepted, so that no thread can take an old engine for current.
        """
        self._on_change = on_change
        self._module = module
        self._frozen = frozen
        self._code: dict[int, Code] = {}  # each function that the observed calls ran, by the id of its code
        self._settings: dict[object, Callable[[], bool]] = {}  # a lookup for each setting of PyTorch's that they read
        self._stores: set[Place] = set()  # the attributes in which calls store tensors
        self._reads: set[Place] = set()  # the attributes whose tensors calls read
        self.reset()

    def reset(self) -> None:
        """Forget the module's state, and which calls are pure."""
        self.watch: Watch | None = None  #: Detects changes. None until a pure call has been observed.
        self._pure: set[Hashable] = set()  # the keys of calls that had no side effect, with the module as it is
        # For each kind of call that had a side effect: its error, and when to observe such a call again.
        self._effects: dict[Hashable, tuple[type[SideEffectError], str, Schedule]] = {}

    def update(self) -> None:
        """Check the module for changes, and call `on_change` if there are any."""
        finding = self.watch.check() if self.watch else Finding.NOTHING
        if finding is Finding.STRUCTURE:
            self._forget()
        elif self.watch and finding is Finding.WEIGHTS:
            self._on_change()
            self.watch.accept_weights()

    def _forget(self) -> None:
        self._on_change()
        self.watch = None
        self._pure = set()

    def is_pure(self, call: Call) -> bool:
        """Whether such a call has been observed without side effects since the module's structure last changed."""
        return call.key in self._pure

    def require_no_known_effect(self, call: Call) -> None:
        """Refuse a call like one that had a side effect, unless it is time to observe such a call again."""
        if self._effects and call.kind in self._effects:
            kind, effect, schedule = self._effects[call.kind]
            if not schedule.count_call():
                raise kind(effect)

    def observe(self, runnable: nn.Module, call: Call, call_copy: Call) -> Observation:
        """Run the call in PyTorch, and note whether it is pure.

        Args:
            runnable: The module, or a copy of it on the call's device.
            call_copy: The same call with copied tensors, since this run may write to its inputs.
        """
        observation = observe(runnable, call)
        self._code |= observation.code
        self._settings |= observation.settings
        if observation.cause is Cause.OWN_STATE and self._is_second_call_pure(runnable, call_copy):
            observation = dataclasses.replace(observation, effect=None)
        if observation.cause in (Cause.OWN_STATE, Cause.GLOBAL_STATE):
            self._forget()
        if observation.effect is None:
            self._pure.add(call.key)
            self._start_watch()
            return observation

        # A first call may only be filling a global cache, so its effect is not reported yet.
        is_first = call.kind not in self._effects
        self._note_effect(call, observation.error_kind, observation.effect)
        may_pass = observation.cause in (Cause.GLOBAL_STATE, Cause.OUTSIDE)
        return dataclasses.replace(observation, tentative=is_first and may_pass)

    def _note_effect(self, call: Call, kind: type[SideEffectError], effect: str) -> None:
        *_, schedule = self._effects.get(call.kind, (kind, effect, Schedule(calls=1)))
        schedule.postpone()
        self._effects[call.kind] = (kind, effect, schedule)

    def _is_second_call_pure(self, runnable: nn.Module, call_copy: Call) -> bool:
        """Whether a second call would change nothing, as when the first has filled a cache. A copy makes that call."""
        try:
            copy = copy_to(runnable, call_copy.device, None)
        except EngineError:
            return False
        with torch.no_grad():
            return observe(copy, call_copy.cloned()).effect is None

    def note_stores(self, call: Call, reference: Reference) -> None:
        """Note the tensors that a call stores in the module and reads from it. Raises if one is both.

        The values of stored tensors change on every call and affect no result, so they are not watched.
        """
        stores = {where for where, _ in reference.stores}
        reads = set(reference.reads)
        clashes = (stores & (reads | self._reads)) | (reads & self._stores)
        if clashes:
            name = min(where.attribute for where in clashes)
            effect = f"The module carries state from call to call, in {name!r}. Wrap the submodules that hold none."
            self._note_effect(call, SideEffectError, effect)
            raise SideEffectError(effect)
        self._effects.pop(call.kind, None)
        self._reads |= reads
        if not stores <= self._stores:
            self._stores |= stores
            self._start_watch()

    def _start_watch(self) -> None:
        if self._frozen:
            return
        unread = [tensor for where, tensor in kept_tensors(self._module).items() if where in self._stores]
        # The weights come first, so that equal checksums mean equal values under each name.
        roots = [*named_weights(self._module).values(), self._module]
        contents = Contents(roots, self._code.values())
        contents.lookups += self._settings.values()
        self.watch = Watch(contents, unread)
