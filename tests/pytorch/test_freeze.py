import pytest
import torch
from torch import nn

import sol
from harness import Lambda, assert_matches, assert_same_training, counting, gradients_of, resident_bytes


@pytest.fixture(autouse=True)
def freeze(settings):
    sol.config["freeze"] = True


def block():
    def normed(*arguments, **options):
        norm = nn.BatchNorm2d(arguments[1])
        for values in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
            values.uniform_(0.5, 1.5)
        return nn.Sequential(nn.Conv2d(*arguments, **options), norm, nn.SiLU())

    layers = [normed(3, 48, 3, 2), normed(48, 48, 3, padding=1), normed(48, 48, 5, groups=48), normed(48, 32, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)).eval()


def kernels_of(fast):
    return [kernel for network in sol.explain(fast).networks for kernel in network.kernels]


def test_batch_norm_is_folded_and_weights_are_packed_once():
    model = block()
    fast = sol.optimize(model)
    for batch in (2, 5, 1):
        x = torch.randn(batch, 3, 33, 33)
        assert_matches(fast(x), model(x))
    each_call = " ".join(kernel.operators for kernel in kernels_of(fast) if kernel.seconds)
    once = " ".join(kernel.operators for kernel in kernels_of(fast) if not kernel.seconds)
    assert {"pack", "sqrt", "mul"} <= set(once.split())
    assert {"pack", "sqrt", "mul"}.isdisjoint(each_call.split())


@pytest.mark.parametrize("frozen", [True, False])
def test_an_inverted_residual_block_is_one_kernel(frozen):
    sol.config["freeze"] = frozen
    sol.config["autotuning"] = frozen
    layers = [nn.Conv2d(16, 72, 1), nn.Conv2d(72, 72, 3, 2, 1, groups=72), nn.Conv2d(72, 24, 1)]
    model = nn.Sequential(*(part for conv in layers for part in (conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU6())))
    fast = sol.optimize(model.eval())
    for batch in (3, 1):
        x = torch.randn(batch, 16, 45, 39).contiguous(memory_format=torch.channels_last) * 9
        x[0, 5, 20, 7] = torch.nan
        assert_matches(fast(x), model(x))
    assert {kernel.operators.count("conv") for kernel in kernels_of(fast)} == {0, 3}


def test_changes_that_pytorch_counts_are_still_seen():
    model, other, x = block(), block(), torch.randn(2, 3, 33, 33)
    fast = sol.optimize(model)
    fast(x), fast(x)
    with counting() as added:
        model.load_state_dict(other.state_dict())
        assert_matches(fast(x), other(x))
        model[0][0].weight.data = torch.randn_like(model[0][0].weight)
        assert_matches(fast(x), model(x))
    assert added == {"compiled_calls": 2}


def fused_step(model, fast, x):
    weight = model[0][0].weight
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], 0.1, fused=True).step()


def in_training_mode(call):
    def change(model, fast, x):
        model.train()
        call(model, fast)(x * 3 + 1)
        model.eval()

    return change


@pytest.mark.parametrize(
    "change", [fused_step, in_training_mode(lambda model, _: model), in_training_mode(lambda _, fast: fast)]
)
def test_changes_that_pytorch_does_not_count_are_seen_by_old_plans_and_new_ones(change):
    model, x = block(), torch.randn(2, 3, 33, 33)
    fast = sol.optimize(model)
    for later in (x, x.contiguous(memory_format=torch.channels_last)):
        before = fast(x)
        change(model, fast, x)
        assert_matches(fast(later), model(later))
        assert not torch.allclose(before, model(x))


def test_a_write_through_data_is_seen_once_freeze_is_off():
    model, x = nn.Linear(8, 16), torch.randn(5, 8)
    fast = sol.optimize(model)
    before = fast(x)
    model.weight.data.mul_(2)
    assert torch.equal(fast(x), before)
    assert_matches(sol.optimize(model)(x), model(x))
    sol.config["freeze"] = False
    assert_matches(fast(x), model(x))


def test_equal_layers_around_a_fallback_keep_their_own_weights(lenient):
    model = Lambda(lambda m, x: m.b(torch.special.i0(m.a(x))), a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    fast, x = sol.optimize(model), torch.randn(5, 16)
    with counting() as added:
        assert_matches([fast(x), fast(x)], [model(x)] * 2)
    assert added["compiled_calls"] == added["fallback_ops"] == 2


def test_what_the_model_writes_or_draws_is_not_frozen():
    def step(m, x):
        m.total.add_(1)
        return x @ m.total + nn.functional.dropout(m.weight, 0.5).sum()

    model = Lambda(step, weight=nn.Parameter(torch.randn(64, 64)))
    model.register_buffer("total", torch.zeros(4, 16))
    fast, x = sol.optimize(model), torch.eye(4)
    noise = {float(fast(x)[0, 0]) - call for call in (1, 2, 3)}
    assert len(noise) == 3
    model.weight.zero_()
    assert_matches(fast(x), torch.full((4, 16), 4.0))


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model, x = block(), torch.randn(2, 3, 33, 33)
        assert_matches(sol.optimize(model)(x), model(x))


def test_training_takes_no_notice(gradients):
    def script(optimize):
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        fast, optimizer, x = optimize(model), torch.optim.SGD(model.parameters(), 0.1), torch.randn(5, 8)
        for _ in range(2):
            fast(x).sum().backward()
            optimizer.step()
            with torch.no_grad():
                yield gradients_of(model), fast(x)

    assert_same_training(script)


def test_a_models_plans_share_their_packed_weights():
    model = nn.Linear(4096, 4096)
    fast = sol.optimize(model)
    fast(torch.randn(2, 4096))
    before = resident_bytes()
    for shape in ((2, 3, 4096), (2, 3, 2, 4096)):
        x = torch.randn(shape)
        assert_matches(fast(x), model(x))
    assert len(sol.explain(fast).networks) == 3
    assert resident_bytes() - before < model.weight.nbytes
