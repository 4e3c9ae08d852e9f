"""Each kind of source as each kind of result. All four sources compute tanh(x @ W + B)."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torchvision

import sol
from harness import assert_close, counting
from onnx_models import model_of, node

RANDOM = np.random.default_rng(0)
W, B, X = (RANDOM.normal(size=shape).astype("f") for shape in ((6, 4), (4,), (5, 6)))


def from_pytorch():
    linear = torch.nn.Linear(6, 4)
    linear.load_state_dict({"weight": torch.tensor(W.T), "bias": torch.tensor(B)})
    return torch.nn.Sequential(linear, torch.nn.Tanh())


def from_keras():
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(4, "tanh")])
    model.set_weights([W, B])
    return model


def from_tensorflow():
    w, b = tf.Variable(W), tf.Variable(B)
    return tf.function(lambda x: tf.tanh(x @ w + b), input_signature=[tf.TensorSpec([None, 6])])


def from_onnx():
    nodes = [node("Gemm", "x w b", "h"), node("Tanh", "h", "y")]
    return model_of(nodes, {"x": ["n", 6]}, {"y": ["n", 4]}, {"w": W, "b": B})


def from_numpy():
    layer = {"w": W.T.copy(), "b": B}
    return lambda x: np.tanh(x @ layer["w"].T + layer["b"])


def step_in_pytorch(model):
    x = torch.tensor(X, requires_grad=True)
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return x.grad.numpy(), model(x).detach().numpy()


def step_in_tensorflow(model):
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(model(x))
    slope, slopes = tape.gradient(loss, [x, model.trainable_variables])
    for variable, each in zip(model.trainable_variables, slopes, strict=True):
        variable.assign_sub(0.1 * each)
    return slope.numpy(), model(x).numpy()


@pytest.mark.parametrize("result", ["pytorch", "keras", "tensorflow", "numpy"])
@pytest.mark.parametrize("source", [from_pytorch, from_keras, from_tensorflow, from_onnx, from_numpy])
def test_each_pair(source, result, gradients):
    model, y = sol.optimize(source(), framework=result), np.tanh(X @ W + B)
    with counting() as added:
        if result == "numpy":
            assert_close(model(X), y)
        else:
            assert isinstance(
                model, {"pytorch": torch.nn.Module, "keras": keras.Model, "tensorflow": tf.Module}[result]
            )
            slope = 1 - y * y
            after = np.tanh(X @ (W - 0.1 * X.T @ slope) + B - 0.1 * slope.sum(0))
            assert_close((step_in_pytorch if result == "pytorch" else step_in_tensorflow)(model), (slope @ W.T, after))
    assert added["compiled_calls"] > 0 and added["eager_calls"] == 0 and sol.explain(model).networks


def test_a_keras_model_is_trained_by_a_pytorch_optimizer(gradients):
    layers = keras.layers
    source = keras.Sequential([keras.Input((6,)), layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.2)])
    model = copy.deepcopy(sol.optimize(source, framework="pytorch")).train()
    optimizer, ours = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := (model(torch.tensor(X)) - 1).square().mean()).backward()
        optimizer.step()
        ours.append(loss.item())
    source.compile(keras.optimizers.SGD(0.1), "mse")
    theirs = source.fit(X, np.ones((5, 8)), epochs=3, shuffle=False, verbose=0).history["loss"]
    assert_close(np.array(ours), np.array(theirs))
    assert_close(model.eval()(torch.tensor(X)).detach().numpy(), source(X).numpy())


def test_keras_fits_a_pytorch_model_inside_another(gradients):
    source = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.BatchNorm1d(3))
    x = keras.Input((6,))
    model = keras.Model(x, keras.layers.Activation("tanh")(sol.optimize(source, framework="keras")(x)))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    ours, theirs = model.fit(X, np.ones((5, 3)), epochs=3, shuffle=False, verbose=0).history["loss"], []
    optimizer = torch.optim.SGD(source.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := (source(torch.tensor(X)).tanh() - 1).square().mean()).backward()
        optimizer.step()
        theirs.append(loss.item())
    assert_close(np.array(ours), np.array(theirs))
    assert_close(model.predict(X, verbose=0), source.eval()(torch.tensor(X)).tanh().detach().numpy())


@pytest.mark.slow
def test_resnet_in_keras_takes_float64():
    source, picture = torchvision.models.resnet18().eval(), RANDOM.normal(size=(1, 3, 224, 224))
    result = sol.optimize(source, framework="keras")(picture)
    assert_close(result.numpy(), source(torch.tensor(picture).float()).numpy())


def test_equal_layers_share_their_kernels():
    sol.config["freeze"] = True
    sol.cache.clear()
    filters, picture = RANDOM.normal(size=(32, 16, 3, 3)).astype("f"), RANDOM.normal(size=(2, 16, 8, 8)).astype("f")
    weights = torch.tensor(filters)
    sol.optimize(torch.nn.Sequential(torch.nn.Conv2d(16, 32, 3, bias=False), torch.nn.ReLU()))(torch.tensor(picture))
    sol.optimize(from_onnx())(X)
    nodes = [node("Conv", "x w", "h"), node("Relu", "h", "y")]
    with counting() as added:
        result = sol.optimize(model_of(nodes, {"x": ["n", 16, 8, 8]}, {"y": None}, {"w": filters}))(picture)
        sol.optimize(from_keras())(X)
    assert_close(result, torch.conv2d(torch.tensor(picture), weights).relu().numpy())
    assert added["kernels_compiled"] == 0
