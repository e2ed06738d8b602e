"""The slow path: routing a call unlike any since the module last changed to an engine, and checking that engine."""

import dataclasses
import time
import traceback
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import TypeVar

import torch
from torch import nn

from .calls import samples
from .calls.arguments import Call
from .engines import choice
from .engines.engine import Engine
from .engines.key import Request
from .engines.pool import EnginePool, Refusal
from .engines.route import Route
from .errors import EngineError, InputOverflowError, LastingError, MismatchError, summarise
from .modules import reference
from .modules.checksum import all_finite
from .modules.measure import mismatch
from .modules.monitor import Monitor
from .modules.reference import Reference
from .options import Options

T = TypeVar("T")
RETRY_SECONDS = 60  # how long PyTorch serves after a failure that may pass, such as a lack of memory


class Router:
    """One module's routes. Only `known`, `recheck` and `pool.statuses` may be called without a lock."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        self._module = module
        self._options = options
        router = weakref.proxy(self)  # a cycle would keep the engines on the GPU after their wrapper is gone
        self.monitor = Monitor(module, options.frozen, on_change=lambda: router.invalidate())
        self._routes: dict[Hashable, Route | Refusal] = {}  # by the call's key
        self.pool = EnginePool(module, options)
        self._overflows = 0
        self._latest_check: tuple[Call, Route, list[torch.Tensor]] | None = None  # until `take_outputs`
        self.generation = 0  #: Counts the changes of the module.

    def known(self, call: Call) -> Route | Refusal | None:
        """The route or the standing refusal for this exact call, if there is one."""
        route = self._routes.get(call.key)
        return None if isinstance(route, Refusal) and route.until <= time.monotonic() else route

    def invalidate(self) -> None:
        """Forget all routes, since the module has changed."""
        self._routes = {}
        self.pool.invalidate()
        self.generation += 1  # last, so that no old route is found under the new number

    def require(self, call: Call) -> None:
        """Raise what can be known to rule an engine out before the module is run."""
        try:
            choice.require(self._module, call.device, self._options)
        except EngineError as error:  # looking for a library on every call would cost more than many a module
            self._routes[call.key] = Refusal(type(error), str(error), time.monotonic() + RETRY_SECONDS)
            raise
        call.ranges(self._options)
        if not self.pool.has_kind(call) and (obstacle := self.obstacle()):
            raise obstacle

    def obstacle(self) -> EngineError | None:
        """Why no further engine may be made."""
        limit = self._options.max_engines
        if len(self.pool.statuses()) >= limit:
            return EngineError(
                f"The limit of {limit} engines is reached, one for each shape and set of Python arguments. "
                "Declare ranges in `shapes`, or raise `max_engines`."
            )
        refusals = [route for route in list(self._routes.values()) if isinstance(route, Refusal)]
        failures = [refusal for refusal in refusals if issubclass(refusal.kind, LastingError)]
        if len(failures) >= 3 * limit:
            return LastingError(f"No more engines are tried, after {len(failures)} failures. {failures[-1].message}")
        return None

    def route(self, call: Call, runnable: nn.Module, may_pad: bool) -> Route | Refusal:
        """Find or make the route for a call with no side effects. `runnable` is the module, or a copy on the GPU."""
        route = self._routes[call.key] = self._attempt(lambda: self._make_route(call, runnable, may_pad))
        return route

    def _make_route(self, call: Call, runnable: nn.Module, may_pad: bool) -> Route:
        start = time.perf_counter()
        engine = self.pool.find(call)
        padded = self.pool.padded_route(call) if may_pad and not engine else None
        if not padded and not engine and (obstacle := self.obstacle()):
            raise obstacle
        # This comes before any run on plain tensors, on which a module that reads metadata would fail.
        sources = None
        if call.carriers:
            sources = reference.compute(runnable, call, self._options, with_metadata=True).sources
        sample, expected = self._sample(call, runnable)
        self.monitor.note_stores(call, expected)

        if padded:
            with suppress(MismatchError):
                return self._checked(dataclasses.replace(padded, sources=sources), call, sample, expected)
        if not engine:
            watch = self.monitor.watch
            weights = watch.weights_identity if watch else object()  # nothing is known of a frozen module's weights
            engine = self.pool.load(call, Request.of(self._module, sample, self._options, expected), weights, start)
        try:
            return self._checked(Route(engine, sources=sources), call, sample, expected)
        except MismatchError:
            if not (engine.status.from_cache and self._retire(engine, sample)):
                raise
        return self._make_route(call, runnable, may_pad=False)

    def _sample(self, call: Call, runnable: nn.Module) -> tuple[Call, Reference]:
        """The call to check an engine on, and the module's result: with noise for flat tensors, if it takes that."""
        sample = samples.varied(call)
        if sample is not call:
            with suppress(Exception):
                return sample, reference.compute(runnable, sample, self._options)
        try:
            return call, reference.compute(runnable, call, self._options)
        except (EngineError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the call has run before, unrecorded, and PyTorch will raise any error of its own
            raise LastingError(
                f"The module fails while it is recorded ({summarise(error)}). Pass descend=True to convert the rest."
            ) from None

    def _checked(self, route: Route, call: Call, sample: Call, expected: Reference) -> Route:
        """Return the route if it gives the module's result on the sample.

        It is then proven, unless the sample or the result is flat: a wrong engine could agree on those too.
        """
        outputs = route.run(sample)
        error = route.error(outputs, expected)
        if not error <= expected.tolerance:
            if not all_finite(outputs):
                raise overflow_in_engine()
            raise _mismatch(call, error, expected)
        is_varied = sample is not call or samples.varied(call) is call
        route.proven = is_varied and samples.any_varies(expected.outputs)
        if route.proven and sample is call:  # this very call has been checked
            route.rechecks.due_at = 2
        self._latest_check = (sample, route, outputs)
        return route

    def take_outputs(self, route: object, call: Call) -> list[torch.Tensor] | None:
        """The outputs of the latest check, if that ran this very call on this route. They are not kept any longer."""
        latest, self._latest_check = self._latest_check, None
        return latest[2] if latest and latest[0] is call and latest[1] is route else None

    def recheck(self, route: Route, call: Call, outputs: list[torch.Tensor]) -> None:
        """Compare an engine's outputs with those of the module, run as the caller would, and raise if they differ."""
        try:
            expected = reference.compute(self._module, call, self._options, as_called=True)
            error = route.error(outputs, expected)
        except torch.OutOfMemoryError:
            if not route.proven:
                raise
            route.rechecks.postpone()
            return
        is_varied = samples.varied(call) is call
        if not error <= expected.tolerance:
            self._require_same_when_traced(route, call, outputs)
            failure = _mismatch(call, error, expected)
            # A flat input can leave nothing but rounding errors to compare, so it is not held against the engine.
            raise failure if is_varied else EngineError(str(failure))
        route.proven |= is_varied and samples.any_varies(expected.outputs)
        if route.proven:
            route.rechecks.postpone()

    def _require_same_when_traced(self, route: Route, call: Call, outputs: list[torch.Tensor]) -> None:
        """Refuse such calls if a wrong engine agrees with the module as that is traced, so that no other would do."""
        traced = reference.compute(self._module, call, self._options)
        if route.error(outputs, traced) <= traced.tolerance:
            message = (
                "The module gives another result when it is traced, as one may that asks about inference mode. "
                "Make its code take the same path either way."
            )
            self._routes[call.key] = Refusal(EngineError, message)
            raise EngineError(message)

    def rebuild(self, route: Route, call: Call, error: MismatchError) -> Route:
        """Replace a route that has failed a recheck. The new engine is checked, and repaired, on this very call."""
        if self._retire(route.engine, call):
            replacement = self.route(call, self._module, may_pad=False)
        else:
            replacement = self._routes[call.key] = Refusal(MismatchError, str(error))
        if isinstance(replacement, Refusal):
            raise replacement.error()
        return replacement

    def _retire(self, engine: Engine, call: Call) -> bool:
        """Drop a wrong engine and its routes, if a new one may do better."""
        if not self.pool.retire(engine, call):
            return False
        self._routes = {
            key: route
            for key, route in self._routes.items()
            if isinstance(route, Refusal) or route.engine is not engine
        }
        return True

    def _attempt(self, get: Callable[[], T]) -> T | Refusal:
        """Return `get()`, or a refusal that lasts as long as its cause is likely to."""
        try:
            return get()
        except InputOverflowError as error:
            self._overflows += 1
            if self._overflows <= 3 or not self._options.fallback:  # after that, trying every input costs too much
                raise
            return Refusal(InputOverflowError, str(error), time.monotonic() + RETRY_SECONDS)
        except LastingError as error:
            return Refusal(type(error), str(error))
        except (EngineError, torch.OutOfMemoryError) as error:
            traceback.clear_frames(error.__traceback__)  # they hold a copy of the module on the GPU
            if not self._options.fallback:
                raise
            return Refusal(EngineError, str(error), time.monotonic() + RETRY_SECONDS)


def overflow_in_engine() -> InputOverflowError:
    return InputOverflowError(
        "The engine's result for an input was not finite, so the module computes such inputs again. "
        "If that is common, choose precision 'bf16' or 'tf32'."
    )


def _mismatch(call: Call, error: float, expected: Reference) -> MismatchError:
    return MismatchError(f"The engine is wrong for {call.describe({})}. {mismatch(error, expected.tolerance)}")
