"""Recurrent layers, which are loops in a plan, and Python's loops, which are unrolled and share their kernels."""

import copy
import time

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import sol
from harness import Lambda, assert_matches, assert_same_training, counting, gradients_of, interrupted_after, requests

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 7, 2, batch_first=True),
    "bidirectional gru": lambda: nn.GRU(5, 7, 2, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(5, 7, proj_size=3, bias=False, bidirectional=True),
    "rnn": lambda: nn.RNN(5, 7, nonlinearity="relu"),
}
# PyTorch warns that oneDNN has no kernel for it.
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def total_of(results):
    return sum((x * x.cos()).sum() for x in torch.utils._pytree.tree_leaves(results) if x.is_floating_point())


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_trains_compiled_at_any_length(name, both_settings):
    def script(optimize):
        model = LAYERS[name]()
        fast = optimize(model)
        for batch, length in ((3, 4), (2, 9), (4, 1), (5, 6)):
            x = torch.randn(batch, length, 5, requires_grad=True)
            total_of(results := fast(x)).backward()
            yield results, x.grad, gradients_of(model)

    with torch.enable_grad(), counting() as added:
        assert_same_training(script)
    assert (added["compiled_calls"], added["fallback_ops"], requests(added)) == (4, 0, 2)


def test_dropout_between_layers_is_drawn_in_each_call():
    model, x = nn.LSTM(4, 32, 2, dropout=0.5), torch.randn(6, 3, 4)
    fast = sol.optimize(model)
    (first, (hidden, _)), (second, _) = fast(x), fast(x)
    assert not torch.equal(first, second)
    assert_matches(hidden[0], model(x)[1][0][0])
    model.dropout = 1.0
    assert_matches(fast(x), model(x))


def through_packing(model, x, lengths):
    packed, state = model.layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
    return pad_packed_sequence(packed, padding_value=-1.0), packed.data, state


@pytest.mark.parametrize("name", ["lstm", "bidirectional gru"])
def test_packed_sequences_have_variable_lengths(name, both_settings):
    def script(optimize):
        model = Lambda(through_packing, layer=LAYERS[name]())
        fast = optimize(model)
        for _ in range(6):
            x = torch.randn(12, 4, 5, requires_grad=True)
            total_of(results := fast(x, torch.randint(1, 13, (4,)))).backward()
            yield results, x.grad, gradients_of(model)

    with torch.enable_grad(), counting() as added:
        assert_same_training(script)
    assert (added["compiled_calls"], added["fallback_ops"], requests(added)) == (6, 0, 1)


def test_a_packed_sequence_is_an_argument():
    model = LAYERS["bidirectional gru"]()
    fast = sol.optimize(model)
    for lengths in ((5, 3, 2), (7, 7, 1), (2, 2, 2)):
        packed = pack_sequence([torch.randn(length, 5) for length in lengths])
        assert_matches(fast(packed), model(packed))


@pytest.mark.parametrize("lengths", [(2, 5), (3, 0)])
def test_wrong_lengths_raise_pytorchs_error(lenient, lengths):
    model = Lambda(lambda m, x, lengths: m.layer(pack_padded_sequence(x, lengths))[1], layer=nn.GRU(5, 3))
    fast, x = sol.optimize(model), torch.randn(6, 2, 5)
    fast(x, torch.tensor([4, 2]))
    with pytest.raises(RuntimeError, match=r"sorted in decreasing order|greater than 0"):
        fast(x, torch.tensor(lengths))


def filled(steps, _cell):
    def function(x):
        history, state = x.new_zeros(8, steps, 16), x
        for step in range(steps):
            history[:, step] = state = state.tanh()
        return history

    return function


def unbound(_steps, _cell):
    def function(x):
        state = 0
        for row in x.unbind(1):
            state = (state + row).tanh()
        return state

    return function


def stacked(steps, cell):
    def function(x):
        states = [x[:, 0] * 0]
        for step in range(steps):
            states.append(cell(x[:, step], states[-1]))
        return torch.stack(states[1:], 1)

    return function


def reading_back(steps, _cell):
    def function(x):
        history = torch.zeros_like(x)
        for step in range(1, steps):
            history[:, step] = torch.tanh(history[:, step - 1] + x[:, step])
        return history

    return function


def averaged(steps, _cell):
    def function(x):
        means = [x[:, 0]]
        for step in range(1, steps):
            means.append(means[-1] + (x[:, step] - means[-1]) / (step + 1))
        return torch.stack(means, 1)

    return function


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("loop", [reading_back, averaged])
def test_steps_that_read_back_or_count_share_kernels(loop, trains):
    function, x = loop(70, None), torch.randn(8, 70, 16, requires_grad=trains)
    fast = sol.optimize(function)
    with torch.set_grad_enabled(trains):
        ours, theirs = (torch.autograd.grad(total_of(each(x)), x) if trains else each(x) for each in (fast, function))
    assert_matches(ours, theirs)
    assert len(sol.explain(fast).networks[0].kernels) <= 25


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("loop", [filled, unbound, stacked])
def test_the_steps_of_an_unrolled_loop_share_kernels_and_memory(loop, trains):
    cell, kernels, memory = nn.RNNCell(16, 16).requires_grad_(trains), [], []
    for steps in (40, 41, 160):
        function, x = (
            loop(steps, cell),
            torch.randn((8, 16) if loop is filled else (8, steps, 16), requires_grad=trains),
        )
        fast = sol.optimize(function)
        with torch.set_grad_enabled(trains), counting() as added:
            ours, theirs = fast(x), function(x)
            if trains:
                ours, theirs = ((y.detach(), torch.autograd.grad(total_of(y), x)) for y in (ours, theirs))
        assert_matches(ours, theirs)
        [network] = sol.explain(fast).networks
        assert len(network.kernels) <= 20
        kernels.append(added["kernels_compiled"])
        memory.append(network.training_bytes or network.inference_bytes)
    assert trains or kernels[1:] == [0, 0]
    assert memory[2] <= 4.2 * memory[0]


def test_the_gradients_of_many_results_meet_in_one_buffer():
    def rows(x):
        return [row.exp() for row in x.unbind(1)]

    fast, x = sol.optimize(rows), torch.randn(3, 40, 8, requires_grad=True)
    with torch.enable_grad():
        for used in (slice(None), slice(3, 9, 2)):
            assert_matches(*(torch.autograd.grad(total_of(each(x)[used]), x) for each in (fast, rows)))
    assert not [kernel for kernel in sol.explain(fast).networks[0].kernels if "pad" in kernel.operators]


def append(cache, position, x):
    cache.index_copy_(1, position, x)
    return cache.sum(1, keepdim=True)


def test_a_cache_is_written_in_place_and_only_if_the_position_is_right(both_settings):
    fast, ours = sol.optimize(append), torch.zeros(2, 9, 4)
    theirs = copy.deepcopy(ours)
    for position in (0, 1, 8):
        arguments = torch.tensor([position]), torch.randn(2, 1, 4)
        assert_matches((fast(ours, *arguments), ours), (append(theirs, *arguments), theirs))
    [network] = sol.explain(fast).networks
    assert "copy" not in [network.kernels[launch.kernel].operators for launch in network.launches]
    sol.config["strict"] = False
    with pytest.raises(IndexError):
        fast(ours, torch.tensor([9]), torch.randn(2, 1, 4))
    assert_matches(ours, theirs)


def test_a_write_in_place_is_seen_by_autograd():
    fast, x = sol.optimize(lambda x: x.mul_(2).sum()), torch.randn(4)
    for _ in range(3):
        with torch.enable_grad():
            product = torch.ones(4, requires_grad=True) * x
        fast(x)
        with torch.enable_grad(), pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


@pytest.mark.slow
def test_ctrl_c_ends_a_call_between_two_steps():
    model = nn.GRU(1, 2048)
    fast = sol.optimize(Lambda(lambda m, x: m.layer(x)[1], layer=model))
    for length in (2, 3):
        fast(torch.randn(length, 1, 1))
    x, start = torch.randn(30_000, 1, 1), time.monotonic()
    fast(x[:600])
    whole = (time.monotonic() - start) * 50
    start = time.monotonic()
    with interrupted_after(0.1):
        fast(x)
    assert time.monotonic() - start < whole / 2
    assert_matches(fast(x[:5]), model(x[:5])[1])
