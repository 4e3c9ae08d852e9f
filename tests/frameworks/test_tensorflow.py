import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf

import sol
from harness import assert_close, counting, requests, warnings_in
from tensorflow_samples import SAMPLES, TENSORS, arguments_of

X = tf.constant(TENSORS["x"])


class Dense(tf.Module):
    def __init__(self):
        self.w = tf.Variable(TENSORS["m"], name="w")
        self.calls = tf.Variable(0, trainable=False)

    def __call__(self, x):
        self.calls.assign_add(1)
        return {"y": tf.tanh(x @ self.w), "kind": "dense"}


def with_gradients(function, arguments):
    floats = [x for x in arguments if x.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        results = function(*arguments)
        loss = sum(tf.reduce_sum(tf.sin(y)) for y in tf.nest.flatten(results) if y.dtype.is_floating)
    return results, list(map(tf.convert_to_tensor, tape.gradient(loss, floats, unconnected_gradients="zero")))


@pytest.mark.parametrize("name", SAMPLES)
def test_operations_and_their_gradients_match(name):
    function = SAMPLES[name]
    arguments = arguments_of(function)
    fast = sol.optimize(function, framework="tensorflow")
    assert_close(with_gradients(fast, arguments), with_gradients(tf.function(function), arguments))


def test_a_module_shares_its_variables_and_one_plan_serves_all_batches():
    model = Dense()
    fast = sol.optimize(model)
    with counting() as added:
        for batch in (3, 1, 2):
            model.w.assign(model.w * 0.5)
            assert_close(fast(X[:batch]), {"y": tf.tanh(X[:batch] @ model.w), "kind": "dense"})
    assert (requests(added), added["compiled_calls"], int(fast.calls)) == (1, 3, 3)
    assert [v.ref() for v in fast.trainable_variables] == [model.w.ref()]
    assert sol.explain(fast).networks[0].kernels


@pytest.mark.parametrize("tape_is_outside", [False, True])
def test_gradients_pass_through_tf_function(tape_is_outside):
    def gradients(model, call):
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.reduce_sum(inner(x)["y"] ** 2)
            return tape.gradient(loss, [x, model.w])

        inner = tf.function(lambda x: {"y": call(x)["y"]}) if tape_is_outside else call
        return (step if tape_is_outside else tf.function(step))(X), int(model.calls)

    ours, theirs = Dense(), Dense()
    assert_close(gradients(ours, sol.optimize(ours)), gradients(theirs, theirs))


@pytest.mark.parametrize("is_callable", [False, True])
def test_a_saved_model(tmp_path, is_callable):
    model = tf.Module()
    model.w = tf.Variable(TENSORS["m"])
    function = tf.function(lambda x: {"y": x @ model.w}, input_signature=[tf.TensorSpec([None, None, 6], name="x")])
    setattr(model, "__call__" if is_callable else "serve", function)
    tf.saved_model.save(model, tmp_path, signatures=function)
    with pytest.raises(ValueError, match=r"'x' has the shape \[None, None, 6\].*shapes=\{'x': \[1, 128, 6\]\}"):
        sol.optimize(tmp_path, shapes={})
    assert_close(sol.optimize(tmp_path)(X), function(X))


def test_shapes_compile_at_once():
    with counting() as early:
        fast = sol.optimize(lambda x: tf.exp(x) * 3, fwargs={"shapes": {"x": [1, 4, 6]}})
    with counting() as late:
        assert_close(fast(X), tf.exp(X) * 3)
    assert (requests(early), early["compiled_calls"], requests(late)) == (1, 0, 0)


def test_a_function_that_needs_its_batch_size_gets_it():
    fast = sol.optimize(lambda x: tf.reshape(x, [x.shape[0] * 4, 6]) / x.shape[0])
    for batch in (2, 3):
        assert_close(fast(X[:batch]), tf.reshape(X[:batch], [-1, 6]) / batch)


def lacking(x):
    tf.print(x[0, 0, 0], name="shown")
    return math_of(x)


def math_of(x):
    return tf.math.lgamma(x, name="first") + tf.linalg.det(x[..., :4], name="second")[:, None, None]


def test_all_that_is_lacking_is_named_at_once():
    with pytest.raises(sol.Error, match=r'Lgamma \("first"\); MatrixDeterminant \("second"\); PrintV2 \("shown"\)'):
        sol.optimize(lacking)(X)


def test_a_fallback_is_counted_and_shown(lenient, capsys):
    fast = sol.optimize(math_of)
    with counting() as added:
        assert_close([fast(X), fast(X)], [math_of(X)] * 2)
    assert added == {"eager_calls": 2}
    [warning] = warnings_in(capsys)
    assert "runs in TensorFlow" in warning and "Lgamma" in repr(sol.explain(fast))


def test_a_custom_gradient_is_kept(lenient):
    reversal = tf.custom_gradient(lambda x: (x * 2, lambda g: -g))
    fast = sol.optimize(lambda x: tf.sin(reversal(x)))
    for call in (fast, tf.function(fast)):
        assert_close(with_gradients(call, [X]), with_gradients(lambda x: tf.sin(reversal(x)), [X]))


def test_tensorflow_raises_its_own_errors_and_the_model_goes_on():
    def checked(x, i):
        tf.debugging.assert_greater(i, 0, "too near")
        return tf.gather(x, i)

    fast = sol.optimize(checked)
    for index, text in ((3, "not in"), (0, "too near")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=text):
            fast(X, tf.constant([index]))
    assert_close(fast(X, tf.constant([2])), X[2:])


def test_verification_leaves_one_update_and_no_trace():
    sol.config["verify"] = True
    model = Dense()
    tf.function(lambda x: sol.optimize(model)(x)["y"])(X)
    assert int(model.calls) == 1


@pytest.mark.slow
def test_a_graph_runs_when_tensorflow_has_one_thread():
    script = """if True:
        import sol, tensorflow as tf
        tf.config.threading.set_inter_op_parallelism_threads(1)
        sol.config["strict"], sol.config["autotuning"] = True, False
        looping = sol.optimize(lambda x: tf.while_loop(lambda y: y < 9, lambda y: [y * 2], [x])[0])
        print(float(tf.function(looping)(tf.constant(1.0))))"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120).stdout == b"16.0\n"


def test_an_array_is_cast_to_the_models_dtype():
    model = Dense()
    assert_close(sol.optimize(model)(X.numpy().astype(np.float64)), model(X))


@pytest.mark.parametrize("around", [lambda f: f, tf.function])
def test_frozen_weights_are_prepared_again_after_a_write(around):
    sol.config["freeze"] = True
    model = Dense()
    fast = sol.optimize(model)
    call = around(lambda x: fast(x)["y"])
    for write in (lambda: None, lambda: model.w.assign_add(model.w), lambda: model.w[0, 0].assign(9)):
        write()
        call(X)
        with counting() as added:
            assert_close(call(X), tf.tanh(X @ model.w))
        assert added == {"compiled_calls": 1}
    assert int(model.calls) == 6


def test_tensorflow_runs_until_the_plan_is_ready():
    sol.config["wait"] = False
    fast = sol.optimize(lambda x: tf.cos(x) * 0.125)
    with counting() as added:
        before = sol.stats()["compiled_calls"]
        while sol.stats()["compiled_calls"] == before:
            assert_close(fast(X), tf.cos(X) * 0.125)
    assert added["eager_calls"] > 0


def test_random_numbers_follow_the_seed():
    fast = sol.optimize(lambda x: tf.nn.dropout(tf.ones([40, 100]) + x, 0.25))
    runs = []
    for _ in range(2):
        tf.random.set_seed(1)
        runs.append([fast(tf.zeros(())).numpy() for _ in range(2)])
    np.testing.assert_array_equal(*runs)
    assert (runs[0][0] != runs[0][1]).any() and abs((runs[0][0] == 0).mean() - 0.25) < 0.03


def test_the_switches_of_determinism_are_followed():
    from tensorflow.python.framework import config

    assert sol.Determinism.Conv_NonDeterministic in sol.tensorflow.determinism()
    tf.config.experimental.enable_op_determinism()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        assert sol.tensorflow.determinism() == sol.Determinism.PRECISE
    finally:
        config.disable_op_determinism()
        tf.config.experimental.enable_tensor_float_32_execution(True)


def test_the_device_scope_is_followed(monkeypatch):
    """There is no GPU, so TensorFlow is only told of one, and traces."""
    fast = sol.optimize(lambda x: tf.exp(x))
    monkeypatch.setattr(
        tf.config, "get_visible_devices", lambda kind: [tf.config.PhysicalDevice("/device:GPU:7", kind)]
    )

    def on(device):
        with tf.device(device):
            return fast(X)

    assert_close(tf.function(on, autograph=False)("/CPU:0"), tf.exp(X))
    with pytest.raises(sol.Error, match="nvidia"):
        tf.function(on, autograph=False).get_concrete_function("/GPU:0")


def test_threads_share_a_model():
    fast, results = sol.optimize(lambda x: tf.nn.softmax(x)), {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: fast(X * n)})) for n in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_close(results, {n: tf.nn.softmax(X * n) for n in results.keys() | range(4)})
