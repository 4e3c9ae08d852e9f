import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import sol
from harness import assert_close, counting, requests

RANDOM = np.random.default_rng(0)
PICTURES = RANDOM.normal(size=(12, 10, 10, 3)).astype("f")
TOKENS = RANDOM.integers(1, 20, (12, 7)) * (np.arange(7) < RANDOM.integers(3, 8, (12, 1)))
LABELS = RANDOM.integers(0, 4, 12)


def convolutional():
    return keras.Sequential(
        [
            keras.Input((10, 10, 3), name="picture"),
            layers.Conv2D(8, 3, 2, "same", use_bias=False, activity_regularizer=keras.regularizers.L2(1e-3)),
            layers.BatchNormalization(),
            layers.Activation("swish"),
            layers.DepthwiseConv2D(3),
            layers.GlobalAveragePooling2D(),
            layers.Dropout(0.3, seed=1),
            layers.Dense(4, "softmax", kernel_regularizer="l2"),
        ]
    )


def recurrent():
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(20, 6, mask_zero=True)(tokens)
    x = layers.Bidirectional(layers.LSTM(5, return_sequences=True))(x)
    return keras.Model(tokens, layers.Dense(4, "softmax")(layers.GRU(3)(x)))


class Block(keras.Model):
    """It has no weights until its first call."""

    def __init__(self):
        super().__init__()
        self.embed, self.attend = layers.Embedding(20, 8), layers.MultiHeadAttention(2, 4)
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.dense = [layers.Dense(16, "gelu"), layers.Dense(8), layers.Dense(4, "softmax")]

    def call(self, tokens):
        x = self.embed(tokens)
        x = self.norms[0](x + self.attend(x, x, use_causal_mask=True))
        x = self.norms[1](x + self.dense[1](self.dense[0](x)))
        return self.dense[2](keras.ops.mean(x, 1))


@pytest.mark.slow
@pytest.mark.parametrize("make, inputs", [(convolutional, PICTURES), (recurrent, TOKENS), (Block, TOKENS)])
def test_fit_evaluate_and_predict_follow_tensorflow(make, inputs):
    sol.config["verify"] = make is convolutional

    def observe(optimize):
        keras.utils.set_random_seed(0)
        original = make()
        model = optimize(original)
        first = model(inputs[:2])
        model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
        history = model.fit(inputs, LABELS, 5, epochs=3, shuffle=False, verbose=0).history
        after = model.evaluate(inputs, LABELS, verbose=0), model.predict(inputs, verbose=0)
        return first, np.array(history["loss"]), np.array(after[0]), after[1], original.get_weights()

    with counting() as added:
        ours = observe(sol.optimize)
    assert_close(ours, observe(lambda model: model), floor=1e-6)
    assert (added["compiled_calls"], added["eager_calls"]) == (12, 0)


def test_the_original_does_not_run_sol_and_the_result_is_saved_as_it_would_be(tmp_path):
    model = convolutional()
    fast = sol.optimize(model)
    expected = fast.predict(PICTURES, verbose=0)
    with counting() as added:
        assert_close(model.predict(PICTURES, verbose=0), expected)
        fast.export(tmp_path / "exported", verbose=False)
    assert not added and isinstance(fast, keras.Sequential) and fast.layers == model.layers
    for name in ("m.keras", "m.h5"):
        fast.save(tmp_path / name)
    for name in ("m.keras", "m.h5"):
        assert_close(sol.optimize(tmp_path / name)(PICTURES).numpy(), expected)
    [served] = sol.optimize(tmp_path / "exported")(PICTURES).values()
    assert_close(served.numpy(), expected)
    unpickled = pickle.loads(pickle.dumps(fast))
    assert type(unpickled) is keras.Sequential
    assert_close(unpickled(PICTURES).numpy(), expected)


def test_it_is_a_layer_that_passes_masks_on():
    def outer(optimize):
        keras.utils.set_random_seed(0)
        inner = keras.Sequential([keras.Input((7,)), layers.Embedding(20, 4, mask_zero=True), layers.Dense(3)])
        tokens = keras.Input((7,))
        return keras.Model(tokens, layers.GlobalAveragePooling1D()(optimize(inner)(tokens)))(TOKENS)

    with counting() as added:
        assert_close(outer(sol.optimize), outer(lambda model: model))
    assert added["compiled_calls"] == 1


def test_a_layer_that_is_frozen_later_keeps_its_statistics():
    model = convolutional()
    fast = sol.optimize(model)
    fast(PICTURES, training=True)
    model.layers[1].trainable = False
    before = model.layers[1].get_weights()
    fast(PICTURES, training=True)
    assert_close(model.layers[1].get_weights(), before, 0)


def test_shapes_come_from_the_model_or_by_name():
    with counting() as added:
        fast = sol.optimize(convolutional(), shapes={"picture": [4, 10, 10, 3]})
        early = sol.stats()
        fast(PICTURES)
    assert requests(added) == 1 and early["network_hits"] + early["networks_compiled"] > 0
    with pytest.raises(ValueError, match="unknown input 'pictures'; the nearest is 'picture'"):
        sol.optimize(convolutional(), shapes={"pictures": [1, 10, 10, 3]})


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("m.keras", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("m.keras", b"PK\x03\x04abc", "truncated"),
        ("m.h5", b"\x89HDF\r\n\x1a\n", "truncated"),
        ("m.h5", b"text", "not a Keras model"),
    ],
)
def test_a_bad_file_is_named_as_such(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(sol.Error, match=cause):
        sol.optimize(tmp_path / name)


def test_sol_disable_returns_the_model(monkeypatch):
    monkeypatch.setenv("SOL_DISABLE", "1")
    assert sol.optimize(model := convolutional()) is model


@pytest.mark.full
@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "EfficientNetB0"])
def test_applications(name):
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    pictures = tf.random.uniform((4, 224, 224, 3), maxval=255)
    for layer in model.layers:  # With the initial statistics, activations fade, and comparing would show nothing.
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(pictures, training=True)
    fast = sol.optimize(model)
    with counting() as added:
        for batch in (1, 3):
            assert_close(fast(pictures[:batch]), model(pictures[:batch]), 1e-3)
    assert requests(added) == 1


@pytest.mark.slow
def test_one_line_quantizes_a_model(both_settings):
    model = keras.Sequential([keras.Input((10, 10, 3)), layers.Conv2D(16, 3, 2), layers.Flatten(), layers.Dense(8)])
    fast, expected = sol.optimize(model), model(PICTURES).numpy()
    sol.config["precision"] = "int8"
    for inputs in ("float", "int8, static"):
        assert 1e-4 < np.linalg.norm(fast(PICTURES) - expected) / np.linalg.norm(expected) < 0.03
        convolution, dense = sol.explain(fast).quantization[-1].layers
        assert (convolution.inputs, dense.weights) == (inputs, "int8")
        sol.calibrate(fast.predict, [PICTURES])
    model.layers[0].kernel.assign(model.layers[0].kernel * 5)
    assert_close(fast(PICTURES), model(PICTURES), 0.03)
