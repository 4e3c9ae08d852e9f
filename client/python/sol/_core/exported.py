"""Models as plans whose weights never change, which is what sol.deploy takes from each framework's adapter."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from sol import _native

from . import log
from .options import Examples, Options
from .request import Network
from .trees import Form


class EntryPoint(NamedTuple):
    """A function that a library is to have."""

    name: str  # Empty if the library is just this one.
    model: Any
    examples: Examples
    shapes: Any  # None if there are examples. Otherwise they add to those that the model declares.
    options: Options


class Exported(NamedTuple):
    """One function without a state."""

    network: _native.FrozenModel
    about: Network  # Its framework, its name and its size.
    determinism: int
    memory: object  # Keeps the weights' memory alive.


class ExportedModule(NamedTuple):
    """All of a library's methods, and their state."""

    module: _native.DeployedModule
    about: Network  # As for its first method.
    determinism: int
    memory: object


def without_state(
    entries: Sequence[EntryPoint], export: Callable[[Any, Examples, Any, Options], Exported]
) -> ExportedModule:
    """A module whose methods are exported one by one. The library finds the weights that they share by their values."""
    parts, methods = [], []
    for name, model, examples, shapes, options in entries:
        try:
            parts.append(part := export(model, examples, shapes, options))
        except _native.Error as error:
            raise _native.Error(f"{log.printable(name)}: {error}") if name else error from None
        methods.append(_native.DeployedMethod(name, part.network.inputs, [part.network], -1))
    return ExportedModule(_native.DeployedModule(methods, []), parts[0].about, parts[0].determinism, parts)


def _paths(form: Form, path: str) -> Iterator[tuple[str, Form]]:
    if form is None or len(form) == 2:
        yield path, form
        return
    kind, keys, parts = form
    for key, part in zip(keys or getattr(kind, "_fields", range(len(parts))), parts, strict=True):
        yield from _paths(part, f"{path}.{key}" if path else str(key))


def _arguments(function: Callable[..., Any], form: Any) -> list[tuple[str, Form]]:
    """Each leaf of `form`, which is the form of the positional and the keyword arguments, with its name."""
    positional, keywords = form[2]
    try:
        names = [p.name for p in inspect.signature(function).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        names = []
    names += [f"input_{i}" for i in range(len(names), len(positional[2]))]
    leaves = [leaf for name, part in zip(names, positional[2], strict=False) for leaf in _paths(part, name)]
    return [*leaves, *_paths(keywords, "")]


def input_names(function: Callable[..., Any], form: Any) -> list[str]:
    """A name for each tensor among the arguments."""
    return [path for path, leaf in _arguments(function, form) if leaf is None]


def constants_in(function: Callable[..., Any], form: Any) -> dict[str, Any]:
    """By name, the arguments that are no tensors."""
    return {path: leaf[1] for path, leaf in _arguments(function, form) if leaf is not None}


def output_names(form: Form, omitted: Sequence[object] = (), may_be_empty: bool = False) -> list[str]:
    """A name for each tensor among the results. The others must be None, or among the `omitted` objects."""
    leaves = list(_paths(form, ""))
    for path, leaf in leaves:
        if leaf is not None and not any(leaf[1] is each for each in (None, *omitted)):
            raise _native.Error(f"its result {path!r} is a {leaf[0].__name__}, and a library returns only tensors")
    names = [path for path, leaf in leaves if leaf is None]
    if not names and not may_be_empty:
        raise _native.Error("it returns no tensor")
    return [f"output_{name}" if name[:1].isdecimal() else name or "output" for name in names]
