"""Tensors share memory, and are written, exactly as in PyTorch."""

import pytest
import torch
from torch import nn

import sol
from harness import assert_matches, counting

pytestmark = pytest.mark.drop_in


def parts(x):
    y = x + 1
    y[:, 1] = 0
    y[1:, ::2] += x[:-1, 1::2]
    y.T[2].neg_()
    y.view(-1)[-3:].fill_(9)
    return y


def view_made_before_the_write(x):
    y = x.exp()
    column = y[:, 0]
    before = column * 2
    y.mul_(3)
    return before, column * 2


def by_index_and_mask(x):
    y = x.clone()
    y[:, torch.tensor([0, 2])] = 5.0
    y[x > 0] = -1.0
    y.index_add_(1, torch.tensor([1, 1, 3]), x[:, :3])
    return y


def diagonal(x):
    y = x.T @ x
    y.diagonal().zero_()
    return y


def reshaped_in_place(x):
    y = x * 2
    y.unsqueeze_(0).transpose_(0, 2)
    return y + 1, y


MODELS = {
    "parts": parts,
    "view made before the write": view_made_before_the_write,
    "index and mask": by_index_and_mask,
    "diagonal": diagonal,
    "reshaped in place": reshaped_in_place,
    "the input": lambda x: x.add_(1),
    "part of the input": lambda x: x[:, 1:3].mul_(x[:, :1] + 0).sum(1),
    "views of the input": lambda x: (x.T, x[:, 1], x[:1].expand(3, -1), x + 1),
    "views of one result": lambda x: (y := x.exp(), y[:, 0], y.T, *y.chunk(2, 1)),
    "contiguous": lambda x: (x.T.clone(memory_format=torch.contiguous_format) + 1).T.contiguous(),
    "expanded": lambda x: (y := x.sum(1, keepdim=True).expand(-1, 4), y[:, 2].add_(1), y * 2)[::2],
    "windows": lambda x: (y := x.exp().unfold(1, 2, 1), y[:, 1].zero_(), y + 1)[::2],
    "constant": lambda x: torch.tensor([1.0, 2, 3, 4]).add_(x[0]),
}


def observe(model, x):
    results = model(x)
    tensors = [x, *results] if isinstance(results, tuple) else [x, results]
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    strides = [[stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1] for t in tensors]
    return tensors, strides, [storages.index(storage) for storage in storages], [t is x for t in tensors]


@pytest.mark.parametrize("name", MODELS)
def test_writes_and_views(name, both_settings):
    fast = sol.optimize(MODELS[name])
    with counting() as added:
        for batch in (1, 3, 3, 5):
            x = torch.randn(batch, 4)
            assert_matches(observe(fast, x.clone()), observe(MODELS[name], x.clone()))
    assert added["compiled_calls"] == 4


def test_running_statistics_are_updated_once_a_call():
    sol.config["verify"] = True
    ours, theirs = (
        nn.Sequential(nn.InstanceNorm1d(4, track_running_stats=True), nn.ReLU(), nn.BatchNorm1d(4)) for _ in range(2)
    )
    fast = sol.optimize(ours, [torch.empty(3, 4, 5)])
    for batch in (3, 2, 6):
        x = torch.randn(batch, 4, 5)
        assert_matches((fast(x), ours.state_dict()), (theirs(x), theirs.state_dict()))


def test_inputs_that_come_to_overlap(lenient):
    def model(a, b):
        a.mul_(2)
        return a + b

    fast = sol.optimize(model)
    for start in (4, 2, 0, 4):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        result = fast(ours[:4], ours[start : start + 4])
        assert_matches((result, ours), (model(theirs[:4], theirs[start : start + 4]), theirs))


@pytest.mark.cpu_only
def test_a_failed_check_commits_no_write():
    fast, x = sol.optimize(lambda x, i: x.add_(1)[i]), torch.zeros(3)
    fast(x, torch.tensor([2]))
    with pytest.raises(IndexError):
        fast(x, torch.tensor([3]))
    assert x.tolist() == [2, 2, 2]
