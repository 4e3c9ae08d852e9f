"""Finds the modules that an object holds, and that are worth compiling by themselves."""

import itertools
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from sol._core.config import config
from sol._core.frameworks import attribute_values
from sol._core.guards.purity import is_standard, package_of
from sol.pytorch.base.objects import VALUE_TYPES

Module = torch.nn.Module

PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.ParameterList, torch.nn.ParameterDict)
_BOOKKEEPING = frozenset(vars(Module()))
_LEAST_SHARE = 0.1  # Of the parameters of the outermost module that a part lies in.
_FEWEST_MODULES = 32
_DEEPEST = 5
_MOST_VISITED = 2000
_MOST_ITEMS = 32


def can_be_compiled(module: Any) -> bool:
    is_script = isinstance(module, torch.jit.ScriptModule)
    return isinstance(module, Module) and "forward" not in vars(module) and not is_script


def is_optimized(value: Any) -> bool:
    return hasattr(type(value), "_sol_dispatcher")


def _is_module(value: Any) -> bool:
    """Unlike isinstance, it runs none of the value's code, and is not taken in by a weak proxy."""
    return issubclass(type(value), Module) and "_modules" in vars(value)


def _sizes_under(module: Module, sizes: dict[int, tuple[Module, int]]) -> int:
    """Notes the number of parameters in the module and in each module inside it, by their ids."""
    if id(module) not in sizes:
        own = sum(p.numel() for p in module._parameters.values() if p is not None and not is_lazy(p))
        sizes[id(module)] = module, own
        inner = [each for each in module._modules.values() if _is_module(each) and not is_optimized(each)]
        sizes[id(module)] = module, own + sum(_sizes_under(each, sizes) for each in inner if each is not None)
    return sizes[id(module)][1]


def size_of(module: Module) -> int:
    return _sizes_under(module, {})


def size_of_all(modules: Iterable[Module]) -> int:
    parameters = {id(p): p for module in modules for p in module.parameters() if not is_lazy(p)}
    return sum(p.numel() for p in parameters.values())


def may_run_in_parts(model: Any) -> bool:
    """Whether to try the modules inside a model whose Python cannot be skipped. In a small one, Dynamo covers more."""
    return isinstance(model, Module) and not config["strict"] and sum(1 for _ in model.modules()) >= _FEWEST_MODULES


def _large_modules_in(outermost: Module) -> list[Module]:
    """Single layers are left out, since code tests for those with ``type(layer) is nn.Linear``."""
    sizes: dict[int, tuple[Module, int]] = {}
    least = max(_sizes_under(outermost, sizes) * _LEAST_SHARE, 1)
    return [module for module, size in sizes.values() if size >= least and module._modules]


def _values_in(value: Any) -> list[Any]:
    if issubclass(type(value), dict):
        return list(itertools.islice(dict.values(value), _MOST_ITEMS))
    if type(value) in (list, tuple):
        return list(value[:_MOST_ITEMS])
    if _is_module(value):
        own = vars(value)
        return [*own["_modules"].values(), *(own[name] for name in own if name not in _BOOKKEEPING)]
    is_users = not is_standard(package := package_of(type(value).__module__)) and package not in ("torch", "sol")
    return attribute_values(value) if is_users and not issubclass(type(value), (type, types.ModuleType)) else []


def _modules_held_by(owner: Any) -> list[Module]:
    """The outermost modules with parameters that its attributes lead to."""
    found, seen = list[Module](), {id(owner)}
    inside: dict[int, tuple[Module, int]] = {}
    if isinstance(owner, Module):
        _sizes_under(owner, inside)
    pending = [(value, 1) for value in _values_in(owner)]
    for value, depth in pending:
        if type(value) in VALUE_TYPES or id(value) in seen or len(seen) > _MOST_VISITED or is_optimized(value):
            continue
        seen.add(id(value))
        if _is_module(value) and size_of(value):
            found += [] if id(value) in inside else [value]
        elif depth < _DEEPEST:
            pending += [(each, depth + 1) for each in _values_in(value)]
    return found


def parts_of(owner: Any) -> list[Module]:
    held = _modules_held_by(owner)
    found = [part for outermost in held for part in _large_modules_in(outermost)]
    if isinstance(owner, Module):
        found += [part for part in _large_modules_in(owner) if part is not owner]
        held += [
            each for each in owner._modules.values() if each is not None and not is_optimized(each) and size_of(each)
        ]
    if not found and len(held) == 1:
        found = held
    return [part for part in found if can_be_compiled(part) and not isinstance(part, _CONTAINERS + PARALLEL)]
