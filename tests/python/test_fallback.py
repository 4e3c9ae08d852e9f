"""What SOL cannot vouch for runs in PyTorch, with one warning that names the cause. With strict on, it raises."""

import datetime
import random
import time

import numpy as np
import pytest
import torch
from torch import nn

import sol
from sol.pytorch.recorder import Recorder
from support import assert_matches, counting


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        self.rows = x.shape[0]
        return x * self.steps


def hooked():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_forward_hook(lambda module, args, out: out + 1)
    return model


def write_through_a_view(x):
    y = x + 1
    y[:2] = 0
    return y


def appending():
    seen = []

    def model(x):
        seen.append(0)
        return x + len(seen)

    return model


CASES = {
    "aten::linalg_eigvalsh": lambda: lambda x: torch.linalg.eigvalsh(x @ x.T),
    "rounding_mode": lambda: lambda x: torch.div(x, 0.3, rounding_mode="floor"),
    "torch.float64": lambda: lambda x: x.double() + 1,
    "another dtype": lambda: lambda x: (x + 1).view(torch.int32),
    "training mode": lambda: nn.Dropout(0.5),
    "batch's own statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "writes to an input": lambda: lambda x: x.add_(1) * 2,
    "view of an input": lambda: lambda x: x.t(),
    "through another view": lambda: write_through_a_view,
    "sizes depend on values": lambda: lambda x: x[x > 0],
    "reads a float": lambda: lambda x: x * x.max().item(),
    "Tensor.tolist": lambda: lambda x: x * x[0].tolist()[0],
    "Tensor.numpy": lambda: lambda x: torch.from_numpy(x.numpy() * 2),
    "Random.random": lambda: lambda x: x + random.random(),
    "from NumPy": lambda: lambda x: x + np.random.rand(),
    "monotonic": lambda: lambda x: x + (time.monotonic() > 0),
    "datetime.now": lambda: lambda x: x + (datetime.datetime.now().year > 0),
    "list of tensors": lambda: lambda x: torch.tensor([x.argmax(), x.argmin()]),
    "list of tensors;": lambda: lambda x: torch.tensor([x.max(), x.min()]),
    "from a list of tensors": lambda: lambda x: torch.as_tensor([x.max() > 1]),
    "forward hook": hooked,
    "changes Python state": Counter,
    "changes Python state,": appending,
    "results of class object": lambda: lambda x: (x + 1, SENTINEL),
}
SENTINEL = object()


def run(model):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(1)
    inputs = [torch.randn(3, 4) for _ in range(5)]
    return [model(x) for x in inputs], inputs


@pytest.mark.parametrize("cause", CASES)
def test_the_framework_answers_with_one_warning(cause, capsys):
    def build():
        torch.manual_seed(0)
        return CASES[cause]()

    with pytest.raises(sol.Error, match=cause):
        run(sol.optimize(build()))
    sol.config["strict"] = False
    with counting() as added:
        assert_matches(run(sol.optimize(build())), run(build()), 0)
    assert (added["eager_calls"], added["compiled_calls"]) == (5, 0)
    (warning,) = capsys.readouterr().err.splitlines()
    assert cause in warning


def test_a_size_that_the_model_stores_is_a_plain_integer(lenient):
    model = Counter()
    sol.optimize(model)(torch.ones(3))
    assert (type(model.rows), model.rows) == (int, 3)


def test_a_cache_filled_by_the_first_call_costs_one_eager_call(lenient):
    cache = {}

    def model(x):
        if not cache:
            cache["ramp"] = torch.arange(4)
        return x + cache["ramp"]

    fast = sol.optimize(model)
    with counting() as added:
        assert_matches(run(fast), run(model))
    assert (added["eager_calls"], added["compiled_calls"]) == (1, 4)


@pytest.mark.parametrize("hidden", [False, True])
def test_gradients_come_from_the_framework(lenient, hidden, capsys):
    layer, x = nn.Linear(4, 2), torch.randn(3, 4)
    fast = sol.optimize((lambda x: layer(x)) if hidden else layer)
    fast(x)
    with torch.enable_grad(), counting() as added:
        fast(x).sum().backward()
    assert_matches(layer.weight.grad, x.sum(0).expand(2, 4))
    assert added["eager_calls"] == 1
    assert "torch.no_grad()" in capsys.readouterr().err


def test_frozen_weights_compile_in_grad_mode_until_they_thaw(lenient):
    layer, x = nn.Linear(4, 2).requires_grad_(False), torch.randn(3, 4)
    fast = sol.optimize(layer)
    with torch.enable_grad(), counting() as added:
        assert not fast(x).requires_grad
        layer.requires_grad_(True)
        assert fast(x).requires_grad
    assert (added["compiled_calls"], added["eager_calls"]) == (1, 1)


def test_autocast(lenient):
    fast, x = sol.optimize(nn.Linear(4, 2)), torch.randn(3, 4)
    fast(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert fast(x).dtype == torch.bfloat16


def test_bad_input_raises_pytorchs_error_and_its_effects_happen_once():
    fast, x = sol.optimize(lambda x: x.add_(1) @ x), torch.zeros(2, 3)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(x)
    assert x.eq(1).all()


def test_an_unreachable_daemon(lenient, monkeypatch, capsys):
    monkeypatch.setenv("SOL_SOCKET", "/nowhere/sol.sock")
    model = nn.Linear(4, 2)
    with counting() as added:
        assert_matches(run(sol.optimize(model)), run(model), 0)
    assert added["eager_calls"] == 5
    (warning,) = capsys.readouterr().err.splitlines()
    assert "/nowhere/sol.sock" in warning


@pytest.mark.parametrize("examples", [False, True])
def test_verification_catches_a_plan_that_is_wrong(lenient, examples, monkeypatch, capsys):
    encode = Recorder.trace
    monkeypatch.setattr(Recorder, "trace", lambda *args: encode(*args).replace("tanh", "erf"))
    sol.config["verify"] = True
    with counting() as added:
        assert_matches(run(sol.optimize(torch.tanh, [torch.empty(3, 4)] if examples else [])), run(torch.tanh), 0)
    assert (added["eager_calls"], added["compiled_calls"]) == (5, 0)
    assert capsys.readouterr().err.count("verification failed: output 0 differs") == 1


def test_recording_pauses_for_a_model_whose_guards_keep_failing(lenient, capsys):
    fast, x = sol.optimize(lambda x, step: x * step), torch.ones(3)
    with counting() as added:
        for step in range(40):
            assert_matches(fast(x, step / 8), x * (step / 8))
    assert (added["compiled_calls"], added["eager_calls"]) == (32, 8)
    assert capsys.readouterr().err.count("calls in a row differed") == 1


def test_with_compiling_off_only_the_cache_serves(lenient):
    fast, x = sol.optimize(nn.Linear(4, 1234)), torch.ones(3, 4)
    for allowed, counter in [(False, "eager_calls"), (True, "networks_compiled")]:
        sol.config["compile"] = allowed
        with counting() as added:
            fast(x)
        assert added[counter] == 1
