"""A function as TensorFlow has traced it for one kind of arguments, and the program that stands for it."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.ops import gradients_util

from sol import _native
from sol._core.config import config
from sol._core.options import Options
from sol._core.program.arrays import Array, short_name
from sol._core.program.builder import STEADY, Builder
from sol._core.program.refusals import NotYet, Refusals, Unsupported
from sol._core.program.runner import Mode, Runner
from sol._core.program.verification import tolerance_for, verify, verify_gradients
from sol._core.reports import NetworkReport
from sol._core.stats import count

from . import modes
from .bridge import Operation, Positions, Pull
from .conversion import ASSERTIONS, Conversion, Handle, Value
from .host import array_of, is_recording, is_watched, spec_of
from .reference import Reference
from .results import Results
from .stand_in import StandIn


def _dtype_of(tensor: Any) -> Any:
    if not tensor.dtype.is_numpy_compatible or tensor.dtype == tf.string:
        raise Unsupported(f"tensors of {tensor.dtype.name} are not supported")
    short_name(dtype := np.dtype(tensor.dtype.as_numpy_dtype))
    return dtype


def _name_of(tensor: Any) -> str:
    return str(tensor.name.removesuffix(":0"))


class Trace:
    """Maps the arguments, the variables and the captured floats to the results and the written variables."""

    def __init__(
        self, concrete: Any, specs: Sequence[Any], results: Results, refusals: Refusals, options: Options
    ) -> None:
        self.specs = specs
        self.results = results
        self.refusal: Unsupported | None = None
        self.variables: list[Any] = []
        self._captured: list[Any] = []
        self._refusals = refusals
        self._options = options
        self._builder = Builder("tensorflow", refusals.name)
        given, values = self._declare_inputs(concrete)
        graph = concrete.graph.as_graph_def()
        conversion = Conversion(self._builder, graph, values, [each.dtype.is_floating for each in self.variables])
        always = conversion.state[ASSERTIONS]
        made: list[Any] = conversion.run(graph.node, given, list(map(_name_of, concrete.outputs)))
        self.written = [i for i, value in enumerate(values) if conversion.state[i] != value]
        self._outputs = list(map(spec_of, (*concrete.outputs, *[self.variables[i] for i in self.written])))
        self._custom_gradient = conversion.custom_gradient
        self._asserts = conversion.state[ASSERTIONS] != always
        states = [conversion.state[key] for key in self.written + [ASSERTIONS] * self._asserts]
        self._yielded = made + states + conversion.lacking
        self._runner = Runner(self._builder.program(self._yielded), refusals.name, options, can_wait=True)
        self._frozen: tuple[Runner, dict[int, Array]] | None = None  # With the values that it holds.
        # A custom gradient's function would still use the first graph's tensors. A copied branch loses its calls' own.
        self._is_opaque = conversion.custom_gradient is not None or conversion.has_call_in_control_flow
        self._reference = Reference(
            concrete, self.variables, self._captured, self.written, conversion.draws, self._is_opaque
        )
        self._reference.find_levels(results)
        self._dense_tables = conversion.inner_tables | {i - len(specs) for i in self._reference.dense_tables}
        self._stand_in = StandIn(self._reference)
        self._dtypes = {tensor.dtype.name for op in concrete.graph.get_operations() for tensor in op.outputs}
        self._handles = [variable.handle for variable in self.variables]
        self._types = [variable.dtype.as_datatype_enum for variable in self.variables]
        self._operations: dict[tuple[bool, bool, Mode], Operation] = {}
        self._verified: set[Any] = set()

    def has_open_sizes(self) -> bool:
        return not all(spec.shape.is_fully_defined() for spec in self._outputs)

    def obstacle_to_gradients(self, arguments: list[Any]) -> str | None:
        """Why a tape that is recording needs TensorFlow's own operations."""
        if not is_recording():
            return None
        if self._custom_gradient is not None:
            return f"{self._custom_gradient!r} has a custom gradient"
        if self._is_opaque and sum(map(len, self._reference.levels)) > 1:
            return "it has several results, and calls a tf.function in a branch or a loop"
        for table in map(self.variables.__getitem__, self._dense_tables):
            if is_watched(table.value()):
                return f"the gradient of {table.name!r} would not be sparse, which changes an optimizer's step"
        if not self._reference.draws:
            return None
        if self._reference.has_merged_levels:
            return "it draws random numbers, and makes one of its results from another"
        orders = gradients_util.PossibleTapeGradientTypes(arguments + self._read(True))
        if orders == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER:
            return "it draws random numbers, which a second derivative would have to draw again"
        return None

    def apply(self, arguments: list[Any], mode: Mode) -> list[Any]:
        """Runs the trace as a TensorFlow operation."""
        recording = is_recording()
        frozen, is_alone = config.planning.freezes and not recording, not modes.can_stand_in()
        if (operation := self._operations.get(key := (is_alone, frozen, mode))) is None:
            run = functools.partial(self._run_alone if is_alone else self.run, frozen, mode)
            operation = self._operations[key] = Operation(run, self._outputs, self._reference)
        seed = tf.random.uniform((), maxval=2**62, dtype=tf.int64) if self._reference.draws else None
        outputs = operation.apply(arguments + self._read(recording), seed=seed)
        for position, value in zip(self.written, outputs[len(outputs) - len(self.written) :], strict=True):
            self.variables[position].assign(value)
        return outputs

    def compile(self, arguments: list[Array], frozen: bool, mode: Mode) -> None:
        runner, inputs = self._runner_for(frozen, arguments + list(map(array_of, self._read(False))))
        runner.compile(inputs, mode)

    def run(
        self, frozen: bool, mode: Mode, inputs: list[Array], wanted: Sequence[bool], seed: int
    ) -> tuple[list[Array], Pull | None]:
        is_wrong = False
        try:
            if self._stand_in.has_run(seed) and any(wanted):
                return self._stand_in.run(inputs, wanted, seed)
            outputs, pull = self._compiled(frozen, mode, inputs, wanted, seed)
            kind = (config.planning, mode, frozen, any(wanted))
            if config["verify"] and not self._reference.draws:
                if kind not in self._verified:
                    expected, is_wrong = self._stand_in.run(inputs, (), seed)[0], True
                    verify(
                        self._in_floats(outputs, frozen, mode, inputs, any(wanted)),
                        expected,
                        tolerance_for(self._dtypes, self._options, mode),
                        "TensorFlow",
                    )
                    self._verified.add(kind)
                pull = pull and functools.partial(self._checked_pull, mode, inputs, outputs, wanted, pull)
        except _native.Error as error:
            # If the fault is the caller's, this raises.
            outcome = self._stand_in.run(inputs, wanted, seed)
            if is_wrong or not (error.transient or isinstance(error, NotYet) or any(wanted)):
                self.refusal = Unsupported(str(error))
            self._refusals.count(error)
            return outcome
        self._stand_in.note(seed, has_run=False)
        count("compiled_calls")
        return outputs, pull

    def reports(self) -> list[NetworkReport]:
        return self._runner.reports() + (self._frozen[0].reports() if self._frozen else [])

    def _declare_inputs(self, concrete: Any) -> tuple[dict[str, Value], list[int]]:
        """Declares the program's inputs. Returns them by node name, and the variables' values."""
        builder, values = self._builder, []
        given: dict[str, Value] = {}
        for spec, placeholder in zip(self.specs, concrete.inputs, strict=False):
            shape = [size if size is not None else STEADY if axis else "batch" for axis, size in enumerate(spec.shape)]
            given[_name_of(placeholder)] = builder.input(_name_of(placeholder), _dtype_of(spec), shape)
        known = {id(variable.handle): variable for variable in concrete.variables}
        captures = list(zip(map(_name_of, concrete.inputs[len(self.specs) :]), concrete.captured_inputs, strict=True))
        for name, variable in [(name, known[id(x)]) for name, x in captures if id(x) in known]:
            given[name] = Handle(len(self.variables))
            self.variables.append(variable)
            shape = [STEADY if size is None else size for size in variable.shape]
            values.append(builder.input(variable.name, _dtype_of(variable), shape, parameter=True))
        for name, tensor in [(name, x) for name, x in captures if id(x) not in known]:
            dtype = _dtype_of(tensor)
            if tensor.dtype.is_floating and not self.results.is_foreign:
                given[name] = builder.input(f"captured_{len(self._captured)}", dtype, tensor.shape, parameter=True)
                self._captured.append(tensor)
            else:
                given[name] = builder.constant(tensor.numpy())
        return given, values

    def _read(self, recording: bool) -> list[Any]:
        """The inputs after the arguments."""
        if recording or not tf.executing_eagerly() or not self.variables:
            return [variable.value() for variable in self.variables] + self._captured
        # One operation for all of them, which wakes none of TensorFlow's threads.
        attributes = ("N", len(self._handles), "dtypes", self._types)
        values = execute.execute(b"_ReadVariablesOp", len(self._handles), self._handles, attributes, context.context())
        return [*values, *self._captured]

    def _run_alone(
        self, frozen: bool, mode: Mode, inputs: list[Array], wanted: Sequence[bool], seed: int
    ) -> tuple[list[Array], Pull | None]:
        """Runs compiled where TensorFlow can neither verify the result nor stand in, so it waits for the plan."""
        while True:
            try:
                outcome = self._compiled(frozen, mode, inputs, wanted, seed)
            except NotYet:
                time.sleep(0.05)
            else:
                count("compiled_calls")
                return outcome

    def _compiled(
        self, frozen: bool, mode: Mode, inputs: list[Array], wanted: Sequence[bool], seed: int
    ) -> tuple[list[Array], Pull | None]:
        if self.refusal is not None:
            raise Unsupported(str(self.refusal))
        if any(wanted) and self._custom_gradient is not None:
            raise Unsupported(f"{self._custom_gradient!r} has a custom gradient")
        runner, inputs = self._runner_for(frozen and not any(wanted), inputs)
        outputs, pull = runner.run(inputs, wanted, seed, mode)
        if self._asserts and not outputs.pop():
            raise _native.Error("an assertion fails")
        return outputs, pull

    def _in_floats(
        self, outputs: list[Array], frozen: bool, mode: Mode, inputs: list[Array], trains: bool
    ) -> list[Array]:
        if trains:
            return outputs
        runner, inputs = self._runner_for(frozen, inputs)
        return runner.in_floats(outputs, inputs, mode=mode)[: len(outputs)]

    def _checked_pull(
        self,
        mode: Mode,
        inputs: list[Array],
        outputs: list[Array],
        wanted: Sequence[bool],
        pull: Pull,
        cotangents: Sequence[Array | None],
        stays: bool,
        stops: Positions = (),
    ) -> list[Array | None]:
        """The first pass of each kind is compared with TensorFlow's."""
        found = pull(cotangents, stays, stops)
        kind = (config.planning, mode, tuple(wanted), tuple([x is None for x in cotangents]), stops)
        if kind in self._verified:
            return found
        expected = self._stand_in.gradients(inputs, outputs, wanted, cotangents, stays, stops)
        tolerance = tolerance_for(self._dtypes, self._options, mode)
        try:
            verify_gradients(found, expected, cotangents, tolerance, "TensorFlow")
        except Unsupported as error:
            self.refusal = error.with_traceback(None)
            self._refusals.report(error, "runs in TensorFlow")
            return expected
        self._verified.add(kind)
        return found

    def _runner_for(self, frozen: bool, inputs: list[Array]) -> tuple[Runner, list[Array]]:
        """The runner to use, and the inputs that it takes."""
        if not frozen:
            return self._runner, inputs
        first, known = len(self.specs), self._frozen
        if known is None or not all(_is_same(value, inputs[place]) for place, value in known[1].items()):
            steady = {place: inputs[place] for place in range(first, len(inputs)) if place - first not in self.written}
            program = self._builder.program(self._yielded, steady)
            self._frozen = known = Runner(program, self._refusals.name, self._options, can_wait=True), steady
        return known[0], inputs[:first] + [inputs[first + i] for i in self.written]


def _is_same(held: Array, value: Array) -> bool:
    """Whether a variable is unchanged. While its memory is held, TensorFlow copies it for any write."""
    return np.may_share_memory(held, value) or held.tobytes() == value.tobytes()
