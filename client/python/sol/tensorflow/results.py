"""What a traced function returns, including the attributes that Keras sets on tensors."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from sol._core.program.refusals import Unsupported

from .host import is_tensor

# With the logits, a cross-entropy still has a gradient where the probability has been rounded to 0.
_NOTES = ("_keras_logits", "_keras_mask")
# In a graph, Keras also takes the operand of one of these for the logits.
_ACTIVATIONS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}


def notes_of(tensor: Any) -> dict[str, Any]:
    return {name: note for name in _NOTES if (note := getattr(tensor, name, None)) is not None}


def put_notes(tensor: Any, notes: dict[str, Any]) -> None:
    for name, note in notes.items():
        setattr(tensor, name, note)


def _table_of(op: Any) -> Any:
    """The handle of the variable to which the operation gives a sparse gradient."""
    is_gather = op.type in ("GatherV2", "ResourceGather")
    if not is_gather or op.get_attr("batch_dims") or not op.outputs[0].dtype.is_floating:
        return None
    if op.type == "GatherV2" and tf.get_static_value(op.inputs[2]) != 0:
        return None
    table = op.inputs[0]
    while table.op.type in ("Cast", "Identity", "ReadVariableOp"):
        table = table.op.inputs[0]
    return table if table.dtype == tf.resource else None


@dataclasses.dataclass
class _Slot:
    position: int


class Results:
    def __init__(self, returned: Any, arguments: Sequence[Any], is_foreign: bool) -> None:
        """With `is_foreign`, the results are for another framework, which gets them as they are."""
        self.tensors: list[Any] = []
        self.passed: dict[int, int] = {}  # The results that are arguments, with their positions among those.
        self.activations: dict[int, tuple[str, int]] = {}  # Each with the position of its operand.
        self.is_foreign = is_foreign
        self._arguments = {id(x): position for position, x in enumerate(arguments)}
        self._notes: dict[int, Any] = {}
        self._used_activations: dict[int, int] = {}  # Those that the function goes on to compute with.
        self._form = tf.nest.map_structure(self._taken, returned)
        returned_count = len(self.tensors)
        # Lookups in a variable, as by an embedding: the result's position, the handle, and the indices' position.
        self.lookups = [
            (self._taken(op.outputs[0]).position, handle, self._taken(op.inputs[1]).position)
            for op in ([] if is_foreign else tf.compat.v1.get_default_graph().get_operations())
            if (handle := _table_of(op)) is not None
        ]
        self.hidden = range(returned_count, len(self.tensors))  # Those that only the lookups need.

    def packed(self, tensors: Sequence[Any], arguments: Sequence[Any] = (), is_traced: bool = False) -> Any:
        """Rebuilds the returned value. With `is_traced`, a last softmax or sigmoid is TensorFlow's own operation."""
        tensors = list(tensors)
        for position, argument in self.passed.items():
            tensors[position] = arguments[argument]
        for position, (op, operand) in self.activations.items() if is_traced else ():
            tensors[position] = _ACTIVATIONS[op](tensors[operand])
        for position, operand in self._used_activations.items() if not tf.executing_eagerly() else ():
            tensors[position]._keras_logits = tensors[operand]

        def filled(form: Any) -> Any:
            return tf.nest.map_structure(lambda x: tensors[x.position] if type(x) is _Slot else x, form)

        for position, notes in self._notes.items():
            put_notes(tensors[position], filled(notes))
        return filled(self._form)

    def _taken(self, value: Any) -> Any:
        value = tf.convert_to_tensor(value) if is_tensor(value) else value
        if not isinstance(value, tf.Tensor):
            if tf.is_tensor(value) or isinstance(value, tf.TensorArray):
                raise Unsupported("it returns a tensor that is sparse, ragged or a list")
            if any(map(tf.is_symbolic_tensor, tf.nest.flatten(list(getattr(value, "__dict__", {}).values())))):
                raise Unsupported(f"it returns tensors inside a {type(value).__name__}")
            return value
        same = (i for i, known in enumerate(self.tensors) if known is value and not self.is_foreign)
        if (position := next(same, len(self.tensors))) == len(self.tensors):
            self.tensors.append(value)
            if not self.is_foreign:
                self._describe(position, value)
        return _Slot(position)

    def _describe(self, position: int, tensor: Any) -> None:
        if id(tensor) in self._arguments:
            self.passed[position] = self._arguments[id(tensor)]
        elif tf.is_symbolic_tensor(tensor) and tensor.op.type in _ACTIVATIONS and "keras" in sys.modules:
            operand = self._taken(tensor.op.inputs[0]).position
            if tensor.consumers():
                self._used_activations[position] = operand
            else:
                self.activations[position] = tensor.op.type, operand
        if notes := notes_of(tensor):
            self._notes[position] = tf.nest.map_structure(self._taken, notes)
