"""One ONNX or Keras model beside its own framework: ``frameworks.py NAME BATCH``. Prints JSON."""

import functools
import json
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import peers
import sol
from models import TOKENS, load
from rounds import TUNING_SECONDS, Rounds, Runner, in_turns

TIMED_SECONDS = 6
TOLERANCE = 1e-3  # Of the largest output.
ONNX_SPEED = "speed / ONNX Runtime"
KERAS_SPEED = "speed / faster of tf.function, XLA"
FROZEN_SPEED = "frozen / faster of tf.function, XLA"
# Of the geometric means over each framework's models and batches.
TARGETS = {ONNX_SPEED: (1.2, True), KERAS_SPEED: (1.3, True)}
ONNX = ("onnx-resnet50", "onnx-mobilenet-v2", "onnx-vit-b16", "onnx-gpt2-prompt", "onnx-minilm")
KERAS = ("keras-ResNet50", "keras-MobileNetV2", "keras-EfficientNetB0", "keras-lstm", "keras-transformer")


def speeds(rounds: Rounds) -> dict[str, float]:
    if "onnxruntime" in rounds.seconds:
        return {ONNX_SPEED: rounds.speed("sol", ["onnxruntime"])}
    rivals = ("tf.function", "xla")
    return {KERAS_SPEED: rounds.speed("sol", rivals), FROZEN_SPEED: rounds.speed("sol-frozen", rivals)}


def onnx_file(name: str, batch: int) -> Any:
    """MiniLM's is a published one, of opset 11, and PyTorch exports the others."""
    if name != "minilm":
        return peers.OnnxFile(load(name, batch))
    from huggingface_hub import hf_hub_download

    tokens = np.random.default_rng(0).integers(1000, 30000, (batch, TOKENS))
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return types.SimpleNamespace(path=path, inputs=[tokens, np.ones_like(tokens), np.zeros_like(tokens)])


def onnx_runners(name: str, batch: int) -> dict[str, Runner]:
    file = onnx_file(name, batch)
    theirs = peers.with_onnx_runtime(file)
    return {"onnxruntime": theirs, "sol": functools.partial(sol.optimize(file.path), *file.inputs)}


def keras_model(name: str) -> Any:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    if name == "lstm":
        recurrent = [layers.LSTM(256, return_sequences=True), layers.LSTM(256)]
        return keras.Sequential([keras.Input((TOKENS, 128)), *recurrent, layers.Dense(10)])
    if name == "transformer":
        x = keras.Input((TOKENS, 512))
        y = layers.LayerNormalization()(x + layers.MultiHeadAttention(8, 64)(x, x))
        return keras.Model(x, layers.LayerNormalization()(y + layers.Dense(512)(layers.Dense(2048, "gelu")(y))))
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    for layer in model.layers:  # With the initial statistics, activations fade from layer to layer.
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(keras.random.normal((4, 224, 224, 3)), training=True)
    return model


def keras_runners(name: str, batch: int) -> dict[str, Runner]:
    import tensorflow as tf

    model = keras_model(name)
    x = tf.random.normal((batch, *model.input_shape[1:]))
    fast = sol.optimize(model)

    def with_sol(freeze: bool) -> Any:
        if sol.config["freeze"] != freeze:
            sol.config["freeze"] = freeze
        return fast(x)

    def traced(**options: Any) -> Callable[[], Any]:
        return functools.partial(tf.function(lambda x: model(x), **options), x)

    return {
        "tf.function": traced(),
        "xla": traced(jit_compile=True),
        "sol": functools.partial(with_sol, False),
        "sol-frozen": functools.partial(with_sol, True),
    }


def compare(job: str, batch: int) -> dict[str, Any]:
    kind, _, name = job.partition("-")
    runners = (onnx_runners if kind == "onnx" else keras_runners)(name, batch)
    expected, *others = [np.asarray(runner()) for runner in runners.values()]
    for peer, result in zip(list(runners)[1:], others, strict=True):
        if not (error := np.abs(result - expected).max() / np.abs(expected).max()) <= TOLERANCE:
            sys.exit(f"{peer} differs by {error:.3g} of the largest output")
    rounds = in_turns(runners, TIMED_SECONDS)
    return {"ms": rounds.medians(1e3), "ratios": speeds(rounds)}


if __name__ == "__main__":
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    sol.config["strict"], sol.config["autotuning::budget"] = True, TUNING_SECONDS
    with torch.no_grad():
        print(json.dumps(compare(sys.argv[1], int(sys.argv[2]))))
