"""A value reaches only the outputs that depend on it, and sums are no further from float64's than PyTorch's are."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sol
from harness import assert_matches


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("fill", [-9999.0, 1e20, math.nan])
def test_a_fill_value_stays_in_its_receptive_field(fill, freeze):
    sol.config["freeze"] = freeze
    model, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(4, 56, 56, 64).permute(0, 3, 1, 2)
    x[0, :, 13, 13] = fill
    ours, theirs = sol.optimize(model)(x), model(x)
    by_definition = sol.optimize(model, determinism=sol.Determinism.PRECISE)(x)
    assert not torch.equal(ours[..., 30:, :], by_definition[..., 30:, :])  # So Winograd's method is at work.
    assert_matches(ours[..., 12:15, 12:15], theirs[..., 12:15, 12:15])
    ours[..., 12:15, 12:15] = theirs[..., 12:15, 12:15] = 0
    assert_matches(ours, theirs)


@pytest.mark.parametrize(("taps", "dilation"), [(3, 1), (7, 2)])
def test_a_fill_value_in_a_signal_stays_in_its_receptive_field(taps, dilation):
    model, x = nn.Conv1d(64, 64, taps, dilation=dilation), torch.randn(1, 600, 64).mT
    fast, by_definition = sol.optimize(model), sol.optimize(model, determinism=sol.Determinism.PRECISE)
    assert not torch.equal(fast(x), by_definition(x))  # So Winograd's method is at work.
    for place, fill in enumerate([-9999.0, 1e20, math.nan, math.inf] * 2, start=100):
        filled = x.clone()
        filled[0, :, place] = fill
        ours, theirs = fast(filled), model(filled)
        near = slice(place - (taps - 1) * dilation, place + 1, dilation)
        assert torch.equal(ours[..., near].isfinite(), theirs[..., near].isfinite())
        ours[..., near] = theirs[..., near] = 0
        assert_matches(ours, theirs)


def test_causal_attention_ignores_later_keys():
    tensors = dict(zip(("query", "key", "value"), torch.randn(3, 1, 2, 70, 16), strict=True))
    expected = F.scaled_dot_product_attention(**tensors, is_causal=True)
    tensors["key"][..., 50, :] = math.nan
    attend = sol.optimize(lambda **given: F.scaled_dot_product_attention(**given, is_causal=True))
    assert_matches(attend(**tensors)[..., :50, :], expected[..., :50, :])


SPREADING = {
    "antialiased": lambda x: F.interpolate(x, size=(7, 5), mode="bilinear", antialias=True),
    "nearest": lambda x: F.interpolate(x, scale_factor=1.5),
    "pool": lambda x: F.avg_pool2d(x, 3, 2, 1) + F.adaptive_avg_pool2d(x, 6),
    "strided": lambda x: F.conv2d(x, torch.ones(9, 2, 2, 2), stride=3, padding=1, dilation=2),
    "transposed": lambda x: F.conv_transpose2d(x, torch.ones(2, 9, 3, 3), stride=2),
    "depthwise": lambda x: F.conv2d(x, torch.ones(2, 1, 3, 3), padding=1, groups=2),
    "masked": lambda x: torch.cat([x.triu(2), x.masked_fill(x.isnan(), 0), F.pad(x, (-3, 3, 0, 0))]),
    "scan": lambda x: x.cumsum(-1) + x.roll(2, -2),
    "windows": lambda x: F.fold(F.unfold(x, 3, stride=2), (12, 12), 3, stride=2),
}


@pytest.mark.parametrize("name", SPREADING)
def test_a_nan_spreads_no_further_than_in_pytorch(name):
    function, fast = SPREADING[name], sol.optimize(SPREADING[name])
    for place in ((0, 0), (5, 6), (11, 4)):
        x = torch.randn(1, 2, 12, 12)
        x[0, 0][place] = math.nan
        assert not (fast(x).isnan() & ~function(x).isnan()).any()


def assert_as_exact(ours, theirs, exact):
    errors = [float((x.double() - exact).norm() / exact.norm()) for x in (ours, theirs)]
    assert errors[0] <= max(2 * errors[1], 5e-7)


LONG = 1_000_000
SUMS = {
    "product over rows": (lambda a, b: a.T @ b, (LONG, 3), (LONG, 4)),
    "product over columns": (lambda a, b: a @ b.T, (2, LONG), (9, LONG)),
    "sum": (lambda a: (a * 0 + 0.1).sum(0), (LONG, 4)),
    "scan": (lambda a: a.cumsum(0), (LONG,)),
    "pool": (lambda a: F.adaptive_avg_pool2d(a, 2), (1, 2, 1000, 1000)),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum(name):
    function, *shapes = SUMS[name]
    xs = list(map(torch.rand, shapes))
    assert_as_exact(sol.optimize(function)(*xs), function(*xs), function(*[x.double() for x in xs]))


@pytest.mark.parametrize("layer, shape", [(nn.Linear(3, 4), (LONG, 3)), (nn.Conv2d(3, 8, 3), (2, 3, 700, 700))])
def test_a_weights_gradient_over_a_million_rows(layer, shape, gradients):
    x, wide = torch.rand(shape), copy.deepcopy(layer).double()
    pairs = (sol.optimize(layer), x), (layer, x), (wide, x.double())
    assert_as_exact(*[torch.autograd.grad(model(y).mean(), model.weight)[0] for model, y in pairs])


@pytest.mark.parametrize("scale", [1e18, 1e-25])
def test_the_deviation_of_extreme_values(scale):
    def function(x):
        return torch.stack([x.std(-1), torch.std_mean(x, -1)[0]])

    x = torch.randn(2, 1000) * scale
    assert_as_exact(sol.optimize(function)(x), function(x), function(x.double()))


def test_batch_norm_of_huge_values():
    def function(x):
        return F.batch_norm(x, None, None, training=True)

    x = torch.randn(1000, 2) * 1e18
    sol.config["verify"] = False  # PyTorch's own sums overflow.
    assert_matches(sol.optimize(function)(x), function(x.double()).float())


def test_the_slope_of_sinc_near_zero(gradients):
    x = torch.tensor([0, 1e-45, 1e-39, 1e-30, 1e-3, 0.04, 1], requires_grad=True)
    (slope,) = torch.autograd.grad(sol.optimize(torch.sinc)(x).sum(), x)
    exact = torch.autograd.grad(torch.sinc(x[4:].double()).sum(), x)[0]
    torch.testing.assert_close(slope, exact, rtol=1e-4, atol=1e-20)
