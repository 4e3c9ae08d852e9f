"""Verification catches a wrong plan, which these tests make by changing an operator in what is sent to the daemon."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import sol
from harness import assert_close, assert_matches, assert_same_training, counting, gradients_of, warnings_in
from onnx_models import in_onnx_runtime, model_of, node
from sol._core import log
from sol._core.program import runner
from sol.onnx import onnx_runtime
from sol.pytorch.graph.trace import Trace

X = np.random.default_rng(0).normal(size=(5, 6)).astype("f")


@pytest.fixture(autouse=True)
def defaults(settings, monkeypatch):
    sol.config["strict"], sol.config["verify"] = False, True
    log.warn_once.cache_clear()
    monkeypatch.setattr("sol.pytorch.verify.verification.write_reproducer", lambda *_: "nowhere")


@pytest.fixture
def swap(monkeypatch):
    def swap(right, wrong):
        text, plan = Trace.text, runner.Runner._plan
        monkeypatch.setattr(Trace, "text", lambda trace: text(trace).replace(right, wrong))

        def wrong_plan(*arguments):
            return plan(*(each.replace(right, wrong) if isinstance(each, str) else each for each in arguments))

        monkeypatch.setattr(runner.Runner, "_plan", wrong_plan)

    return swap


@pytest.mark.parametrize("fill", [-1e9, -1e4, -np.inf])
@pytest.mark.parametrize("library", [torch, np])
def test_a_fill_value_widens_no_bound_but_its_own(swap, library, fill, capsys):
    swap("tanh", "sin")
    mask, x = library.asarray(np.arange(6) < 4), library.asarray(X)
    fast = sol.optimize(
        lambda x, mask: library.where(mask, fill, library.tanh(x)), framework="numpy" if library is np else None
    )
    with counting() as added:
        np.testing.assert_allclose(fast(x, mask)[:, 4:], np.tanh(X[:, 4:]), 1e-5)
    assert added["eager_calls"] == 1 and "output 0 differs" in warnings_in(capsys)[0]


def test_a_wrong_backward_pass_is_never_used(swap, gradients, capsys):
    swap("aten::sin", "aten::trunc")  # At 0, only their slopes differ.

    def script(optimize):
        layer = nn.Linear(6, 3)
        layer.weight.data.zero_(), layer.bias.data.zero_()
        model = optimize(lambda x: layer(x).sin())
        model(torch.from_numpy(X)).sum().backward()
        yield gradients_of(layer)

    assert_same_training(script)
    assert "verification failed: the gradient of a tensor of shape" in warnings_in(capsys)[0]


def test_the_check_of_gradients_reaches_no_hook_and_draws_no_number(gradients):
    def script(optimize):
        model, heard = optimize(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3), nn.Dropout())), []
        model[0].weight.register_hook(heard.append)
        model(torch.from_numpy(X)).square().sum().backward()
        yield heard, model[1].running_mean, torch.rand(1)

    sol.config["framework_rng"] = True
    with counting() as added:
        assert_same_training(script)
    assert (added["compiled_calls"], added["eager_calls"]) == (1, 0)


@pytest.mark.slow
def test_a_wrong_backward_pass_in_tensorflow(swap, capsys):
    import tensorflow as tf

    swap("Sin", "Square")
    fast, x = sol.optimize(lambda x: tf.sin(x)), tf.zeros(3)
    for _ in range(2):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fast(x)
        assert_close(tape.gradient(y, x), tf.cos(x))
    assert "the gradient of input 0 differs" in warnings_in(capsys)[0]


def chain():
    nodes = [node("MatMul", "x w", "a"), node("Relu", "a", "b"), node("Tanh", "b", "c"), node("Add", "c a", "y")]
    return model_of(nodes, {"x": ["batch", 6]}, {"y": None}, {"w": np.tile(X.T, 60)})


@pytest.mark.parametrize(
    "model, right, wrong",
    [(lambda: nn.Tanh(), "tanh", "sin"), (lambda: lambda x: np.tanh(x), "tanh", "sin"), (chain, "Tanh", "Sin")],
    ids=["pytorch", "numpy", "onnx"],
)
def test_a_deployment_is_checked_on_inputs_that_are_not_zeros(swap, model, right, wrong, tmp_path):
    swap(right, wrong)
    zeros = torch.zeros(5, 6) if isinstance(model := model(), nn.Module) else np.zeros((5, 6), "f")
    with pytest.raises(sol.Error, match="differs from"):
        sol.deploy(model, [zeros], path=tmp_path)


@pytest.mark.parametrize("is_file", [False, True])
def test_onnx_runtime_takes_over_from_a_wrong_plan(swap, is_file, tmp_path, capsys):
    swap("Tanh", "Sin")
    onnx.save(chain(), tmp_path / "m.onnx", save_as_external_data=True)
    fast = sol.optimize(tmp_path / "m.onnx" if is_file else chain())
    with counting() as added:
        assert_close([fast(X), fast(X[:2])], [in_onnx_runtime(chain())(x) for x in (X, X[:2])])
    assert (added["eager_calls"], added["compiled_calls"]) == (2, 0)
    assert 'Tanh "c" differs from both ONNX Runtime and the interpreter' in warnings_in(capsys)[0]


def test_a_model_that_amplifies_rounding_is_not_bisected(monkeypatch):
    nodes = [node("Tanh", "x", "a"), node("Mul", "a gain", "b"), node("Sin", "b", "y")]
    model, x = model_of(nodes, {"x": [999]}, {"y": None}, {"gain": np.float32(1e7)}), np.linspace(-2, 2, 999, dtype="f")
    monkeypatch.delattr(onnx_runtime.Peer, "_settle")
    with counting() as added:
        assert np.abs(sol.optimize(model)(x) - in_onnx_runtime(model)(x)).max() > 0.1
    assert (added["eager_calls"], added["compiled_calls"]) == (0, 1)


def test_the_interpreter_overrules_onnx_runtime(monkeypatch, capsys):
    session = onnx_runtime.Peer._session

    def faulty(peer, *args, **kwargs):
        peer._file = peer._file.with_contents(peer._file.contents().replace(b"Tanh", b"Sinh"))
        return session(peer, *args, **kwargs)

    monkeypatch.setattr(onnx_runtime.Peer, "_session", faulty)
    with counting() as added:
        assert_close(sol.optimize(chain())(X), in_onnx_runtime(chain())(X))
    assert (added["eager_calls"], added["compiled_calls"]) == (0, 1)
    assert 'from Tanh "c" on, and the interpreter agrees with SOL' in capsys.readouterr().err


def test_right_results_of_very_different_sizes_pass(capsys):
    def function(x):
        return x.exp().pow(9), x * 1e-20, (x * 1e6).cumsum(0), x.masked_fill(x > 0, -1e9).softmax(-1).log()

    x = torch.randn(300, 70)
    assert_matches(sol.optimize(function)(x), function(x))
    assert not warnings_in(capsys)


def test_a_wrong_plan_is_found_past_a_fallback(swap, capsys):
    swap("Tanh", "Sin")
    nodes = [node("Neg", "x", "a"), node("Cos", "a", "b", __private=1), node("Tanh", "b", "y")]
    fast = sol.optimize(model_of(nodes, {"x": list(X.shape)}, {"y": None}))
    with counting() as added:
        assert_close(fast(X), np.tanh(np.cos(X)))
    assert (added["eager_calls"], added["fallback_ops"]) == (1, 1)
    assert 'Tanh "y" differs from both ONNX Runtime and the interpreter' in warnings_in(capsys)[-1]
