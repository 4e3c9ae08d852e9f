"""The wrappers that sol.optimize returns for PyTorch modules, for objects that hold modules, and for functions."""

import contextlib
import functools
import inspect
import os
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from sol._core import log
from sol._core.guards.purity import is_native, is_standard, package_of
from sol._core.options import Options
from sol._core.quantization.state import Quantization
from sol._core.stats import count
from sol.pytorch.dispatch.dispatcher import Dispatcher, dispatcher_of_module
from sol.pytorch.dispatch.part_search import PARALLEL, can_be_compiled
from sol.pytorch.dispatch.parts import active, class_of
from sol.pytorch.guards.interception import current

from .keras_models import KerasCallee, is_keras

_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()
_WHERE = (
    "Use what sol.optimize returns in place of the original. If a library takes the network out of it or builds its "
    "own, put the line on that torch.nn.Module."
)


class _Optimized:
    """An instance shares its __dict__ with the original, so SOL's own attribute is in a slot."""

    __slots__ = ("_sol_dispatcher",)


def dispatcher_in(model: Any) -> Dispatcher | None:
    has_one = isinstance(model, types.FunctionType) or hasattr(type(model), "_sol_dispatcher")
    found = getattr(model, "_sol_dispatcher", None) if has_one else None  # None in an instance made by its class.
    return found if isinstance(found, Dispatcher) else None


def original_of(model: Any) -> Any:
    """What sol.optimize was given, for a use of the model that is no call."""
    if (dispatcher := dispatcher_in(model)) is None:
        return model
    dispatcher.on_first_use()
    return dispatcher.model


def _replica_of(parallel: Any) -> Any:
    module, outer = parallel._modules["module"], dispatcher_in(parallel)
    if outer is None or not can_be_compiled(module) or dispatcher_in(module) is not None:
        return module
    if outer.replica is None or outer.replica._sol_dispatcher.model is not module:
        outer.replica = _wrap_module(module, *outer.options)
        outer.replica._sol_dispatcher.on_first_use = outer.on_first_use
    return outer.replica


def _class_of(fast: Any) -> type:
    """Code that derives a class from a module's, as a parametrization does, must get the model's own."""
    return type(fast).__bases__[0]


def _change_class(fast: Any, kind: type) -> None:
    if (dispatcher := dispatcher_in(fast)) is not None:
        dispatcher.model.__class__ = kind
    vars(object)["__class__"].__set__(fast, _subclass_of(kind))


def _with_parts(base: type, name: str) -> Callable[..., Any]:
    """A method during which the modules that the object holds run compiled."""

    @functools.wraps(getattr(base, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(base, name)
        dispatcher = None if torch.compiler.is_compiling() else getattr(self, "_sol_dispatcher", None)
        if dispatcher is None or active.is_suspended or current.observer or active.parts is dispatcher.parts:
            return function(self, *args, **kwargs)
        # Keras keeps closures over `self` among the attributes, where the original would find them.
        target = dispatcher.model if is_keras(base) else self
        own = KerasCallee(dispatcher) if target is not self else None
        result = dispatcher.parts.run(lambda: function(target, *args, **kwargs), own)
        if type(result) is types.GeneratorType:
            return dispatcher.parts.iterate(result)
        return self if result is target else result

    return method


def _names_of_methods(base: type) -> list[str]:
    """Those that may call a model, which the methods of torch.nn.Module and of the standard library do not."""
    members = {name: (owner, member) for owner in base.__mro__[::-1] for name, member in vars(owner).items()}
    return [
        name
        for name, (owner, member) in members.items()
        if type(member) is types.FunctionType and not _is_library(owner) and not inspect.iscoroutinefunction(member)
        if name == "__call__" or not (name.startswith("__") or (name[0] == "_" and name in vars(torch.nn.Module)))
    ]


def _methods_of(base: type) -> dict[str, Any]:
    """In place of the class's own methods."""
    methods = {name: _with_parts(base, name) for name in _names_of_methods(base)}

    def set_attribute(self: Any, name: str, value: Any) -> None:
        base.__setattr__(self, name, value)  # type: ignore[call-arg]
        dispatcher = None if torch.compiler.is_compiling() else dispatcher_in(self)
        if dispatcher is not None and isinstance(value, torch.nn.Module) and active.parts is dispatcher.parts:
            dispatcher.parts.route_new()

    return methods | {"__setattr__": set_attribute} if methods.keys() - {"forward"} else {}


def _is_library(kind: type) -> bool:
    return kind.__module__.startswith("torch.") or is_standard(package_of(kind.__module__))


def _members_of_module(base: Any) -> dict[str, Any]:
    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = getattr(self, "_sol_dispatcher", None)
        return base.forward(self, *args, **kwargs) if dispatcher is None else dispatcher.call(args, kwargs)

    with contextlib.suppress(TypeError, ValueError):  # `generate` asks for it with each token.
        vars(forward)["__signature__"] = inspect.signature(base.forward)

    def replicate(self: Any) -> Any:
        if (dispatcher := dispatcher_in(self)) is not None:
            dispatcher.on_first_use()
            reason = "DataParallel makes new replicas in each call"
            dispatcher.report(reason, "runs in PyTorch", "DistributedDataParallel does not.")
            count("eager_calls")
        return base._replicate_for_data_parallel(self)

    if issubclass(base, PARALLEL):  # Its own forward talks to the other ranks, so what is compiled is its module.
        return {"module": property(_replica_of)}
    return _methods_of(base) | {"forward": forward, "_replicate_for_data_parallel": replicate}


def _members_of_object(base: Any) -> dict[str, Any]:
    methods = _methods_of(base)
    if (in_parts := methods.get("__call__")) is None:
        return methods

    @functools.wraps(base.__call__)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A function of tensors is traced whole. A pipeline starts from text, pictures or settings."""
        dispatcher = getattr(self, "_sol_dispatcher", None)
        if dispatcher is None or (not (args and isinstance(args[0], torch.Tensor)) and dispatcher.parts.modules()):
            return in_parts(self, *args, **kwargs)
        return dispatcher.call(args, kwargs)

    return methods | {"__call__": call}


def _subclass_of(base: Any) -> Any:
    if (known := _subclasses.get(base)) is not None:
        return known

    def reduce(self: Any, protocol: int) -> Any:
        if (dispatcher := dispatcher_in(self)) is None:
            return object.__new__, (base,), self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _wrap_module, (original_of(self), *dispatcher.options)

    members = _members_of_module(base) if issubclass(base, torch.nn.Module) else _members_of_object(base)
    members |= {"__reduce_ex__": reduce, "__class__": property(_class_of, _change_class)}
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    bases: tuple[type, ...] = (base, _Optimized)
    if any(vars(kind).get("__slots__") for kind in base.__mro__):  # Python cannot join two bases that have slots.
        bases, members["__slots__"] = (base,), _Optimized.__slots__
    subclass = _subclasses[base] = type(base)(base.__name__, bases, members | names)
    return subclass


def _wrap_module(
    model: Any, vdims: tuple[bool, ...], determinism: Any = None, quantization: Quantization | None = None
) -> Any:
    """For a module or another object. Pickles name this function."""
    options = Options(vdims, determinism, quantization or Quantization())
    fast = object.__new__(_subclass_of(class_of(model)))
    object.__setattr__(fast, "__dict__", vars(model))
    if isinstance(model, torch.nn.Module):
        object.__setattr__(fast, "_sol_dispatcher", dispatcher_of_module(model, options))
    else:
        object.__setattr__(fast, "_sol_dispatcher", Dispatcher(model, model, type(model).__name__, options))
    return fast


def _wrap_function(function: Callable[..., Any], options: Options) -> Any:
    dispatcher = Dispatcher(function, function, getattr(function, "__name__", type(function).__name__), options)

    @functools.wraps(function, updated=())
    def fast(*args: Any, **kwargs: Any) -> Any:
        return dispatcher.call(args, kwargs)

    vars(fast)["_sol_dispatcher"] = dispatcher
    return fast


def _is_plain_object(model: Any) -> bool:
    """Whether all its state is in its __dict__, which another object can share, and any call is a plain method."""
    kind = type(model)
    bases = [base for base in kind.__mro__[:-1] if base.__module__ not in ("typing", "abc")]
    if _is_library(kind) or hasattr(kind, "__del__") or any(is_native(b) or vars(b).get("__slots__") for b in bases):
        return False
    return bool(kind.__dictoffset__) and (not callable(model) or "__call__" in _names_of_methods(kind))


def _may_build_one(model: Any) -> bool:
    """An estimator may be given the class of its network, and build that only when it is fitted."""
    return any(isinstance(value, type) and issubclass(value, torch.nn.Module) for value in vars(model).values())


def _warn_of_no_call(name: str, process: int) -> None:
    if process == os.getpid() and not hasattr(sys, "last_value"):  # A script that has failed has other worries.
        log.warn(f"{name} was optimized but never called, so SOL has done nothing. {_WHERE}")


def wrap(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Any:
    model = original_of(model)
    if isinstance(model, torch.nn.Module) and not can_be_compiled(model):
        reason = "its forward is TorchScript, or has been replaced on the instance"
        dispatcher_of_module(model, options).report(reason, "runs in PyTorch", "Put sol.optimize on a plain module.")
        return model
    if isinstance(model, torch.nn.Module) or _is_plain_object(model):
        fast = _wrap_module(model, *options)
        dispatcher = fast._sol_dispatcher
        if not (args or kwargs):
            dispatcher.on_first_use = weakref.finalize(fast, _warn_of_no_call, dispatcher.name, os.getpid()).detach
        if not callable(model) and not dispatcher.parts.modules() and not _may_build_one(model):
            dispatcher.on_first_use()
            dispatcher.report("it is not callable, and holds no torch.nn.Module", "has nothing to optimize", _WHERE)
    elif callable(model):
        fast = _wrap_function(model, options)
    else:
        raise TypeError(f"SOL cannot stand in for a {type(model).__name__}; put the line on the torch.nn.Module in it")
    if args or kwargs:
        compiled: Any = fast.module if isinstance(fast, PARALLEL) else fast
        if (dispatcher := dispatcher_in(compiled)) is not None:
            dispatcher.prepare(args, kwargs)
    return fast
