"""Dtypes, their promotion, and the switches that change what a model computes."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sol
from harness import assert_matches, counting, requests

pytestmark = pytest.mark.drop_in

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_promotion_with_every_dtype_and_with_numbers(dtype):
    def model(x, others):
        operands = [*others, *(other[3] for other in others), 3, 2.5, True]
        return [torch.stack([x * y, x + y, torch.where(x > y, x, y)]) for y in operands]

    x, others = torch.tensor([0, 1, 7, 100, 127]).to(dtype), [torch.tensor([1, 0, 7, 3, 120]).to(d) for d in DTYPES]
    assert_matches(sol.optimize(model)(x, others), model(x, others), 0)


def test_a_python_float_keeps_its_digits_in_float64():
    def model(x):
        return x * 0.1 + 1e-12, torch.full_like(x, 123456789012.0, dtype=torch.int64)

    x = torch.randn(5, dtype=torch.float64)
    assert_matches(sol.optimize(model)(x), model(x), 1e-15)


OUT_OF_RANGE = {
    "gather": lambda x, i: x.gather(0, i),
    "index_select": lambda x, i: x.index_select(0, i),
    "take": lambda x, i: x.take(i),
    "scatter": lambda x, i: x.scatter(0, i, 1.0),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "cross_entropy": lambda x, i: F.cross_entropy(x.expand(2, 4), i),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x[:, None]),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_raises(name):
    model, x = OUT_OF_RANGE[name], torch.randn(4)
    fast = sol.optimize(model)
    for bad in (4, -5, 2**40, -(2**62)):
        assert_matches(fast(x, torch.tensor([0, 3])), model(x, torch.tensor([0, 3])))
        with pytest.raises((IndexError, RuntimeError)) as theirs:
            model(x, torch.tensor([0, bad]))
        with pytest.raises(theirs.type) as ours:
            fast(x, torch.tensor([0, bad]))
        assert str(ours.value) == str(theirs.value)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.linear = nn.Conv1d(3, 8, 3), nn.LayerNorm(6), nn.Linear(6, 6)

    def forward(self, x):
        y = self.linear(self.norm(self.conv(x)))
        with torch.autocast("cpu", enabled=False):
            exact = x @ x.mT
        mixed = torch.einsum("bij,bkj->bik", x, x)
        return y, F.scaled_dot_product_attention(y, y, y), exact, mixed, F.mse_loss(y, y * 2), torch.inner(x, x)


@pytest.mark.cpu_only
def test_autocast_is_followed():
    model, x = Mixed(), torch.randn(2, 3, 8)
    fast = sol.optimize(model)
    for dtype, enabled in itertools.product((torch.bfloat16, torch.float16), (True, False)):
        with torch.autocast("cpu", dtype, enabled=enabled):
            assert_matches(fast(x), model(x), 3e-2 if enabled else 1e-5)
            assert_matches(fast(x)[2], model(x)[2], 1e-5)


@pytest.fixture
def switches():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.use_deterministic_algorithms(False)


def test_the_flags_follow_pytorchs_switches(switches):
    flags, products = sol.Determinism, sol.Determinism.GEMM_TF32 | sol.Determinism.GEMM_BF16 | sol.Determinism.GEMM_FP16
    for precision, expected in [
        ("high", flags.GEMM_TF32),
        ("medium", flags.GEMM_TF32 | flags.GEMM_BF16),
        ("highest", 0),
    ]:
        torch.set_float32_matmul_precision(precision)
        assert sol.pytorch.determinism() & products == expected
    with torch.autocast("cpu", torch.float16):
        assert sol.pytorch.determinism() & products == 0
    assert flags.Conv_NonDeterministic in sol.pytorch.determinism()
    torch.use_deterministic_algorithms(True)
    assert flags.Conv_NonDeterministic not in sol.pytorch.determinism()


def test_other_flags_are_another_plan_unless_the_model_has_its_own(switches):
    model, x = nn.Linear(7, 77), torch.randn(3, 7)
    following, fixed = sol.optimize(model), sol.optimize(model, determinism=sol.Determinism.PRECISE)
    following(x), fixed(x)
    torch.set_float32_matmul_precision("high")
    for fast, expected in [(following, 1), (fixed, 0)]:
        with counting() as added:
            assert_matches(fast(x), model(x), 1e-2)
        assert requests(added) == expected
    before, after = map(
        int, re.search(r"determinism: (\d+) → (\d+)", sol.explain(following).networks[-1].miss).groups()
    )
    assert after & ~before & sol.Determinism.GEMM_TF32


def test_one_plan_gives_the_same_bits_every_time():
    def model(x, index):
        return (x @ x.T).softmax(1).sum(0), x.sum(), torch.zeros(3, 300).index_add(0, index, x), x.cumsum(0)

    args = torch.randn(400, 300), torch.randint(3, (400,))
    first = sol.optimize(model)(*args)
    for fast in (sol.optimize(model), sol.optimize(model)):
        for _ in range(5):
            assert_matches(fast(*args), first, 0)
