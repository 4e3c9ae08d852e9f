"""The function of NumPy arrays that sol.optimize makes of an ONNX model."""

from typing import Any

import numpy as np

from sol import _native
from sol._core.options import Options
from sol._core.program.arrays import Array, converted

from . import runtime
from .arguments import by_name
from .eager import Eager, may_fall_back
from .file import ModelFile
from .protobuf import ELEMENT_NAMES, dtype_numbered
from .source import OnnxSource

_NUMERIC_TYPES = {f"tensor({name})": number for number, name in enumerate(ELEMENT_NAMES) if name != "string"}


class Model:
    """Takes NumPy arrays by position or by name, and returns one array or a tuple."""

    def __init__(self, graph: OnnxSource) -> None:
        self.graph = graph
        self._sol_explain = graph.explain
        self.input_names = list(graph.input_names)
        self.output_names = [port["name"] for port in graph.outputs]
        self.weights = {name: array.view() for name, array, _ in graph.weights()}
        for array in self.weights.values():
            array.flags.writeable = False  # The plans have folded them.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = self.graph.call(*self.graph.arranged(args, kwargs))
        return results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        return f"<ONNX model {self.graph.name!r}: {self.input_names} -> {self.output_names}>"


class EagerModel:
    """Is called like a Model, and runs in ONNX Runtime."""

    def __init__(self, eager: Eager) -> None:
        self.eager, session = eager, eager.session
        self._sol_explain = eager.explain
        self.input_names = [port.name for port in session.get_inputs()]
        self.output_names = [port.name for port in session.get_outputs()]
        self.weights: dict[str, Array] = {}
        self._optional = [port.name for port in session.get_overridable_initializers()]
        self._types = {
            port.name: port.type for port in (*session.get_inputs(), *session.get_overridable_initializers())
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        feed = by_name(self.eager.name, self.input_names, self._optional, args, kwargs)
        for name, value in feed.items():
            if (number := _NUMERIC_TYPES.get(self._types[name])) is not None:
                feed[name] = converted(value, dtype_numbered(number), name)
            elif self._types[name] == "tensor(string)":
                feed[name] = np.asarray(value, object)
        self.eager.count_call()
        with runtime.as_sol_errors():
            results = self.eager.session.run(None, feed)
        return results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        return f"<ONNX model {self.eager.name!r}, in ONNX Runtime: {self.input_names} -> {self.output_names}>"


def load(file: ModelFile, options: Options) -> OnnxSource | Eager:
    """A model that is valid, but that SOL cannot read, goes to ONNX Runtime."""
    try:
        return OnnxSource(file, options)
    except _native.Error as error:
        is_valid = error.unsupported or "in ONNX Runtime's own format" in str(error)
        if not is_valid or not may_fall_back():
            raise
        reason = _native.Error(str(error))
    try:
        return Eager(file.name, runtime.plain_session(file, optimizes=True), reason)
    except Exception as refusal:
        raise _native.Error(f"{reason}; ONNX Runtime refuses the model too: {refusal}") from None
