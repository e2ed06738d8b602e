"""Deciding, call by call, between an engine and PyTorch."""

import inspect
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .backends import BACKENDS
from .calls.arguments import Call, tensors_in
from .engines.engine import Engine, obtain
from .errors import EngineError, InputOverflowError, LastingError, StatefulError, summarise
from .modules.fallback import Fallback
from .modules.fingerprint import fingerprint
from .modules.watch import Watch
from .options import Options
from .status import Status

log = logging.getLogger("trt_wrapper")
RETRY_SECONDS = 60  # how long PyTorch serves after a failure that may pass, such as a lack of memory


@dataclass(frozen=True)
class _Refusal:
    """An error without its traceback, which would keep the call's tensors alive."""

    kind: type[EngineError]
    message: str
    until: float = math.inf


class Dispatcher:
    # With no __dict__, this state is not taken for attributes of an enclosing module.
    __slots__ = (
        "_digest",
        "_engines",
        "_fresh",
        "_lock",
        "_overflows",
        "_ranges",
        "_reason",
        "_routes",
        "_signature",
        "_stateful",
        "_warned",
        "_watch",
        "fallback",
        "module",
        "options",
    )

    def __init__(self, module: nn.Module, options: Options, wrap: Callable[..., nn.Module]) -> None:
        self.module, self.options, self.fallback = module, options, Fallback(module, options, wrap)
        self._signature, self._ranges = inspect.signature(module.forward), options.ranges()
        self._lock = threading.RLock()
        self._watch: Watch | None = None
        self._digest, self._fresh = "", False  # the fingerprint that the engines belong to; whether it is current
        self._engines: dict[Hashable, Engine | _Refusal] = {}  # by signature
        self._routes: dict[Hashable, Engine | _Refusal] = {}  # by exact call
        self._stateful: _Refusal | None = None
        self._reason: str | None = "It has not been called yet."
        self._overflows = 0
        self._warned: set[str] = set()
        for name in self._ranges:
            if name.partition(".")[0] not in self._signature.parameters:
                names = ", ".join(self._signature.parameters)
                raise ValueError(f"`shapes` names {name!r}, but the arguments of {type(module).__name__} are: {names}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Dispatcher, (self.module, self.options, self.fallback.wrap)

    def refresh(self) -> None:
        with self._lock:
            self._watch = self._stateful = None
            self.fallback.reset()

    def doubt(self) -> None:
        if watch := self._watch:
            watch.doubt()

    def status(self, name: str) -> Status:
        reason = self._reason
        engines = tuple(engine.status for engine in list(self._engines.values()) if isinstance(engine, Engine))
        return Status(name, "pytorch" if reason else self.options.backend, reason, self.options.precision, engines)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch = None
        try:
            watch = self._require_inference(args, kwargs)
            if watch.hooked:
                raise EngineError("The module has forward hooks, which an engine would skip. Put them on the wrapper.")
            call = Call(self._signature, args, kwargs)
            route = self._routes.get(call.key) or self._route(call)
            if isinstance(route, _Refusal):
                raise route.kind(route.message)
            result = route(call)
        except EngineError as error:
            self._reason, descend = str(error), self.options.descend and isinstance(error, LastingError)
            if not self.options.fallback:
                raise
            self._warn(str(error))
        else:
            self._reason = None
            return result
        return self.module(*args, **kwargs) if watch is None else self.fallback(args, kwargs, descend)

    def _require_inference(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Watch:
        """The module's current snapshot, unless the call has to reach the module itself."""
        watch = self._watch
        if not self.module.training and (watch is None or watch.changed()):
            with self._lock:
                self._routes, self._fresh = {}, False
                self._signature = inspect.signature(self.module.forward)
                self.fallback.reset()
                watch = self._watch = Watch(self.module)
        if self.module.training or watch is None or watch.training:
            raise EngineError("The module, or a part of it, is in training mode. Call .eval() on it.")
        if torch.is_grad_enabled() and any(t.requires_grad for t in watch.tensors + tensors_in(args, kwargs)):
            watch.doubt()
            raise EngineError("The call needs gradients. Make it under torch.no_grad() or torch.inference_mode().")
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise EngineError("torch.jit.trace cannot record an engine. Trace the module itself.")
        return watch

    def _route(self, call: Call) -> Engine | _Refusal:
        """The slow path, for a call unlike any since the module last changed."""
        with self._lock:
            if self._stateful:
                return self._stateful
            start = time.perf_counter()
            BACKENDS[self.options.backend].require(call.device)
            ranges = call.ranges(self._ranges)
            signature = call.describe(ranges), call.device
            if not self._fresh or not isinstance(self._engines.get(signature), Engine):
                self._drop_stale_engines()  # an engine is filed under the weights as they are, whatever was noticed
            engine = self._engines.get(signature)
            if engine is None and len(self._engines) >= self.options.max_engines:
                raise EngineError(
                    f"The limit of {self.options.max_engines} engines is reached, one for each shape and set of "
                    "Python arguments. Declare ranges in `shapes`, or raise `max_engines`."
                )
            if engine is None or (isinstance(engine, _Refusal) and engine.until <= time.monotonic()):
                self._engines.pop(signature, None)
                engine = self._engines[signature] = self._attempt(
                    lambda: obtain(self.module, self._digest, call, ranges, self.options, start)
                )
            if isinstance(engine, _Refusal):
                return engine
            try:
                engine.admit(self.module, call, self.options)
            except InputOverflowError:
                raise
            except EngineError as error:
                engine = _Refusal(EngineError, str(error))
            self._routes[call.key] = engine
            return engine

    def _drop_stale_engines(self) -> None:
        try:
            digest = fingerprint(self.module)
        except (RuntimeError, ValueError, TypeError) as error:
            raise EngineError(
                f"The module's weights cannot be read ({summarise(error)}). Give it ordinary, initialised tensors."
            ) from error
        if digest != self._digest:
            self._engines, self._routes = {}, {}
        self._digest, self._fresh = digest, True

    def _attempt(self, get: Callable[[], Engine]) -> Engine | _Refusal:
        try:
            return get()
        except InputOverflowError as error:
            self._overflows += 1
            if self._overflows <= 3 or not self.options.fallback:  # after that, trying every input costs too much
                raise
            return _Refusal(InputOverflowError, str(error), time.monotonic() + RETRY_SECONDS)
        except StatefulError as error:  # its fingerprint differs on every call, so the refusal outlives changes
            self._stateful = _Refusal(StatefulError, str(error))
            return self._stateful
        except LastingError as error:
            return _Refusal(LastingError, str(error))
        except (EngineError, torch.OutOfMemoryError) as error:
            if not self.options.fallback:
                raise
            return _Refusal(EngineError, str(error), time.monotonic() + RETRY_SECONDS)

    def _warn(self, reason: str) -> None:
        topic = re.sub(r"[\d, ]+", "", reason)  # one warning for a cause, whatever the shapes in it
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s runs on PyTorch. %s", type(self.module).__name__, reason)
