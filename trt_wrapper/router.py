"""The slow path: finding or making the engine for a call unlike any since the module last changed."""

import dataclasses
import logging
import math
import time
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from .backends import BACKENDS
from .calls.arguments import Call
from .engines import padding
from .engines.engine import Engine
from .engines.key import Request
from .engines.obtain import obtain
from .engines.partition import obtain_partitioned
from .engines.route import Route
from .errors import EngineError, InputOverflowError, LastingError, StatefulError, UnsupportedError, summarise
from .modules import reference
from .modules.fingerprint import Digests, digests
from .options import Options
from .status import EngineStatus

T = TypeVar("T")
log = logging.getLogger("trt_wrapper")
RETRY_SECONDS = 60  # how long PyTorch serves after a failure that may pass, such as a lack of memory


@dataclass(frozen=True)
class Refusal:
    """An error without its traceback, which would keep the call's tensors alive."""

    kind: type[EngineError]
    message: str
    until: float = math.inf
    status: EngineStatus | None = None  # of an engine that was right, but too slow


def _unless_expired(entry: T) -> T | None:
    return None if isinstance(entry, Refusal) and entry.until <= time.monotonic() else entry


class _Signature(NamedTuple):
    form: Hashable
    text: str
    partitioned: bool


class Router:
    """One module's engines, for its present weights. Only `known` and `statuses` may be called without a lock."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        self._module, self._options = module, options
        self._digests, self._current = Digests("", ""), False  # what the engines belong to; whether the module still is
        self._engines: dict[_Signature, Engine | Refusal] = {}
        self._routes: dict[Hashable, Route | Refusal] = {}  # by exact call
        self.stateful: Refusal | None = None
        self._overflows = 0

    def known(self, call: Call) -> Route | Refusal | None:
        return _unless_expired(self._routes.get(call.key))

    def statuses(self) -> tuple[EngineStatus, ...]:
        return tuple(engine.status for engine in list(self._engines.values()) if engine.status)

    def forget_routes(self) -> None:
        """The module may have changed. Its engines stay if it turns out equal."""
        self._routes, self._current = {}, False

    def obstacle(self) -> EngineError | None:
        """Why no further engine may be made."""
        limit = self._options.max_engines
        if len(self.statuses()) >= limit:
            return EngineError(
                f"The limit of {limit} engines is reached, one for each shape and set of Python arguments. "
                "Declare ranges in `shapes`, or raise `max_engines`."
            )
        failures = [engine for engine in list(self._engines.values()) if isinstance(engine, Refusal)]
        failures = [failure for failure in failures if issubclass(failure.kind, LastingError)]
        if len(failures) >= 3 * limit:
            return LastingError(f"No more engines are tried, after {len(failures)} failures. {failures[-1].message}")
        return None

    def route(self, call: Call, may_pad: bool) -> Route | Refusal:
        if self.stateful:
            return self.stateful
        start = time.perf_counter()
        BACKENDS[self._options.backend].require(call.device)
        ranges = call.ranges(self._options)
        if not (self._current and self.obstacle()):  # an engine is filed under the weights as they are, noticed or not
            self._drop_stale_engines()
        route = self._routes[call.key] = self._checked(
            Request(self._module, self._digests, call, ranges, self._options), start, may_pad
        )
        return route

    def _checked(self, request: Request, start: float, may_pad: bool) -> Route | Refusal:
        call = request.call

        def expect() -> reference.Reference:
            return reference.compute(self._module, call, self._options, with_metadata=True)

        # This comes before any build, since a module that reads metadata would fail on plain tensors.
        expected = self._attempt(expect) if call.carriers else None
        if isinstance(expected, Refusal):
            return expected
        route = (may_pad and self._padded(request)) or self._exact(request, start)
        if isinstance(route, Refusal) or (expected is None and call.shapes == route.engine.interface.shapes):
            return route
        checked = self._attempt(lambda: route.checked(call, expected or expect()))
        return self._checked(request, start, False) if isinstance(checked, Refusal) and route.padding else checked

    def _exact(self, request: Request, start: float) -> Route | Refusal:
        engine = self._engine(request, start, partitioned=False)
        if self._options.partition and isinstance(engine, Refusal) and engine.kind is UnsupportedError:
            engine = self._engine(dataclasses.replace(request, ranges={}), start, partitioned=True)
        return engine if isinstance(engine, Refusal) else Route(engine)

    def _engine(self, request: Request, start: float, partitioned: bool) -> Engine | Refusal:
        signature = _Signature(request.call.form, request.signature, partitioned)
        if known := _unless_expired(self._engines.get(signature)):
            return known
        if obstacle := self.obstacle():
            raise obstacle
        get = obtain_partitioned if partitioned else obtain
        engine = self._engines[signature] = self._attempt(lambda: self._judge_speed(get(request, start)))
        return engine

    def _padded(self, request: Request) -> Route | None:
        """From the smallest engine that has this call's shapes but for a larger batch, unless one fits as it is."""
        call = request.call
        kin = [
            engine
            for signature, engine in self._engines.items()
            if isinstance(engine, Engine)
            and signature.form == call.form
            and (signature.partitioned or not request.ranges)
        ]
        if any(engine.interface.shapes == call.shapes or engine.interface.writes for engine in kin):
            return None
        for engine in sorted(kin, key=lambda engine: engine.interface.shapes):
            if missing := padding.missing_rows(call.shapes, engine.interface.shapes):
                proven = padding.prove(self._module, call, missing)
                return Route(engine, proven) if proven else None
        return None

    def _drop_stale_engines(self) -> None:
        try:
            found = digests(self._module)
        except (RuntimeError, ValueError, TypeError) as error:
            raise EngineError(
                f"The module's weights cannot be read ({summarise(error)}). Give it ordinary, initialised tensors."
            ) from error
        # With no change seen, another structure is a global's doing, such as a cache that the module's code fills.
        if found.weights != self._digests.weights or (found != self._digests and not self._current):
            self._engines, self._routes = {}, {}
        self._digests, self._current = found, True

    def _attempt(self, get: Callable[[], T]) -> T | Refusal:
        try:
            return get()
        except InputOverflowError as error:
            self._overflows += 1
            if self._overflows <= 3 or not self._options.fallback:  # after that, trying every input costs too much
                raise
            return Refusal(InputOverflowError, str(error), time.monotonic() + RETRY_SECONDS)
        except StatefulError as error:  # its fingerprint differs on every call, so the refusal outlives changes
            self.stateful = Refusal(StatefulError, str(error))
            return self.stateful
        except LastingError as error:
            return Refusal(type(error), str(error))
        except (EngineError, torch.OutOfMemoryError) as error:
            traceback.clear_frames(error.__traceback__)  # they hold a copy of the module on the GPU
            if not self._options.fallback:
                raise
            return Refusal(EngineError, str(error), time.monotonic() + RETRY_SECONDS)

    def _judge_speed(self, engine: Engine) -> Engine | Refusal:
        if engine.status.speedup >= 1:
            return engine
        finding = f"is slower than the module, at {engine.status.speedup:.2f} times its speed"
        if self._options.keep == "faster":
            return Refusal(EngineError, f"Its engine {finding}, and keep='faster'.", status=engine.status)
        name = type(self._module).__name__
        if self._options.fallback:  # without it, the caller has ruled PyTorch out
            log.warning("The engine for %s %s. Pass keep='faster' to leave such calls in PyTorch.", name, finding)
        return engine
