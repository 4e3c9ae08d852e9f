"""CLBlast's batched product, through its C interface, on the OpenCL device of a given name."""

import ctypes
from collections.abc import Iterator
from ctypes import POINTER, byref, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import torch

_ALL_DEVICES, _DEVICE_NAME, _COPY_FROM_HOST = 0xFFFFFFFF, 0x102B, 1 | 1 << 5
_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112


def _checked(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"OpenCL or CLBlast has failed with status {status}")


class ClBlast:
    def __init__(self, model: str) -> None:
        self._cl, self._blas = ctypes.CDLL("libOpenCL.so.1"), ctypes.CDLL("libclblast.so.1")
        device = next(device for device in self._devices() if self._name_of(device) == model)
        self._context = self._create("clCreateContext", None, 1, byref(device), None, None)
        self._queue = self._create("clCreateCommandQueue", self._context, device, c_uint64(0))
        operand: list[Any] = [c_void_p, c_size_t, c_size_t, c_size_t]  # Its memory, offset, row length and stride.
        self._blas.CLBlastSgemmStridedBatched.argtypes = [
            *(c_int, c_int, c_int, c_size_t, c_size_t, c_size_t),
            *(c_float, *operand, *operand, c_float, *operand),
            *(c_size_t, POINTER(c_void_p), c_void_p),
        ]

    def product(self, left: torch.Tensor, right: torch.Tensor) -> tuple[Any, Any]:
        """One function that multiplies the two on the device and waits, and one that reads the result."""
        (batch, rows, depth), columns = left.shape, right.shape[2]
        result, turned = torch.zeros(batch, rows, columns), not right.is_contiguous()
        a, b, c = map(self._upload, (left, right, result))

        def run() -> None:
            _checked(
                self._blas.CLBlastSgemmStridedBatched(
                    *(_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED if turned else _AS_IT_IS, rows, columns, depth),
                    *(1.0, a, 0, depth, rows * depth, b, 0, depth if turned else columns, depth * columns),
                    *(0.0, c, 0, columns, rows * columns, batch, byref(self._queue), None),
                )
            )
            _checked(self._cl.clFinish(self._queue))

        def read() -> torch.Tensor:
            whole = c_size_t(0), c_size_t(result.nbytes), c_void_p(result.data_ptr())
            _checked(self._cl.clEnqueueReadBuffer(self._queue, c, 1, *whole, 0, None, None))
            return result

        return run, read

    def _devices(self) -> Iterator[c_void_p]:
        platforms, devices, count = (c_void_p * 16)(), (c_void_p * 16)(), c_uint()
        _checked(self._cl.clGetPlatformIDs(16, platforms, byref(count)))
        for platform in platforms[: count.value]:
            if self._cl.clGetDeviceIDs(c_void_p(platform), c_uint64(_ALL_DEVICES), 16, devices, byref(count)) == 0:
                yield from map(c_void_p, devices[: count.value])

    def _name_of(self, device: c_void_p) -> str:
        name = ctypes.create_string_buffer(1024)
        _checked(self._cl.clGetDeviceInfo(device, _DEVICE_NAME, c_size_t(len(name)), name, None))
        return name.value.decode()

    def _create(self, name: str, *arguments: Any) -> c_void_p:
        function, status = getattr(self._cl, name), c_int()
        function.restype = c_void_p
        made = c_void_p(function(*arguments, byref(status)))
        _checked(status.value)
        return made

    def _upload(self, tensor: torch.Tensor) -> c_void_p:
        contents = c_size_t(tensor.nbytes), c_void_p(tensor.data_ptr())
        return self._create("clCreateBuffer", self._context, c_uint64(_COPY_FROM_HOST), *contents)
