"""Deciding, call by call, between an engine and PyTorch."""

import inspect
import logging
import re
import threading
import traceback
from typing import Any, NamedTuple

import torch
from torch import nn

from .calls.arguments import Call
from .copying import ReplacedForward, forward_for_copy, override_copy_methods
from .engines.pool import Refusal
from .engines.route import Route
from .errors import REMEMBERED, EngineError, LastingError, MismatchError, NotInferenceError
from .modules.checksum import all_finite
from .modules.effects import Cause
from .modules.eligibility import require_exportable, require_inference, require_no_gradients
from .modules.fallback import Fallback
from .modules.reference import wrappers_stand_aside
from .modules.watch import Finding
from .options import Options
from .router import Router, overflow_in_engine
from .status import Status

log = logging.getLogger("trt_wrapper")
PADDED_CALLS = 8  # a short batch that comes this often in a row is not just a loop's last batch


class _Answered(NamedTuple):
    """The module's own result, for a call that it has run and must not run twice."""

    result: Any
    reason: str | None  # why no engine serves such calls


class Dispatcher(ReplacedForward):
    """Stands in for a module's `forward`, with the same signature, and answers its calls from engines where it can."""

    __slots__ = (
        "_backend",
        "_fallback",
        "_in_place",
        "_lock",
        "_module",
        "_monitor",
        "_padded",
        "_reason",
        "_router",
        "_signature",
        "_warned",
        "options",
        "own_forward",
    )

    def __init__(self, module: nn.Module, options: Options, in_place: bool, own_forward: Any = None) -> None:
        """If `in_place`, this is the module's attribute `forward`, and `own_forward` is what that attribute held."""
        self.options = options
        self._module = module
        self._in_place = in_place
        self.own_forward = own_forward
        self._router = Router(module, options)
        self._monitor = self._router.monitor
        self._fallback = Fallback(module, options, Dispatcher.install)
        self._lock = threading.RLock()
        self._signature: inspect.Signature | None = None
        self._padded: list[Route] = []  # the latest calls, while they all take one padded route
        self._reason: str | None = "It has not been called yet."
        self._backend = options.backend  # that of the latest engine
        self._warned: set[str] = set()

    @staticmethod
    def install(module: nn.Module, options: Options) -> None:
        """Make a dispatcher the module's `forward`. The module's class does not change."""
        current = vars(module).get("forward")
        own_forward = current.own_forward if isinstance(current, Dispatcher) else current
        vars(module)["forward"] = Dispatcher(module, options, True, own_forward)
        override_copy_methods(module)

    def for_copy(self, copy: nn.Module, with_engines: bool) -> Any:
        own_forward = forward_for_copy(self.own_forward, copy, with_engines)
        return Dispatcher(copy, self.options, True, own_forward) if with_engines else own_forward

    def __reduce__(self) -> tuple[Any, ...]:
        return Dispatcher, (self._module, self.options, self._in_place, self.own_forward)

    @property
    def __wrapped__(self) -> Any:
        """The module's own `forward`, in which `inspect` finds the signature."""
        return self._forward_of(self._module)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__defaults__", "__annotations__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def _forward_of(self, module: nn.Module) -> Any:
        """The original `forward` of the module, or of a copy of it."""
        if not self._in_place:
            return module.forward
        dispatcher = vars(module).get("forward")
        own_forward = (dispatcher if isinstance(dispatcher, Dispatcher) else self).own_forward
        return own_forward or type(module).forward.__get__(module)

    def reachable_parts(self) -> list[Any]:
        """What an enclosing wrapper has to watch of this one."""
        return [self._module, self.own_forward]

    def refresh(self) -> None:
        with self._lock:
            self._router.invalidate()
            self._monitor.reset()
            self._fallback.reset()

    def descents(self) -> list[nn.Module]:
        return self._fallback.descents()

    def status(self, name: str) -> Status:
        reason = self._reason
        backend = "pytorch" if reason else self._backend
        return Status(name, backend, reason, self.options.precision, self._router.pool.statuses())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # an enclosing torch.compile breaks its graph here
            return torch.compiler.disable(self._dispatch)(args, kwargs)  # type: ignore[no-untyped-call]
        return self._dispatch(args, kwargs)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def in_pytorch(module: nn.Module) -> Any:
            if self._in_place:  # the module's hooks are running already
                return self._forward_of(module)(*args, **kwargs)
            return nn.Module.__call__(module, *args, **kwargs)

        if wrappers_stand_aside():
            return in_pytorch(self._module)
        try:
            return self._serve(args, kwargs)
        except torch.OutOfMemoryError as error:
            self._fallback.reset()
            traceback.clear_frames(error.__traceback__)  # they hold a copy of the module on the GPU
            raise
        except EngineError as error:
            self._give_way(error)
            descend = self.options.descend and isinstance(error, LastingError)
            needs_the_module = isinstance(error, NotInferenceError)
        if needs_the_module:
            return in_pytorch(self._module)
        return self._fallback.run(in_pytorch, (args, kwargs), descend)

    def _give_way(self, error: EngineError) -> None:
        """Note why PyTorch runs the call, with one warning for each cause. With no fallback, raise."""
        self._reason = str(error)
        if not self.options.fallback:
            self._fallback.reset()
            raise error
        topic = re.sub(rf"{REMEMBERED}.*|[\d, ]+", "", self._reason)  # whatever the shapes in it
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s runs on PyTorch. %s", type(self._module).__name__, self._reason)

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The fast path. The engine starts first, so that the module is checked for changes while the GPU works."""
        require_inference(self._module)
        generation = self._router.generation
        watch = self._monitor.watch
        require_no_gradients(watch.tensors if watch else self._module.parameters())
        call = self._parse(args, kwargs)
        require_no_gradients(call.given)
        route = self._router.known(call)
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return self._capture(call, route)
        if isinstance(route, Refusal):
            # A changed module gets another try, unless the refusal has a status: that engine worked but was too slow.
            if watch and not route.status and watch.changed_without_waiting():
                return self._serve_slowly(call, may_pad=True)
            raise route.error()
        if route is None or self._outgrows_padding(route):
            return self._serve_slowly(call, may_pad=route is None)
        if self.options.frozen:
            return self._deliver(route, call, route.run(call), finite=True)

        if watch:
            outputs = route.run(call)
            finding = watch.check(outputs)
            if finding in (Finding.NOTHING, Finding.NOT_FINITE) and generation == self._router.generation:
                return self._deliver(route, call, outputs, finite=finding is Finding.NOTHING)
            del outputs
        return self._serve_slowly(call, may_pad=True)

    def _serve_slowly(self, call: Call, may_pad: bool) -> Any:
        """The slow path: catch up with the module, and find or make the call's engine."""
        self._monitor.require_no_known_effect(call)
        with self._lock:
            self._monitor.update()
            require_exportable(self._module, own_hooks_run=self._in_place)
            if self._in_place and vars(self._module).get("forward") is not self:
                raise NotInferenceError("The module's `forward` was replaced after it was wrapped. Wrap it last.")
            self._signature = None
            call = self._parse(call.args, call.kwargs)
            route: Route | Refusal | _Answered | None = self._router.known(call) if may_pad else None
            route = route or self._find_route(call, may_pad)
            checked = self._router.take_outputs(route, call)
            if isinstance(route, Route):
                outputs = checked or route.run(call)
        if isinstance(route, _Answered):
            self._reason = route.reason
            return route.result
        if isinstance(route, Refusal):
            raise route.error()
        return self._deliver(route, call, outputs, finite=self.options.frozen or bool(all_finite(outputs)))

    def _find_route(self, call: Call, may_pad: bool) -> Route | Refusal | _Answered:
        """Make the call's route. The first call of a kind runs in PyTorch, to show whether it has side effects."""
        self._router.require(call)
        if self._monitor.is_pure(call):
            return self._router.route(call, self._module, may_pad)
        call_copy = call.cloned()
        runnable, observation = self._fallback.run(
            lambda module: (module, self._monitor.observe(module, call, call_copy)), call.tensors
        )
        if observation.effect:
            if not observation.tentative:
                self._give_way(observation.error_kind(observation.effect))
            return _Answered(observation.result, observation.effect)

        if observation.cause is Cause.NONE and all(map(torch.equal, call.tensors, call_copy.tensors)):
            del observation, call_copy
            return self._route(call, runnable, may_pad)
        # The call has written to the module or to its inputs. So its result stands, and the engine is for the next.
        try:
            route = self._route(call_copy, runnable, may_pad)
            if isinstance(route, Refusal):
                raise route.error()
        except EngineError as error:
            self._give_way(error)
            return _Answered(observation.result, str(error))
        return _Answered(observation.result, None)

    def _route(self, call: Call, runnable: nn.Module, may_pad: bool) -> Route | Refusal:
        if self._monitor.watch:
            require_no_gradients(self._monitor.watch.tensors)
        route = self._router.route(call, runnable, may_pad)
        if isinstance(route, Route):
            self._backend = route.engine.status.backend
            # Recheck at once: the engine was compared with a recorded run, and an ordinary one may take another path.
            route.rechecks.due_at = 1
            self._fallback.reset()  # its copy of the module would stay on the GPU
        return route

    def _deliver(self, route: Route, call: Call, outputs: list[torch.Tensor], finite: bool) -> Any:
        """Return the result for an engine's outputs, unless they overflowed or fail a recheck that is due."""
        if not finite:
            raise overflow_in_engine()
        if route.rechecks.count_call() and not (self.options.frozen and route.proven):
            try:
                self._router.recheck(route, call, outputs)
            except MismatchError as error:
                with self._lock:
                    route = self._router.rebuild(route, call, error)
                    outputs = self._router.take_outputs(route, call) or route.run(call)
        return self._finish(route, call, outputs)

    def _finish(self, route: Route, call: Call, outputs: list[torch.Tensor]) -> Any:
        result = route.deliver(call, outputs, self._module)
        watch = self._monitor.watch
        if watch and route.engine.interface.stores:
            watch.snapshot.retake()  # the engine's own stores are no change
        self._reason = None
        self._backend = route.engine.status.backend
        return result

    def _capture(self, call: Call, route: Route | Refusal | None) -> Any:
        """Record the engine in a CUDA graph, where nothing may wait for the GPU."""
        if isinstance(route, Refusal):
            raise route.error()
        watch = self._monitor.watch
        if route is None or not route.proven or (watch and watch.changed_without_waiting()):
            raise EngineError("A CUDA graph cannot hold a first call. Make the same call once before the capture.")
        self._router.pool.captured.add(route.engine)
        return self._finish(route, call, route.run(call))

    def _outgrows_padding(self, route: Route) -> bool:
        """Whether a short batch has come so often in a row that it should get an engine of its own."""
        if not route.padding:
            self._padded = []
            return False
        self._padded = [*self._padded[-PADDED_CALLS:], route] if route in self._padded else [route]
        return len(self._padded) >= PADDED_CALLS and not self._router.obstacle()

    def _parse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Take the call apart, by the signature that `forward` had when the module was last looked at."""
        try:
            signature = self._signature or inspect.signature(self._forward_of(self._module))
            call = Call(signature, args, kwargs)
        except (TypeError, ValueError) as error:
            if self._signature:  # `forward` may have changed
                self._signature = None
                return self._parse(args, kwargs)
            require_exportable(self._module, own_hooks_run=self._in_place)  # TorchScript has no signature
            raise EngineError(f"The arguments do not fit the signature of `forward` ({error}).") from None
        self._signature = signature
        return call
