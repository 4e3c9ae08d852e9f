"""Checks a session's inputs as strictly as ONNX Runtime does: nothing is cast but a list."""

from typing import Any

import numpy as np

from sol import _native
from sol._core.program.arrays import Array, DType
from sol.onnx.protobuf import type_name

from . import errors
from .header import NodeArg


class Inlet:
    """One input of a session."""

    def __init__(self, port: NodeArg, dtype: DType) -> None:
        self.name = port.name
        self._dtype = dtype
        self._sizes = port.shape
        self._accepted: tuple[int, ...] | None = None  # The latest shape that has passed.

    def take(self, value: Any) -> Array:
        if type(value) is np.ndarray and value.dtype is self._dtype and value.shape == self._accepted:
            return value
        array = self._array_in(value)
        if array.dtype != self._dtype:
            types = f"{type_name(self._dtype)}, and got {type_name(array.dtype)}"
            raise errors.InvalidArgument(f"the input {self.name!r} takes {types}")
        if self._sizes and not self._fits(array.shape):  # ONNX Runtime does not check a scalar's shape either.
            shapes = f"the shape {self._sizes}, and got {list(array.shape)}"
            raise errors.InvalidArgument(f"the input {self.name!r} takes {shapes}")
        self._accepted = array.shape
        return array

    def _fits(self, shape: tuple[int, ...]) -> bool:
        pairs = zip(self._sizes, shape, strict=False)
        return len(shape) == len(self._sizes) and all(a == b or not isinstance(a, int) for a, b in pairs)

    def _array_in(self, value: Any) -> Array:
        if isinstance(value, np.ndarray):
            return np.asarray(value)
        if isinstance(value, list):
            try:
                return np.array(value, self._dtype)
            except (TypeError, ValueError, OverflowError) as error:
                raise _native.Error(f"the list for the input {self.name!r} is no tensor: {error}") from None
        if type(value).__name__ == "OrtValue":
            return np.asarray(value.numpy())
        if value is None:
            raise errors.Fail(f"the input {self.name!r} is None, and it is not optional")
        raise _native.Error(f"the input {self.name!r} takes an array, a list or an OrtValue, not {value!r:.80}")
