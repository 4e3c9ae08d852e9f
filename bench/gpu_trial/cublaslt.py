"""cuBLASLt's batched matmul, called directly, so that the time beside SOL's cannot be anything else's."""

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

# The numbers of cublasLt.h and library_types.h.
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_BATCH_COUNT, _STRIDED_BATCH_OFFSET = 5, 6
_WORKSPACE_BYTES = 32 << 20  # What NVIDIA recommends for Hopper.


def _enter_primary_context() -> None:
    """PyTorch's, which the library expects to be the current one."""
    driver, device, context = ctypes.CDLL("libcuda.so.1"), c_int32(), c_void_p()
    status = driver.cuInit(0) or driver.cuDeviceGet(byref(device), torch.cuda.current_device())
    status = status or driver.cuDevicePrimaryCtxRetain(byref(context), device) or driver.cuCtxPushCurrent_v2(context)
    if status:
        sys.exit(f"the driver gives no context: status {status}")


class CublasLt:
    def __init__(self) -> None:
        """PyTorch has loaded its own copy, which the loader then finds by its name."""
        name = os.environ.get("SOL_CUBLASLT_LIBRARY") or f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}"
        try:
            self._library = ctypes.CDLL(name)
        except OSError as error:
            sys.exit(f"cuBLASLt is missing, so there is nothing to compare SOL's matmul with: {error}")
        self._workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
        _enter_primary_context()
        self._handle = self._create("cublasLtCreate")

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            sys.exit(f"{name} has failed with status {status}")

    def _create(self, name: str, *arguments: Any) -> c_void_p:
        self._call(name, byref(made := c_void_p()), *arguments)
        return made

    def _layout(self, tensor: torch.Tensor) -> c_void_p:
        """cuBLASLt's matrices are column-major, so it sees the transposes of a contiguous tensor's."""
        batch, rows, columns = tensor.shape
        sizes = c_uint64(columns), c_uint64(rows), c_int64(columns)
        layout = self._create("cublasLtMatrixLayoutCreate", _TYPES[tensor.dtype], *sizes)
        for attribute, value in ((_BATCH_COUNT, c_int32(batch)), (_STRIDED_BATCH_OFFSET, c_int64(rows * columns))):
            size = c_size_t(ctypes.sizeof(value))
            self._call("cublasLtMatrixLayoutSetAttribute", layout, attribute, byref(value), size)
        return layout

    def matmul(self, a: torch.Tensor, b: torch.Tensor, tf32: bool) -> Callable[[], torch.Tensor]:
        """A function that queues ``a @ b``, with sums in float32, and returns the result's tensor."""
        c = a.new_empty(*a.shape[:2], b.shape[2])
        compute = _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F
        operation = self._create("cublasLtMatmulDescCreate", compute, _TYPES[torch.float32])
        of_a, of_b, of_c = ((c_void_p(tensor.data_ptr()), self._layout(tensor)) for tensor in (a, b, c))
        workspace = c_void_p(self._workspace.data_ptr()), c_size_t(_WORKSPACE_BYTES)
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        one, zero = byref(c_float(1)), byref(c_float(0))
        # The transpose of a @ b is b's times a's. With no algorithm given, the library's heuristic chooses.
        arguments = self._handle, operation, one, *of_b, *of_a, zero, *of_c, *of_c, None, *workspace, stream

        def run() -> torch.Tensor:
            self._call("cublasLtMatmul", *arguments)
            return c

        return run
