"""The second way in: torch.compile's back end, and the move there of a model whose Python cannot be skipped."""

import datetime
import gc
import queue
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sol
from harness import Lambda, assert_matches, assert_same_training, counting, gradients_of, requests


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        self.rows = x.shape[0]
        return x * self.steps


def with_a_hook_that_collects():
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    model[0].register_forward_hook(lambda module, args, out: seen.append(out))
    return lambda x: model(x) + len(seen)


def with_a_queue(kind):
    items = kind()
    return lambda x: (x.exp(), items.put(0), items.qsize())


def with_a_thread():
    pool = ThreadPoolExecutor(1)
    return lambda x: x.exp() + pool.submit(lambda: x.sum().item()).result()


def reseeding(x):
    torch.default_generator.manual_seed(3)
    return x.exp() + torch.rand(4)


CASES = {
    "Tensor.tolist": lambda: lambda x: x.exp() * x[0].tolist()[0],
    "Tensor.numpy": lambda: lambda x: torch.from_numpy(x.exp().numpy() * 2) + 1,
    "Random.random": lambda: lambda x: x.exp() + random.random(),
    "from NumPy": lambda: lambda x: x.exp() + np.random.rand(),
    "monotonic": lambda: lambda x: x.exp() + (time.monotonic() > 0),
    "datetime.now": lambda: lambda x, now=datetime.datetime.now: x.exp() + (now().year > 0),
    "list of tensors": lambda: lambda x: torch.tensor([x.argmax(), x.argmin()]),
    "manual_seed": lambda: reseeding,
    "Generator": lambda: lambda x, source=torch.Generator(): x.exp() + torch.rand(4, generator=source),  # noqa: B008
    "changes Python state as it runs: 'steps'": Counter,
    "changes Python state": with_a_hook_that_collects,
    "lock.acquire": lambda: with_a_queue(queue.Queue),
    "SimpleQueue.put": lambda: with_a_queue(queue.SimpleQueue),
    "whose effect": with_a_thread,
    "results of class set": lambda: lambda x: (x + 1, {1, 2}),
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


def run(model):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(1)
    inputs = [torch.randn(3, 4) for _ in range(6)]
    return [model(x) for x in inputs]


@pytest.mark.parametrize("cause", CASES)
def test_a_model_moves_by_itself_and_says_why(cause, capsys):
    def build():
        torch.manual_seed(0)
        return CASES[cause]()

    with pytest.raises(sol.Error, match=cause):
        run(sol.optimize(build()))
    sol.config["strict"] = False
    fast = sol.optimize(build())
    with counting() as added:
        assert_matches(run(fast), run(build()))
    assert added["eager_calls"] + added["compiled_calls"] == 6
    assert added["compiled_calls"] >= 3
    assert sol.explain(fast).networks
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "goes through torch.compile" in line]
    assert cause in warning


def test_code_that_dynamo_fails_on_runs_in_pytorch(lenient):
    def model(x):
        return torch.as_tensor([x.max() > 1])

    with counting() as added:
        assert_matches(run(sol.optimize(model)), run(model))
    assert added["eager_calls"] == 6


def test_a_size_that_the_model_stores_is_a_plain_integer(lenient):
    model = Counter()
    sol.optimize(model)(torch.ones(3))
    assert (type(model.rows), model.rows) == (int, 3)


@pytest.mark.parametrize("strict", [False, True])
def test_a_cache_filled_by_the_first_call_moves_nothing(strict, capsys):
    sol.config["strict"] = strict
    cache = {}

    def model(x):
        if not cache:
            cache["ramp"] = torch.arange(4)
        return x + cache["ramp"]

    with counting() as added:
        assert_matches(run(sol.optimize(model)), run(model))
    assert (added["eager_calls"], added["compiled_calls"]) == ((0, 6) if strict else (1, 5))
    assert "warning" not in capsys.readouterr().err


def test_a_model_whose_guards_keep_failing_moves(lenient, capsys):
    fast, x = sol.optimize(lambda x, step: x * step), torch.ones(3)
    for step in range(40):
        assert_matches(fast(x, step / 8), x * (step / 8))
    assert capsys.readouterr().err.count("goes through torch.compile") == 1


def test_misses_with_enough_hits_between_them_move_nothing(lenient, capsys):
    gain, x = [0.0], torch.ones(3)
    fast = sol.optimize(lambda x: x * gain[0])
    for gain[0] in [step / 8 for step in range(40) for _ in range(9)]:
        assert_matches(fast(x), x * gain[0])
    assert "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_moved_model_sees_new_hooks_and_is_freed(lenient):
    model, x = nn.Sequential(nn.Linear(4, 4), Counter()), torch.randn(3, 4)
    fast = sol.optimize(model)
    run(fast)
    model[0].register_forward_hook(lambda module, args, out: out * 0)
    assert not fast(x).any()
    weight = weakref.ref(model[0].weight)
    del model, fast
    gc.collect()
    assert weight() is None


def test_the_back_end_is_found_by_name():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(2)).eval()
    fast, made = torch.compile(model, backend="sol"), []
    for batch, size in [(2, 8), (2, 8), (3, 9), (5, 12), (4, 7), (6, 10)]:
        x = torch.randn(batch, 3, size, size)
        with counting() as added:
            assert_matches(fast(x), model(x))
        assert (added["compiled_calls"], added["eager_calls"]) == (1, 0)
        made.append(requests(added))
    assert made[-2:] == [0, 0]


def test_the_back_end_compiles_gradients():
    layer, x = nn.Linear(4, 2), torch.randn(3, 4)
    with torch.enable_grad(), counting() as added:
        torch.compile(layer, backend="sol", mode="max-autotune")(x).sum().backward()
    assert_matches(layer.weight.grad, x.sum(0).expand(2, 4))
    assert added["compiled_calls"] == 1


@pytest.mark.parametrize("kind", ["reentrant", "plain", "nested"])
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_a_checkpoint_keeps_its_dropout_mask_and_its_statistics(lenient, gradients, norm, kind):
    inputs = torch.randn(5, 8, 6)

    def forward(m, x):
        def block(y):
            return nn.functional.dropout(m.norm(y) * m.scale).sin()

        time.monotonic()
        inner = (lambda y: checkpoint(block, y, use_reentrant=False).tanh()) if kind == "nested" else block
        return checkpoint(inner, x, use_reentrant=kind == "reentrant")

    def script(optimize):
        model = Lambda(forward, norm=norm(6), scale=nn.Parameter(torch.ones(8, 6)))
        fast = optimize(model)
        for x in inputs:
            model.zero_grad()
            (y := fast(x.clone().requires_grad_())).sum().backward()
            assert torch.equal(model.scale.grad == 0, y == 0)
            yield model.state_dict()

    sol.config["verify"] = True
    assert_same_training(script)


def test_the_back_end_compiles_a_checkpoint(gradients):
    def script(optimize):
        block = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        model = Lambda(lambda m, x: checkpoint(m.block, x, use_reentrant=False).exp(), block=block)
        fast = torch.compile(model, backend="sol") if optimize is sol.optimize else model
        fast(torch.randn(8, 6)).sum().backward()
        yield gradients_of(model)

    with counting() as added:
        assert_same_training(script)
    assert (added["compiled_calls"], added["eager_calls"]) == (1, 0)
