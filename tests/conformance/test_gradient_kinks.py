"""Gradients where a formula is easily wrong: at zeros, bounds and ties, and far out, where 0 * inf gives NaN."""

import math

import pytest
import torch
import torch.nn.functional as F

import sol
from gradient_samples import Sample, run_with_gradients
from harness import cases

pytestmark = pytest.mark.drop_in

SIZES = [0.0, 0.25, 0.5, 1.0, 2.0, 3.0, 6.0, 20.0, 50.0, 100.0, 1e4, 1e10]
# A whole number of vectors on any processor. Older releases of PyTorch give the last few elements other gradients.
EDGES = torch.tensor([sign * size for size in SIZES for sign in (1, -1)]).repeat(8)
STEPS = torch.arange(-4, 5) / 2
ROWS = torch.tensor(
    [
        [0.0, 0, 0, 0, 0, 0],
        [2, 2, 2, 2, 2, 2],
        [1, -1, 1, -1, 0, 0],
        [0, 3, 3, 1, 1, 2],
        [-2, -2, 0, 1, 2, 2],
        [1, 2, 0, 3, 4, 5],
    ]
)
LOGITS = torch.tensor([[0, 1e4, -1e4, 1], [-math.inf, 0, 1, 1], [200, 200, -200, 0], [-math.inf, 3, -math.inf, 90]])
CLASSES = torch.tensor([2, 1, 0, 1])


def named(home, names):
    return {name: getattr(home, name) for name in names.split()}


UNARY = {
    **named(F, "relu relu6 elu selu celu gelu silu mish softplus softsign logsigmoid tanhshrink leaky_relu"),
    **named(F, "hardtanh hardsigmoid hardswish hardshrink softshrink"),
    **named(torch, "abs sign sigmoid tanh erf erfc exp expm1 exp2 sqrt rsqrt reciprocal square log log2 log10 log1p"),
    **named(torch, "asin acos atan sinh cosh asinh acosh atanh frac ceil round nan_to_num logit angle"),
    **named(torch.special, "entr ndtr"),
    **{f"power {p}": lambda x, p=p: x**p for p in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5, 5)},
    **{f"{base} to the power": lambda x, base=base: base**x for base in (0, 1, 2)},
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus with a threshold": lambda x: F.softplus(x, 2, 4),
    "threshold": lambda x: F.threshold(x, 1, 5),
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp to a point": lambda x: x.clamp(1, 1),
    "clamp from below": lambda x: x.clamp(min=0),
    "clamp from above": lambda x: x.clamp(max=0),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(0),
    "logit with bounds": lambda x: x.logit(0.25),
    "sinc": lambda x: torch.sinc(x.clamp(-7, 7)),
    "glu": lambda x: F.glu(torch.stack([x, x.flip(0)]), 0),
}
BINARY = {
    **named(torch, "maximum minimum fmax fmin pow atan2 hypot copysign xlogy logaddexp logaddexp2 div fmod remainder"),
    **named(torch, "clamp_min clamp_max"),
    "xlog1py": torch.special.xlog1py,
    "clamp from below": lambda x, y: x.clamp(min=y),
    "clamp between tensors": lambda x, y: x.clamp(y, y.abs().detach() - 1),
    "clamp with both bounds tracked": lambda x, y: x.clamp(y, 1 - y),
    "prelu": lambda x, y: F.prelu(x[None], y),
    "floored division": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "truncated division": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    **{
        name: lambda x, y, loss=loss: loss(x, y, reduction="none")
        for name, loss in named(F, "l1_loss mse_loss smooth_l1_loss huber_loss poisson_nll_loss").items()
    },
    "smooth_l1_loss without a curve": lambda x, y: F.smooth_l1_loss(x, y, reduction="none", beta=0),
    "binary_cross_entropy": lambda x, y: F.binary_cross_entropy(x / 4 + 0.5, y / 4 + 0.5, reduction="none"),
    "binary_cross_entropy_with_logits": lambda x, y: F.binary_cross_entropy_with_logits(x * 99, y, reduction="none"),
    "soft_margin_loss": lambda x, y: F.soft_margin_loss(x * 10, y.detach(), reduction="none"),
    "kl_div": lambda x, y: F.kl_div(x, y.detach().abs(), reduction="none"),
    "margin_ranking_loss": lambda x, y: F.margin_ranking_loss(x, y, torch.ones_like(x), 0.5, reduction="none"),
    "hinge_embedding_loss": lambda x, y: F.hinge_embedding_loss(x, y.detach().sign(), reduction="none"),
}
ALONG_ROWS = {
    **{
        name: lambda x, function=function: function(x, 1)
        for name, function in named(torch, "amax amin max min median prod std var logsumexp cummax cummin").items()
    },
    **{f"{name} of all": function for name, function in named(torch, "max min median prod").items()},
    **{f"norm {p}": lambda x, p=p: torch.linalg.vector_norm(x, p, 1) for p in (0.5, 1, 2, 3, math.inf, -math.inf, -1)},
    **{f"cdist {p}": lambda x, p=p: torch.cdist(x, x.flip(0), p) for p in (0.5, 1, 2, 3, math.inf)},
    **{f"pdist {p}": lambda x, p=p: F.pdist(torch.cat([x, x]), p) for p in (0.5, 1, 2, 3, math.inf)},
    **{
        f"scatter {name} {own}": lambda x, name=name, own=own: x.scatter_reduce(
            1, ROWS.long().abs(), x.flip(1), name, include_self=own
        )
        for name in ("amax", "amin", "mean")
        for own in (True, False)
    },
    "index_fill with a repeated index": lambda x: x.index_fill(1, CLASSES, x[1, 1]),
    "std_mean": lambda x: torch.std_mean(x, 1),
    "sort": lambda x: x.sort(stable=True, descending=True),
    "normalize": F.normalize,
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.flip(0)),
    "cosine_similarity below its epsilon": lambda x: F.cosine_similarity(x, x.flip(0), eps=3),
    "layer_norm": lambda x: F.layer_norm(x, (6,)),
    "rms_norm": lambda x: F.rms_norm(x, (6,)),
    "group_norm": lambda x: F.group_norm(x[None], 6),
    "batch_norm": lambda x: F.batch_norm(x.T, None, None, training=True),
    "max_pool1d": lambda x: F.max_pool1d(x, 3, 1, 1),
    "max_pool2d": lambda x: F.max_pool2d(x[None], 3, 2, 1, ceil_mode=True),
    "max_pool2d with places": lambda x: F.max_pool2d(x[None], 2, 1, dilation=2, return_indices=True),
    "max_pool3d": lambda x: F.max_pool3d(x.view(1, 3, 3, 4), 2, 1),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x[None], (4, 3)),
    **{
        f"grid_sample {mode} {padding} {corners}": lambda x, options=(mode, padding, corners): F.grid_sample(
            x[None, None, :5, :5], x.view(1, 3, 6, 2) / 2, *options
        )
        for mode in ("bilinear", "bicubic")
        for padding in ("zeros", "border", "reflection")
        for corners in (True, False)
    },
}
OF_LOGITS = {
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "cross_entropy": lambda x: F.cross_entropy(x, CLASSES),
    "cross_entropy that ignores a class": lambda x: F.cross_entropy(x, CLASSES, ignore_index=1),
    "cross_entropy that ignores all": lambda x: F.cross_entropy(x, CLASSES * 0, ignore_index=0, reduction="sum"),
    "the mean of no losses": lambda x: F.cross_entropy(x, CLASSES * 0, ignore_index=0),
    "nll_loss": lambda x: F.nll_loss(x, CLASSES),
    "max_pool1d": lambda x: F.max_pool1d(x, 1),
    "attention": lambda x: F.scaled_dot_product_attention(*[ROWS[None, :4]] * 3, x.minimum(x[1, :, None])),
}


def expect_pytorchs_gradients(function, *tensors, reference=None):
    """Each element on its own scale, since a large one would hide the rest."""

    def model_of(function):
        return lambda first, others, _: function(first, *others)

    first, *others = (tensor.clone().requires_grad_() for tensor in tensors)
    sample = Sample(first, tuple(others), {})
    ours, theirs = (
        run_with_gradients(form, sample) for form in (sol.optimize(model_of(function)), model_of(reference or function))
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_number(name):
    expect_pytorchs_gradients(UNARY[name], EDGES)


@pytest.mark.parametrize(
    "name", ["relu", "relu6", "hardtanh", "hardsigmoid", "hardshrink", "softshrink", "angle", "logit with bounds"]
)
def test_a_piecewise_function_at_nan_and_infinity(name):
    expect_pytorchs_gradients(UNARY[name], torch.tensor([math.nan, math.inf, -math.inf, 0.6]).repeat(32))


@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_numbers(name):
    expect_pytorchs_gradients(BINARY[name], *torch.cartesian_prod(STEPS, STEPS).T)


@pytest.mark.parametrize("y", [0, -1])
def test_a_masked_logarithm_that_is_not_finite(y):
    expect_pytorchs_gradients(lambda x: torch.where(x > 0, 0, x.xlogy(torch.full_like(x, y))), STEPS)


# On a GPU, PyTorch leaves it to chance which of several medians it names.
@pytest.mark.parametrize("name", cases(ALONG_ROWS, not_emulated="rms_norm", cpu_only="median"))
def test_rows_with_zeros_and_ties(name):
    expect_pytorchs_gradients(ALONG_ROWS[name], ROWS)


@pytest.mark.parametrize("dim", [None, 1])
def test_aminmax_with_ties(gradients, dim):
    """Older releases of PyTorch have no gradient for it. There, SOL's must be that of amin and amax."""

    def apart(x):
        return x.amin(dim), x.amax(dim)

    lacking = "NotImplemented" in torch.aminmax(torch.ones(1, requires_grad=True))[0].grad_fn.name()
    expect_pytorchs_gradients(lambda x: torch.aminmax(x, dim=dim), ROWS, reference=apart if lacking else None)


@pytest.mark.parametrize("name", OF_LOGITS)
def test_large_and_masked_logits(name):
    expect_pytorchs_gradients(OF_LOGITS[name], LOGITS)
