"""TensorFlow's own answers for a traced function: its results, its gradients, and what depends on what."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.backprop_util import IsTrainable
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from sol import _native

from .bridge import Lookup, Positions, Wiring
from .conversion import CALLS
from .host import spec_of
from .results import Results


class Reference(Wiring):
    """Takes the arguments, values for the variables, and captured tensors. It writes no variable of the model."""

    def __init__(
        self,
        concrete: Any,
        variables: Sequence[Any],
        captured: Sequence[Any],
        written: Sequence[int],
        draws: bool,
        is_opaque: bool,
    ) -> None:
        """A graph `is_opaque` if a copy of it could not be differentiated, so that it has to be called whole."""
        self.draws = draws
        self.has_merged_levels = False
        self.dense_tables: set[int] = set()  # The inputs whose lookups it cannot give their sparse gradients.
        self._is_opaque = is_opaque
        self._concrete = concrete
        self._arguments = concrete.inputs[: len(concrete.inputs) - len(concrete.captured_inputs)]
        self._held = [variable.handle for variable in variables] + list(captured)
        self._written = written
        # Behind the Identity that each result gets.
        self._results = [result.op.inputs[0] for result in concrete.outputs]
        self._origins: list[int] = []  # For each result, a bit for each input that it is made from.
        self._functions: dict[tuple[Positions, Positions], Any] = {}
        super().__init__(len(self._arguments) + len(self._held), concrete.outputs)

    def find_levels(self, results: Results) -> None:
        """Groups the results with gradients into levels, leaving out those that TensorFlow computes itself."""
        places = {id(held): place for place, held in enumerate(self._held, len(self._arguments))}
        origins = [*range(len(self._arguments)), *[places.get(id(x)) for x in self._concrete.captured_inputs]]
        inputs = {x.op: place for x, place in zip(self._concrete.inputs, origins, strict=True) if place is not None}
        # TensorFlow could not stand in for one level of such a graph.
        is_one_piece = self.draws or self._is_opaque
        lookups = [Lookup(rows, inputs[handle.op], at) for rows, handle, at in results.lookups if handle.op in inputs]
        if is_one_piece:
            self.dense_tables = {lookup.table for lookup in lookups}
        else:
            self.lookups = lookups
        passed_over = {*results.passed, *results.activations, *[each.rows for each in self.lookups], *results.hidden}
        wanted = {self._results[i].ref(): i for level in self.levels for i in level if i not in passed_over}
        depths: dict[Any, int] = {}  # The most results on a path to an operation.
        bits = {op: 1 << place for op, place in inputs.items()}
        for op in self._concrete.graph.get_operations():
            carrying = (bits.get(x.op, 0) for x in op.inputs if IsTrainable(x) and op.type != "StopGradient")
            bits[op] = functools.reduce(operator.or_, carrying, bits.get(op, 0))
            depths[op] = max((depths.get(x.op, 0) + (x.ref() in wanted) for x in op.inputs), default=0)
        self._origins = [bits[x.op] for x in self._results]
        found = sorted({depths[key.deref().op] for key in wanted})
        self.levels = [tuple(i for key, i in wanted.items() if depths[key.deref().op] == depth) for depth in found]
        if len(self.levels) > 1 and is_one_piece:
            self.levels, self.has_merged_levels = [tuple(wanted.values())], True

    def outputs(self, inputs: list[Any]) -> list[Any]:
        """The results, and then the written variables."""
        results, variables = self._call(self._concrete, inputs, [])
        return [*results, *[variables[i].value() for i in self._written]]

    def follows(self, result: int, wanted: Sequence[bool]) -> bool:
        origins = self._origins[result]
        return any(is_wanted and origins >> position & 1 for position, is_wanted in enumerate(wanted))

    def reach(self, seeded: Positions, stops: Positions) -> Sequence[bool]:
        return [x is not None for x in self._function(seeded, stops).structured_outputs]

    def gradients(self, seeded: Positions, stops: Positions, tensors: list[Any]) -> list[Any]:
        if self.draws:
            raise _native.Error(
                "the model's random numbers cannot be drawn again for a second derivative;"
                " call it inside both tapes, and TensorFlow runs it"
            )
        return list(self._call(self._function(seeded, stops), tensors[: self.inputs], tensors[self.inputs :])[0])

    def _call(self, function: Any, inputs: list[Any], others: list[Any]) -> tuple[Any, dict[int, Any]]:
        """Calls a concrete function. Returns its results, and the variables that stood in for the model's."""
        count = len(self._arguments)
        pairs = list(zip(self._held, inputs[count:], strict=True))
        variables = {i: _variable_with(value) for i, (held, value) in enumerate(pairs) if held.dtype == tf.resource}
        given = {id(held): variables[i].handle if i in variables else value for i, (held, value) in enumerate(pairs)}
        captured = [given.get(id(each), each) for each in function.captured_inputs]
        return function._call_flat(inputs[:count] + others, captured) or [], variables

    def _function(self, seeded: Positions, stops: Positions) -> Any:
        """From the arguments, the results in `stops` and the cotangents, to the gradients."""

        def gradients(*given: Any) -> list[Any]:
            graph, count = tf.compat.v1.get_default_graph(), len(self._arguments)
            inputs = [*given[:count], *map(graph.capture, self._concrete.captured_inputs)]
            fed, seeds = given[count : count + len(stops)], given[count + len(stops) :]
            if self._is_opaque:
                results = self._concrete._call_flat(inputs[:count], inputs[count:])
                results = [results[i] for i in seeded]
            else:
                names = [x.name for x in (*self._concrete.inputs, *[self._results[i] for i in stops])]
                feeds = dict(zip(names, (*inputs, *fed), strict=True))
                fetches = [self._concrete.outputs[i].name for i in seeded]
                results = tf.graph_util.import_graph_def(self._plain_graph(), feeds, fetches, name="model")
                # A GraphDef loses the Python that differentiates a nested tf.function, and C++ lacks many gradients.
                for op in self._concrete.graph.get_operations():
                    if op.type in CALLS:
                        graph.get_operation_by_name(f"model/{op.name}")._gradient_function = op._gradient_function
            found = tf.gradients(results, [*inputs[:count], *map(graph.capture, self._held), *fed], list(seeds))
            return [None if x is None else tf.convert_to_tensor(x) for x in found]

        if (seeded, stops) not in self._functions:
            specs = map(spec_of, [*self._arguments, *[self._results[i] for i in stops + seeded]])
            with tf.init_scope(), record.stop_recording():
                self._functions[seeded, stops] = tf.function(gradients, autograph=False).get_concrete_function(*specs)
        return self._functions[seeded, stops]

    def _plain_graph(self) -> Any:
        """Without the gradients that tf.nn.silu has of its own, which only save memory."""
        graph = self._concrete.graph.as_graph_def()
        for node in graph.node:
            if node.op == "IdentityN":
                node.attr.pop("_gradient_op_type", None)
        return graph


def _variable_with(value: Any) -> Any:
    """A new variable whose gradient flows to `value`."""
    with record.stop_recording():
        variable = ResourceVariable(value, trainable=False)
    record.record_operation("Variable", [variable.handle], [value], lambda seed: [tf.convert_to_tensor(seed)])
    return variable
