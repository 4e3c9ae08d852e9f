"""An ONNX model as a program, and as the function of NumPy arrays that sol.optimize returns."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sol import _native
from sol._core.choices import unknown
from sol._core.config import config
from sol._core.explanation import Explanation
from sol._core.options import Options
from sol._core.program.arrays import Array, DType, converted, dtype_named, received
from sol._core.program.refusals import Mismatch, Refusals, Unsupported
from sol._core.program.runner import Runner, rearranged
from sol._core.program.source import ForeignCall, Outcome, Port, Source, Weight
from sol._core.seed import draw_key
from sol._core.stats import count
from sol._core.trees import Form, flatten, rebuild

from .onnx_runtime import Peer, is_installed

# The types that a program carries as bytes, with their names in ml_dtypes where those differ.
_CODINGS = {
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "float4e2m1": "float4_e2m1fn",
}


def _dtype_of(port: dict[str, Any]) -> DType:
    return dtype_named(_CODINGS.get(port["coding"], port["coding"]) if "coding" in port else port["dtype"])


def _port_of(port: dict[str, Any]) -> Port:
    shape = tuple(size if isinstance(size, int) else None for size in port["shape"]) if "shape" in port else None
    return Port(port["name"], _dtype_of(port), shape)


def _read(model: Any) -> tuple[_native.Program, str | bytes]:
    """The program, and the model's path or bytes."""
    if isinstance(model, (str, os.PathLike)):
        return _native.Program.open("onnx", model), os.path.abspath(model)
    from google.protobuf.message import EncodeError

    try:
        data = model.SerializeToString()
    except (ValueError, EncodeError) as error:
        raise _native.Error(
            f"a model past 2 GB has to be saved with external data, and given by its path: {error}"
        ) from None
    return _native.Program.read("onnx", data), data


class OnnxSource(Source):
    def __init__(self, model: Any, options: Options) -> None:
        self.program, source = _read(model)
        ports, stored = json.loads(self.program.ports), self.program.stored
        self.name = self.program.name or "ONNX model"
        self.inputs = list(map(_port_of, ports["inputs"]))
        self.outputs: list[dict[str, Any]] = ports["outputs"]
        self._options = options
        self._coded = {i: _dtype_of(port) for i, port in enumerate(self.outputs) if "coding" in port}
        self._defaults = {each.name: i for i, each in enumerate(stored) if each.optional}
        self._trainable = [i for i, each in enumerate(stored) if each.trainable]
        self._stored = [Weight(each.name, received(each.array), each.trainable) for each in stored]
        self._runners: dict[tuple[int, ...], Runner] = {}
        self._refusals = Refusals(self.name, "ONNX Runtime")
        self._peer = Peer(source, self.program, self.name, options) if is_installed() else None
        self._verdicts: dict[Any, Unsupported | None] = {}  # By the settings and the stored tensors that are replaced.

    def weights(self) -> list[Weight]:
        return [self._stored[i] for i in self._trainable]

    def arranged(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[int, Any]]:
        """The inputs in their order, and the values that replace stored ones."""
        if len(args) == len(self.inputs) and not kwargs:
            return list(args), {}
        names = [port.name for port in self.inputs]
        if len(args) > len(names) + len(self._defaults):
            raise TypeError(f"{self.name} takes the inputs {names}, and got {len(args)}")
        given = dict(zip([*names, *self._defaults], args, strict=False))
        for name in kwargs:
            if name in given:
                raise TypeError(f"the input {name!r} is given twice")
            if name not in names and name not in self._defaults:
                raise TypeError(unknown("input", name, [*names, *self._defaults] or ["none"]))
        given |= kwargs
        if missing := [name for name in names if name not in given]:
            raise TypeError(f"{self.name} lacks the inputs {missing}")
        return [given[name] for name in names], {i: given[name] for name, i in self._defaults.items() if name in given}

    def bound(self, inputs: Sequence[Any], live: Mapping[int, Any]) -> tuple[Runner, list[Array]]:
        if (runner := self._runners.get(key := tuple(live))) is None:
            runner = self._runners.setdefault(key, Runner(self.program, self.name, self._options, key))
        arrays = [converted(value, port.dtype, port.name) for value, port in zip(inputs, self.inputs, strict=True)]
        return runner, arrays + [
            converted(x, self._stored[i].array.dtype, self._stored[i].name) for i, x in live.items()
        ]

    def call(self, inputs: Sequence[Any], replaced: Mapping[int, Any]) -> list[Array]:
        runner, arrays = self.bound(inputs, replaced)
        if (fault := self._verdicts.get((config.planning, tuple(replaced)))) is None:
            try:
                results = runner.run(arrays, (), draw_key())[0]
            except Mismatch as error:
                if self._peer is None:
                    raise
                fault = self._verdicts[config.planning, tuple(replaced)] = Mismatch(str(error))
            else:
                if (fault := self._fault_in(runner, arrays, tuple(replaced), results)) is None:
                    count("compiled_calls")
                    return self._decoded(results)
        assert self._peer is not None
        self._refusals.count(fault)
        given = dict(zip([self._stored[i].name for i in replaced], arrays[len(self.inputs) :], strict=True))
        return self._peer.run(arrays[: len(self.inputs)], given)

    def _fault_in(
        self, runner: Runner, arrays: list[Array], live: tuple[int, ...], results: list[Array]
    ) -> Unsupported | None:
        """The first results that come from the file's own weights are compared with ONNX Runtime's."""
        if (kind := (config.planning, live)) in self._verdicts or self._peer is None or not config["verify"]:
            return self._verdicts.get(kind)
        inputs, weights = arrays[: len(self.inputs)], arrays[len(self.inputs) :]
        is_comparable = all(np.array_equal(x, self._stored[i].array) for i, x in zip(live, weights, strict=True))
        reason = None
        if is_comparable and not self.program.draws:
            reason = self._peer.fault_in(inputs, self._decoded(runner.in_floats(results, arrays)))
        return self._verdicts.setdefault(kind, Mismatch(f"verification failed: {reason}") if reason else None)

    def _decoded(self, results: list[Array]) -> list[Array]:
        return [x.view(self._coded[i]) if i in self._coded else x for i, x in enumerate(results)]

    def run(self, call: ForeignCall) -> Outcome:
        runner, arrays, origins, live = self._bound_call(call)
        wanted = [origin is not None and call.wanted[origin] for origin in origins] if call.wanted else ()
        results, backward = runner.run(arrays, wanted, call.seed)
        if (fault := self._fault_in(runner, arrays, live, results)) is not None:
            raise _native.Error(f"{self.name} cannot run in another framework: {fault}")
        count("compiled_calls")
        return Outcome(
            self._form(), self._decoded(results), backward and rearranged(backward, origins, range(len(call.wanted)))
        )

    def prepare(self, call: ForeignCall) -> None:
        runner, arrays, _, _ = self._bound_call(call)
        runner.compile(arrays)

    def declared(self) -> tuple[Form, list[Port]] | None:
        return (self._form(), list(map(_port_of, self.outputs))) if all("dtype" in p for p in self.outputs) else None

    def explain(self) -> Explanation:
        reports = [each for runner in list(self._runners.values()) for each in runner.reports()]
        return Explanation(
            self.name,
            reports,
            [],
            dict(self._refusals.reasons),
            "ONNX Runtime",
            quantization=[*self._options.quantization.reports.values()],
        )

    def _form(self) -> Form:
        return None if len(self.outputs) == 1 else flatten(tuple(self.outputs), lambda x: isinstance(x, dict))[1]

    def _bound_call(self, call: ForeignCall) -> tuple[Runner, list[Array], list[int | None], tuple[int, ...]]:
        """The runner, its arrays, each array's position in the call, and the stored tensors that the call overrides."""
        given = [array.view() for array in (*call.inputs, *call.weights)]  # Each is an object of its own.
        args, kwargs = rebuild(call.form, given)
        if len(args) == 1 and len(self.inputs) > 1 and isinstance(args[0], (dict, list, tuple)):  # As Keras has them.
            args, kwargs = ((), args[0] | kwargs) if isinstance(args[0], dict) else (args[0], kwargs)
        inputs, replaced = self.arranged(args, kwargs)
        live = dict(zip(self._trainable, given[len(call.inputs) :], strict=True)) | replaced
        positions = {id(array): position for position, array in enumerate(given)}
        return *self.bound(inputs, live), [positions.get(id(value)) for value in (*inputs, *live.values())], tuple(live)


class Model:
    """Takes NumPy arrays by position or by name, and returns one array or a tuple."""

    def __init__(self, graph: OnnxSource) -> None:
        self.graph = graph
        self._sol_explain = graph.explain
        self.input_names = [port.name for port in graph.inputs]
        self.output_names = [port["name"] for port in graph.outputs]
        self.weights = {name: array.view() for name, array, _ in graph.weights()}
        for array in self.weights.values():
            array.flags.writeable = False  # The plans have folded them.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = self.graph.call(*self.graph.arranged(args, kwargs))
        return results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        return f"<ONNX model {self.graph.name!r}: {self.input_names} -> {self.output_names}>"


def wrap(graph: OnnxSource, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Model:
    if args or kwargs:
        inputs, live = graph.arranged(args, kwargs)
        runner, arrays = graph.bound([np.zeros_like(x) for x in inputs], live)
        runner.compile(arrays)
    return Model(graph)
