"""OrtValue for a machine without ONNX Runtime: a tensor in host memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sol._core.program.arrays import Array, DType
from sol.onnx.protobuf import dtype_numbered, number_of, type_name

from . import errors


def require_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise errors.NotImplemented(f"a session's tensors are in host memory, and cannot be on {device_type!r}")


def dtype_for(element_type: Any) -> DType:
    """From a NumPy type, or from its number in ONNX."""
    return dtype_numbered(element_type) if isinstance(element_type, int) else np.dtype(element_type)


class OrtValue:
    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, array: Array, /, device_type: str = "cpu", device_id: int = 0) -> "OrtValue":
        """It shares the array's memory, if that is contiguous."""
        require_host(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, array: Array, /, onnx_element_type: int) -> "OrtValue":
        return cls(np.asarray(array, order="C").view(dtype_numbered(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        return cls.ortvalue_from_numpy(np.zeros(shape, dtype_for(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        return self._array

    def update_inplace(self, data: Any) -> None:
        array = np.asarray(data)
        if (array.dtype, array.size) != (self._array.dtype, self._array.size):
            raise errors.InvalidArgument("the new contents have another dtype or size")
        self._array[...] = array.reshape(self._array.shape)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        return number_of(self._array.dtype)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self._array.__dlpack__(**kwargs)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()
