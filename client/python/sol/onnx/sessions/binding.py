"""IOBinding: inputs and outputs that are named once, and that may be the caller's own memory."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sol._core.program.arrays import Array
from sol.onnx import protobuf, runtime

from . import errors
from .interface import OrtValue
from .values import dtype_for, require_host


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = dtype_for(element_type)
    if (size := math.prod(shape) * dtype.itemsize) == 0:
        return np.empty(shape, dtype)
    if not address:
        raise errors.InvalidArgument("a bound tensor's address is null")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)


def ort_value(array: Array) -> OrtValue:
    """A copy that owns its memory. An array from ONNX Runtime's `numpy()` would outlive memory that was only lent."""
    value = OrtValue.ortvalue_from_shape_and_type(list(array.shape), protobuf.number_of(array.dtype))
    _write("", array, value)
    return value


def _sharing(array: Array) -> OrtValue:
    """For memory that the caller keeps alive."""
    if array.dtype.isbuiltin == 1:
        return OrtValue.ortvalue_from_numpy(array)
    bits = array.view(f"u{array.itemsize}")
    return OrtValue.ortvalue_from_numpy_with_onnx_type(bits, protobuf.number_of(array.dtype))


class Bound:
    """What has been bound. An output's memory is None if each run is to allocate it."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}
        self.results: list[Any] | None = None

    def run(self, run_options: Any) -> None:
        if not self.outputs:
            raise errors.InvalidArgument("no output has been bound")
        try:
            results = self.session._sol.run(list(self.outputs), self.inputs, run_options)
        except ValueError as error:
            raise errors.InvalidArgument(str(error)) from None
        for position, (name, memory) in enumerate(self.outputs.items()):
            if memory is not None:
                _write(name, results[position], memory)
                results[position] = memory
        self.results = results

    def latest_results(self) -> list[Any]:
        results = list(self.outputs.values()) if self.results is None else self.results
        if any(result is None for result in results):
            raise errors.Fail("the outputs have no values before the first run")
        return results


def _write(name: str, result: Array, memory: Any) -> None:
    if isinstance(memory, np.ndarray):
        target = memory
    else:
        target = _array_at(memory.data_ptr(), memory.element_type(), memory.shape())
    if (target.dtype, target.shape) != (result.dtype, result.shape):
        types = f"{result.dtype}{list(result.shape)}, and is bound to {target.dtype}{list(target.shape)}"
        raise errors.InvalidArgument(f"the output {name!r} is {types}")
    target[...] = result


class IOBinding(runtime.base_for("IOBinding")):  # type: ignore[misc]
    """All of its state is in `_sol`, since sol.onnx.install lends these methods to ONNX Runtime's class."""

    def __init__(self, session: Any) -> None:
        self._sol = Bound(session)

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._sol.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._sol.inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """The caller keeps that memory alive. Each run reads it anew."""
        require_host(device_type)
        self._sol.inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run allocates the output in host memory."""
        memory = None
        if buffer_ptr is not None:
            if element_type is None or shape is None:
                raise ValueError("an output that is bound by its address needs `element_type` and `shape`")
            require_host(device_type)
            memory = _array_at(buffer_ptr, element_type, shape)
        self._sol.outputs[name], self._sol.results = memory, None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        require_host(ortvalue.device_name())
        self._sol.outputs[name], self._sol.results = ortvalue, None

    def get_outputs(self) -> list[OrtValue]:
        bound = set(map(id, self._sol.outputs.values()))
        return [
            (_sharing if id(x) in bound else ort_value)(x) if isinstance(x, np.ndarray) else x
            for x in self._sol.latest_results()
        ]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [(x.numpy() if isinstance(x, OrtValue) else x).copy() for x in self._sol.latest_results()]

    def clear_binding_inputs(self) -> None:
        self._sol.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._sol.outputs.clear()
        self._sol.results = None

    def synchronize_inputs(self) -> None:
        """Tensors in host memory have nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """A run has finished when it returns."""
