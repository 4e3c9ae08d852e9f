"""SOL's own random numbers, and PyTorch's under framework_rng."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import sol
from harness import assert_matches, assert_same_training, counting, finish, warnings_in

pytestmark = [pytest.mark.usefixtures("gradients"), pytest.mark.drop_in]


def attention(x, **options):
    heads = x.unflatten(2, (4, -1)).transpose(1, 2)
    shared = heads[:, :2] if options.get("enable_gqa") else heads
    return F.scaled_dot_product_attention(heads, shared.cos(), shared.sin(), dropout_p=0.3, **options)


KINDS = {
    "plain": lambda x: F.dropout(x, 0.3),
    "transposed": lambda x: F.dropout(x.transpose(0, 2), 0.3),
    "in place": lambda x: F.dropout(x + 1, 0.3, inplace=True),
    "channels": lambda x: F.dropout1d(x, 0.3),
    "everything": lambda x: F.dropout(x, 1.0) + x,
    "depth": lambda x: torchvision.ops.stochastic_depth(x, 0.3, "row"),
    "attention": attention,
    "causal, grouped attention": lambda x: attention(x, is_causal=True, enable_gqa=True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_pytorchs_own_draws(kind, capsys):
    def script(optimize):
        fast = optimize(KINDS[kind])
        for batch in (3, 5):
            y = fast(x := torch.randn(batch, 19, 24, requires_grad=True))
            yield y, torch.autograd.grad(y.square().sum(), x), torch.rand(1)

    sol.config["framework_rng"] = True
    with counting() as added:
        assert_same_training(script)
    assert (added["compiled_calls"], added["fallback_ops"], warnings_in(capsys)) == (2, 2, [])


@pytest.mark.parametrize("kind", KINDS)
def test_both_passes_draw_what_pytorchs_version_of_the_generator_does(kind):
    """Verification compares the forward pass with that version, and create_graph has it make the gradient."""
    sol.config["verify"] = True
    fast = sol.optimize(KINDS[kind])
    for batch in (3, 5):
        sol.config["strict"] = True
        loss = fast(x := torch.randn(batch, 19, 24, requires_grad=True)).square().sum()
        ours = torch.autograd.grad(loss, x, retain_graph=True)
        sol.config["strict"] = False
        assert_matches(ours, tuple(t.detach() for t in torch.autograd.grad(loss, x, create_graph=True)))


def test_draws_are_even_and_independent():
    fast, x = sol.optimize(lambda x: torch.stack([F.dropout(x, 0.5), F.dropout(x, 0.5)])), torch.ones(512, 512)
    signs = torch.cat([fast(x), fast(x)]) - 1
    limit = 5 / 512
    assert signs.unique().tolist() == [-1, 1]
    assert signs.mean((1, 2)).abs().max() < limit
    assert (torch.corrcoef(signs.flatten(1)) - torch.eye(4)).abs().max() < limit
    shifts = torch.fft.irfft2(torch.fft.rfft2(signs).abs().square()).flatten(1)[:, 1:] / 512**2
    assert shifts.abs().max() < 6 / 512


@pytest.mark.parametrize("seed", [torch.manual_seed, sol.set_seed])
def test_a_seed_and_a_saved_state_repeat_the_draws(seed):
    fast, x = sol.optimize(nn.Dropout()), torch.ones(100)
    seed(5)
    first, state, second = fast(x), torch.get_rng_state(), fast(x)
    seed(5)
    assert torch.equal(fast(x), first)
    fast(x)
    torch.set_rng_state(state)
    assert torch.equal(fast(x), second)
    assert not torch.equal(first, second)


@pytest.mark.slow
def test_a_seed_from_before_pytorch_is_imported(site):
    script = """
import json, sol
sol.set_seed(3)
import torch
print(json.dumps({"y": sol.optimize(torch.nn.Dropout())(torch.ones(40)).tolist()}))
"""
    sol.set_seed(3)
    assert finish(site.python("-c", script))["y"] == sol.optimize(nn.Dropout())(torch.ones(40)).tolist()


@pytest.mark.parametrize(("seed", "error"), [("1", TypeError), (1.5, TypeError), (-1, ValueError), (2**64, ValueError)])
def test_a_bad_seed(seed, error):
    with pytest.raises(error, match="set_seed takes an integer"):
        sol.set_seed(seed)


def test_all_rates_and_smoothings_share_a_plan_and_a_rate_of_0_draws_nothing():
    def model_with(rate, smoothing):
        def model(x, labels):
            mixed = F.scaled_dot_product_attention(x, x, x, dropout_p=rate)
            return F.cross_entropy(F.dropout(mixed, rate)[:, 0] + mixed[:, 1], labels, label_smoothing=smoothing)

        return model

    x, labels = torch.randn(3, 5, 11, requires_grad=True), torch.tensor([1, 7, 3])
    with counting() as added:
        for rate, smoothing in [(0.1, 0.0), (0.4, 0.2), (0.0, 0.1), (0, 0)]:
            model, state = model_with(rate, smoothing), torch.get_rng_state()
            ours = torch.autograd.grad(sol.optimize(model)(x, labels), x)
            assert torch.equal(state, torch.get_rng_state()) == (rate == 0)
            if rate == 0:
                assert_matches(ours, torch.autograd.grad(model(x, labels), x))
    assert added["networks_compiled"] == (1 if x.is_cpu else 4)  # On a GPU, a 0 leaves its work out of the plan.


def test_dropout_with_a_rate_of_0_is_its_argument():
    def writes(x):
        y = x * 2
        F.dropout(y, 0.0).add_(1)
        return y * y

    x = torch.randn(4, requires_grad=True)
    assert_matches(sol.optimize(writes)(x).detach(), writes(x).detach())
    assert sol.optimize(lambda x: (F.dropout(x, 0.0), x * 2))(x)[0] is x
