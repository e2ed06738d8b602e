"""What a wrapper knows about its module between calls: whether it has changed, and which calls have side effects."""

import dataclasses
from collections.abc import Callable, Hashable

import torch
from torch import nn

from ..calls.arguments import Call
from ..errors import EngineError, SideEffectError
from .contents import Code, Contents, named_weights
from .effects import Cause, Observation, observe
from .reference import Reference, place
from .schedule import Schedule
from .stores import Place, kept_tensors
from .watch import Finding, Watch


class Monitor:
    """Keeps the watch on one module. Only `watch` and `require_no_known_effect` may be used without a lock."""

    def __init__(self, module: nn.Module, frozen: bool, on_change: Callable[[], None] = lambda: None) -> None:
        """`on_change` is called before the watch accepts a change, so no thread can take an old engine for current."""
        self._on_change = on_change
        self._module = module
        self._frozen = frozen
        self._code: dict[int, Code] = {}  # all that the observed calls ran
        self._stores: set[Place] = set()
        self._reads: set[Place] = set()
        self.reset()

    def reset(self) -> None:
        self.watch: Watch | None = None
        self._pure: set[Hashable] = set()  # the keys of calls that had no side effect, with the module as it is
        self._effects: dict[Hashable, tuple[str, Schedule]] = {}  # by the call's form

    def update(self) -> None:
        """Catch up with the module."""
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
        return call.key in self._pure

    def require_no_known_effect(self, call: Call) -> None:
        """Refuse a call like one that had a side effect, unless it is time to observe such a call again."""
        if self._effects and call.form in self._effects:
            effect, schedule = self._effects[call.form]
            if not schedule.count_call():
                raise SideEffectError(effect)

    def observe(self, runnable: nn.Module, call: Call, pristine: Call) -> Observation:
        """Make the call for real, on the module or its stand-in. `pristine` is the same call with copied tensors."""
        observation = observe(runnable, call)
        self._code |= observation.code
        if observation.cause is Cause.OWN_STATE and self._has_settled(runnable, pristine):
            observation = dataclasses.replace(observation, effect=None)
        if observation.cause in (Cause.OWN_STATE, Cause.GLOBAL_STATE):
            self._forget()
        if observation.effect is None:
            self._pure.add(call.key)
            self._start_watch()
            return observation

        is_first = call.form not in self._effects
        self._note_effect(call, observation.effect)
        return dataclasses.replace(observation, tentative=is_first and observation.cause is Cause.GLOBAL_STATE)

    def _note_effect(self, call: Call, effect: str) -> None:
        _, schedule = self._effects.get(call.form, (effect, Schedule(calls=1)))
        schedule.postpone()
        self._effects[call.form] = (effect, schedule)

    def _has_settled(self, runnable: nn.Module, pristine: Call) -> bool:
        """Whether a second call would change nothing, as when the first has filled a cache. A copy makes that call."""
        try:
            copy = place(runnable, pristine.device, None)
        except EngineError:
            return False
        with torch.no_grad():
            return observe(copy, pristine.cloned()).effect is None

    def note_stores(self, call: Call, reference: Reference) -> None:
        """Stop watching the values of tensors that calls leave in the module, as long as no call reads them."""
        stores = {where for where, _ in reference.stores}
        reads = set(reference.reads)
        clashes = (stores & (reads | self._reads)) | (reads & self._stores)
        if clashes:
            name = min(where.attribute for where in clashes)
            effect = f"The module carries state from call to call, in {name!r}. Wrap the submodules that hold none."
            self._note_effect(call, effect)
            raise SideEffectError(effect)
        self._effects.pop(call.form, None)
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
        self.watch = Watch(Contents(roots, self._code.values()), unread)
