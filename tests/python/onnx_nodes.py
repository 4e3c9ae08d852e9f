"""Runs the node tests of the installed onnx package. As a program, it writes the table in docs/onnx-operators.md."""

import functools
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import sol

TABLE = Path(__file__).parents[2] / "docs" / "onnx-operators.md"
NOT_NUMERIC = (onnx.TensorProto.STRING, onnx.TensorProto.UNDEFINED)
# Their expected results hold NumPy's random numbers, which the standard does not prescribe.
RANDOM = ("test_bernoulli", "test_training_dropout")


def is_numeric(case):
    ports = [*case.model.graph.input, *case.model.graph.output]
    return all(port.type.tensor_type.elem_type not in NOT_NUMERIC for port in ports)


@functools.cache
def numeric_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(filter(is_numeric, load_model_tests(kind="node")), key=lambda case: case.name)


def array_of(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def compare(case, ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if case.name.startswith(RANDOM) and "zero_ratio" not in case.name:
        return
    if theirs.dtype.kind in "biu":
        np.testing.assert_array_equal(ours, theirs)
    else:
        rtol = max(case.rtol, 2**-6) if theirs.dtype.name == "bfloat16" else case.rtol  # As ONNX's own runner has it.
        np.testing.assert_allclose(ours.astype(np.float64), theirs.astype(np.float64), rtol, case.atol)


def refusal_of(case):
    """None if it passes. A wrong result raises."""
    try:
        model = sol.optimize(case.model)
        for inputs, outputs in case.data_sets:
            results = model(*map(array_of, inputs))
            for ours, theirs in zip(results if isinstance(results, tuple) else [results], outputs, strict=True):
                compare(case, ours, array_of(theirs))
    except sol.Error as error:
        return str(error)
    return None
