"""Autograd's graph for a compiled call connects what PyTorch's own does."""

import pytest
import torch
from torch import nn

from harness import Lambda, assert_same_training, gradients_of

pytestmark = [pytest.mark.drop_in, pytest.mark.usefixtures("gradients", "both_settings")]

VIEWS = {
    "reshape": lambda h: h.view(-1, 2, 3),
    "transpose": lambda h: h.T,
    "slice": lambda h: h[:, 1:4],
    "itself": lambda h: h,
}


def layers():
    return {"trunk": nn.Linear(4, 6), "left": nn.Linear(6, 2), "right": nn.Linear(6, 2)}


@pytest.mark.parametrize("view", VIEWS)
def test_a_result_that_is_used_further_has_a_gradient(view):
    def forward(m, x):
        shown = VIEWS[view](m.trunk(x).tanh())
        return shown, shown.sin().sum(0)

    def script(optimize):
        model = optimize(Lambda(forward, **layers()))
        for batch in (3, 5):
            shown, score = model(torch.randn(batch, 4))
            shown.retain_grad()
            yield torch.autograd.grad(score.sum(), shown, retain_graph=True)
            (score.sum() + shown.square().sum()).backward()
            yield shown.grad, gradients_of(model)

    assert_same_training(script)


def test_an_argument_that_is_written_and_then_used_has_a_gradient():
    def script(optimize):
        model = optimize(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)))
        leaf = torch.randn(3, 4, requires_grad=True)
        yield torch.autograd.grad(model(x := leaf * 2).sum(), [x, leaf])

    assert_same_training(script)


def test_a_tensor_that_needs_gradients_only_after_a_write():
    def forward(x, y):
        plain, shown = y * 1, (x * 2).T
        before = plain * 3
        plain += shown.T
        return shown, before, plain

    def script(optimize):
        x = torch.randn(3, 6, requires_grad=True)
        yield torch.autograd.grad(optimize(forward)(x, torch.randn(3, 6))[2].sin().sum(), x)

    assert_same_training(script)


def test_a_term_that_two_sets_of_results_share():
    def forward(x):
        shifted = x + 0.5
        gate = x * shifted.tanh()
        return gate, shifted.mean(0) - gate, x + shifted.mean(0)

    def script(optimize):
        model, x = optimize(forward), torch.randn(3, 6, requires_grad=True)
        for used in (1, 2, 0):
            yield torch.autograd.grad(model(x)[used].sum(), x)

    assert_same_training(script)


@pytest.mark.cpu_only
def test_a_run_that_is_taken_back_leaves_an_argument_its_history():
    def forward(x):
        x *= 3
        return x * 2 if x.sum() > 0 else x.sin()

    def script(optimize):
        model = optimize(forward)
        for sign in (1.0, -1.0, 1.0):
            leaf = torch.full((2,), sign, requires_grad=True)
            yield torch.autograd.grad(model(leaf + 0).sum(), leaf)

    assert_same_training(script)


def test_each_head_has_a_backward_pass_of_its_own():
    def script(optimize):
        model = optimize(Lambda(lambda m, x: (m.left(x).exp(), m.right(x).exp()), **layers()))
        for head in model(torch.randn(3, 6)):
            head.sum().backward()
            yield gradients_of(model)

    assert_same_training(script)


@pytest.mark.parametrize("used", [0, 1, 2])
def test_what_a_pass_does_not_reach_gets_none_and_no_hook_hears_of_it(used):
    def forward(m, x):
        hidden = m.trunk(x).relu()
        return m.left(hidden), m.right(hidden.detach()), hidden.mean()

    def script(optimize):
        model, heard = optimize(Lambda(forward, **layers())), []
        for name, parameter in model.named_parameters():
            parameter.register_hook(lambda _, name=name: heard.append(name))
        model(torch.randn(3, 4))[used].sum().backward()
        yield gradients_of(model), sorted(heard)

    assert_same_training(script)


@pytest.mark.parametrize("layer", [nn.Identity(), nn.LayerNorm(6), nn.BatchNorm1d(6), nn.BatchNorm1d(6).eval()])
def test_weights_that_are_clipped_between_the_passes(layer):
    def script(optimize):
        first = nn.Linear(4, 6)
        model = optimize(nn.Sequential(first, type(layer)(6).train(layer.training), nn.Tanh(), nn.Linear(6, 1)))
        loss = model(torch.randn(5, 4)).square().sum()
        for parameter in model.parameters():
            parameter.data.clamp_(-0.05, 0.05)
        loss.backward()
        yield [parameter.grad for parameter in model.parameters() if parameter is not first.bias]

    assert_same_training(script, 1e-3)


@pytest.mark.parametrize("order", [1, -1])
def test_results_that_share_only_a_weight_have_backward_passes_of_their_own(order):
    def script(optimize):
        layer = nn.Linear(4, 4)
        model = optimize(lambda x: (layer(x).square().sum(), layer(x * 2).exp().sum(), layer.weight.square().sum()))
        for result in model(torch.randn(3, 4))[::order]:
            result.backward()
            yield gradients_of(layer)

    assert_same_training(script)
