"""Writes small ONNX models. Names are separated by spaces, and a type is a shape or a dtype and a shape."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import sol
from harness import assert_close, counting, requests


def node(op, inputs, outputs, **attributes):
    return helper.make_node(op, inputs.split(), outputs.split(), **attributes)


def _ports(types):
    pairs = {name: given if isinstance(given, tuple) else ("f", given) for name, given in types.items()}
    number = helper.np_dtype_to_tensor_dtype
    return [helper.make_tensor_value_info(name, number(np.dtype(kind)), shape) for name, (kind, shape) in pairs.items()]


def graph_of(nodes, inputs, outputs, weights=None):
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()]
    return helper.make_graph(nodes, "example", _ports(inputs), _ports(outputs), stored)


def model_of(*parts, opset=17, **more):
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("own", 1), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph_of(*parts), opset_imports=imports, ir_version=8, **more)


def in_onnx_runtime(model):
    """A function like the one that SOL returns."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # Without VNNI, its 8-bit sums saturate.
    session = onnxruntime.InferenceSession(model.SerializeToString() if hasattr(model, "graph") else model, options)

    def run(*inputs):
        results = session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})
        return results[0] if len(results) == 1 else tuple(results)

    return run


def plans_for(model, calls):
    """How many plans these calls take. Each one's results are compared with ONNX Runtime's."""
    ours, theirs = sol.optimize(model), in_onnx_runtime(model)
    with counting() as added:
        for inputs in calls:
            assert_close(ours(*inputs), theirs(*inputs))
    return requests(added)
