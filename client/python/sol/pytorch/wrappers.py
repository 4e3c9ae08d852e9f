"""What sol.optimize returns."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .dispatcher import Dispatcher

_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _subclass_of(base: Any) -> Any:
    """Its instances share their attributes' dict with the original module, so what is SOL's own lies in a slot."""
    if (known := _subclasses.get(base)) is not None:
        return known

    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = getattr(self, "_sol_dispatcher", None)  # None in an instance made by calling the class.
        return base.forward(self, *args, **kwargs) if dispatcher is None else dispatcher(args, kwargs)

    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        return _wrap_module, (self._sol_dispatcher.model, self._sol_dispatcher.vdims)

    members = {"__slots__": ("_sol_dispatcher",), "forward": forward, "__reduce_ex__": reduce}
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    subclass = _subclasses[base] = type(base)(base.__name__, (base,), members | names)
    return subclass


def _wrap_module(model: torch.nn.Module, vdims: tuple[bool, ...]) -> Any:
    fast = object.__new__(_subclass_of(type(model)))
    object.__setattr__(fast, "__dict__", vars(model))
    object.__setattr__(fast, "_sol_dispatcher", _dispatcher_of(model, vdims))
    return fast


def _dispatcher_of(model: torch.nn.Module, vdims: tuple[bool, ...]) -> Dispatcher:
    return Dispatcher(
        model, lambda *args, **kwargs: type(model).forward(model, *args, **kwargs), type(model).__name__, vdims
    )


def _wrap_function(function: Callable[..., Any], vdims: tuple[bool, ...]) -> Any:
    dispatcher = Dispatcher(function, function, getattr(function, "__name__", type(function).__name__), vdims)

    @functools.wraps(function, updated=())
    def fast(*args: Any, **kwargs: Any) -> Any:
        return dispatcher(args, kwargs)

    vars(fast)["_sol_dispatcher"] = dispatcher
    return fast


def wrap(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], vdims: tuple[bool, ...]) -> Any:
    if isinstance(earlier := getattr(model, "_sol_dispatcher", None), Dispatcher):
        model = earlier.model
    if isinstance(model, torch.nn.Module) and ("forward" in vars(model) or isinstance(model, torch.jit.ScriptModule)):
        _dispatcher_of(model, vdims).report("its forward is TorchScript, or has been replaced on the instance")
        return model
    fast = _wrap_module(model, vdims) if isinstance(model, torch.nn.Module) else _wrap_function(model, vdims)
    if args or kwargs:
        fast._sol_dispatcher.prepare(args, kwargs)
    return fast
