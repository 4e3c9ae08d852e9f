"""Sends each call of one model to SOL's tracer, through Dynamo, or to PyTorch. It warns of the last two."""

import functools
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from sol import _native
from sol._core import log
from sol._core.config import config
from sol._core.guards.snapshots import Snapshot, of_dict
from sol._core.options import Options
from sol._core.stats import count
from sol.pytorch.base import index_flags
from sol.pytorch.base.refusals import NO_RESULT, NeedsCopies, NeedsDynamo, NotYet, Unsupported
from sol.pytorch.base.resident import with_plain_tensors
from sol.pytorch.execute.segment_compiler import describe
from sol.pytorch.guards.arguments import Call
from sol.pytorch.guards.interception import current
from sol.pytorch.guards.results import with_tensors

from .specialization import Specialization
from .tracing import Tracer

_MOST_RESTARTS = 8


class _Outer(threading.local):
    """Collects the counts of the graphs that Dynamo makes of one call, so that the call counts once."""

    calls: list[str] | None = None


_outer = _Outer()


def _count_call(counter: str) -> None:
    if _outer.calls is None:
        count(counter)
    else:
        _outer.calls.append(counter)


class Dispatcher:
    def __init__(
        self, model: Any, run: Callable[..., Any], name: str, options: Options, is_graph: bool = False
    ) -> None:
        """With `is_graph`, the model comes from Dynamo."""
        self.model = model
        self.name = name
        self.options = options
        self.tracer = Tracer(model, run, name, options)
        self.graphs: list[Dispatcher] = []  # Those that Dynamo has found in it.
        self.part: Any = None  # A submodule that is optimized separately: an encoder, or DataParallel's module.
        self.reasons: Counter[str] = Counter()  # How many calls the tracer has refused, for each reason.
        self._run = run
        self._is_graph = is_graph
        self._through_dynamo: Callable[..., Any] | None = None
        self._environment: list[Snapshot] = []  # As the latest call through Dynamo has left it.
        self._restarts = 0
        self._warned: set[str] = set()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Runs one call. Inside a larger model that is being traced, it just runs the original.
        if torch.compiler.is_compiling() or current.observer is not None:
            return self._run(*args, **kwargs)
        if index_flags.of_gpus:
            index_flags.require_indices_in_range()
        shortcut = self.tracer.shortcut
        if shortcut is not None and not kwargs and (result := shortcut(args)) is not None:
            self.tracer.misses = 0
            _count_call("compiled_calls")
            return result
        try:
            specialization, result = self.tracer(args, kwargs)
        except NeedsCopies as needed:
            return self._call_with_copies(args, kwargs, needed.gpu)
        except Unsupported as refused:
            kind, reason, result = type(refused), str(refused), refused.result
        else:
            if specialization.compiled.lacking:
                self._name_fallbacks(specialization)
            _count_call("compiled_calls")
            return result
        moves = kind is NeedsDynamo and not self._is_graph
        self.reasons[reason] += 1
        if kind is not NotYet:
            self.report(
                reason, "goes through torch.compile, and partly runs in PyTorch" if moves else "runs in PyTorch"
            )
        if moves and result is NO_RESULT:
            return self._call_through_dynamo(args, kwargs)
        _count_call("eager_calls")
        return self._run(*args, **kwargs) if result is NO_RESULT else result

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

    def report(self, reason: str, consequence: str) -> None:
        if config["strict"]:
            raise _native.Error(f"{self.name} cannot run compiled: {reason}")
        if (message := f"{self.name} {consequence}: {reason}") not in self._warned:
            self._warned.add(message)
            log.warn(message)

    def _name_fallbacks(self, specialization: Specialization) -> None:
        if not specialization.announced:
            specialization.announced = True
            operators = dict.fromkeys(map(describe, specialization.compiled.lacking))
            if new := [text for text in operators if text not in self._warned]:
                self._warned.update(new)
                log.warn(f"{self.name} leaves operators to PyTorch: {', '.join(new)}")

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
            return self._run(*args, **kwargs)
        if self._through_dynamo is None:
            from .dynamo import through_dynamo

            of_graph = functools.partial(dispatcher_of_graph, name=self.name, options=self.options._replace(vdims=()))
            self._through_dynamo = through_dynamo(self._run, of_graph, self.graphs)
        if config.planning.placement.offloads:
            args, kwargs = with_plain_tensors((args, kwargs), set())
        enclosing, _outer.calls = _outer.calls, []
        try:
            result = self._through_dynamo(*args, **kwargs)
        finally:
            calls, _outer.calls = _outer.calls, enclosing
            if not (self._environment and _native.snapshots_hold(self._environment)):
                self._environment = [of_dict(vars(os.environ)["_data"])]
        _count_call("compiled_calls" if "compiled_calls" in calls else "eager_calls")
        return result


def dispatcher_of_graph(graph: Any, name: str, options: Options) -> Dispatcher:
    """For one of Dynamo's graphs."""
    from .dynamo import make_runnable  # Importing Dynamo takes seconds.

    make_runnable(graph)
    return Dispatcher(graph, graph.forward, name, options, is_graph=True)
