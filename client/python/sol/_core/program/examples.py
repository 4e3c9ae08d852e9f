"""Makes example inputs from the shapes that a user gives and those that a model declares."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sol._core.choices import unknown

from .arrays import Array, is_float
from .source import Port

_TYPICAL_SIZE = 128


def _sizes_in(name: str, given: Any) -> list[int | None]:
    try:
        sizes = [None if size is None else operator.index(size) for size in given]
    except TypeError:
        raise TypeError(f"the shape of {name!r} takes a list of sizes, not {given!r:.80}") from None
    return [None if size is None or size < 0 else size for size in sizes]


def _example_of(port: Port, shapes: Mapping[str, Any]) -> Array:
    sizes = None if port.shape is None else list(port.shape)
    if port.name in shapes:
        given = _sizes_in(port.name, shapes[port.name])
        sizes = given if sizes is None else sizes
        if len(given) != len(sizes) or any(None not in (a, b) and a != b for a, b in zip(given, sizes, strict=True)):
            raise ValueError(f"the input {port.name!r} has the shape {sizes}, which {given} does not fit")
        sizes = [b if a is None else a for a, b in zip(given, sizes, strict=True)]
    # Any variable size but the batch decides which schedules are tuned, so the user has to give it.
    known = [1, _TYPICAL_SIZE] if sizes is None else [1 if axis == 0 else _TYPICAL_SIZE for axis in range(len(sizes))]
    known = known if sizes is None else [b if a is None else a for a, b in zip(sizes, known, strict=True)]
    if sizes is None or None in sizes[1:]:
        state = "has no known shape" if sizes is None else f"has the shape {sizes}"
        raise ValueError(f"the input {port.name!r} {state}; give a typical one, as in shapes={ ({port.name: known}) }")
    return np.zeros(known, port.dtype)


def examples_for(ports: Sequence[Port], shapes: Any) -> list[Array]:
    if not isinstance(shapes, Mapping):
        raise TypeError(f"shapes takes a dict from inputs' names to lists of sizes, not {shapes!r:.80}")
    names = [port.name for port in ports]
    for name in shapes:
        if name not in names:
            raise ValueError(unknown("input", name, names) if names else f"the model has no input {name!r}")
    return [_example_of(port, shapes) for port in ports]


def lively(array: Array, integers: bool) -> Array:
    """Replaces all-zero data, on which a wrong plan may be right. The values suit logarithms, masks and indices."""
    if array.any() or not (is_float(array.dtype) or (integers and array.ndim)):
        return array
    draws = np.random.default_rng(0).uniform(0.1, 0.9, array.shape)
    return np.array(draws if is_float(array.dtype) else draws > 0.3, array.dtype)


def ports_of(function: Callable[..., Any], dtype: str) -> list[Port]:
    """For a function that declares nothing: its positional parameters that have no default."""
    return [
        Port(name, np.dtype(dtype), None)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
