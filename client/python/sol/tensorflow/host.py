"""Calls a function of arrays from TensorFlow, eagerly and in graphs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import record
from tensorflow.python.ops import gradients_util

from sol._core.program.arrays import Array

Function = TypeVar("Function")


def unconverted(function: Function) -> Function:
    """Makes AutoGraph skip the function. Unlike do_not_convert, this does not affect the model that it calls."""
    vars(function)["autograph_info__"] = None
    return function


def as_the_caller_would(function: Callable[..., Any]) -> Any:
    """For a call from code that is `unconverted`: AutoGraph converts the function if it has converted the caller."""
    if tf.executing_eagerly():
        return function
    return autograph.tf_convert(function, ag_ctx.control_status_ctx(), convert_by_default=False)


def is_tensor(value: Any) -> bool:
    return isinstance(value, (tf.Tensor, tf.Variable, np.ndarray, np.generic))


def array_of(tensor: Any) -> Array:
    """The tensor's memory, without a copy, so nothing may write to it."""
    return np.asarray(tensor._numpy())


def is_recording() -> bool:
    return bool(record.could_possibly_record())


def is_watched(tensor: Any) -> bool:
    """Whether a tape or a forward-mode accumulator watches the tensor."""
    return bool(tensor.dtype.is_floating and gradients_util.PossibleTapeGradientTypes([tensor]))


def spec_of(tensor: Any) -> Any:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def on_host(function: Callable[[list[Array]], Sequence[Any]], inputs: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    """Calls `function` on the inputs as arrays, unseen by any tape. Only in eager mode may it return None."""

    def call(*tensors: Any) -> list[Any]:
        return [
            None if x is None else tf.convert_to_tensor(x.astype(spec.dtype.as_numpy_dtype, copy=False))
            for x, spec in zip(function(list(map(array_of, tensors))), specs, strict=True)
        ]

    if tf.executing_eagerly():
        return call(*inputs)
    with tf.device("/CPU:0"), record.stop_recording():
        results = tf.py_function(call, list(inputs), [spec.dtype for spec in specs])
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    return list(results)
