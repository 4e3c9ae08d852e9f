"""Sends each call of one model to SOL's tracer, through Dynamo, or to PyTorch. It warns of the last two."""

import contextlib
import functools
import os
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from sol import _native
from sol._core import log
from sol._core.config import config
from sol._core.guards.snapshots import Snapshot, of_dict
from sol._core.options import Options
from sol._core.stats import count
from sol.pytorch.base import index_flags
from sol.pytorch.base.deferred import with_plain_tensors
from sol.pytorch.base.refusals import (
    NO_RESULT,
    HandedOver,
    NeedsCopies,
    NeedsDynamo,
    NotYet,
    Unsupported,
)
from sol.pytorch.execute.segment_compiler import describe
from sol.pytorch.guards.arguments import Call
from sol.pytorch.guards.interception import current
from sol.pytorch.guards.results import with_tensors
from sol.pytorch.verify.benchmark import Turns

from .advice import ON_FALLBACKS, advice_for
from .part_search import may_run_in_parts
from .parts import Parts, active, class_of, suspended
from .specialization import Specialization
from .tracing import Tracer, must_stay_compiled

# A "graph" comes from Dynamo. An "inner graph" is one of a model that SOL has itself sent there.
Role = Literal["model", "graph", "inner graph"]

_MOST_RESTARTS = 8
_MOST_LISTED = 4
_LEAST_COVERED = 0.8
_THROUGH_DYNAMO = "goes through torch.compile, and partly runs in PyTorch"


class _Outer(threading.local):
    """Collects the counts of the graphs or the parts that one call runs, so that the call counts once."""

    calls: list[str] | None = None


_outer = _Outer()


def _count_call(counter: str) -> None:
    if _outer.calls is None:
        count(counter)
    else:
        _outer.calls.append(counter)


@contextlib.contextmanager
def _counted_once() -> Iterator[None]:
    enclosing, _outer.calls = _outer.calls, []
    try:
        yield
    finally:
        calls, _outer.calls = _outer.calls, enclosing
    _count_call("compiled_calls" if "compiled_calls" in calls else "eager_calls")


class Dispatcher:
    def __init__(self, model: Any, run: Callable[..., Any], name: str, options: Options, role: Role = "model") -> None:
        self.model = model
        self.name = name
        self.options = options
        self.tracer = Tracer(model, run, name, options, is_timed=role != "inner graph")
        self.graphs: list[Dispatcher] = []  # Those that Dynamo has found in it.
        self.replica: Any = None  # DataParallel's module, which is optimized in its place.
        self.reasons: Counter[str] = Counter()  # How many calls the tracer has refused, for each reason.
        self.turns: Turns | None = None  # Once it has had a call that cannot be timed by repeating it.
        self.on_first_use: Callable[[], Any] = lambda: None
        self.run = run
        self._role = role
        self._through_dynamo: Callable[..., Any] | None = None
        self._environment: list[Snapshot] = []  # As the latest call through Dynamo has left it.
        self._restarts = 0
        self._lost_turns = ""  # The figures and the cause, once the turns have shown that PyTorch is faster.
        self._warned: set[str] = set()
        self._handed_over: tuple[object, str] | None = None  # The calls that need no dispatch, and why.
        self._descents: dict[tuple[type, ...], _Descent] = {}  # By the classes of a call's arguments.

    @functools.cached_property
    def parts(self) -> Parts:
        on_first_use, options = self.on_first_use, self.options._replace(vdims=())

        def dispatcher_of_part(module: torch.nn.Module) -> Dispatcher:
            on_first_use()
            return dispatcher_of_module(module, options)

        return Parts(self.model, dispatcher_of_part)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Runs one call. Inside a larger model that is being traced, it just runs the original.
        if torch.compiler.is_compiling():
            return self.run(*args, **kwargs)
        if current.observer is not None:
            self.on_first_use()
            return self.run(*args, **kwargs)
        if index_flags.of_gpus:
            index_flags.require_indices_in_range()
        tracer = self.tracer
        shortcut = tracer.shortcut
        if shortcut is not None and not kwargs and tracer.shortcuts_left > 0 and (result := shortcut(args)) is not None:
            tracer.shortcuts_left -= 1
            _count_call("compiled_calls")
            return result
        self.on_first_use()
        was_suspended, active.is_suspended = active.is_suspended, True
        try:
            lost = self._handed_over
            if lost is not None and lost[0] == _outline(args, kwargs) and not must_stay_compiled():
                return self._call_pytorch(lost[1], args, kwargs)
            return self._dispatch(args, kwargs) if self.turns is None else self._take_turns(self.turns, args, kwargs)
        finally:
            active.is_suspended = was_suspended

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        descent = self._descents.get(_classes_of(args, kwargs)) if self._descents else None
        if descent is not None and descent.state in ("untried", "good") and not config["strict"]:
            return self._call_in_parts(descent, args, kwargs)
        try:
            specialization, result = self.tracer(args, kwargs)
        except NeedsCopies as needed:
            return self._call_with_copies(args, kwargs, needed.gpu)
        except Unsupported as refused:
            kind, reason, result = type(refused), str(refused), refused.result
        else:
            if specialization.compiled.lacking:
                self._name_fallbacks(specialization)
            if self.turns is None and not specialization.can_be_repeated:
                self._start_turns()
            _count_call("compiled_calls")
            return result
        if kind is HandedOver and all(each.handed_over for each in list(self.tracer.kinds.values())):
            self._handed_over = _outline(args, kwargs), reason
        if kind is NeedsDynamo and descent is None and not must_stay_compiled() and self._may_run_in_parts():
            descent = self._descents[_classes_of(args, kwargs)] = _Descent(reason)
            if result is NO_RESULT:
                return self._call_in_parts(descent, args, kwargs)
            kind = NotYet
        self.reasons[reason] += 1
        moves = kind is NeedsDynamo and self._role == "model"
        if kind is not NotYet:
            self.report(reason, _THROUGH_DYNAMO if moves else "runs in PyTorch", advice_for(kind, reason))
        if moves and result is NO_RESULT:
            return self._call_through_dynamo(args, kwargs)
        _count_call("eager_calls")
        return self.run(*args, **kwargs) if result is NO_RESULT else result

    def call_inside_checkpoint(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a part. The checkpoint runs it again in the backward pass, when it is no part any more."""
        reason = "a method of the optimized object calls it inside a checkpoint"
        self.report(reason, "runs in PyTorch", "Put sol.optimize on this module itself.")
        with suspended():
            return self._call_pytorch(reason, args, kwargs)

    def _call_pytorch(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.reasons[reason] += 1
        _count_call("eager_calls")
        return self.run(*args, **kwargs)

    def _start_turns(self) -> None:
        if self._role != "inner graph":
            self.turns = self.turns or Turns()

    def _take_turns(self, turns: Turns, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if must_stay_compiled() or config.planning.precision.measures:
            return self._dispatch(args, kwargs)
        if (loss := turns.verdict.loss) is None:
            return turns.run(lambda: self._dispatch(args, kwargs), lambda: self.run(*args, **kwargs))
        if not self._lost_turns:
            cause = "Dynamo has cut it into graphs" if self.graphs else "PyTorch runs its own operators or functions"
            self._lost_turns = f"a call takes {loss.text()}: {cause}"
            self.report(self._lost_turns, "runs in PyTorch", advice_for(HandedOver, cause))
        return self._call_pytorch(self._lost_turns, args, kwargs)

    def _may_run_in_parts(self) -> bool:
        if isinstance(self.model, torch.nn.Module):
            return self._role == "model" and may_run_in_parts(self.model)
        is_object = hasattr(self.model, "__dict__") and not isinstance(self.model, types.FunctionType)
        return is_object and any(map(may_run_in_parts, self.parts.modules()))

    def _call_in_parts(self, descent: "_Descent", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the model's own Python, with the large modules inside it compiled."""
        self.reasons[descent.reason] += 1
        is_first, is_module = descent.state == "untried", isinstance(self.model, torch.nn.Module)
        descent.state = "trying" if is_first else descent.state
        reentries = _Reentries(self) if is_module else None
        with _counted_once():
            result = self.parts.run(lambda: self.run(*args, **kwargs), reentries)
        if is_first:
            is_good = bool(reentries and reentries.count) or self.parts.share_called() >= _LEAST_COVERED
            descent.state = "good" if is_good else "poor"
            if is_good:
                self.report(descent.reason, "runs its own Python in PyTorch, and the large modules inside it compiled")
        return result

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compiles for inference, and for training too if the model is set up for that."""
        model = self.model
        trains = isinstance(model, torch.nn.Module) and model.training and torch.is_grad_enabled()
        try:
            for gradients in [False, True][: 1 + (trains and any(p.requires_grad for p in model.parameters()))]:
                tensors = Call(args, kwargs).tensors
                zeros = {id(t): torch.zeros_like(t, requires_grad=gradients and t.requires_grad) for t in tensors}
                with torch.set_grad_enabled(gradients):
                    self.tracer.prepare(*with_tensors((args, kwargs), zeros))
        except (Unsupported, _native.Error) as error:
            self.report(str(error), "cannot be compiled from its examples")

    def report(self, reason: str, consequence: str, advice: str = "") -> None:
        if config["strict"]:
            raise _native.Error(log.clipped(f"{self.name} cannot run compiled: {reason}"))
        if (message := f"{self.name} {consequence}: {reason}") not in self._warned:
            self._warned.add(message)
            log.warn(f"{message}. {advice}" if advice else message)

    def _name_fallbacks(self, specialization: Specialization) -> None:
        if not specialization.announced:
            specialization.announced = True
            lacking = {
                f"{step.schema.name} {step.fallback}": step for step in reversed(specialization.compiled.lacking)
            }
            if new := [key for key in reversed(lacking) if key not in self._warned]:
                self._warned.update(new)
                operators = log.listed([describe(lacking[key]) for key in new], _MOST_LISTED)
                log.warn(f"{self.name} leaves operators to PyTorch: {operators}. {ON_FALLBACKS}")

    def _call_with_copies(self, args: tuple[Any, ...], kwargs: dict[str, Any], gpu: torch.device) -> Any:
        log.warn_once(f"{self.name} is on {gpu}, so its inputs on the CPU are copied there in each call")
        call = Call(args, kwargs)
        # The objects that hold none of them stay the caller's own, since the model may write to them.
        copies: dict[int, Any] = {id(t): t.to(gpu) for t in call.tensors if t.is_cpu}
        kept = [each for each in call.objects if not any(t.is_cpu for t in Call((each,), {}).tensors)]
        return self.call(*with_tensors((args, kwargs), copies | {id(each): each for each in kept}))

    def _call_through_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _native.snapshots_hold(self._environment):  # Dynamo takes what `os.getenv` gives for a constant.
            self._through_dynamo, self._restarts = None, self._restarts + 1
            self.graphs.clear()
        if self._restarts > _MOST_RESTARTS:
            self.report("it goes through torch.compile, and the environment keeps changing", "runs in PyTorch")
            _count_call("eager_calls")
            return self.run(*args, **kwargs)
        if self._through_dynamo is None:
            from .dynamo import through_dynamo

            name, options, warned = self.name, self.options._replace(vdims=()), self._warned

            def of_graph(graph: Any) -> Dispatcher:
                dispatcher = dispatcher_of_graph(graph, name, options, "inner graph")
                dispatcher._warned = warned
                return dispatcher

            self._through_dynamo = through_dynamo(self.run, of_graph, self.graphs)
            self._start_turns()
        args, kwargs = with_plain_tensors((args, kwargs), set())
        try:
            with _counted_once():
                return self._through_dynamo(*args, **kwargs)
        finally:
            if not (self._environment and _native.snapshots_hold(self._environment)):
                self._environment = [of_dict(vars(os.environ)["_data"])]


@dataclass
class _Descent:
    """An attempt to run calls in parts. It is good if those that were called have most of the parameters."""

    reason: str
    state: Literal["untried", "trying", "good", "poor"] = "untried"


class _Reentries:
    """Counts the calls that a model's `forward` makes of itself, as one that also computes a loss may."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.count = 0
        self._dispatcher = dispatcher

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.count += 1
        return self._dispatcher.call(args, kwargs)


def _outline(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Far less than a call's key, and quick enough to cost a small model nothing."""
    ranks = [value.ndim if type(value) is torch.Tensor else type(value) for value in args]
    return torch.is_grad_enabled(), config.planning, ranks, list(kwargs)


def _classes_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[type, ...]:
    return tuple(map(type, (*args, *kwargs.values())))


def dispatcher_of_module(model: torch.nn.Module, options: Options) -> Dispatcher:
    def run(*args: Any, **kwargs: Any) -> Any:
        return class_of(model).forward(model, *args, **kwargs)

    return Dispatcher(model, run, type(model).__name__, options)


def dispatcher_of_graph(graph: Any, name: str, options: Options, role: Role = "graph") -> Dispatcher:
    """For one of Dynamo's graphs."""
    from .dynamo import changing_axes, make_runnable  # Importing Dynamo takes seconds.

    make_runnable(graph)
    dispatcher = Dispatcher(graph, graph.forward, name, options, role)
    dispatcher.tracer.changing |= changing_axes(graph)
    return dispatcher
