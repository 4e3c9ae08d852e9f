"""NumPy's arrays, which are how tensors pass between frameworks and into a program."""

import functools
from typing import Any

import numpy as np

from sol import _native

from .refusals import Unsupported

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]
Shape = tuple[int | None, ...]

NAMES = _native.dtypes  # From the IR's names to NumPy's.
_SHORT = {name: short for short, name in NAMES.items()}


@functools.cache
def dtype_named(name: str) -> DType:
    """By its name in the IR or in NumPy."""
    name = NAMES.get(name, name)
    if name in np.sctypeDict:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise _native.Error(f"NumPy has no {name} without the package ml_dtypes, which is not installed") from None
    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


@functools.cache
def _numbered(number: int) -> DType:
    return dtype_named(list(NAMES)[number])


@functools.cache
def short_name(dtype: DType) -> str:
    if dtype.name not in _SHORT or not dtype.isnative:
        raise Unsupported(f"tensors of {dtype} are not supported")
    return _SHORT[dtype.name]


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def received(exported: tuple[Array, int]) -> Array:
    return exported[0].view(_numbered(exported[1]))


def lent(array: Array) -> Array:
    """The array as a program can read it: aligned, in row-major order, and with a buffer-protocol dtype."""
    flags = array.flags
    if not (flags.c_contiguous and flags.aligned):
        array = np.array(array, order="C")
    return array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")


def converted(value: Any, dtype: DType, name: str) -> Array:
    """Converts an input to `dtype`. Floats are rounded, and integers must keep their values."""
    given = np.asarray(value)
    if given.dtype == dtype:
        return given
    if given.dtype.kind not in "biuf" and not is_float(given.dtype):
        raise TypeError(f"the input {name!r} takes an array of {dtype}, not {value!r:.80}")
    with np.errstate(invalid="ignore"):
        result = given.astype(dtype)
    if not is_float(dtype) and not np.array_equal(result, given):
        raise ValueError(f"the input {name!r} takes {dtype}, which cannot hold these values of {given.dtype}")
    return result
