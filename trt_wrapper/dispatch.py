"""Deciding, call by call, between an engine and PyTorch."""

import inspect
import logging
import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .calls.arguments import Call, tensors_in
from .engines.route import Route
from .errors import EngineError, LastingError
from .modules.fallback import Fallback
from .modules.watch import Watch
from .options import Options
from .router import Refusal, Router
from .status import Status

log = logging.getLogger("trt_wrapper")
PADDED_CALLS = 8  # a short batch that comes this often in a row is no last batch, and gets an engine of its own


class Dispatcher:
    # With no __dict__, this state is not taken for attributes of an enclosing module.
    __slots__ = (
        "_captured",
        "_lock",
        "_padded",
        "_reason",
        "_router",
        "_signature",
        "_warned",
        "_watch",
        "fallback",
        "module",
        "options",
    )

    def __init__(self, module: nn.Module, options: Options, wrap: Callable[..., nn.Module]) -> None:
        self.module, self.options, self.fallback = module, options, Fallback(module, options, wrap)
        self._signature, self._router = inspect.signature(module.forward), Router(module, options)
        self._lock = threading.RLock()
        self._watch: Watch | None = None
        self._captured: set[Route] = set()  # CUDA graphs read these engines' memory, whatever the module becomes
        self._padded: list[Route] = []  # the latest calls, while they all take one padded route
        self._reason: str | None = "It has not been called yet."
        self._warned: set[str] = set()
        for name in options.shapes:
            if name.partition(".")[0] not in self._signature.parameters:
                names = ", ".join(self._signature.parameters)
                raise ValueError(f"`shapes` names {name!r}, but the arguments of {type(module).__name__} are: {names}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Dispatcher, (self.module, self.options, self.fallback.wrap)

    def refresh(self) -> None:
        with self._lock:
            self._watch = self._router.stateful = None
            self.fallback.reset()

    def doubt(self) -> None:
        if watch := self._watch:
            watch.doubt()

    def status(self, name: str) -> Status:
        reason, options = self._reason, self.options
        return Status(
            name, "pytorch" if reason else options.backend, reason, options.precision, self._router.statuses()
        )

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch = None
        try:
            watch = self._require_inference(args, kwargs)
            if watch.hooked:
                raise EngineError("The module has forward hooks, which an engine would skip. Put them on the wrapper.")
            call = Call(self._signature, args, kwargs)
            result = self._route(call)(call)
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
                self._router.forget_routes()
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

    def _route(self, call: Call) -> Route:
        route = self._router.known(call)
        capturing = call.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if route is None and capturing:
            raise EngineError("A CUDA graph cannot hold a first call. Make the same call once before the capture.")
        if route is None or (not capturing and self._outgrows_padding(route)):
            with self._lock:
                known = None if route else self._router.known(call)  # another thread may have been first
                route = known or self._router.route(call, may_pad=route is None)
        if isinstance(route, Refusal):
            raise route.kind(route.message)
        if capturing:
            self._captured.add(route)
        return route

    def _outgrows_padding(self, route: Route | Refusal) -> bool:
        padded = [route] if isinstance(route, Route) and route.padding else []
        self._padded = self._padded[-PADDED_CALLS:] + padded if route in self._padded else padded
        return len(self._padded) >= PADDED_CALLS and not self._router.obstacle()

    def _warn(self, reason: str) -> None:
        topic = re.sub(r"[\d, ]+", "", reason)  # one warning for a cause, whatever the shapes in it
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s runs on PyTorch. %s", type(self.module).__name__, reason)
