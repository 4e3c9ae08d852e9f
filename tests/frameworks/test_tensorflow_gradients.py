"""Tapes see a compiled call connected as TensorFlow's own operations would be."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import sol
from harness import assert_close, counting

pytestmark = pytest.mark.usefixtures("both_settings")

X = tf.constant(np.random.default_rng(0).normal(size=(3, 4)), tf.float32)
MODES = pytest.mark.parametrize("around", [lambda f: f, tf.function], ids=["eager", "graph"])


def assert_as_in_tensorflow(script, compiled=True):
    def observe(optimize):
        keras.utils.set_random_seed(0)
        seen = script(optimize)
        return tf.nest.map_structure(lambda x: x if x is None else tf.convert_to_tensor(x), seen)

    with counting() as added:
        ours = observe(sol.optimize)
    assert_close(ours, observe(lambda model: model), floor=1e-6)
    assert (added["compiled_calls"] > 0, added["eager_calls"] > 0) == (compiled, not compiled)


def branching():
    x = keras.Input((4,))
    features = layers.Reshape((2, 3))(layers.Dense(6, "swish")(x))
    hidden = layers.Dense(5, "tanh")(layers.Flatten()(features))
    return keras.Model(x, [features, layers.Dense(2)(hidden), layers.Dense(3, "softmax")(hidden)])


@MODES
def test_each_result_has_gradients_of_its_own_and_none_for_what_it_does_not_depend_on(around):
    def script(optimize):
        model = optimize(branching())

        def step(x):
            with tf.GradientTape(persistent=True) as tape:
                features, first, second = model(x)
                losses = [tf.reduce_sum(tf.sin(y)) for y in (features, first, second)]
                losses.append(sum(losses))
            return [tape.gradient(loss, [features, *model.trainable_variables]) for loss in losses]

        return around(step)(X)

    assert_as_in_tensorflow(script)


def test_a_picture_that_is_a_result_and_is_used_further():
    def script(optimize):
        picture = keras.Input((6, 2, 1))
        maps = layers.Conv2D(4, 2, activation="relu")(picture)
        pooled = layers.GlobalAveragePooling2D()(layers.Conv2D(3, 1)(maps))
        model = optimize(keras.Model(picture, [maps, pooled]))
        with tf.GradientTape() as tape:
            maps, scores = model(tf.reshape(X, (1, 6, 2, 1)))
        return tape.gradient(scores, [maps, *model.trainable_variables])

    assert_as_in_tensorflow(script)


@MODES
def test_an_embeddings_gradient_is_sparse_so_adam_takes_the_same_step(around):
    def script(optimize):
        model = optimize(keras.Sequential([keras.Input((4,), dtype="int32"), layers.Embedding(5, 3), layers.Dense(2)]))
        optimizer = keras.optimizers.Adam(0.1)
        optimizer.build(model.trainable_variables)

        def step(tokens):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(model(tokens) + X[:2, :, None]))
            gradients = tape.gradient(loss, model.trainable_variables)
            optimizer.apply(gradients, model.trainable_variables)
            return gradients[0].indices, gradients[0].values

        return around(step)(tf.constant([[0, 1, 1, 3], [1, 0, 0, 1]])), model.get_weights()

    assert_as_in_tensorflow(script)


def in_a_branch(take, tokens):
    if tf.reduce_sum(tokens) > 0:  # In a graph this needs AutoGraph, also where TensorFlow runs the model.
        return take(tokens)
    return -take(tokens)


def in_a_loop(take, tokens):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + take(tokens)), (0, tf.zeros((4, 4))))[1]


HIDDEN_LOOKUPS = {
    "beside a draw": lambda take, tokens: take(tokens) + 0 * tf.random.uniform(()),
    "in a tf.function": lambda take, tokens: tf.function(take)(tokens),
    "in a branch": in_a_branch,
    "in a loop": in_a_loop,
}


@MODES
@pytest.mark.parametrize("name", HIDDEN_LOOKUPS)
@pytest.mark.parametrize("read", [lambda table: table, tf.convert_to_tensor], ids=["variable", "value"])
def test_tensorflow_trains_an_embedding_whose_gradient_sol_would_make_dense(around, name, read, lenient):
    def script(optimize):
        table, optimizer = tf.Variable(X), keras.optimizers.Adam(0.1)
        optimizer.build([table])
        model = optimize(lambda tokens: HIDDEN_LOOKUPS[name](lambda rows: tf.gather(read(table), rows), tokens))

        def step(tokens):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(model(tokens)))
            optimizer.apply(tape.gradient(loss, [table]), [table])

        around(step)(tf.constant([1, 1, 1, 0]))
        return table.value()

    assert_as_in_tensorflow(script, compiled=False)


@MODES
@pytest.mark.parametrize("place", [lambda take, tokens: take(tokens), in_a_branch, in_a_loop])
def test_a_nested_tf_function_has_gradients_that_only_python_knows(around, place):
    def script(optimize):
        frozen, weight = tf.Variable(X, trainable=False), tf.Variable(X[0])
        inner = tf.function(lambda tokens: tf.cumsum(tf.gather(frozen, tokens) * weight))
        model = optimize(lambda tokens: place(inner, tokens))

        def step(tokens):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(model(tokens)))
            return tape.gradient(loss, weight)

        return around(step)(tf.constant([1, 1, 2, 0]))

    assert_as_in_tensorflow(script)


def test_a_result_of_a_function_with_a_call_in_a_branch_has_none_for_the_others_weight(lenient):
    def script(optimize):
        weights = tf.Variable(X[0]), tf.Variable(X[1])
        inner = tf.function(lambda x: x * weights[0])
        model = optimize(lambda x: (in_a_branch(inner, x), x * weights[1]))
        with tf.GradientTape() as tape:
            first, _ = model(X)
        return tape.gradient(first, weights)

    assert_as_in_tensorflow(script, compiled=False)


@MODES
def test_a_gradient_penalty_and_a_third_derivative(around):
    def script(optimize):
        model = optimize(branching())

        def step(x):
            with tf.GradientTape() as third:
                third.watch(x)
                with tf.GradientTape() as second:
                    with tf.GradientTape() as first:
                        first.watch(x)
                        features, score, _ = model(x)
                    penalty = sum(tf.reduce_sum(slope**2) for slope in first.gradient(score, [x, features]))
                curvatures = second.gradient(penalty, [features, *model.trainable_variables[:4]])
            return curvatures, third.gradient(curvatures, x)

        return around(step)(X)

    assert_as_in_tensorflow(script)


def test_jacobians_forward_mode_and_a_tape_around_a_graph():
    def script(optimize):
        model = optimize(keras.Sequential([keras.Input((4,)), layers.Dense(2, "sigmoid")]))
        with tf.GradientTape() as tape:
            tape.watch(X)
            y = model(X)
        with tf.autodiff.ForwardAccumulator(X, X * 2) as forward:
            pushed = model(X)
        with tf.GradientTape() as outer:
            z = tf.function(model)(X)
        return tape.jacobian(y, X), forward.jvp(pushed), outer.gradient(z, model.trainable_variables)

    assert_as_in_tensorflow(script)


@MODES
@pytest.mark.parametrize("size", [4, 400])
def test_a_captured_tensor_keeps_its_gradient(around, size):
    def script(optimize):
        shift = tf.linspace(-1.0, 1, size)
        call = around(optimize(lambda x: tf.tanh(x + tf.reduce_mean(shift**2))))
        with tf.GradientTape() as tape:
            tape.watch(shift)
            y = call(X)
        return tape.gradient(y, shift)

    assert_as_in_tensorflow(script)


@MODES
def test_a_stopped_gradient_is_none_and_an_argument_comes_back_as_itself(around):
    def script(optimize):
        model = optimize(lambda x, y: (x, tf.sign(x) * tf.stop_gradient(y), tf.exp(x)))

        def step(x, y):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch([x, y])
                same, flat, steep = model(x, y)
            return tape.gradient(flat, [x, y]), tape.gradient(steep, same)

        return around(step)(X, X + 1)

    assert_as_in_tensorflow(script)


def test_weights_that_change_between_the_passes_or_inside_the_call():
    def script(optimize):
        normalized = layers.SpectralNormalization(layers.Dense(3, "tanh"))
        model = optimize(keras.Sequential([keras.Input((4,)), normalized, layers.Dense(2)]))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(X, training=True) ** 2)
        for variable in model.trainable_variables:
            variable.assign(tf.clip_by_value(variable, -0.01, 0.01))
        return tape.gradient(loss, model.trainable_variables)

    assert_as_in_tensorflow(script)


@MODES
@pytest.mark.parametrize("last", ["softmax", "sigmoid", lambda x: tf.nn.softmax(x)], ids=["softmax", "sigmoid", "raw"])
def test_a_cross_entropy_finds_the_logits(around, last):
    def script(optimize):
        model = optimize(keras.Sequential([keras.Input((4,)), layers.Dense(4, last)]))
        loss = keras.losses.binary_crossentropy if last == "sigmoid" else keras.losses.categorical_crossentropy

        def step(x):
            with tf.GradientTape() as tape:
                value = loss(tf.eye(3, 4), model(x))
            return value, tape.gradient(value, model.trainable_variables)

        return around(step)(X * 100), loss(tf.eye(3, 4), model(X * 100))

    assert_as_in_tensorflow(script)


def test_random_numbers_under_two_tapes_are_tensorflows(lenient):
    def script(optimize):
        model = optimize(lambda x: tf.nn.dropout(x**3, 0.5))
        with tf.GradientTape() as outer, tf.GradientTape() as inner:
            outer.watch(X), inner.watch(X)
            y = model(X)
            with inner.stop_recording():
                slope = inner.gradient(y, X)
        return outer.gradient(slope, X) * X**2 - 6 * y

    with counting() as added:
        assert_close(script(sol.optimize), tf.zeros_like(X), floor=1e-4)
    assert added == {"eager_calls": 1}


@pytest.mark.parametrize("waits", [True, False])
def test_a_forward_pass_that_is_run_again_draws_the_same_numbers(waits):
    sol.config["wait"] = waits
    fast = sol.optimize(lambda x: tf.nn.dropout(x * (3 + waits), 0.5))
    with tf.GradientTape() as tape:
        tape.watch(X)
        y = tf.function(fast)(X)
    assert_close(tape.gradient(y, X) * X, y)


def test_tensorflow_stands_in_for_each_level_until_the_plan_is_ready():
    sol.config["wait"] = False
    model = branching()

    def slopes(call):
        with tf.GradientTape() as tape:
            features, score, _ = call(X[:, ::-1])
        return tape.gradient(score, [features, *model.trainable_variables])

    with counting() as added:
        assert_close(slopes(sol.optimize(model)), slopes(model))
    assert (added["eager_calls"], added["compiled_calls"]) == (1, 0)
