"""Plans that call PyTorch's own kernels for matmuls, convolutions and attention."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sol

pytestmark = [pytest.mark.usefixtures("gradients", "both_settings"), pytest.mark.drop_in]


@pytest.fixture(autouse=True)
def libraries(settings):
    sol.config["libraries"] = "always"


def calls_in(action):
    before = sol.stats()["library_calls"]
    action()
    return sol.stats()["library_calls"] - before


def with_gradients(function, operands):
    torch.manual_seed(1)
    result = function(*operands)
    slope = torch.linspace(-1, 1, result.numel()).view(result.shape).to(result.dtype)
    return [result, *torch.autograd.grad(result, [t for t in operands if t.requires_grad], slope)]


def require_agreement(function, operands, share=1e-5):
    """Returns the count of library calls in one step."""
    fast = sol.optimize(function)
    for ours, theirs in zip(with_gradients(fast, operands), with_gradients(function, operands), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=share * float(theirs.detach().abs().max()))
    return calls_in(lambda: with_gradients(fast, operands))


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


PRODUCTS = {
    "linear": (F.linear, [(3, 5, 8), (6, 8), (6,)]),
    "transposed": (lambda a, b: a.mT @ b.T, [(8, 5), (6, 8)]),
    "sliced": (lambda a, b: a[:, 1:7] @ b[::2], [(5, 8), (12, 3)]),
    "broadcast": (torch.matmul, [(2, 1, 5, 8), (3, 8, 4)]),
    "vector": (torch.matmul, [(5, 8), (8,)]),
    "einsum": (lambda a, b: torch.einsum("bik,kbj->jbi", a, b), [(2, 5, 8), (8, 2, 3)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_its_two_gradients_are_three_calls(name):
    function, shapes = PRODUCTS[name]
    assert require_agreement(function, leaves(*shapes)) == 3


def test_a_vocabulary_of_an_odd_size_under_autocast(torch_device):
    def logits(x, weight, bias):
        with torch.autocast(torch_device, torch.bfloat16):
            return F.linear(x, weight, bias)

    assert require_agreement(logits, leaves((2, 3, 16), (1031, 16), (1031,)), 2e-2) == 3


CONVOLUTIONS = {
    "strided": (lambda x, w, b: F.conv2d(x, w, b, 2, 1).relu(), [(2, 3, 9, 8), (4, 3, 3, 3), (4,)]),
    "same": (lambda x, w: F.conv2d(x, w, padding="same", dilation=(1, 3)), [(2, 4, 7, 9), (4, 4, 2, 2)]),
    "grouped": (lambda x, w: F.conv1d(x, w, groups=2), [(2, 4, 9), (6, 2, 3)]),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1), [(2, 4, 5, 5), (4, 3, 3, 3)]),
    "volume": (F.conv3d, [(1, 2, 4, 5, 4), (3, 2, 2, 3, 1)]),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_and_its_gradients_are_two_calls(name):
    function, shapes = CONVOLUTIONS[name]
    assert require_agreement(function, leaves(*shapes)) == 2


def attention_case(kind, dtype):
    query, key, value = leaves((2, 13, 4, 16), *[(2, 13, 2 if kind == "grouped" else 4, 16)] * 2, dtype=dtype)
    options = {
        "causal": {"is_causal": True, "scale": 0.3},
        "grouped": {"enable_gqa": True},
        "masked": {"attn_mask": (torch.arange(13) < torch.tensor([[7], [13]])).view(2, 1, 1, 13)},
        "biased": {"attn_mask": torch.randn(1, 4, 13, 13, dtype=dtype, requires_grad=True)},
        "dropped": {"dropout_p": 0.0 if query.is_cpu else 0.3},
    }[kind]
    masks = [options.pop("attn_mask")] if "attn_mask" in options else []

    def attend(query, key, value, *mask):
        heads = [tensor.transpose(1, 2) for tensor in (query, key, value)]
        return F.scaled_dot_product_attention(*heads, *mask, **options).transpose(1, 2).flatten(2)

    return attend, [query, key, value, *masks]


@pytest.mark.not_emulated
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("kind", ["causal", "grouped", "masked", "biased", "dropped"])
def test_attention_takes_pytorchs_kernel_or_else_its_matmuls(kind, dtype, share):
    calls = require_agreement(*attention_case(kind, dtype), share)
    assert calls in ((2, 6) if kind in ("grouped", "biased") else (2,))


@pytest.mark.gpu_only
@pytest.mark.not_emulated
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("kind", ["causal", "dropped"])
def test_attention_follows_the_choice_of_backend(backend, kind):
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
        assert require_agreement(*attention_case(kind, torch.bfloat16), 2e-2) == 2


def test_the_setting_and_a_models_own_flags_decide_and_the_calls_are_shown_apart():
    layer, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).requires_grad_(False), torch.randn(4, 8)
    (fast := sol.optimize(layer))(x)
    assert calls_in(lambda: fast(x)) == 1
    kernels = sol.explain(fast).networks[0].kernels
    assert [(kernel.operators, kernel.launches) for kernel in kernels if kernel.is_library_call] == [("matmul", 1)]
    assert "tanh" in sol.explain(fast).source()

    sol.config["libraries"] = "never"
    assert calls_in(lambda: fast(x)) == 0
    sol.config["libraries"] = "auto"
    assert calls_in(lambda: sol.optimize(layer, determinism=sol.Determinism.PRECISE)(x)) == 0
    assert (calls_in(lambda: fast(x)) > 0) == x.is_cuda
    with pytest.raises(ValueError, match="the nearest is 'always'"):
        sol.config["libraries"] = "allways"


def test_a_matmul_writes_straight_into_a_result_of_another_shape():
    layer, x = nn.Linear(8, 5).requires_grad_(False), torch.randn(2, 3, 8)
    torch.testing.assert_close((fast := sol.optimize(layer))(x), layer(x))
    assert [kernel.is_library_call for kernel in sol.explain(fast).networks[0].kernels] == [True]


def test_a_result_that_pytorch_has_allocated_is_freed_with_its_tensor():
    fast = sol.optimize(nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last).requires_grad_(False))
    x = torch.randn(2, 3, 8, 8)
    fast(x)
    storage = weakref.ref(fast(x).untyped_storage())
    gc.collect()
    assert storage() is None


def test_batch_norm_counts_its_batches_in_place_and_can_still_be_differentiated_twice(lenient):
    theirs = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh())
    ours, x = copy.deepcopy(theirs), torch.randn(2, 3, 6, 6, requires_grad=True)
    curvatures = []
    for model in sol.optimize(ours), theirs:
        (slope,) = torch.autograd.grad((model(x) * model(2 * x)).sum(), x, create_graph=True)
        curvatures += torch.autograd.grad(slope.square().sum(), x)
    torch.testing.assert_close(*curvatures, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
