"""Sends each call of one model to a plan, to the recorder, or to PyTorch."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .. import _log, _native
from .._config import config
from .._request import Network, request_plan
from .._stats import count
from .arguments import Dimensions, flatten
from .interception import current
from .recording import NO_GRADIENTS, Call, Program, Recording, record
from .results import outputs_of, verify
from .tensors import Unsupported
from .variant import Refusal, Variant

_MOST_KINDS = 64
_MOST_VARIANTS = 16
# A first call often fills a cache. A model that changes its state this many times in a row always will.
_MOST_STATE_CHANGES = 3
# Recording costs more than running, so it pauses if this many calls in a row could reuse nothing.
_MOST_MISSES = 32
_RETRY_SECONDS = 60
_NO_RESULT = object()


@dataclass
class _Kind:
    """The calls whose arguments have one structure, in one mode. Its lists are replaced, never changed."""

    dimensions: Dimensions
    variants: list[Variant] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    state_changes: int = 0


def _obstacle() -> str | None:
    """A mode of PyTorch's in which a plan would not do what the model does."""
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack() or torch._C._get_tracing_state():
        return "a tracer, a default device or another mode is active"
    if torch._C._functorch.peek_interpreter_stack() is not None or torch.autograd.forward_ad._current_level >= 0:
        return "a function transform is active"
    if torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks:
        return "a global forward hook is registered"
    return None


class Dispatcher:
    def __init__(self, model: Any, run: Callable[..., Any], name: str, vdims: tuple[bool, ...]) -> None:
        self.model = model
        self.vdims = vdims
        self._run = run
        self._name = name
        self._kinds: dict[Hashable, _Kind] = {}
        self._plans: dict[Hashable, _native.Executable] = {}
        self._warned: set[str] = set()
        self._misses = 0
        self._paused_until = 0.0
        self._lock = threading.RLock()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (
            torch.compiler.is_compiling() or current.observer is not None
        ):  # Part of a larger model that is being traced.
            return self._run(*args, **kwargs)
        call = Call(args, kwargs, [])
        try:
            kind = self._kind_of(call)
            result = self._reuse(kind, call)
            if result is _NO_RESULT:
                with self._lock:
                    result = self._reuse(kind, call)
                    if result is _NO_RESULT:
                        result = self._first_call(kind, call)
        except _Refused as refused:
            reason, result = str(refused), refused.result
        except Unsupported as error:
            reason, result = str(error), _NO_RESULT
        else:
            count("compiled_calls")
            return result
        return self._fall_back(reason, call, result)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compiles for example arguments. Verification waits for real ones."""
        zeros: dict[int, torch.Tensor] = {}
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda t: zeros.setdefault(id(t), torch.zeros_like(t)), (args, kwargs)
        )
        call = Call(args, kwargs, [])
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            try:
                kind = self._kind_of(call)
                recording = record(self.model, self._run, call, kind.dimensions.symbols(call.tensors), rehearsal=True)
                self._add_variant(kind, call, recording)
            except (Unsupported, _native.Error) as error:
                self.report(str(error))

    def _kind_of(self, call: Call) -> _Kind:
        if obstacle := _obstacle():
            raise Unsupported(obstacle)
        grad = torch.is_grad_enabled()
        arguments = flatten(call.args, call.tensors), flatten(call.kwargs, call.tensors) if call.kwargs else None
        if grad and any(tensor.requires_grad for tensor in call.tensors):
            raise Unsupported(NO_GRADIENTS)
        key = arguments, grad, torch.get_default_dtype(), torch.get_num_threads(), config["autotuning"]
        if (kind := self._kinds.get(key)) is None:
            with self._lock:
                kind = self._kinds.setdefault(key, _Kind(Dimensions(self.vdims)))
                _trim(self._kinds, _MOST_KINDS)
        return kind

    def _reuse(self, kind: _Kind, call: Call) -> Any:
        for variant in kind.variants:
            if not _native.snapshots_hold(variant.snapshots):
                continue
            try:
                outputs = variant.run(call.tensors)
            except _native.Error as error:
                raise Unsupported(str(error)) from None
            if outputs is None:
                continue
            if not variant.verified:
                self._verify(kind, variant, call, outputs, _NO_RESULT)
            self._misses = 0
            return variant.template.build(call.tensors, outputs)
        for refusal in kind.refusals:
            if refusal.stands() and _native.snapshots_hold(refusal.snapshots):
                raise Unsupported(refusal.reason)
        return _NO_RESULT

    def _first_call(self, kind: _Kind, call: Call) -> Any:
        module = self.model if isinstance(self.model, torch.nn.Module) else torch.nn.Module()
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()):
            raise Unsupported(NO_GRADIENTS)
        self._count_miss()
        recording = record(self.model, self._run, call, kind.dimensions.symbols(call.tensors))
        if not recording.finished:
            # If the input is at fault, PyTorch's own error comes out here, and nothing is held against the model.
            recording.result = self._run(*call.args, **call.kwargs)
        try:
            variant = self._add_variant(kind, call, recording)
            outputs = variant.run(call.tensors)
            if outputs is None:
                kind.variants = kind.variants[1:]
                raise Unsupported("its plan does not hold for the call that it was recorded from")
        except (Unsupported, _native.Error) as error:
            self._remember(kind, recording, error)
            raise _Refused(str(error), recording.result) from None
        kind.state_changes = 0
        self._verify(kind, variant, call, outputs, recording.result)
        return variant.template.build(call.tensors, outputs)

    def _count_miss(self) -> None:
        if self._misses >= _MOST_MISSES:
            self._misses, self._paused_until = 0, time.monotonic() + _RETRY_SECONDS
        if time.monotonic() < self._paused_until and not config["strict"]:
            raise Unsupported(
                f"{_MOST_MISSES} calls in a row differed in an argument, attribute or global that it reads"
            )
        self._misses += 1

    def _add_variant(self, kind: _Kind, call: Call, recording: Recording) -> Variant:
        if recording.program is None:
            raise Unsupported(recording.failure)
        variant = Variant(recording.program, len(call.tensors), recording.snapshots)
        key = recording.program.trace, torch.get_num_threads(), config["autotuning"]
        variant.executable = self._plans.get(key) or request_plan(
            self._network(call, recording, recording.program), variant.inputs(call.tensors)
        )
        self._plans[key] = variant.executable
        _trim(self._plans, _MOST_VARIANTS)
        kind.variants = [variant, *kind.variants][:_MOST_VARIANTS]
        return variant

    def _network(self, call: Call, recording: Recording, program: Program) -> Network:
        return Network(
            framework="pytorch",
            name=self._name,
            model=program.trace,
            sizes=program.sizes,
            threads=torch.get_num_threads(),
            parameter_bytes=sum(tensor.nbytes for tensor in program.inputs[len(call.tensors) :]),
            call_bytes=sum(tensor.nbytes for tensor in call.tensors + outputs_of(recording.result, call.tensors)),
        )

    def _verify(self, kind: _Kind, variant: Variant, call: Call, outputs: list[torch.Tensor], expected: Any) -> None:
        if config["verify"]:
            if expected is _NO_RESULT:
                expected = self._run(*call.args, **call.kwargs)
            try:
                verify(outputs, outputs_of(expected, call.tensors))
            except Unsupported as error:
                kind.variants = [other for other in kind.variants if other is not variant]
                self._remember(kind, Recording(variant.snapshots), error)
                raise _Refused(str(error), expected) from None
        variant.verified = True

    def _remember(self, kind: _Kind, recording: Recording, error: Exception) -> None:
        kind.state_changes += recording.changed_state
        if recording.changed_state and kind.state_changes < _MOST_STATE_CHANGES:
            return
        snapshots = [] if recording.changed_state else recording.snapshots
        # Without snapshots, or with a daemon at fault, nothing would show that things have changed.
        retries = not snapshots or getattr(error, "transient", False)
        expires = time.monotonic() + _RETRY_SECONDS if retries else math.inf
        refusal = Refusal(str(error), snapshots, expires, dict(config))
        kind.refusals = [refusal, *kind.refusals][:_MOST_VARIANTS]

    def report(self, reason: str) -> None:
        if config["strict"]:
            raise _native.Error(f"{self._name} cannot run compiled: {reason}")
        if reason not in self._warned:
            self._warned.add(reason)
            _log.warn(f"{self._name} runs in PyTorch: {reason}")

    def _fall_back(self, reason: str, call: Call, result: Any) -> Any:
        self.report(reason)
        count("eager_calls")
        return self._run(*call.args, **call.kwargs) if result is _NO_RESULT else result


class _Refused(Exception):
    """As Unsupported, once the model has run: running it again would repeat its effects."""

    def __init__(self, reason: str, result: Any) -> None:
        super().__init__(reason)
        self.result = result


def _trim(table: dict[Hashable, Any], limit: int) -> None:
    while len(table) > limit:
        del table[next(iter(table))]
