"""Training steps on a GPU, where the host never waits."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sol
from sol.pytorch.execute.cuda_graphs import StageGraphs

pytestmark = [pytest.mark.usefixtures("gradients", "both_settings"), pytest.mark.drop_in, pytest.mark.gpu_only]


class Tagger(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(50, 16), nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(rate), nn.GELU(), nn.Linear(16, 5)
        )

    def forward(self, tokens, labels):
        return F.cross_entropy(self.layers(tokens), labels)


def batch():
    return torch.randint(50, (12,)), torch.randint(5, (12,))


def step(model, tokens, labels):
    loss = model(tokens, labels)
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


def test_a_step_neither_waits_nor_copies_from_the_host():
    fast, given = sol.optimize(Tagger(0.5)), batch()
    step(fast, *given)
    before = sol.stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [step(fast, *given)[0] for _ in range(6)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(set(map(float, losses))) == 6
    grown = {name for name, count in sol.stats().items() if count != before[name]}
    assert grown == {"compiled_calls", "library_calls"}


def test_stages_replay_as_graphs_with_each_steps_own_values(monkeypatch):
    captures, capture = [], StageGraphs._capture
    monkeypatch.setattr(StageGraphs, "_capture", lambda *given: captures.append(capture(*given)) or captures[-1])
    theirs = Tagger()
    fast, given = sol.optimize(ours := copy.deepcopy(theirs)), batch()
    for _ in range(12):
        for tensor, new in zip(given, batch(), strict=True):
            tensor.copy_(new)
        torch.testing.assert_close(step(fast, *given), step(theirs, *given), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert len(captures) >= 2
    assert all(captures)


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_step_survives_the_users_own_capture(rate):
    theirs = Tagger(rate)
    fast, given = sol.optimize(copy.deepcopy(theirs)), batch()
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(fast, *given)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(fast, *given)
    losses = set()
    for _ in range(3):
        if not rate:
            given[0].copy_(batch()[0])
        graph.replay()
        losses.add(float(results[0]))
        if not rate:
            torch.testing.assert_close(results, step(theirs, *given), rtol=1e-4, atol=1e-5)
    assert len(losses) == 3


def test_a_check_of_sizes_alone_waits_once_and_one_of_values_keeps_its_plan_out_of_a_capture(lenient):
    def counted(x):
        positions = torch.arange(len(x), device=x.device)
        return x * 2 if (positions.diff() == 1).all() and (positions < 6).all() else x * 3

    def signed(x):
        return x * 2 if torch.cuda.is_current_stream_capturing() or (x > 0).all() else x * 3

    x, fast = torch.ones(5), [sol.optimize(counted), sol.optimize(signed)]
    assert [float(each(x)[0]) for each in fast] == [2, 2]
    before = sol.stats()["compiled_calls"]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [each(x) for each in fast]
    assert sol.stats()["compiled_calls"] == before + 1
    graph.replay()
    assert [float(each[0]) for each in (*results, fast[0](torch.ones(7)), fast[1](-x))] == [2, 2, 3, -3]


@pytest.mark.parametrize("bad", [50, -1, 2**40])
def test_a_bad_index_changes_nothing_and_raises_at_the_next_call(bad):
    fast, (tokens, labels) = sol.optimize(model := Tagger()), batch()
    expected = step(fast, tokens, labels)
    state, spoilt = copy.deepcopy(model.state_dict()), tokens.clone()
    spoilt[3] = bad
    assert fast(spoilt, labels).isnan()
    with pytest.raises(IndexError, match="an index was out of range in an earlier call"):
        fast(tokens, labels)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(step(fast, tokens, labels), expected)


def test_a_bad_index_gives_no_plausible_prediction():
    layers, tokens = Tagger().layers.eval(), batch()[0]
    fast = sol.optimize(lambda tokens: layers(tokens).argmax(1))
    assert torch.equal(fast(tokens), layers(tokens).argmax(1))
    assert fast(tokens + 50).tolist() == [-(2**63)] * len(tokens)
    with pytest.raises(IndexError):
        fast(tokens)


@pytest.mark.not_emulated
def test_a_later_call_that_has_no_memory_goes_to_pytorch(lenient, monkeypatch):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    (fast := sol.optimize(layer))(x)
    before = sol.stats()["eager_calls"]
    with monkeypatch.context() as patch:
        patch.setattr("sol.pytorch.execute.allocators._empty_on_current_gpu", lambda *_: torch.empty(2**45))
        result = fast(x)
    torch.testing.assert_close(result, layer(x))
    torch.testing.assert_close(fast(x), result)
    assert sol.stats()["eager_calls"] == before + 1


@pytest.mark.not_emulated
def test_logits_of_more_than_2_to_the_31_elements():
    rows = 17000
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("it needs 30 GB on the card")

    def loss(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight), labels)

    x, weight = (torch.randn(n, 16, dtype=torch.bfloat16, requires_grad=True) for n in (rows, 128256))
    labels = torch.randint(128256, (rows,))
    results = [sol.optimize(loss)(x, weight, labels), loss(x, weight, labels)]
    for ours, theirs in zip(*([each, *torch.autograd.grad(each, (x, weight))] for each in results), strict=True):
        assert (ours - theirs).float().norm() <= 0.03 * theirs.float().norm()
