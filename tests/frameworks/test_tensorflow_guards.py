"""A trace stands for a TensorFlow model's Python only while that would do the same."""

import os
import random
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import sol
from harness import assert_close, counting, warnings_in

X = tf.constant(np.random.default_rng(0).normal(size=(3, 4)), tf.float32)
SETTINGS = types.SimpleNamespace(gain=1.0)


class Scaled(layers.Layer):
    def __init__(self):
        super().__init__()
        self.factor, self.factors, self.table, self.choice = 2.0, [1.0, 2.0], {"a": 1.0}, "factor"
        self.offset, self.array, self.hidden_1 = tf.ones(4), np.ones(4, "f"), 1.0

    def call(self, x):
        x = x * self.factor * sum(self.factors) * self.table["a"] * getattr(self, f"hidden_{len(self.table)}")
        return tf.tanh(x * 0.1) * self.array * SETTINGS.gain * float(os.environ.get("GAIN", "1")) + self.offset


CHANGES = {
    "attribute": lambda m, patch: setattr(m.layers[1], "factor", 3.0),
    "list": lambda m, patch: m.layers[1].factors.append(4.0),
    "dict": lambda m, patch: m.layers[1].table.update({"a": 0.5}),
    "computed name": lambda m, patch: setattr(m.layers[1], "hidden_1", 0.5),
    "tensor": lambda m, patch: setattr(m.layers[1], "offset", tf.zeros(4)),
    "array": lambda m, patch: m.layers[1].array.fill(2),
    "global": lambda m, patch: patch.setattr(SETTINGS, "gain", 2.0),
    "environment": lambda m, patch: patch.setenv("GAIN", "2"),
    "library": lambda m, patch: patch.setattr(tf, "tanh", tf.sin),
    "method": lambda m, patch: patch.setattr(Scaled, "call", lambda self, x: x * 7),
    "activation": lambda m, patch: setattr(m.layers[0], "activation", None),
    "removed layer": lambda m, patch: m.pop(),
    "added layer": lambda m, patch: m.add(layers.ReLU()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(name, monkeypatch, both_settings):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4, "softplus"), Scaled(), layers.Dense(5)])
    fast = sol.optimize(model)
    with counting() as added:
        before = fast(X)
        CHANGES[name](model, monkeypatch)
        assert_close(fast(X), model(X))
    assert not np.array_equal(before, model(X)) and (added["compiled_calls"], added["eager_calls"]) == (2, 0)


def test_fit_sees_a_change_after_compile_and_its_own_notes_need_no_new_trace(monkeypatch):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4), Scaled()])
    fast = sol.optimize(model)
    for factor in (2.0, 5.0):
        model.layers[1].factor = factor
        fast.compile(keras.optimizers.SGD(0.0), "mse")
        assert_close(np.float32(fast.fit(X, X, verbose=0).history["loss"][0]), np.mean((model(X) - X) ** 2))
    fast(X)
    fast.predict(X, verbose=0), fast.evaluate(X, X, verbose=0)
    model.note = "unread"
    monkeypatch.setattr("sol.tensorflow.dispatcher.trace_for", None)
    assert_close(fast(X), model(X))


class Counting(tf.Module):
    def __init__(self, effect):
        self.effect, self.calls, self.seen = effect, 0, []

    def __call__(self, x):
        return x * self.effect(self, x)


def counts(self, x):
    self.calls += 1
    return self.calls


def keeps(self, x):
    self.seen.append(x + 1)
    return len(self.seen)


def prints(self, x):
    print("called")
    return 1


@pytest.mark.parametrize("effect", [counts, keeps, prints, lambda *_: random.random(), lambda *_: np.random.rand()])
def test_an_effect_happens_once_in_each_call_and_never_for_an_example(effect, lenient, capsys):
    def observe(optimize):
        keras.utils.set_random_seed(0)
        call = optimize(model := Counting(effect))
        return [call(X) for _ in range(3)], model.calls, list(model.seen), capsys.readouterr().out

    assert_close(observe(lambda model: sol.optimize(model, [X])), observe(lambda model: model))


def test_in_a_graph_an_effect_happens_once_for_each_trace_as_it_does_without_sol(lenient):
    model = Counting(counts)
    fast = sol.optimize(model)
    fast(X), fast(X)
    call, model.calls = tf.function(fast), 0
    with counting() as added:
        assert_close([call(X), call(X), call(X[:1])], [X, X, X[:1] * 2])
    assert (added["compiled_calls"], model.calls) == (3, 2)


def test_an_attribute_that_is_set_on_the_result_is_the_originals():
    fast = sol.optimize(model := Counting(lambda self, x: self.calls))
    fast(X)
    fast.calls = 3
    assert_close((fast(X), model.calls), (X * 3, 3))


def test_in_a_graph_a_result_has_the_sizes_that_tensorflow_would_know():
    fast = sol.optimize(keras.Sequential([keras.Input((4,)), layers.Dense(2, "softmax")]))
    assert tf.function(fast).get_concrete_function(X).structured_outputs.shape == (3, 2)


class Lazy(tf.Module):
    """Its first call sets its weight from the data."""

    scale = None

    def __call__(self, x):
        if self.scale is None:
            self.scale = tf.Variable(1.0)
            self.scale.assign(tf.reduce_max(x))
        return x / self.scale


def test_a_first_call_that_makes_variables_is_tensorflows_and_the_next_is_compiled(capsys):
    fast = sol.optimize(Lazy())
    with counting() as added:
        assert_close([fast(X), fast(X * 2)], [X / tf.reduce_max(X), X * 2 / tf.reduce_max(X)])
    assert (added["eager_calls"], added["compiled_calls"], warnings_in(capsys)) == (1, 1, [])


def test_tensorflow_takes_over_where_the_state_changes_for_each_call(lenient, capsys):
    model = Counting(lambda self, x: self.calls)
    fast = sol.optimize(model)
    with counting() as added:
        for model.calls in range(12):
            assert_close(fast(X), X * model.calls)
    assert added["eager_calls"] == 4 and "keeps changing" in warnings_in(capsys)[0]
