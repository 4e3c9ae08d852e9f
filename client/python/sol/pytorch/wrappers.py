"""The wrappers that sol.optimize returns for PyTorch modules and functions."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from sol._core.options import Options
from sol._core.stats import count
from sol.pytorch.dispatch.dispatcher import Dispatcher

_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()
_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


class _Optimized:
    """An instance shares its __dict__ with the original module, so SOL's own attribute is in a slot."""

    __slots__ = ("_sol_dispatcher",)


def dispatcher_in(model: Any) -> Dispatcher | None:
    found = getattr(model, "_sol_dispatcher", None)  # None too in an instance made by calling the class.
    return found if isinstance(found, Dispatcher) else None


def _get_encoder(base: Any) -> Callable[..., Any]:
    """`generate` in transformers calls an encoder by itself, and not through the model."""

    @functools.wraps(base.get_encoder)
    def get_encoder(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        encoder, outer = base.get_encoder(self, *args, **kwargs), dispatcher_in(self)
        if outer is None or not _can_wrap(encoder) or dispatcher_in(encoder) is not None:
            return encoder
        if outer.part is None or outer.part._sol_dispatcher.model is not encoder:
            outer.part = _wrap_module(encoder, (), outer.options.determinism)
        return outer.part

    return get_encoder


def _replica_of(parallel: Any) -> Any:
    module, outer = parallel._modules["module"], dispatcher_in(parallel)
    if outer is None or not _can_wrap(module) or dispatcher_in(module) is not None:
        return module
    if outer.part is None or outer.part._sol_dispatcher.model is not module:
        outer.part = _wrap_module(module, *outer.options)
    return outer.part


def _class_of(fast: Any) -> type:
    """Code that derives a class from a module's, as a parametrization does, must get the model's own."""
    return type(fast).__bases__[0]


def _change_class(fast: Any, kind: type) -> None:
    if (dispatcher := dispatcher_in(fast)) is not None:
        dispatcher.model.__class__ = kind
    vars(object)["__class__"].__set__(fast, _subclass_of(kind))


def _subclass_of(base: Any) -> Any:
    if (known := _subclasses.get(base)) is not None:
        return known

    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = getattr(self, "_sol_dispatcher", None)
        return base.forward(self, *args, **kwargs) if dispatcher is None else dispatcher.call(args, kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        if (dispatcher := dispatcher_in(self)) is None:
            return object.__new__, (base,), self.__getstate__()
        return _wrap_module, (dispatcher.model, *dispatcher.options)

    def replicate(self: Any) -> Any:
        if (dispatcher := dispatcher_in(self)) is not None:
            dispatcher.report(
                "DataParallel makes new replicas in each call, which DistributedDataParallel does not",
                "runs in PyTorch",
            )
            count("eager_calls")
        return base._replicate_for_data_parallel(self)

    members: dict[str, Any] = {"forward": forward, "__reduce_ex__": reduce, "_replicate_for_data_parallel": replicate}
    if issubclass(base, _PARALLEL):  # Its own forward talks to the other ranks, so what is compiled is its module.
        members = {"module": property(_replica_of), "__reduce_ex__": reduce}
    members["__class__"] = property(_class_of, _change_class)
    if hasattr(base, "get_encoder"):
        members["get_encoder"] = _get_encoder(base)
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    bases: tuple[type, ...] = (base, _Optimized)
    if any(vars(kind).get("__slots__") for kind in base.__mro__):  # Python cannot join two bases that have slots.
        bases, members["__slots__"] = (base,), _Optimized.__slots__
    subclass = _subclasses[base] = type(base)(base.__name__, bases, members | names)
    return subclass


def _wrap_module(model: torch.nn.Module, vdims: tuple[bool, ...], determinism: Any = None) -> Any:
    """Pickles name this function."""
    fast = object.__new__(_subclass_of(type(model)))
    object.__setattr__(fast, "__dict__", vars(model))
    object.__setattr__(fast, "_sol_dispatcher", _dispatcher_of(model, Options(vdims, determinism)))
    return fast


def _dispatcher_of(model: torch.nn.Module, options: Options) -> Dispatcher:
    def run(*args: Any, **kwargs: Any) -> Any:
        return type(model).forward(model, *args, **kwargs)

    return Dispatcher(model, run, type(model).__name__, options)


def _wrap_function(function: Callable[..., Any], options: Options) -> Any:
    dispatcher = Dispatcher(function, function, getattr(function, "__name__", type(function).__name__), options)

    @functools.wraps(function, updated=())
    def fast(*args: Any, **kwargs: Any) -> Any:
        return dispatcher.call(args, kwargs)

    vars(fast)["_sol_dispatcher"] = dispatcher
    return fast


def _can_wrap(model: Any) -> bool:
    is_script = isinstance(model, torch.jit.ScriptModule)
    return isinstance(model, torch.nn.Module) and "forward" not in vars(model) and not is_script


def wrap(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Any:
    if (earlier := dispatcher_in(model)) is not None:
        model = earlier.model
    if not isinstance(model, torch.nn.Module):
        fast = _wrap_function(model, options)
    elif _can_wrap(model):
        fast = _wrap_module(model, *options)
    else:
        reason = "its forward is TorchScript, or has been replaced on the instance"
        _dispatcher_of(model, options).report(reason, "runs in PyTorch")
        return model
    if args or kwargs:
        compiled: Any = fast.module if isinstance(fast, _PARALLEL) else fast
        if (dispatcher := dispatcher_in(compiled)) is not None:
            dispatcher.prepare(args, kwargs)
    return fast
