"""A plan is reused at other sizes only where the model's Python would do the same."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sol
from harness import assert_matches, counting, requests

pytestmark = pytest.mark.drop_in


def caught(compute):
    try:
        return compute()
    except ZeroDivisionError:
        return -1


DEPENDS_ON_THE_BATCH = {
    "comparison": lambda x: x + 1 if x.shape[0] > 3 else x - 1,
    "equality": lambda x: x + 1 if x.size(0) == 1 else x - 1,
    "parity": lambda x: x + 1 if x.exp().size(0) % 2 else x - 1,
    "len": lambda x: x * len(x),
    "float": lambda x: x / math.sqrt(x.shape[0]) + x.shape[0] / 3,
    "range": lambda x: sum(x[i] * i for i in range(x.shape[0])),
    "iteration": lambda x: torch.stack([row * 2 for row in x]),
    "lookup": lambda x: x * {2: 5.0}.get(x.shape[0], 1.0),
    "text": lambda x: x * int(f"{x.shape[0]}0"),
    "isinstance": lambda x: x + 1 if isinstance(x.shape[0], int) else x - 1,
    "type": lambda x: x + 1 if type(x.shape[0]) is int else x - 1,
    "type, indirectly": lambda x: x + (kind := type(x.shape[0]), -x, abs(x), x * 2)[1 + (kind is int)],
    "numel by name": lambda x, numel=torch.numel: x / numel(x),
    "vmap": lambda x: torch.vmap(lambda column: column / column.shape[0], in_dims=1)(x),
    "caught division by zero": lambda x: x * caught(lambda: 12 // (x.shape[0] - 2)),
    "size as a narrow integer": lambda x: x.to(torch.int8).clamp(max=x.shape[0]) + x.shape[0] * 50,
    "meshgrid": lambda x: sum(torch.meshgrid(x[:, 0], x[0], indexing="xy")),
    "composite": lambda x: torch.kron(x, x),
    "tolist": lambda x: x * sum((x[:, 0] > 0).tolist()),
    "is_contiguous": lambda x: x + 1 if (x.T * 2).is_contiguous() else x - 1,
    "stride": lambda x: x * x.T.contiguous().stride(0),
    "identity": lambda x: x + 1 if F.dropout(x.float(), training=False) is x else x - 1,
    "slice that is whole at first": lambda x: x[:5] * 2,
    "slice from the end": lambda x: x[-3:] * 2,
    "slice by size": lambda x: x[: x.shape[0] // 2] * 2,
    "squeeze": lambda x: (x * 2).squeeze(),
    "chunk": lambda x: (x * 2).chunk(3),
    "split": lambda x: (x * 2).split(2),
    "numel": lambda x: x * torch.numel(x) + x.shape.numel(),
    "tensor of sizes": lambda x: x.sum() * torch.tensor(x.shape),
    "size in the result": lambda x: (x + 1, x.shape, x.size(0)),
    "max": lambda x: x * max(x.shape),
    "window": lambda x: F.avg_pool1d(x.T, x.shape[0]),
}


@pytest.mark.parametrize("name", DEPENDS_ON_THE_BATCH)
def test_python_that_depends_on_the_batch(name):
    model = DEPENDS_ON_THE_BATCH[name]
    fast = sol.optimize(model)
    for batch in (2, 1, 3, 8, 4, 2):
        x = torch.randn(batch, 4)
        assert_matches(fast(x), model(x))


def requests_for(fast, model, shapes):
    made = []
    for shape in shapes:
        x = torch.randn(shape)
        with counting() as added:
            assert_matches(fast(x), model(x))
        made.append(requests(added))
    return made


def test_another_dimension_becomes_variable_once_it_has_changed():
    model = nn.Sequential(nn.Conv2d(3, 5, 3, 2), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    shapes = [(1, 3, 9, 9), (4, 3, 9, 9), (1, 3, 12, 15), (2, 3, 31, 8)]
    assert requests_for(sol.optimize(model), model, shapes) == [1, 0, 1, 0]


def test_vdims_can_fix_the_batch():
    model = nn.Linear(3, 5)
    assert requests_for(sol.optimize(model, vdims=[False]), model, [(1, 3), (2, 3), (1, 3), (0, 3)]) == [1, 1, 0, 1]


def test_vdims_counts_only_the_dimensions_that_can_vary():
    model = nn.Conv2d(3, 5, 3)
    shapes = [(1, 3, 9, 9), (2, 3, 12, 9), (2, 3, 7, 15), (4, 3, 5, 6)]
    assert requests_for(sol.optimize(model, vdims=[True, True, True]), model, shapes) == [1, 0, 0, 0]
    assert requests_for(sol.optimize(model, vdims=[True, True]), model, shapes) == [1, 0, 1, 0]
    assert requests_for(sol.optimize(model, vdims=[True, True, False]), model, shapes) == [1, 0, 1, 1]
    assert requests_for(sol.optimize(model, vdims=[False, True, True]), model, shapes) == [1, 1, 0, 1]


def test_height_and_width_stay_apart_though_they_changed_together():
    model = nn.Conv2d(3, 5, 3)
    assert requests_for(sol.optimize(model), model, [(1, 3, 9, 9), (1, 3, 12, 12), (1, 3, 7, 15)]) == [1, 1, 0]


def test_the_message_of_an_assertion_fixes_no_size():
    def model(x):
        torch._assert(x.dim() == 2, f"got {x.shape}, with {x.shape[0]} rows")
        return x + 1

    assert requests_for(sol.optimize(model), model, [(2, 3), (4, 3)]) == [1, 0]


def test_arguments_whose_sizes_were_equal_by_chance():
    def model(a, b):
        return a.sum(0) + b.mean(0), a[:, :1] * b.T[:1]

    fast = sol.optimize(model)
    for rows in [(3, 3), (3, 5), (1, 1), (4, 1), (2, 2)]:
        args = [torch.randn(count, 4) for count in rows]
        assert_matches(fast(*args), model(*args))


def test_a_batch_that_must_equal_a_parameters_size():
    weight = torch.randn(3, 4)
    fast = sol.optimize(lambda x: x + weight)
    for batch in (3, 1):
        x = torch.randn(batch, 4)
        assert_matches(fast(x), x + weight)
    with pytest.raises(RuntimeError, match="must match"):
        fast(torch.randn(2, 4))


def test_a_model_that_chokes_on_symbolic_sizes_gets_plain_ones():
    def model(x):
        return x * len(json.dumps(x.shape[0]))

    assert requests_for(sol.optimize(model), model, [(2, 3), (4, 3), (2, 3)]) == [1, 1, 0]


def test_recording_again_repeats_no_effect(lenient):
    seen = []

    def model(x):
        seen.append({"shape": tuple(x.shape)})
        return x * len(seen) * len(json.dumps(x.shape[0]))

    assert sol.optimize(model)(torch.ones(1)).item() == 1
    sol.optimize(lambda x: seen.append({"shape": tuple(x.shape)}))(torch.ones(2))
    assert json.dumps(seen) == '[{"shape": [1]}, {"shape": [2]}]'


def test_a_variable_integer_that_does_not_fit_raises():
    fast, x = sol.optimize(lambda x, n: x.clone().fill_(n)), torch.zeros(2, dtype=torch.uint8)
    assert [fast(x, n)[0] for n in (1, 2, 255)] == [1, 2, 255]
    with pytest.raises(RuntimeError, match="overflow"):
        fast(x, 300)


def test_recording_leaves_pytorch_as_it_was():
    before = dict(vars(torch.Tensor)), torch.numel
    sol.optimize(lambda x: x[:1] + x.shape[0])(torch.ones(2))
    assert (dict(vars(torch.Tensor)), torch.numel) == before
    # This fails once Python takes tensors for sequences.
    assert torch.tensor([torch.tensor(1.0), nn.Parameter(torch.tensor(2.0))]).tolist() == [1, 2]


def test_a_write_after_contiguous_which_copies_only_at_some_sizes(lenient):
    def model(x):
        y = x.T * 1
        y.contiguous().add_(1)
        return y

    fast = sol.optimize(model)
    for batch in (1, 3, 1):
        x = torch.randn(batch, 3)
        assert_matches(fast(x), model(x))


def test_python_that_reads_an_inputs_layout():
    fast, whole = sol.optimize(lambda x: x * x.stride(1) + x.storage_offset()), torch.randn(2, 12)
    for x in (whole[:, :8:2], whole[:, ::3], whole[:, 1::3]):
        assert_matches(fast(x), x * x.stride(1) + x.storage_offset())
