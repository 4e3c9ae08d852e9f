"""When SOL hands a model over to PyTorch, and what timing it costs. The clock is a fake, so speed is no matter."""

import copy
import itertools
import random
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sol
from harness import Lambda, assert_matches, assert_same_training, counting, gradients_of, warnings_in
from sol.pytorch.verify import benchmark
from sol.pytorch.verify.benchmark import Pair, Verdict

pytestmark = [pytest.mark.drop_in, pytest.mark.usefixtures("defaults")]


@pytest.fixture
def clock(monkeypatch):
    """Makes SOL's timed runs take `ours` seconds and PyTorch's `theirs`. Returns a list that has each reading."""

    def set_times(ours, theirs):
        readings, steps = [0.0], itertools.cycle([0, ours, 0, theirs])

        def read():
            readings.append(readings[-1] + next(steps))
            return readings[-1]

        monkeypatch.setattr(benchmark, "time", types.SimpleNamespace(perf_counter=read))
        return readings

    return set_times


def timed_runs_in_pytorch(readings):
    return len(readings) // 4


def test_a_loser_is_handed_over_with_one_warning_that_has_the_figure_and_the_cause(clock, capsys):
    def model(x):
        return torch.linalg.eigvalsh(x.T @ x).exp()

    clock(0.03, 0.01)
    fast, x = sol.optimize(model), torch.randn(3, 4) / 4
    with counting() as added:
        for _ in range(40):
            assert_matches(fast(x), model(x))
    assert (added["compiled_calls"], added["eager_calls"], added["fallback_ops"]) == (30, 10, 30)
    _, warning = warnings_in(capsys)
    assert "30 ms in SOL, and 10 ms in PyTorch" in warning and "aten::linalg_eigvalsh" in warning
    assert "0.33 times as fast" in repr(sol.explain(fast)).splitlines()[0]


def test_a_winner_pays_three_calls_in_all(clock, capsys):
    readings, fast, x = clock(0.01, 0.02), sol.optimize(nn.Linear(4, 4)), torch.randn(3, 4)
    with counting() as added:
        for _ in range(2000):
            fast(x)
    assert (added["compiled_calls"], added["eager_calls"], timed_runs_in_pytorch(readings)) == (2000, 0, 3)
    assert warnings_in(capsys) == []


def test_with_strict_nothing_is_timed(clock):
    sol.config["strict"] = True
    readings, fast = clock(0.03, 0.01), sol.optimize(nn.Linear(4, 4))
    with counting() as added:
        for _ in range(200):
            fast(torch.ones(3, 4))
    assert (added["compiled_calls"], len(readings)) == (200, 1)


def test_each_kind_of_call_has_its_own_verdict(clock):
    clock(0.03, 0.01)
    fast = sol.optimize(nn.Linear(4, 4))
    for _ in range(40):
        fast(torch.ones(3, 4))
    with counting() as added:
        fast(torch.ones(3, 4)), fast(torch.ones(2, 3, 4)), fast(torch.ones(3, 4))
    assert (added["compiled_calls"], added["eager_calls"]) == (1, 2)


def test_a_backward_pass_that_the_user_never_runs_may_be_impossible(clock, gradients):
    clock(0.03, 0.01)
    fast = sol.optimize(
        Lambda(lambda module, x: torch.special.zeta(module.layer(x).exp() + 1, 2.0), layer=nn.Linear(4, 4))
    )
    with counting() as added:
        for _ in range(30):
            fast(torch.ones(3, 4))
    assert added["compiled_calls"] + added["eager_calls"] == 30


def test_timed_runs_leave_no_effects(clock, gradients):
    def forward(module, x, cache):
        cache["steps"].append(x.sum(0).detach())
        cache["total"].add_(1)
        return module.layers(x + torch.rand_like(x))

    def script(optimize):
        stem, layers = nn.Linear(4, 4, False), nn.Sequential(nn.Linear(4, 4, False), nn.BatchNorm1d(4), nn.Dropout(0.5))
        layers[0].weight = stem.weight
        model, total = optimize(Lambda(forward, layers=layers)), torch.zeros(2)
        for _ in range(30):
            cache = {"steps": [], "total": total}
            model(stem(torch.randn(5, 4)).tanh(), cache).square().sum().backward()
        yield gradients_of(stem), gradients_of(layers), list(layers.buffers()), cache, torch.rand(1)

    sol.config["framework_rng"], sol.config["libraries"], readings = True, "always", clock(0.01, 0.02)
    with counting() as added:
        assert_same_training(script)
    assert timed_runs_in_pytorch(readings) == 1
    assert (added["compiled_calls"], added["eager_calls"]) == (30, 0)
    assert added["fallback_ops"] % 30 == 0


@pytest.mark.slow
def test_a_model_with_effects_runs_once_in_each_call_and_is_judged_by_turns(clock, capsys):
    def forward(module, x):
        module.calls.append(None)
        return module.layer(x)

    clock(0.03, 0.01)
    model, x = Lambda(forward, layer=nn.Linear(4, 4), calls=[]), torch.randn(3, 4)
    fast, expected = sol.optimize(model), copy.deepcopy(model)(x)
    for _ in range(60):
        assert_matches(fast(x), expected)
    with counting() as added:
        fast(x)
    assert (len(model.calls), added["eager_calls"]) == (61, 1)
    _, warning = warnings_in(capsys)
    assert "30 ms in SOL, and 10 ms in PyTorch" in warning


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_repeats_its_call_by_the_same_route_after_a_hand_over(reentrant, clock, gradients, capsys):
    clock(0.03, 0.01)
    fast = sol.optimize(Lambda(lambda module, x: module.drop(x) * module.one, drop=nn.Dropout(0.5), one=torch.ones(())))
    for _ in range(20):
        x = torch.ones(4, 8, requires_grad=True)
        y = checkpoint(fast, x, use_reentrant=reentrant)
        fast(x), fast(x)
        y.sum().backward()
        assert torch.equal(x.grad, y)
    assert any("30 ms in SOL" in warning for warning in warnings_in(capsys))


def verdict_under_noise(draw, ours):
    """One run in five is held up, by as much as ten times its length."""
    verdict = Verdict()
    while verdict.due < 1e9:
        verdict.calls = verdict.due
        noise = [draw.uniform(0.95, 1.05) * (draw.uniform(1, 10) if draw.random() < 0.2 else 1) for _ in range(2)]
        verdict.add(Pair(ours * noise[0], noise[1]))
    return verdict.loss is not None


def test_noise_hardly_ever_flips_the_verdict():
    draw = random.Random(0)
    assert sum(verdict_under_noise(draw, 0.9) for _ in range(1000)) <= 3
    assert sum(verdict_under_noise(draw, 1.5) for _ in range(1000)) >= 850


@pytest.mark.slow
def test_recordings_that_too_few_calls_reuse_stop_with_their_cause(capsys):
    model, x = Lambda(lambda module, x: x * module.gain, gain=0.0), torch.ones(3)
    fast = sol.optimize(model)
    for model.gain in [step / 8 for step in range(60) for _ in range(2)]:
        assert_matches(fast(x), x * model.gain)
    assert "the attribute or global 'gain' has changed" in warnings_in(capsys)[0]
