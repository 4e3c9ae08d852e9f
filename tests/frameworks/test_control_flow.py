"""Loops, branches and lists: inside one plan where they can be, and run by the client where they cannot."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from onnx import helper

import sol
from harness import assert_close, counting, interrupted_after, requests
from onnx_models import graph_of, in_onnx_runtime, model_of, node

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(4, 4)).astype("f") / 2


def sequence(steps):
    return tf.constant(RANDOM.normal(size=(steps, 3, 4)).astype("f"))


def cell(state, row):
    return tf.tanh(state @ WEIGHTS + row)


def loop(condition, body, *states):
    return tf.while_loop(condition, body, states)


def part_of_an_array(x):
    rows = tf.TensorArray(tf.float32, tf.shape(x)[0]).unstack(x)
    written = loop(
        lambda i, _: i <= tf.shape(x)[0] - 2, lambda i, y: (i + 1, y.write(i, tf.sin(rows.read(i)))), 1, rows
    )
    return written[1].stack(), written[0]


def growing(x):
    rows = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    _, _, rows = loop(lambda i, *_: i < 3, lambda i, y, z: (i + 1, cell(y, y), z.write(i, y)), 0, x[0], rows)
    return rows.stack()


def branch_in_a_loop(x):
    return tf.scan(lambda y, row: tf.cond(tf.reduce_sum(row) > 0, lambda: cell(y, row), lambda: y * row), x)


def until_it_is_large(x):
    return loop(lambda y: tf.reduce_sum(y) < 1000, lambda y: [y * 2 + 1], tf.abs(x))[0]


def changing_its_shape(x):
    shapes = tf.TensorShape([]), tf.TensorShape([None, 3, 4])
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.concat([y, y * y], 0)), (0, x), shapes)[1]


# With whether it is one plan, without gradients and with them.
FUNCTIONS = {
    "scan": (lambda x: tf.scan(cell, x), True, True),
    "nested": (lambda x: tf.map_fn(lambda y: tf.foldl(lambda a, b: a * tf.cos(b), y), x), True, True),
    "part of an array": (part_of_an_array, True, True),
    "growing": (growing, True, True),
    "no steps": (lambda x: loop(lambda i, _: i < 0, lambda i, y: (i + 1, y * y), 0, tf.exp(x))[1], True, True),
    "branch": (lambda x: tf.cond(x[0, 0, 0] > 0, lambda: cell(x, x), lambda: tf.exp(x)), True, True),
    "branch in a loop": (branch_in_a_loop, True, True),
    "until it is large": (until_it_is_large, True, False),
    "changing its shape": (changing_its_shape, False, False),
}


def observe(function, x, trains):
    if not trains:
        return function(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        result = function(x)
        loss = tf.reduce_sum(tf.sin(tf.nest.flatten(result)[0] / 50))
    return result, tf.convert_to_tensor(tape.gradient(loss, x))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_tensorflows_control_flow(name, trains, both_settings):
    function, *is_one_plan = FUNCTIONS[name]
    fast = sol.optimize(function)
    for number, steps in enumerate((5, 3, 8, 4)):
        x = sequence(steps)
        with counting() as added:
            assert_close(observe(fast, x, trains), observe(function, x, trains), floor=1e-6)
        assert not added["eager_calls"]
        assert number > 0 or (requests(added) == 1) == is_one_plan[trains]


@pytest.mark.parametrize("layer", ["LSTM", "GRU", "SimpleRNN"])
def test_a_keras_layer_is_one_plan_whose_inputs_are_projected_at_once(layer):
    inner = keras.layers.Bidirectional(getattr(keras.layers, layer)(6, return_sequences=True))
    model = keras.Sequential([keras.Input((None, 4)), inner, getattr(keras.layers, layer)(5)])
    fast = sol.optimize(model)
    with counting() as added:
        for shape in ((3, 7, 4), (2, 11, 4), (1, 1, 4), (4, 20, 4)):
            x = tf.random.normal(shape)
            assert_close(fast(x), model(x))
    assert requests(added) <= 3
    network = sol.explain(fast).networks[0]
    assert sum("matmul" in network.kernels[launch.kernel].operators for launch in network.launches) == 3 + 3 * 7


def test_an_onnx_scan_is_one_plan_at_any_length(both_settings):
    steps = [node("MatMul", "h w", "p"), node("Add", "p row", "s"), node("Tanh", "s", "next"), node("Neg", "s", "seen")]
    body = graph_of(steps, {"h": None, "row": None}, {"next": None, "seen": None})
    how = {"num_scan_inputs": 1, "scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    scan = helper.make_node("Scan", ["first", "x"], ["last", "all"], body=body, **how)
    model = model_of([scan], {"first": [3, 4], "x": [3, "t", 4]}, {"last": None, "all": None}, {"w": WEIGHTS})
    fast = sol.optimize(model)
    with counting() as added:
        for length in (4, 1, 9):
            inputs = RANDOM.normal(size=(3, 4)).astype("f"), RANDOM.normal(size=(3, length, 4)).astype("f")
            assert_close(fast(*inputs), in_onnx_runtime(model)(*inputs))
    assert requests(added) == 1


def test_ctrl_c_ends_a_loop_that_never_would():
    fast = sol.optimize(until_it_is_large)
    x = tf.ones(3)
    assert_close(fast(x), until_it_is_large(x))
    endless = sol.optimize(lambda x: loop(lambda y: y[0] > 0, lambda y: [y * 2], x)[0])
    endless(-x)
    with interrupted_after(0.3):
        endless(x)
    assert_close(endless(-x), -x)
