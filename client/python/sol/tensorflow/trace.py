"""A function as TensorFlow has traced it for one kind of arguments, and the flow that stands for it."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from .. import _native
from .._config import config
from .._explain import NetworkReport
from .._options import Options
from .._stats import count
from ..flow.arrays import Array, short_name
from ..flow.builder import STEADY, Builder
from ..flow.refusals import NotYet, Refusals, Unsupported
from ..flow.runner import Backward, Mode, Runner
from ..flow.verification import tolerance_for, verify
from .bridge import array_of
from .conversion import ASSERTIONS, Conversion, Handle, Value


def _dtype_of(tensor: Any) -> Any:
    if not tensor.dtype.is_numpy_compatible or tensor.dtype == tf.string:
        raise Unsupported(f"tensors of {tensor.dtype.name} are not supported")
    short_name(dtype := np.dtype(tensor.dtype.as_numpy_dtype))
    return dtype


def _name_of(tensor: Any) -> str:
    return str(tensor.name.removesuffix(":0"))


class Trace:
    """It takes the arguments and then the variables, and gives the results and then the written variables."""

    def __init__(
        self, function: Callable[..., list[Any]], specs: Sequence[Any], refusals: Refusals, options: Options
    ) -> None:
        with tf.init_scope():
            self._concrete = concrete = tf.function(function).get_concrete_function(*specs)
        self.specs = specs
        self._refusals = refusals
        self._options = options
        self._builder = builder = Builder("tensorflow", refusals.name)
        given: dict[str, Value] = {}
        for spec, placeholder in zip(specs, concrete.inputs, strict=False):
            shape = [size if size is not None else STEADY if axis else "batch" for axis, size in enumerate(spec.shape)]
            given[_name_of(placeholder)] = builder.input(_name_of(placeholder), _dtype_of(spec), shape)
        known = {id(variable.handle): variable for variable in concrete.variables}
        self.variables: list[Any] = []
        values = []
        for placeholder, captured in zip(concrete.inputs[len(specs) :], concrete.captured_inputs, strict=True):
            if (variable := known.get(id(captured))) is not None:
                given[_name_of(placeholder)] = Handle(len(self.variables))
                self.variables.append(variable)
                shape = [STEADY if size is None else size for size in variable.shape]
                values.append(builder.input(variable.name, _dtype_of(variable), shape, parameter=True))
            else:
                _dtype_of(captured)
                given[_name_of(placeholder)] = builder.constant(captured.numpy())
        graph = concrete.graph.as_graph_def()
        conversion = Conversion(builder, graph, values)
        always = conversion.state[ASSERTIONS]
        results: list[Any] = conversion.run(graph.node, given, list(map(_name_of, concrete.outputs)))
        self.written = [i for i, value in enumerate(values) if conversion.state[i] != value]
        self.draws = conversion.draws
        self.outputs = [
            tf.TensorSpec(x.shape, x.dtype) for x in (*concrete.outputs, *[self.variables[i] for i in self.written])
        ]
        self.custom_gradient = conversion.custom_gradient
        self._asserts = conversion.state[ASSERTIONS] != always
        states = [conversion.state[key] for key in self.written + [ASSERTIONS] * self._asserts]
        self._yielded = results + states + conversion.lacking
        self._runner = Runner(builder.flow(self._yielded), refusals.name, options, can_wait=True)
        self._frozen: Runner | None = None
        self._dtypes = {tensor.dtype.name for op in concrete.graph.get_operations() for tensor in op.outputs}
        self._handles = [variable.handle for variable in self.variables]
        self._types = [variable.dtype.as_datatype_enum for variable in self.variables]
        self._verified: set[Any] = set()
        self._lock = threading.Lock()
        self.refusal: Unsupported | None = None

    def read(self, frozen: bool, recording: bool) -> list[Any]:
        """The variables that a call has to give."""
        if frozen:
            return [self.variables[i].value() for i in self.written]
        if recording or not tf.executing_eagerly() or not self.variables:
            return [variable.value() for variable in self.variables]
        # One operation for all of them, which wakes none of TensorFlow's threads.
        attributes = ("N", len(self._handles), "dtypes", self._types)
        return list(
            execute.execute(b"_ReadVariablesOp", len(self._handles), self._handles, attributes, context.context())
        )

    def compile(self, arguments: list[Array], frozen: bool, mode: Mode) -> None:
        self._runner_for(frozen).compile(arguments + list(map(array_of, self.read(frozen, False))), (), mode)

    def run(
        self, frozen: bool, mode: Mode, inputs: list[Array], wanted: Sequence[bool], seed: int
    ) -> tuple[list[Array], Backward | None]:
        expected = None
        try:
            outputs, backward = self._compiled(frozen, mode, inputs, wanted, seed)
            kind = (config.planning, mode, frozen, any(wanted))
            if config["verify"] and not self.draws and kind not in self._verified:
                expected = self._in_tensorflow(frozen, inputs, ())[0]
                verify(outputs, expected, tolerance_for(self._dtypes, self._options, mode), "TensorFlow")
                self._verified.add(kind)
        except _native.Error as error:
            outcome = self._in_tensorflow(frozen, inputs, wanted)  # If the fault is the caller's, this raises.
            if expected is not None or not (error.transient or isinstance(error, NotYet) or any(wanted)):
                self.refusal = Unsupported(str(error))
            self._refusals.count(error)
            return outcome
        count("compiled_calls")
        return outputs, backward

    def run_alone(
        self, frozen: bool, mode: Mode, inputs: list[Array], wanted: Sequence[bool], seed: int
    ) -> tuple[list[Array], Backward | None]:
        """Where TensorFlow can neither verify the result nor stand in."""
        while True:
            try:
                outcome = self._compiled(frozen, mode, inputs, wanted, seed)
            except NotYet:
                time.sleep(0.05)
            else:
                count("compiled_calls")
                return outcome

    def reports(self) -> list[NetworkReport]:
        return self._runner.reports() + (self._frozen.reports() if self._frozen else [])

    def _compiled(
        self, frozen: bool, mode: Mode, inputs: list[Array], wanted: Sequence[bool], seed: int
    ) -> tuple[list[Array], Backward | None]:
        if self.refusal is not None:
            raise Unsupported(str(self.refusal))
        if any(wanted) and self.custom_gradient is not None:
            raise Unsupported(f"{self.custom_gradient!r} has a custom gradient")
        outputs, backward = self._runner_for(frozen).run(inputs, wanted, seed, mode)
        if self._asserts and not outputs.pop():
            raise _native.Error("an assertion fails")
        return outputs, backward

    def _runner_for(self, frozen: bool) -> Runner:
        if not frozen:
            return self._runner
        if self._frozen is None:
            steady = {len(self.specs) + i: v.numpy() for i, v in enumerate(self.variables) if i not in self.written}
            flow = self._builder.flow(self._yielded, {place: np.asarray(x) for place, x in steady.items()})
            self._frozen = Runner(flow, self._refusals.name, self._options, can_wait=True)
        return self._frozen

    def _in_tensorflow(
        self, frozen: bool, inputs: list[Array], wanted: Sequence[bool]
    ) -> tuple[list[Array], Backward | None]:
        """The variables hold the given values only while it runs."""
        written = [self.variables[i] for i in self.written]
        variables = written if frozen else self.variables
        arguments = list(map(tf.constant, inputs[: len(self.specs)]))
        sources = [each for each, wants in zip(arguments + variables, wanted, strict=False) if wants]
        with self._lock, tf.GradientTape(persistent=bool(sources), watch_accessed_variables=False) as tape:
            saved = [variable.value() for variable in variables]
            try:
                for variable, value in zip(variables, inputs[len(self.specs) :], strict=True):
                    variable.assign(value)
                tape.watch(sources)
                outputs = [*self._concrete(*arguments), *[variable.value() for variable in written]]
            finally:
                for variable, value in zip(variables, saved, strict=True):
                    variable.assign(value)

        def pull(cotangents: Sequence[Array | None], stays: bool) -> list[Array | None]:
            pairs = [(y, tf.constant(g)) for y, g in zip(outputs, cotangents, strict=False) if g is not None]
            found = iter(tape.gradient([y for y, _ in pairs], sources, [g for _, g in pairs]))
            gradients = [next(found) if wants else None for wants in wanted]
            return [None if x is None else np.array(tf.convert_to_tensor(x)) for x in gradients]

        return [np.array(x) for x in outputs], pull if sources else None
