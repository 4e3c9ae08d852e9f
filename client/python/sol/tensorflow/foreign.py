"""Another framework's model as a TensorFlow module."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from sol import _native
from sol._core.explanation import Explanation
from sol._core.program.arrays import Array
from sol._core.program.source import ForeignCall, Outcome, Source, unique_names
from sol._core.trees import Form, flatten, rebuild

from . import modes
from .bridge import Operation, Positions, Pull, Wiring
from .host import is_tensor, unconverted

# Pairs of trial sizes, for the batch and for any other size that is unknown when TensorFlow asks for result shapes.
_PROBES = ((2, 64), (3, 96))


class _Outline(NamedTuple):
    form: Form
    specs: list[Any]  # Of the results.
    written: list[int]


class Caller:
    """Calls a Source from TensorFlow. Result types are needed first: the model declares them, or a trial run does."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._known: dict[Any, tuple[_Outline, Operation]] = {}

    def outline(
        self, form: Form, inputs: Sequence[Any], variables: Sequence[Any], training: bool
    ) -> tuple[_Outline, Operation]:
        kinds = [(np.dtype(tf.as_dtype(x.dtype).as_numpy_dtype), tf.TensorShape(x.shape)) for x in inputs]
        if any(shape.rank is None for _, shape in kinds):
            raise _native.Error(f"{self.source.name} needs to know the ranks of its inputs; tf.ensure_shape gives them")
        eager = tf.executing_eagerly() and all(shape.is_fully_defined() for _, shape in kinds)
        # Eagerly, the results' shapes do not have to be known.
        key = (form, training, eager, *[(dtype, shape.rank if eager else tuple(shape)) for dtype, shape in kinds])
        if key not in self._known:
            outline = self._probe(form, kinds, variables, training)
            specs = outline.specs + [tf.TensorSpec(variables[i].shape, variables[i].dtype) for i in outline.written]
            run = functools.partial(self._run, form, len(inputs), training, outline)
            self._known[key] = outline, Operation(run, specs, Wiring(len(inputs) + len(variables), outline.specs))
        return self._known[key]

    @unconverted
    def call(self, args: Sequence[Any], kwargs: dict[str, Any], variables: Sequence[Any], training: bool) -> Any:
        if reason := "it is being saved as a SavedModel" if modes.is_saving() else modes.obstacle():
            raise _native.Error(f"{self.source.name} comes from another framework, and cannot run while {reason}")
        found, form = flatten((args, kwargs), is_tensor)
        inputs = list(map(tf.convert_to_tensor, found))
        outline, operation = self.outline(form, inputs, variables, training)
        learnable = [True] * len(inputs) + [variable.trainable for variable in variables]
        outputs = operation.apply(inputs + [variable.value() for variable in variables], learnable)
        for position, value in zip(outline.written, outputs[len(outline.specs) :], strict=True):
            variables[position].assign(value)
        return rebuild(outline.form, outputs)

    def _probe(self, form: Form, kinds: Sequence[Any], variables: Sequence[Any], training: bool) -> _Outline:
        if (declared := self.source.declared()) is not None:
            return _Outline(declared[0], [tf.TensorSpec(port.shape, port.dtype) for port in declared[1]], [])
        outcomes: list[Outcome] = []
        with tf.init_scope():
            weights = [np.asarray(variable.numpy()) for variable in variables]
            for sizes in _PROBES[: 1 if all(shape.is_fully_defined() for _, shape in kinds) else None]:
                shapes = [[sizes[axis > 0] if n is None else n for axis, n in enumerate(shape)] for _, shape in kinds]
                zeros = [np.zeros(shape, dtype) for shape, (dtype, _) in zip(shapes, kinds, strict=True)]
                outcomes.append(self.source.run(ForeignCall(form, zeros, weights, training)))
        specs = [
            tf.TensorSpec(tf.TensorShape(a.shape).most_specific_compatible_shape(b.shape), a.dtype)
            for a, b in zip(outcomes[0].results, outcomes[-1].results, strict=True)
        ]
        return _Outline(outcomes[0].form, specs, list(outcomes[0].updates))

    def _run(
        self,
        form: Form,
        count: int,
        training: bool,
        outline: _Outline,
        arrays: list[Array],
        wanted: Sequence[bool],
        seed: int,
    ) -> tuple[list[Array], Pull | None]:
        outcome = self.source.run(ForeignCall(form, arrays[:count], arrays[count:], training, wanted, seed))
        if outcome.form != outline.form or not outcome.updates.keys() <= set(outline.written):
            raise _native.Error(f"{self.source.name} returns or changes other things than it did at first")
        updates = [outcome.updates.get(i, arrays[count + i]) for i in outline.written]
        if (backward := outcome.backward) is None:
            return outcome.results + updates, None

        def pull(cotangents: Sequence[Array | None], stays: bool, stops: Positions = ()) -> list[Array | None]:
            return backward(cotangents[: len(outline.specs)], stays)

        return outcome.results + updates, pull


class Module(tf.Module):  # type: ignore[misc]
    def __init__(self, source: Source) -> None:
        super().__init__(name=unique_names([source.name])[0])
        self.weights = [tf.Variable(w.array, w.trainable, name=name) for name, w in source.named_weights().items()]
        self._caller = Caller(source)

    @unconverted
    def __call__(self, /, *args: Any, training: bool = False, **kwargs: Any) -> Any:
        return self._caller.call(args, kwargs, self.weights, training)

    def _sol_explain(self) -> Explanation:
        return self._caller.source.explain()
