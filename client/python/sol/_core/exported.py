"""A model as one plan whose weights never change, which is what sol.deploy takes from each framework's adapter."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sol import _native

from .request import Network
from .trees import Form


class Exported(NamedTuple):
    network: _native.FrozenModel
    about: Network  # Its framework, its name and its size.
    determinism: int
    memory: object  # Keeps the weights' memory alive.


def _paths(form: Form, path: str) -> Iterator[tuple[str, Form]]:
    if form is None or len(form) == 2:
        yield path, form
        return
    kind, keys, parts = form
    for key, part in zip(keys or getattr(kind, "_fields", range(len(parts))), parts, strict=True):
        yield from _paths(part, f"{path}.{key}" if path else str(key))


def input_names(function: Callable[..., Any], form: Any) -> list[str]:
    """A name for each tensor in `form`, which is the form of the positional and the keyword arguments."""
    positional, keywords = form[2]
    try:
        names = [p.name for p in inspect.signature(function).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        names = []
    names += [f"input_{i}" for i in range(len(names), len(positional[2]))]
    leaves = [leaf for name, part in zip(names, positional[2], strict=False) for leaf in _paths(part, name)]
    return [path for path, leaf in [*leaves, *_paths(keywords, "")] if leaf is None]


def output_names(form: Form) -> list[str]:
    leaves = list(_paths(form, ""))
    for path, leaf in leaves:
        if leaf is not None and leaf[1] is not None:
            raise _native.Error(f"its result {path!r} is a {leaf[0].__name__}, and a library returns only tensors")
    names = [path for path, leaf in leaves if leaf is None]
    if not names:
        raise _native.Error("it returns no tensor")
    return [f"output_{name}" if name[:1].isdecimal() else name or "output" for name in names]
