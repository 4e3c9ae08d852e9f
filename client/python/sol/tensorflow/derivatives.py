"""Lets TensorFlow differentiate a backward pass that SOL has run, to any order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import forwardprop_util

from sol._core.program.arrays import Array

from .host import array_of, on_host, spec_of

# A function of eager tensors, written in TensorFlow's own operations.
Reference = Callable[[list[Any]], list[Any]]


def with_derivatives(results: Sequence[Any], operands: Sequence[Any], reference: Reference) -> list[Any]:
    """Makes `results` differentiable as if `reference` had computed them from the operands. Some may be None."""
    made = [i for i, x in enumerate(results) if x is not None]
    floats = [i for i, x in enumerate(operands) if x.dtype.is_floating]
    pull = functools.partial(_pull, reference, made, floats, len(operands))

    def gradients(*cotangents: Any) -> list[Any]:
        given, eager = [*operands, *map(tf.convert_to_tensor, cotangents)], tf.executing_eagerly()

        def compute(arrays: list[Array]) -> list[Any]:
            # tf.function runs second derivatives that nobody has asked for, on zeros.
            is_asked = eager or any(x.any() for x in arrays[len(operands) :])
            found = pull(list(map(tf.constant, arrays))) if is_asked else [None] * len(floats)
            blanks = [None if eager else np.zeros_like(arrays[i]) for i in floats]
            return [blank if x is None else array_of(x) for x, blank in zip(found, blanks, strict=True)]

        return with_derivatives(on_host(compute, given, [spec_of(operands[i]) for i in floats]), given, pull)

    if not made:
        return list(results)
    tied = tf.custom_gradient(lambda *_: ([results[i] for i in made], gradients))(*[operands[i] for i in floats])
    return list(map(dict(zip(made, tied, strict=True)).get, range(len(results))))


def _pull(reference: Reference, made: list[int], floats: list[int], count: int, given: list[Any]) -> list[Any]:
    """From `count` operands, and cotangents for the results in `made`, to gradients for the operands in `floats`."""
    sources = [given[i] for i in floats]
    # An active forward-mode accumulator would keep the tape from recording.
    with forwardprop_util.push_forwardprop_state(), tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        results = reference(given[:count])
    pairs = [(results[i], seed) for i, seed in zip(made, given[count:], strict=True) if results[i] is not None]
    found = tape.gradient([y for y, _ in pairs], sources, [seed for _, seed in pairs])
    return [None if x is None else tf.convert_to_tensor(x) for x in found]
