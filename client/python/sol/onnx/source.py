"""An ONNX model as a program, which runs on plans."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from sol import _native
from sol._core.config import Planning, config
from sol._core.explanation import Explanation
from sol._core.options import Options
from sol._core.program.arrays import Array, DType, converted, dtype_named, received
from sol._core.program.refusals import Mismatch, Refusals, Unsupported
from sol._core.program.runner import Mode, Runner, rearranged
from sol._core.program.source import ForeignCall, Outcome, Port, Source, Weight
from sol._core.seed import draw_key
from sol._core.stats import count
from sol._core.trees import Form, flatten, rebuild

from . import runtime
from .arguments import by_name
from .file import ModelFile
from .partition import Partition
from .protobuf import NUMPY_NAMES

Result = TypeVar("Result")

_USUAL_MODE = Mode()


def _dtype_of(port: dict[str, Any]) -> DType:
    return dtype_named(NUMPY_NAMES.get(port["coding"], port["coding"]) if "coding" in port else port["dtype"])


def _port_of(port: dict[str, Any]) -> Port:
    shape = tuple(size if isinstance(size, int) else None for size in port["shape"]) if "shape" in port else None
    return Port(port["name"], _dtype_of(port), shape)


class OnnxSource(Source):
    def __init__(self, file: ModelFile, options: Options, falls_back: bool = True) -> None:
        """Unless ONNX Runtime may run what SOL lacks, a model with any such node is refused now."""
        self._file, self._stamp = file, file.stamp()
        self._falls_back = falls_back and runtime.is_installed()
        self._partition = Partition.read(file, options, self._falls_back)
        ports, stored = json.loads(self.program.ports), self.program.stored
        self.name = self._partition.name
        self.inputs = list(map(_port_of, ports["inputs"]))
        self.outputs: list[dict[str, Any]] = ports["outputs"]
        self.input_names = [port.name for port in self.inputs]
        self.options = options
        self._coded = {i: _dtype_of(port) for i, port in enumerate(self.outputs) if "coding" in port}
        self.defaults = {each.name: i for i, each in enumerate(stored) if each.optional}
        self._trainable = [i for i, each in enumerate(stored) if each.trainable]
        self.stored = [Weight(each.name, received(each.array), each.trainable) for each in stored]
        self._refusals = Refusals(self.name, "ONNX Runtime")
        self._verdicts: dict[Any, Unsupported | None] = {}  # By the settings and the stored tensors that are replaced.
        self._trusted: tuple[Planning, Mode, tuple[int, ...], Runner] | None = None  # The latest kind that has passed.

    @property
    def program(self) -> _native.Program:
        return self._partition.program

    def weights(self) -> list[Weight]:
        return [self.stored[i] for i in self._trainable]

    def arranged(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[int, Any]]:
        """The inputs in their order, and the values that replace stored ones."""
        if len(args) == len(self.inputs) and not kwargs:
            return list(args), {}
        given = by_name(self.name, self.input_names, list(self.defaults), args, kwargs)
        replaced = {i: given[name] for name, i in self.defaults.items() if name in given}
        return [given[name] for name in self.input_names], replaced

    def call(self, inputs: Sequence[Any], replaced: Mapping[int, Any]) -> list[Array]:
        return self.infer(self._arrays(inputs, replaced), tuple(replaced), _USUAL_MODE)

    def infer(
        self, arrays: list[Array], live: tuple[int, ...], mode: Mode, poll: Callable[[], None] | None = None
    ) -> list[Array]:
        """`arrays` has the inputs in the model's dtypes, and then new values for the stored tensors in `live`."""
        planning, trusted = config.planning, self._trusted
        if trusted is None or trusted[0] is not planning or trusted[1] is not mode or trusted[2] != live:
            return self._infer_with_checks(arrays, live, mode, poll)
        try:
            results = trusted[3].infer(arrays, draw_key(), mode, poll)
        except _native.Error as error:
            if not (error.unsupported or error.refusals) or not self._may_fall_back():
                raise
            return self._infer_with_checks(arrays, live, mode, poll)
        count("compiled_calls")
        return self._decoded(results) if self._coded else results

    def compile(self, inputs: Sequence[Any], replaced: Mapping[int, Any], mode: Mode = _USUAL_MODE) -> None:
        """Compiles for inputs like these, up to the first fallback."""
        arrays, live = self._arrays([np.zeros_like(x) for x in inputs], replaced), tuple(replaced)
        try:
            self._partition.runner(live).compile(arrays, mode)
        except _native.Error as error:
            if not (error.unsupported or error.refusals) or not self._may_fall_back():
                raise
            with contextlib.suppress(Unsupported):  # The first call will then hand over the whole model.
                self._attempt(live, lambda each: each.infer(arrays, 0, mode))  # Only a run proves a partition.

    def _may_fall_back(self) -> bool:
        return self._falls_back and not config["strict"] and self._file.stamp() == self._stamp

    def _attempt(self, live: tuple[int, ...], call: Callable[[Runner], Result]) -> tuple[Runner, Result]:
        """Hands the nodes that the plugin refuses to ONNX Runtime, until the call succeeds.

        The plugin also refuses a node whose operands do not suit it, which is the caller's fault. So the new partition
        is kept only if it has served the call.
        """
        first = partition = self._partition
        refusal: _native.Error | None = None
        partition.require_allowed()
        while True:
            try:
                result = call(runner := partition.runner(live))
            except _native.Error as error:
                if error.refusals and self._may_fall_back():
                    refusal, partition = refusal or error, partition.without(error.refusals)
                elif refusal is None or error.unsupported:
                    raise
                else:
                    raise _native.Error(f"{refusal}; {error}") from None
            else:
                if partition is not first:
                    self._partition, self._trusted = partition, None
                partition.warn()
                return runner, result

    def _arrays(self, inputs: Sequence[Any], live: Mapping[int, Any]) -> list[Array]:
        arrays = [converted(value, port.dtype, port.name) for value, port in zip(inputs, self.inputs, strict=True)]
        return arrays + [converted(x, self.stored[i].array.dtype, self.stored[i].name) for i, x in live.items()]

    def _infer_with_checks(
        self, arrays: list[Array], live: tuple[int, ...], mode: Mode, poll: Callable[[], None] | None
    ) -> list[Array]:
        """For the first call of its kind, one that needs new fallbacks, and those that ONNX Runtime has taken over."""
        planning = config.planning
        if (fault := self._verdicts.get(kind := (planning, mode, live))) is None:
            try:
                runner, results = self._attempt(live, lambda each: each.infer(arrays, draw_key(), mode, poll))
            except Mismatch as error:
                if self._partition.peer is None:
                    raise
                fault = self._verdicts[kind] = Mismatch(str(error))
            except _native.Error as error:
                if not error.unsupported or not self._may_fall_back():
                    raise
                return self._take_over(error, arrays, live, mode)
            else:
                if (fault := self._fault_in(runner, arrays, live, mode, results)) is None:
                    self._trusted = planning, mode, live, runner
                    count("compiled_calls")
                    return self._decoded(results)
        self._refusals.count(fault)
        return self._run_whole(arrays, live, mode)

    def _take_over(self, error: _native.Error, arrays: list[Array], live: tuple[int, ...], mode: Mode) -> list[Array]:
        """If ONNX Runtime can run a call that no partition can, it runs the later ones too."""
        try:
            results = self._run_whole(arrays, live, mode)
        except Exception:
            raise error from None
        fault = self._verdicts[config.planning, mode, live] = Unsupported(str(error))
        self._trusted = None
        self._refusals.count(fault)
        return results

    def _run_whole(self, arrays: list[Array], live: tuple[int, ...], mode: Mode) -> list[Array]:
        peer = self._partition.peer
        assert peer is not None
        given = dict(zip([self.stored[i].name for i in live], arrays[len(self.inputs) :], strict=True))
        with runtime.as_sol_errors():
            return peer.run(arrays[: len(self.inputs)], given, mode)

    def _fault_in(
        self, runner: Runner, arrays: list[Array], live: tuple[int, ...], mode: Mode, results: list[Array]
    ) -> Unsupported | None:
        """The first results that come from the file's own weights are compared with ONNX Runtime's."""
        peer = self._partition.peer
        if (kind := (config.planning, mode, live)) in self._verdicts or peer is None or not config["verify"]:
            return self._verdicts.get(kind)
        inputs, weights = arrays[: len(self.inputs)], arrays[len(self.inputs) :]
        is_comparable = all(np.array_equal(x, self.stored[i].array) for i, x in zip(live, weights, strict=True))
        reason = None
        if is_comparable and not self._partition.draws:
            reason = peer.fault_in(inputs, self._decoded(runner.in_floats(results, arrays, 0, mode)), mode)
        return self._verdicts.setdefault(kind, Mismatch(f"verification failed: {reason}") if reason else None)

    def _decoded(self, results: list[Array]) -> list[Array]:
        return [x.view(self._coded[i]) if i in self._coded else x for i, x in enumerate(results)]

    def run(self, call: ForeignCall) -> Outcome:
        arrays, origins, live = self._bound_call(call)
        wanted = [origin is not None and call.wanted[origin] for origin in origins] if call.wanted else ()
        runner, (results, backward) = self._attempt(live, lambda each: each.run(arrays, wanted, call.seed))
        if (fault := self._fault_in(runner, arrays, live, _USUAL_MODE, results)) is not None:
            raise _native.Error(f"{self.name} cannot run in another framework: {fault}")
        count("compiled_calls")
        return Outcome(
            self._form(), self._decoded(results), backward and rearranged(backward, origins, range(len(call.wanted)))
        )

    def prepare(self, call: ForeignCall) -> None:
        arrays, _, live = self._bound_call(call)
        self.compile(arrays[: len(self.inputs)], dict(zip(live, arrays[len(self.inputs) :], strict=True)))

    def declared(self) -> tuple[Form, list[Port]] | None:
        return (self._form(), list(map(_port_of, self.outputs))) if all("dtype" in p for p in self.outputs) else None

    def explain(self) -> Explanation:
        return Explanation(
            self.name,
            self._partition.reports(),
            self._partition.listed(),
            dict(self._refusals.reasons),
            "ONNX Runtime",
            quantization=[*self.options.quantization.reports.values()],
        )

    def _form(self) -> Form:
        return None if len(self.outputs) == 1 else flatten(tuple(self.outputs), lambda x: isinstance(x, dict))[1]

    def _bound_call(self, call: ForeignCall) -> tuple[list[Array], list[int | None], tuple[int, ...]]:
        """The runner's arrays, each array's position in the call, and the stored tensors that the call overrides."""
        given = [array.view() for array in (*call.inputs, *call.weights)]  # Each is an object of its own.
        args, kwargs = rebuild(call.form, given)
        if len(args) == 1 and len(self.inputs) > 1 and isinstance(args[0], (dict, list, tuple)):  # As Keras has them.
            args, kwargs = ((), args[0] | kwargs) if isinstance(args[0], dict) else (args[0], kwargs)
        inputs, replaced = self.arranged(args, kwargs)
        live = dict(zip(self._trainable, given[len(call.inputs) :], strict=True)) | replaced
        positions = {id(array): position for position, array in enumerate(given)}
        origins = [positions.get(id(value)) for value in (*inputs, *live.values())]
        return self._arrays(inputs, live), origins, tuple(live)
