"""The modules that an object's methods call: a pipeline's model, or the encoder that `generate` runs by itself.

Such a *part* belongs to the original object too, which has to stay eager, and libraries copy it, save it and call it
from wherever they like. So nothing is put in its place. Only while a method of the optimized object runs, the part has
a subclass whose `forward` asks the calling thread for a dispatcher.
"""

import contextlib
import copy
import functools
import itertools
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

import torch

from sol.pytorch.base.modes import OWN_HOOKS
from sol.pytorch.base.objects import VALUE_TYPES
from sol.pytorch.graph.tracking import may_be_checkpointed

from .part_search import Module, is_optimized, parts_of, size_of, size_of_all

_LONG_SECONDS = 0.01  # Beside a method that takes this long, a search costs little.
_SECONDS_BETWEEN_SEARCHES = 1
_MOST_SEARCHES = 16  # For the modules that one method builds.


class Callee(Protocol):
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class _Active(threading.local):
    parts: "Parts | None" = None  # Those of the method that this thread is running.
    run: "_Run" = None  # type: ignore[assignment]
    is_suspended = False  # Whether a dispatcher is running a model, which is then in charge of all its layers.


active = _Active()
_lock = threading.RLock()
_users: Counter[int] = Counter()  # By the id of a module: how many running methods need its subclass.
_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()
_set_class = vars(object)["__class__"].__set__
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    before, active.is_suspended = active.is_suspended, True
    try:
        yield
    finally:
        active.is_suspended = before


def class_of(module: Any) -> Any:
    """Its own class, whether or not it has the subclass now."""
    return vars(type(module)).get("_sol_routes", type(module))


def _as_it_was(module: Module, action: Callable[[], Any]) -> Any:
    with _lock:
        routed = type(module)
        _set_class(module, class_of(module))
        try:
            return action()
        finally:
            _set_class(module, routed)


def _deep_copy(module: Module, memo: dict[int, Any]) -> Any:
    """Libraries copy a model to prepare it, and then run the copy."""
    made = _as_it_was(module, lambda: copy.deepcopy(module, memo))
    if active.parts is not None and not active.is_suspended:
        active.parts.adopt(made)
    return made


def _subclass_of(base: Any) -> type:
    if (known := _subclasses.get(base)) is not None:
        return known

    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_routed = not torch.compiler.is_compiling() and not active.is_suspended and active.parts is not None
        call = active.parts.route_of(self) if is_routed else None  # type: ignore[union-attr]
        return base.forward(self, *args, **kwargs) if call is None else call(args, kwargs)

    class Equal(type(base)):  # type: ignore[misc]
        """So that ``type(module) == Block`` and a lookup by class give what they always do."""

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is base

        def __hash__(cls) -> int:
            return hash(base)

    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")} | {
        "forward": forward,
        "_sol_routes": base,
        "__slots__": (),
        "__class__": property(class_of, lambda self, kind: _set_class(self, _subclass_of(kind))),
        "__reduce_ex__": lambda self, protocol: _as_it_was(self, lambda: self.__reduce_ex__(protocol)),
        "__deepcopy__": _deep_copy,
    }
    subclass = _subclasses[base] = Equal(base.__name__, (base,), members)
    return subclass


def _on_registration(parent: Module, _name: str, child: Module | None) -> None:
    if active.parts is not None and not active.is_suspended:
        active.parts.note_built(parent, child)


def _on_any_call(module: Module, _args: Any) -> None:
    if not torch.compiler.is_compiling() and active.parts is not None and not active.is_suspended:
        active.parts.note_call(module)


torch.nn.modules.module.register_module_module_registration_hook(_on_registration)
OWN_HOOKS.add(id(_on_any_call))


class _Run:
    """What one running method has routed, and the modules that it has built."""

    def __init__(self) -> None:
        self.routed: dict[int, tuple[Module, Callee | None]] = {}
        self.built = weakref.WeakValueDictionary[int, Module]()  # Those that lie in no other.
        self.searches = 0
        self.has_called = False
        self.is_checkpointed = may_be_checkpointed()
        self.start = time.monotonic()
        self.hook: Any = None  # It waits for the first call of one of those.

    def stop_waiting(self) -> None:
        if self.hook is not None:
            self.hook.remove()
        self.hook = None
        self.built.clear()

    def route(self, module: Module, callee: Callee | None = None) -> None:
        if id(module) in self.routed:
            return
        with _lock:
            try:
                _set_class(module, _subclass_of(class_of(module)))
            except Exception:  # Its class takes no subclass, or none without arguments or of the same name.
                return
            _users[id(module)] += 1
            self.routed[id(module)] = module, callee

    def end(self) -> None:
        self.stop_waiting()
        with _lock:
            for key, (module, _) in self.routed.items():
                _users[key] -= 1
                if not _users[key]:
                    del _users[key]
                    _set_class(module, class_of(module))


class Parts:
    """One object's parts, with a dispatcher for each that has been called."""

    def __init__(self, owner: Any, callee_of: Callable[[Module], Any]) -> None:
        self.callees: dict[int, Any] = {}  # By the ids of their modules.
        self._owner = owner
        self._callee_of = callee_of
        self._modules: dict[int, Module] = {}
        self._attributes: list[int] | None = None  # The ids of the owner's, when it was last searched.
        self._searched_at = 0.0

    def modules(self) -> list[Module]:
        """It searches the owner again if one of its attributes has been replaced."""
        children = self._owner._modules if isinstance(self._owner, Module) else {}
        values = [*vars(self._owner).values(), *children.values()]
        attributes = [id(value) for value in values if type(value) not in VALUE_TYPES]
        if attributes != self._attributes:
            self._attributes, self._modules = attributes, {id(module): module for module in parts_of(self._owner)}
            self._searched_at = time.monotonic()
            self.callees = {key: callee for key, callee in self.callees.items() if key in self._modules}
        return list(self._modules.values())

    def share_called(self) -> float:
        """The share of the owner's parameters that lie in the parts which have been called."""
        whole = [self._owner] if isinstance(self._owner, Module) else self._modules.values()
        called = [self._modules[key] for key in self.callees if key in self._modules]
        return size_of_all(called) / max(size_of_all(whole), 1)

    def route_of(self, module: Module) -> Callable[[tuple[Any, ...], dict[str, Any]], Any] | None:
        run = active.run
        if (routed := run.routed.get(id(module))) is None:
            return None
        run.stop_waiting()
        run.has_called = True
        is_in_inner_checkpoint = not run.is_checkpointed and may_be_checkpointed()
        if routed[1] is not None:
            return None if is_in_inner_checkpoint else routed[1].call
        if (callee := self.callees.get(id(module))) is None:
            callee = self.callees[id(module)] = self._callee_of(module)
        return callee.call_inside_checkpoint if is_in_inner_checkpoint else callee.call  # type: ignore[no-any-return]

    def run(self, function: Callable[[], Any], own: Callee | None = None) -> Any:
        """Calls `function` with the parts routed. With `own`, a call of the owner's `forward` goes there."""
        enclosing, run = (active.parts, active.run, active.is_suspended), _Run()
        try:
            active.parts, active.run, active.is_suspended = self, run, False
            if own is not None:
                run.route(self._owner, own)
            self.route_new()
            return function()
        finally:
            active.parts, active.run, active.is_suspended = enclosing
            run.end()
            is_long = time.monotonic() - run.start > _LONG_SECONDS
            if is_long and not run.has_called and run.start - self._searched_at > _SECONDS_BETWEEN_SEARCHES:
                self._attributes = None  # A module may have been replaced further down.

    # The next four are for the thread that is in `run`.

    def route_new(self) -> None:
        for module in self.modules():
            active.run.route(module)

    def adopt(self, module: Module) -> None:
        """Routes a copy of a part. It stays a part if the owner leads to it by the next search."""
        self._attributes = None
        active.run.route(module)

    def note_built(self, parent: Module, child: Module | None) -> None:
        """A trainer may build a model of its own, which the owner leads to only by the time of its first step."""
        run = active.run
        run.built.pop(id(child), None)
        if id(parent) not in run.routed and not is_optimized(parent) and run.searches < _MOST_SEARCHES:
            run.built[id(parent)] = parent
            run.hook = run.hook or torch.nn.modules.module.register_module_forward_pre_hook(_on_any_call)

    def note_call(self, module: Module) -> None:
        run = active.run
        if id(module) not in run.built or not size_of(module):
            return
        self._attributes, run.searches = None, run.searches + 1
        is_part = any(module is part for part in self.modules())
        if is_part:
            run.route(module)  # This call has its `forward` already, and should not compile the modules inside.
        for inner in itertools.islice(module.modules(), 1, None):
            run.built.pop(id(inner), None)
        if is_part or run.searches >= _MOST_SEARCHES:
            run.stop_waiting()

    def iterate(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """A method that is a generator does its work as its items are taken."""
        resume = functools.partial(generator.send, None)
        while True:
            try:
                item = self.run(resume)
            except StopIteration as end:
                return end.value
            try:
                resume = functools.partial(generator.send, (yield item))
            except BaseException as error:
                resume = functools.partial(generator.throw, error)
