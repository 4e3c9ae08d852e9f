"""A large model's first step is traced without saved tensors, and its gradients are checked in chunks."""

import pytest
import torch
from torch import nn

import sol
from harness import Lambda, assert_same_training, counting, gradients_of, warnings_in
from sol._core import log
from sol.pytorch.autograd import gradient_check, reference
from sol.pytorch.capture import saving
from sol.pytorch.graph.trace import Trace

pytestmark = [pytest.mark.usefixtures("gradients"), pytest.mark.drop_in]


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(saving, "_MOST_SAVED_BYTES", 0)
    monkeypatch.setattr(reference, "_CHUNK_BYTES", 1)
    log.warn_once.cache_clear()


def tangled(m, x):
    """It has tied weights, writes in place and through a view, running statistics, a size and an early result."""
    early = m.norm(m.first(x)).relu_()
    y = m.second(early).sin()
    part = y[:, :2]
    z = m.first(early).tanh()
    part.mul_(z[:, 2:4])
    return (m.drop(m.norm(m.first(y + z))) / early.shape[0]).sum(1), early


def model_of(forward, rate=0.0):
    layers = {"first": nn.Linear(6, 6, bias=False), "second": nn.Linear(6, 6), "norm": nn.BatchNorm1d(6)}
    return Lambda(forward, **layers, drop=nn.Dropout(rate), cached=None, calls=0)


def training_of(forward):
    def script(optimize):
        model = optimize(model_of(forward))
        for _ in range(3):
            results = model(torch.randn(16, 6))
            sum(result.square().sum() for result in results).backward(retain_graph=True)
            yield results, gradients_of(model), model.state_dict(), model.calls

    return script


def test_a_compiled_step_is_pytorchs(both_settings):
    with counting() as added:
        assert_same_training(training_of(tangled))
    assert (added["compiled_calls"], added["eager_calls"]) == (3, 0)


def test_chunks_give_the_gradients_of_one_pass(defaults, monkeypatch):
    passes, chunks, gradients = [], [], gradient_check.GradientCheck._gradients

    def noting(check, run, nudges=False):
        samples = gradients(check, run, nudges)
        if isinstance(owner := getattr(run, "__self__", None), reference.Reference):
            passes.append(samples), chunks.append(len(owner._chunks))
        return samples

    monkeypatch.setattr(gradient_check.GradientCheck, "_gradients", noting)
    for size in (1, 2**40):
        monkeypatch.setattr(reference, "_CHUNK_BYTES", size)
        torch.manual_seed(0)
        sol.optimize(model_of(tangled, 0.3))(torch.randn(16, 6, requires_grad=True))
    half = len(passes) // 2
    assert max(chunks[:half]) > 5 and set(chunks[half:]) == {1}
    assert sum(sample is not None for samples in passes[half:] for sample in samples) >= 6
    torch.testing.assert_close(passes[:half], passes[half:])


def test_a_wrong_gradient_is_found_and_pytorch_runs_the_call_again(defaults, monkeypatch, capsys):
    text = Trace.text
    monkeypatch.setattr(Trace, "text", lambda trace: text(trace).replace("aten::sin", "aten::trunc"))

    def forward(m, x):  # At 0, only the slopes of the two operators differ.
        y = m.norm(m.first(x)).tanh()
        return [m.second((y - y.detach()).sin()).exp()]

    assert_same_training(training_of(forward))
    assert "verification failed: the gradient of a tensor of shape" in warnings_in(capsys)[0]


def test_a_step_that_changes_python_state_changes_it_once(defaults):
    def forward(m, x):
        m.calls += m.calls < 2
        return [m.second(m.norm(m.first(x)).tanh()).exp()]

    assert_same_training(training_of(forward))


def test_a_tensor_that_the_first_step_caches_keeps_its_backward_pass(both_settings):
    def forward(m, x):
        y = m.second(m.first(x).tanh())
        if not m.cached:
            m.cached = {"weights": m.second.weight.exp().sin()}
        return [y @ m.cached["weights"]]

    assert_same_training(training_of(forward))
