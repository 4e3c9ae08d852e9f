"""Attention that a model writes out as two products and a softmax."""

import math

import pytest
import torch
from torch import nn

import sol
from harness import Lambda, assert_matches

pytestmark = pytest.mark.drop_in


@pytest.fixture(autouse=True)
def own_kernels(settings):
    sol.config["libraries"] = "never"


def product(q, k):
    return q @ k.transpose(-1, -2)


def windows(m, q, k, v):
    scores = product(q * 0.3, k) + m.table[m.places].permute(2, 0, 1)[:, : q.shape[2], : k.shape[2]]
    scores = scores.view(-1, 2, *scores.shape[1:]) + m.shifts[:, None, : q.shape[2], : k.shape[2]]
    return scores.flatten(0, 1).softmax(-1) @ v


def stacked(m, q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2)).unflatten(0, q.shape[:2])
    return torch.bmm((k[:, :1, None, :, 0] + scores).softmax(-1).flatten(0, 1), v.flatten(0, 1))


def returned(m, q, k, v):
    weights = product(q, k).softmax(-1)
    return weights @ v, weights


def reused(m, q, k, v):
    scores = product(q, k)
    return (scores * 0.5).softmax(-1) @ v + scores.amax(-1, keepdim=True)


FUSED = {
    "bare": lambda m, q, k, v: product(q, k).softmax(-1) @ v,
    "divided": lambda m, q, k, v: (product(q, k) / math.sqrt(20)).softmax(-1) @ v,
    "both sides scaled": lambda m, q, k, v: (0.5 * q @ (k.transpose(-1, -2) / -3)).softmax(-1) @ v,
    "learnt scale": lambda m, q, k, v: (m.table[0, 0] * product(q, k)).softmax(-1) @ v,
    "bias from a product": lambda m, q, k, v: (product(q, k) + product(q.sin(), k)).softmax(-1) @ v,
    "one head of keys": lambda m, q, k, v: product(q, k[:, :1]).softmax(-1) @ v[:, :1],
    "windows": windows,
    "stacked": stacked,
}
APART = {
    "softmax over the queries": lambda m, q, k, v: product(q, k).softmax(-2) @ v,
    "scale for each head": lambda m, q, k, v: (product(q, k) * m.table[0, :, None, None]).softmax(-1) @ v,
    "scaled bias": lambda m, q, k, v: ((product(q, k) + q[..., :1] * k[:, :, None, :, 0]) * 2).softmax(-1) @ v,
    "reciprocal": lambda m, q, k, v: (torch.tensor(2.0) / product(q.abs(), k.abs())).softmax(-1) @ v,
    "selection": lambda m, q, k, v: product(q, k).masked_fill(k[:, :, None, :, 0] > 1, -1e4).softmax(-1) @ v,
    "weights returned": returned,
    "scores reused": reused,
}


def layer(function):
    model = Lambda(function, table=nn.Parameter(torch.randn(50, 3)))
    model.register_buffer("places", torch.randint(50, (70, 70)))
    model.register_buffer("shifts", torch.randint(2, (2, 70, 70)) * -100.0)
    return model


def heads(batch=2, queries=49, keys=49):
    return torch.randn(batch, 3, queries, 20), torch.randn(batch, 3, keys, 20), torch.randn(batch, 3, keys, 32)


def operators_of(fast):
    kernels = [kernel for network in sol.explain(fast).networks for kernel in network.kernels]
    return {name for kernel in kernels for name in kernel.operators.split()}


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("form", FUSED)
def test_it_becomes_one_kernel(form, freeze):
    sol.config["freeze"] = freeze
    model = layer(FUSED[form])
    fast = sol.optimize(model)
    for inputs in (heads(), heads(4, 70, 9)):
        assert_matches(fast(*inputs), model(*inputs), 1e-5)
    assert operators_of(fast) & {"attention", "softmax"} == {"attention"}


@pytest.mark.parametrize("form", APART)
def test_what_only_looks_like_it_stays_apart(form):
    model, inputs = layer(APART[form]), heads()
    fast = sol.optimize(model)
    assert_matches(fast(*inputs), model(*inputs), 1e-5)
    assert operators_of(fast) & {"attention", "softmax"} == {"softmax"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nan_appears_where_softmax_has_it(dtype):
    model = Lambda(lambda m, q, k, v, bias: (product(q, k) + bias).softmax(-1) @ v)
    q, k, v = (x.to(dtype) for x in heads())
    bias = torch.zeros(49, 49, dtype=dtype)
    bias[0], bias[1, 1:], bias[2, 5], bias[3, 7] = -math.inf, -math.inf, math.inf, math.nan
    q[0, 0, 4, 0], k[0, 0, :, 0] = math.inf, -1
    fast, expected = sol.optimize(model), model(q, k, v, bias)
    assert expected[0, 0, :6, 0].isnan().tolist() == [True, False, True, True, True, False]
    assert_matches(fast(q, k, v, bias), expected)
    assert "attention" in operators_of(fast)


def test_no_keys_give_zeros():
    assert_matches(sol.optimize(layer(FUSED["bare"]))(*heads(keys=0)), torch.zeros(2, 3, 49, 32))


def test_products_that_keep_float32_are_not_rounded_as_attention():
    model, inputs = layer(FUSED["divided"]), heads()
    sol.config["precision"] = "bfloat16"
    fast = sol.optimize(model)
    assert_matches(fast(*inputs), model(*inputs), 2e-2)
    assert "attention" in operators_of(fast)
    sol.config["precision::never"] = [*sol.config["precision::never"], "matmul"]
    assert_matches(fast(*inputs), model(*inputs), 1e-5)
