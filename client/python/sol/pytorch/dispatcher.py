"""Sends each call of one model the direct way, through Dynamo, or to PyTorch, and says when it is not the first."""

import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .. import _log, _native
from .._config import config
from .._options import Options
from .._stats import count
from ..guards.snapshots import Snapshot, of_dict
from .arguments import Call
from .direct import DirectWay
from .interception import current
from .linker import describe
from .refusals import NO_RESULT, NeedsCopies, NeedsDynamo, NotYet, Unsupported
from .resident import with_plain_tensors
from .results import with_tensors
from .variant import Variant

_MOST_RESTARTS = 8


class _Outer(threading.local):
    """Dynamo makes several graphs of one call, which counts once."""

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
        self.direct = DirectWay(model, run, name, options)
        self.graphs: list[Dispatcher] = []  # Those that Dynamo has found in it.
        self.part: Any = None  # A module of its own that is optimized apart: an encoder, or what it runs in parallel.
        self.reasons: Counter[str] = Counter()  # How many calls have left the direct way, for each.
        self._run = run
        self._is_graph = is_graph
        self._through_dynamo: Callable[..., Any] | None = None
        self._environment: list[Snapshot] = []  # As the latest call through Dynamo has left it.
        self._restarts = 0
        self._warned: set[str] = set()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # It may be part of a larger model that is being traced.
        if torch.compiler.is_compiling() or current.observer is not None:
            return self._run(*args, **kwargs)
        shortcut = self.direct.shortcut
        if shortcut is not None and not kwargs and (result := shortcut(args)) is not None:
            self.direct.misses = 0
            _count_call("compiled_calls")
            return result
        try:
            variant, result = self.direct(args, kwargs)
        except NeedsCopies as needed:
            return self._call_with_copies(args, kwargs, needed.gpu)
        except Unsupported as refused:
            kind, reason, result = type(refused), str(refused), refused.result
        else:
            if variant.program.lacking:
                self._name_fallbacks(variant)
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
        """For inference, and for training too if the model is set up for that."""
        model = self.model
        trains = isinstance(model, torch.nn.Module) and model.training and torch.is_grad_enabled()
        try:
            for gradients in [False, True][: 1 + (trains and any(p.requires_grad for p in model.parameters()))]:
                tensors = Call(args, kwargs).tensors
                zeros = {id(t): torch.zeros_like(t, requires_grad=gradients and t.requires_grad) for t in tensors}
                with torch.set_grad_enabled(gradients):
                    self.direct.prepare(*with_tensors((args, kwargs), zeros))
        except (Unsupported, _native.Error) as error:
            self.report(str(error), "cannot be compiled from its examples")

    def report(self, reason: str, consequence: str) -> None:
        if config["strict"]:
            raise _native.Error(f"{self.name} cannot run compiled: {reason}")
        if (message := f"{self.name} {consequence}: {reason}") not in self._warned:
            self._warned.add(message)
            _log.warn(message)

    def _name_fallbacks(self, variant: Variant) -> None:
        if not variant.announced:
            variant.announced = True
            operators = dict.fromkeys(map(describe, variant.program.lacking))
            if new := [text for text in operators if text not in self._warned]:
                self._warned.update(new)
                _log.warn(f"{self.name} leaves operators to PyTorch: {', '.join(new)}")

    def _call_with_copies(self, args: tuple[Any, ...], kwargs: dict[str, Any], gpu: torch.device) -> Any:
        _log.warn_once(f"{self.name} is on {gpu}, so its inputs on the CPU are copied there in each call")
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

            self._through_dynamo = through_dynamo(self._run, self.name, self.options, self.graphs)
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
