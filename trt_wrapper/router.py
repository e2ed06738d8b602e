"""The slow path: finding or making the engine for a call unlike any since the module last changed, and checking it."""

import dataclasses
import logging
import math
import time
import traceback
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from .backends import BACKENDS
from .calls import samples
from .calls.arguments import Call
from .engines import choice, padding
from .engines.engine import Engine
from .engines.key import Request
from .engines.obtain import discard
from .engines.route import Route
from .errors import EngineError, InputOverflowError, LastingError, MismatchError
from .modules import reference
from .modules.checksum import all_finite
from .modules.measure import mismatch
from .modules.monitor import Monitor
from .modules.reference import Reference
from .options import Options
from .status import EngineStatus

T = TypeVar("T")
log = logging.getLogger("trt_wrapper")
RETRY_SECONDS = 60  # how long PyTorch serves after a failure that may pass, such as a lack of memory


@dataclass(frozen=True)
class Refusal:
    """Why a call gets no engine. It is not the error itself, whose traceback would keep the call's tensors alive."""

    kind: type[EngineError]
    message: str
    until: float = math.inf
    status: EngineStatus | None = None  # of an engine that was right, but too slow

    def error(self) -> EngineError:
        return self.kind(self.message)


class _Signature(NamedTuple):
    """The calls that one engine serves."""

    kind: Hashable  # equal for calls that differ only in their shapes
    text: str


class _Loaded(NamedTuple):
    """An engine, and the module that it stands for."""

    engine: Engine
    structure: str
    weights: object  # equal for equal values of the weights


class Router:
    """One module's engines. Only `known`, `statuses` and `recheck` may be called without a lock."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        self._module = module
        self._options = options
        router = weakref.proxy(self)  # a cycle would keep the engines on the GPU after their wrapper is gone
        self.monitor = Monitor(module, options.frozen, on_change=lambda: router.invalidate())
        self._routes: dict[Hashable, Route | Refusal] = {}  # by the call's key
        self._engines: dict[_Signature, _Loaded] = {}
        self._refusals: dict[_Signature, Refusal] = {}
        self._earlier: dict[_Signature, _Loaded] = {}  # from before a change, which may turn out not to matter
        self._retired: set[_Signature] = set()
        self._overflows = 0
        self.generation = 0  #: Counts the changes of the module.
        self.captured: set[Engine] = set()  #: CUDA graphs read these engines' memory, whatever the module becomes.

    def known(self, call: Call) -> Route | Refusal | None:
        """The route or the standing refusal for this exact call, if there is one."""
        route = self._routes.get(call.key)
        return None if isinstance(route, Refusal) and route.until <= time.monotonic() else route

    def statuses(self) -> tuple[EngineStatus, ...]:
        serving = [loaded.engine.status for loaded in list(self._engines.values())]
        too_slow = [refusal.status for refusal in list(self._refusals.values()) if refusal.status]
        return (*serving, *too_slow)

    def invalidate(self) -> None:
        """The module has changed. An engine serves again only once it turns out to be the right one still."""
        self._earlier |= self._engines
        self._routes = {}
        self._engines = {}
        self._refusals = {}
        self._retired = set()
        self.generation += 1  # last, so that no old route is found under the new number

    def require(self, call: Call) -> None:
        """Raise what can be known to rule an engine out before the module is run."""
        try:
            choice.require(self._module, call.device, self._options)
        except EngineError as error:  # looking for a library on every call would cost more than many a module
            self._routes[call.key] = Refusal(type(error), str(error), time.monotonic() + RETRY_SECONDS)
            raise
        call.ranges(self._options)
        if all(signature.kind != call.kind for signature in self._engines) and (obstacle := self.obstacle()):
            raise obstacle

    def obstacle(self) -> EngineError | None:
        """Why no further engine may be made."""
        limit = self._options.max_engines
        if len(self.statuses()) >= limit:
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
        signature = self._signature(call)
        if signature in self._refusals:
            raise self._refusals[signature].error()
        padded = self._padded(call) if may_pad and signature not in self._engines else None
        if not padded and signature not in self._engines and (obstacle := self.obstacle()):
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
        if signature not in self._engines:
            self._load(signature, Request.of(self._module, sample, self._options, expected), start)
        engine = self._engines[signature].engine
        try:
            return self._checked(Route(engine, sources=sources), call, sample, expected)
        except MismatchError:
            if not (engine.status.from_cache and self._retire(engine, sample)):
                raise
        return self._make_route(call, runnable, may_pad=False)

    def _signature(self, call: Call) -> _Signature:
        """The signature of the call's declared ranges, unless their engine serves only its own shapes."""
        ranged = _Signature(call.kind, call.describe(call.ranges(self._options)))
        loaded = self._engines.get(ranged)
        if loaded and loaded.engine.status.signature != ranged.text and loaded.engine.interface.shapes != call.shapes:
            return _Signature(call.kind, call.describe({}))
        return ranged

    def _sample(self, call: Call, runnable: nn.Module) -> tuple[Call, Reference]:
        """The call to check an engine on, and the module's result: with noise for flat tensors, if it takes that."""
        sample = samples.varied(call)
        if sample is not call:
            with suppress(Exception):
                return sample, reference.compute(runnable, sample, self._options)
        return call, reference.compute(runnable, call, self._options)

    def _checked(self, route: Route, call: Call, sample: Call, expected: Reference) -> Route:
        """Return the route if it gives the module's result on the sample."""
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
        return route

    def recheck(self, route: Route, call: Call, outputs: list[torch.Tensor]) -> None:
        """Compare an engine's outputs with the module's, and raise if they differ."""
        try:
            expected = reference.compute(self._module, call, self._options)
            error = route.error(outputs, expected)
        except torch.OutOfMemoryError:
            if not route.proven:
                raise
            route.rechecks.postpone()
            return
        is_varied = samples.varied(call) is call
        if not error <= expected.tolerance:
            failure = _mismatch(call, error, expected)
            # A flat input can leave nothing but rounding errors to compare, so it is not held against the engine.
            raise failure if is_varied else EngineError(str(failure))
        route.proven |= is_varied and samples.any_varies(expected.outputs)
        if route.proven:
            route.rechecks.postpone()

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
        """Drop an engine that is wrong for the shapes that it was built on, here and in the cache, but only once."""
        signature = self._signature(call)
        if signature in self._retired or engine.interface.shapes != call.shapes:
            return False
        self._retired.add(signature)
        self._engines.pop(signature, None)
        self._routes = {
            key: route
            for key, route in self._routes.items()
            if isinstance(route, Refusal) or route.engine is not engine
        }
        if engine.status.backend in BACKENDS:
            options = dataclasses.replace(self._options, backend=engine.status.backend)
            discard(Request.of(self._module, call, options))
        return True

    def _padded(self, call: Call) -> Route | None:
        """A route to the smallest engine that has this call's shapes, but for a larger batch."""
        engines = [loaded.engine for signature, loaded in self._engines.items() if signature.kind == call.kind]
        if any(engine.interface.writes or engine.interface.stores for engine in engines):
            return None
        for engine in sorted(engines, key=lambda engine: engine.interface.shapes):
            if missing := padding.missing_rows(call.shapes, engine.interface.shapes):
                proven = padding.prove(self._module, call, missing)
                return Route(engine, proven) if proven else None
        return None

    def _load(self, signature: _Signature, request: Request, start: float) -> None:
        """File an engine under the signature: the earlier one if it can still serve, or else a new one."""
        watch = self.monitor.watch
        weights = watch.weights_identity if watch else object()  # nothing is known of a frozen module's weights
        engine = self._revive(signature, request, weights)
        if engine is None:
            try:
                engine = choice.choose_engine(request, start)
            except LastingError as error:
                self._refusals[signature] = Refusal(type(error), str(error))
                raise
            self._judge_speed(signature, engine)
        self._engines[signature] = _Loaded(engine, request.structure, weights)

    def _revive(self, signature: _Signature, request: Request, weights: object) -> Engine | None:
        """The engine from before the module's latest change, if it computes the same and has or takes these weights."""
        self._earlier = {
            key: loaded
            for key, loaded in self._earlier.items()
            if loaded.weights == weights or (loaded.engine.update_weights and loaded.engine not in self.captured)
        }
        earlier = self._earlier.pop(signature, None)
        if earlier is None or earlier.structure != request.structure:
            return None
        if earlier.engine.status.signature not in (request.signature, request.call.describe({})):
            return None
        if earlier.weights != weights and earlier.engine.update_weights:
            earlier.engine.update_weights(self._module)
        return earlier.engine

    def _judge_speed(self, signature: _Signature, engine: Engine) -> None:
        if engine.status.speedup >= 1:
            return
        finding = f"is slower than the module, at {engine.status.speedup:.2f} times its speed"
        options = self._options
        if options.keep == "faster" or (options.backend == "auto" and options.fallback):
            cause = "keep='faster'" if options.keep == "faster" else "backend='auto' keeps the faster"
            refusal = Refusal(EngineError, f"Its engine {finding}, and {cause}.", status=engine.status)
            self._refusals[signature] = refusal
            raise refusal.error()
        if self._options.fallback:  # without it, the caller has ruled PyTorch out
            name = type(self._module).__name__
            log.warning("The engine for %s %s. Pass keep='faster' to leave such calls in PyTorch.", name, finding)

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
