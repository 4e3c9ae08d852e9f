"""Each case runs at three batch sizes on one plan, and must match PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sol
from harness import assert_matches, cases, counting, requests

pytestmark = pytest.mark.drop_in

NAN, INF = float("nan"), float("inf")


def check(model, make):
    fast = sol.optimize(model)
    with counting() as added:
        for batch in (2, 1, 5):
            args = make(batch)
            assert_matches(fast(*args), model(*args), 1e-5)
    assert (added["compiled_calls"], requests(added)) == (3, 1)


def in_place(x):
    y = x * 2
    y += 1
    y.mul_(x).clamp_(-1, 2).masked_fill_(x > 1, 7)
    return torch.zeros_like(x).copy_(y[:, :1]).relu_(), (x + 0).flatten(1).sigmoid_(), (x + 0).fill_(2)


ON_IMAGES = {
    "unary": lambda x: (-x, x.abs(), x.exp(), x.tanh(), x.erf(), x.sigmoid(), x.floor(), x.square(), x.reciprocal()),
    "roots": lambda x: (x.sqrt(), x.log(), x.abs().rsqrt(), x**3, x**-2, x.abs() ** 0.5, x**0, x.isnan()),
    "activations": lambda x: [
        f(x) for f in (F.relu, F.relu6, F.gelu, F.silu, F.hardswish, F.hardsigmoid, F.leaky_relu)
    ],
    "more activations": lambda x: (F.gelu(x, approximate="tanh"), F.hardtanh(x, -0.5, 2), F.leaky_relu(x, 0.2)),
    "binary": lambda x: (
        x + x[:, :1],
        torch.sub(x, x[..., :1], alpha=3),
        1 - x,
        2 / x,
        x * 0.3,
        x.maximum(-x),
        x.min(-x),
    ),
    "clamps": lambda x: (
        x.clamp(min=0.1),
        x.clamp(max=-0.1),
        x.clamp(-1, 1),
        x.clamp(x[:, :1], x[:, 1:2]),
        x.clamp_min(0),
    ),
    "comparisons": lambda x: (x > 0, x <= x.mT.mT, (x >= 1) | (x < -1), ~(x == 0) & (x != 1), (x > 0).logical_xor(x)),
    "selection": lambda x: (torch.where(x > 0, x, 0.5), x.masked_fill(x < 0, -INF), x.tril(), x.triu(2)),
    "conversions": lambda x: (
        (x * 9).long(),
        (x * 9).int().float(),
        x.bool(),
        (x > 0) * 3,
        (x > 0).type_as(x),
        x.abs().byte(),
    ),
    "sums": lambda x: (
        x.sum(),
        x.sum((0, 2)),
        x.mean(-1, keepdim=True),
        x.mean((2, 3)),
        (x > 0).sum(1),
        x.var(1),
        x.std(),
    ),
    "extremes": lambda x: (
        x.amax(1),
        x.amin((0, 3)),
        x.max(),
        *x.min(2),
        x.argmax(),
        x.argmin(1),
        (x > 2).any(1),
        x.all(),
    ),
    "softmax": lambda x: (x.softmax(1), x.softmax(-1), x.softmax(0), x.log_softmax(2)),
    "reshapes": lambda x: (
        x.exp().view(x.size(0), -1),
        x.exp().reshape(-1, 7),
        x.exp().unflatten(1, (2, 3)).flatten(2),
    ),
    "permutes": lambda x: ((x + 1).permute(0, 3, 1, 2).contiguous(), (x + 1)[:, None].squeeze(1).transpose(0, 2)),
    "moves": lambda x: ((x + 1).movedim((0, 3), (2, 0)), (x + 1).swapaxes(1, 3)),
    "slices": lambda x: (
        x[:, 1:5:2] + 1,
        x[..., -3:] + 1,
        x[-1] + 1,
        x[:, :99, 2] + 1,
        x.narrow(2, -4, 3) + 1,
        x[:, 4:2] + 1,
    ),
    "splits": lambda x: (*x.exp().chunk(4, 1), *x.exp().split([2, 5], 3), *x.exp().split(4, 2), *x.exp().unbind(1)),
    "joins": lambda x: (
        torch.cat([x, x * 2]),
        torch.cat([x, x[..., :2]], -1),
        torch.stack([x, -x], 2),
        x.repeat(2, 1, 2, 1),
    ),
    "padding": lambda x: (F.pad(x, (1, 2)), F.pad(x, (-1, 2, 3, -2, 0, 1), value=0.5)),
    "factories": lambda x: (
        x.new_ones(x.shape[0], 2),
        torch.full_like(x, 2.5),
        torch.arange(x.shape[0], 20, 3),
        torch.tensor([1, 2]) + 1,
    ),
    "sizes as numbers": lambda x: (x / x.shape[0], x + x.numel(), x * x.size(-1) ** -0.5),
    "indexing": lambda x: (
        x[:, [3, -1]],
        x[:, [0, 1], :, [2, 3]],
        x.index_select(2, torch.tensor([4, 0])),
        x.gather(1, x.argmax(1, True)),
    ),
    "products": lambda x: (
        x @ x.mT,
        x @ x[0, 0].T,
        x[0, 0] @ x.mT,
        x @ x[0, 0, 0],
        torch.addmm(x[0, 0, 0], x[:, 0, :, 0], x[0, 0]),
    ),
    "max pools": lambda x: (
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, 2, ceil_mode=True),
        F.max_pool2d(x, 2, 1, dilation=2),
        F.max_pool1d(x[:, 0], 2),
    ),
    "average pools": lambda x: (
        F.avg_pool2d(x, 2),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.avg_pool2d(x, 4, 3, 1, ceil_mode=True),
    ),
    "adaptive pools": lambda x: (
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (4, 3)),
        F.adaptive_avg_pool2d(x, (9, 10)),
    ),
    "attention": lambda x: (
        F.scaled_dot_product_attention(x, x.sigmoid(), x[..., :3]),
        F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.2),
        F.scaled_dot_product_attention(x, x, x, x[:, :1, :, :1] > 0),
        F.scaled_dot_product_attention(x, x[:, :, :7], x[:, :, :7], x),
    ),
    "in place": in_place,
}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_functions(name):
    check(ON_IMAGES[name], lambda batch: [torch.randn(batch, 6, 9, 7)])


LAYERS = {
    "linear": (lambda: nn.Linear(37, 21), [37]),
    "linear over tokens": (lambda: nn.Linear(37, 21, bias=False), [19, 37]),
    "conv": (lambda: nn.Conv2d(5, 13, 3, padding=1), [5, 11, 9]),
    "strided conv": (lambda: nn.Conv2d(3, 8, (7, 5), (2, 3), (3, 1), (1, 2)), [3, 20, 23]),
    "grouped conv": (lambda: nn.Conv2d(6, 21, 3, groups=3), [6, 9, 9]),
    "depthwise conv": (lambda: nn.Conv2d(7, 14, 3, 2, 1, groups=7), [7, 21, 20]),
    "same conv": (lambda: nn.Conv2d(4, 4, 3, padding="same", dilation=2), [4, 8, 8]),
    "channels-last conv": (lambda: nn.Conv2d(9, 11, 3).to(memory_format=torch.channels_last), [9, 8, 8]),
    "1-D conv": (lambda: nn.Conv1d(4, 9, 5, 2), [4, 50]),
    "3-D conv": (lambda: nn.Conv3d(2, 5, 3, padding=1), [2, 4, 5, 6]),
    "batch norm": (lambda: nn.BatchNorm2d(5), [5, 4, 3]),
    "plain batch norm": (lambda: nn.BatchNorm1d(5, affine=False), [5]),
    "layer norm": (lambda: nn.LayerNorm([4, 11]), [3, 4, 11]),
    "group norm": (lambda: nn.GroupNorm(2, 6), [6, 5, 5]),
    "rms norm": (lambda: nn.RMSNorm(11), [3, 11]),
}


@pytest.mark.parametrize("name", cases(LAYERS, not_emulated="rms norm"))
def test_layers(name):
    build, shape = LAYERS[name]
    layer = build().eval()
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5)
    check(layer, lambda batch: [torch.randn(batch, *shape)])


def test_integers():
    def model(a, b):
        return a * a + b, a - 3, a / b, a & 5, a.sum(), a > 0.5, -a, a.abs().amax(1), b * 200

    check(
        model, lambda n: [torch.randint(-(2**31), 2**31, (n, 9), dtype=torch.int32), torch.randint(1, 9, (n, 1)).byte()]
    )


def test_a_number_out_of_an_integer_tensors_range():
    check(
        lambda x: (x == -1, x > 256, x.int() < 2**32, x == torch.tensor(511)),
        lambda n: [torch.full((n, 2), 255).byte()],
    )


@pytest.mark.parametrize("fill", [0.7, 100.1, 10000.1])
def test_a_constant_row_normalises_to_zeros(fill):
    assert not sol.optimize(lambda x: F.layer_norm(x, [67], eps=1e-12))(torch.full((2, 67), fill)).any()


def test_special_values():
    def model(x):
        return x * 0, x.relu(), x.clamp(-1, 1), x.amin(1), x.argmin(1), x.softmax(1), x.sigmoid(), F.max_pool1d(x, 2)

    special = torch.tensor([[1, NAN, 2, 3], [-INF] * 4, [INF, 0, -0.0, 1], [300, -300, 300, 0], [-INF, 1, 2, 3]])
    check(model, lambda batch: [special[:batch]])


@pytest.mark.cpu_only
@pytest.mark.parametrize("index", [-1, 10, 2**40])
def test_an_index_out_of_range_raises_as_in_pytorch(index):
    model = nn.Embedding(10, 3)
    fast = sol.optimize(model)
    good = torch.tensor([[0, 9]])
    fast(good)
    with pytest.raises(IndexError):
        fast(torch.tensor([[0, index]]))
    assert_matches(fast(good), model(good))
