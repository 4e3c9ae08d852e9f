"""Makes a function of arrays one differentiable operation of TensorFlow's, eagerly and in graphs."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record

from .. import _native, _seed
from ..flow.arrays import Array
from ..flow.runner import Backward

# From the inputs, which of them get gradients, and a seed. With the same ones it has to give the same results.
Run = Callable[[list[Array], Sequence[bool], int], tuple[list[Array], Backward | None]]
Function = TypeVar("Function")

# A backward pass that finds its forward pass gone runs that again.
_MOST_PASSES_KEPT = 4


def unconverted(function: Function) -> Function:
    """AutoGraph leaves it alone. Unlike do_not_convert, this does not reach the model that it calls."""
    vars(function)["autograph_info__"] = None
    return function


def array_of(tensor: Any) -> Array:
    """Without a copy, so nothing may write to it."""
    return np.asarray(tensor._numpy())


def is_recording() -> bool:
    return bool(record.could_possibly_record())


def _on_host(function: Callable[[list[Array]], list[Array]], inputs: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    def call(*tensors: Any) -> list[Any]:
        with record.stop_recording():
            made = function(list(map(array_of, tensors)))
            return [
                tf.convert_to_tensor(x.astype(s.dtype.as_numpy_dtype, copy=False))
                for x, s in zip(made, specs, strict=True)
            ]

    if tf.executing_eagerly():
        return call(*inputs)
    with tf.device("/CPU:0"):
        results = tf.py_function(call, list(inputs), [spec.dtype for spec in specs])
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    return list(results)


def _once_differentiable(function: Callable[..., list[Any]], inputs: Sequence[Any]) -> list[Any]:
    """It fails only when it runs, since tf.function builds second derivatives that nobody has asked for."""

    def refuse(cotangents: list[Array]) -> list[Array]:
        if any(x.any() for x in cotangents):
            raise _native.Error("SOL has no second derivatives in TensorFlow; take those from the original model")
        return [np.zeros((), bool)]

    def again(*cotangents: Any) -> list[Any]:
        given = [tf.stop_gradient(tf.convert_to_tensor(x)) for x in cotangents if x is not None]
        _on_host(refuse, given, [tf.TensorSpec((), tf.bool)])
        return [None] * len(inputs)

    return list(tf.custom_gradient(lambda *given: (function(*given), again))(*inputs))


class Operation:
    def __init__(self, run: Run, specs: Sequence[Any]) -> None:
        """`specs` are those of the results."""
        self._run = run
        self._specs = [*specs, tf.TensorSpec([2], tf.int64)]
        self._passes: dict[int, tuple[Sequence[bool], Backward]] = {}
        self._numbers = itertools.count()

    def apply(self, inputs: list[Any], learnable: Sequence[bool], seed: Any = None) -> list[Any]:
        """`learnable` says which inputs a tape around a tf.function may ask for, long after this has been traced."""
        floats = [x.dtype.is_floating for x in inputs]
        wanted = (
            [f and record.should_record_backprop([x]) for f, x in zip(floats, inputs, strict=True)]
            if is_recording()
            else []
        )
        extra = [] if seed is None else [seed]

        def forward(arrays: list[Array]) -> list[Array]:
            key, number = int(arrays.pop()) if extra else _seed.draw(), next(self._numbers)
            results, backward = self._run(arrays, wanted, key)
            if backward is not None:
                self._passes[number] = wanted, backward
                self._passes.pop(number - _MOST_PASSES_KEPT, None)
            return [*results, np.array([number, key])]

        if tf.executing_eagerly() and not any(wanted):
            return _on_host(lambda arrays: forward(arrays)[:-1], inputs + extra, self._specs[:-1])
        graph = tf.compat.v1.get_default_graph()
        eager = tf.executing_eagerly()

        def asked() -> list[bool]:
            if any(wanted) and (eager or tf.compat.v1.get_default_graph() is graph):
                return wanted
            return [a and b for a, b in zip(floats, learnable, strict=True)]

        def differentiated(*given: Any) -> Any:
            *results, token = _on_host(forward, [*given, *extra], self._specs)
            return results, lambda *cotangents: self._gradients(list(given), asked(), token, cotangents)

        return list(tf.custom_gradient(differentiated)(*inputs))

    def _gradients(self, inputs: list[Any], wanted: Sequence[bool], token: Any, cotangents: Sequence[Any]) -> list[Any]:
        seeds = {i: tf.convert_to_tensor(x) for i, x in enumerate(cotangents) if x is not None and x.dtype.is_floating}
        chosen = [i for i, each in enumerate(wanted) if each]

        def backward(arrays: list[Array]) -> list[Array]:
            (number, key), given = arrays[0].tolist(), arrays[1 : 1 + len(inputs)]
            prepared, pull = self._passes.pop(number, ((), None))
            pull = pull if prepared == wanted else self._run(given, wanted, key)[1]
            seeded = dict(zip(seeds, arrays[1 + len(inputs) :], strict=True))
            found = pull([seeded.get(i) for i in range(len(cotangents))], False) if pull else [None] * len(inputs)
            return [np.zeros_like(given[i]) if (x := found[i]) is None else x for i in chosen]

        specs = [tf.TensorSpec(inputs[i].shape, inputs[i].dtype) for i in chosen]
        operands = [token, *inputs, *seeds.values()]
        made = _once_differentiable(lambda *given: _on_host(backward, given, specs), operands) if chosen else []
        return list(map(dict(zip(chosen, made, strict=True)).get, range(len(inputs))))
