"""What libraries pass to their models and do in them: opaque arguments, masks, stored tensors and custom operators."""

import copy
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend

import sol
from harness import Lambda, assert_matches, assert_same_training, counting, gradients_of, requests, warnings_in

pytestmark = [pytest.mark.drop_in, pytest.mark.usefixtures("both_settings")]


def batch_of(number):
    batch = types.SimpleNamespace(x=torch.randn(3, 4), array=np.full(3, number), names=[f"{number}.jpg", "b.jpg"])
    batch.extras = weakref.ref(Lambda), {number}, iter(range(number))
    return batch


def test_arguments_that_the_model_only_passes_on_need_no_new_trace(monkeypatch):
    def model(batch):
        if batch.array is not None and isinstance(batch.array, np.ndarray) and not hasattr(batch.array, "to_dense"):
            batch.y = batch.x.exp()
        return {"names": batch.names, "extras": batch.extras, "y": batch.y * 2}

    fast = sol.optimize(model)
    for number in range(3):
        array = (batch := batch_of(number)).array
        result = fast(batch)
        assert_matches(result["y"], batch.x.exp() * 2)
        assert batch.array is array and result["names"] is batch.names and type(batch.names) is list
        assert result["extras"][1] == {number} and result["extras"][1] is batch.extras[1]
        monkeypatch.setattr("sol.pytorch.dispatch.tracing.record", None)


def swallowing(batch):
    try:
        return torch.from_numpy(batch.array)
    except TypeError:
        return 0


LOOKS = {
    "attribute": lambda batch: int(batch.array.sum()),
    "item": lambda batch: int(batch.array[0]),
    "membership": lambda batch: 1 in batch.extras[1],
    "conversion": lambda batch: torch.tensor(batch.array).sum().item(),
    "buffer": lambda batch: int(swallowing(batch).sum()),
    "class": lambda batch: type(batch.array) is np.ndarray,
}


@pytest.mark.parametrize("look", LOOKS)
def test_a_model_that_looks_inside_one_is_not_traced(look):
    sol.config["strict"] = True
    with pytest.raises(sol.Error, match=r"looks inside argument 0\.(array|extras\[1\]).*test_idioms\.py:\d+"):
        sol.optimize(lambda batch: batch.x * LOOKS[look](batch))(batch_of(1))


@pytest.mark.parametrize("constant", [torch.strided, NotImplemented, SDPBackend.MATH, object()])
def test_a_constant_that_is_tested_by_identity_is_not_taken_for_opaque(constant):
    sol.config["strict"] = True
    with pytest.raises(sol.Error, match="arguments of class"):
        sol.optimize(lambda x, given: x * (given is constant))(torch.ones(3), constant)


def test_a_list_of_strings_that_the_model_reads_is_guarded():
    fast = sol.optimize(lambda batch: batch.x * int(batch.names[0][0]))
    for batch in map(batch_of, (2, 3, 2)):
        assert_matches(fast(batch), batch.x * int(batch.names[0][0]))


def written_through_a_mask(x):
    y, mask = x.clone(), x[:, 0] > 0
    with torch.no_grad():
        y[mask] = x[mask].cumsum(0)
    mask.logical_not_()
    return x[mask] * 2, y


MASKS = {
    "elements": lambda x: (x * 2)[x > 0].exp().cumsum(0),
    "rows": lambda x: x[x[:, 0] > 0] @ x.T,
    "columns": lambda x: x.T[:, x[:, 0] > 0].sum(0),
    "beside an index": lambda x: x[x[:, 0] > 0, torch.zeros((), dtype=torch.int64)].tanh(),
    "nonzero": lambda x: x.relu()[None].nonzero().flip(0) + 1,
    "where": lambda x: x[torch.where(x > 0)] + torch.argwhere(x > 0).sum(1),
    "masked_select": lambda x: x.masked_select(x[:, :1] > 0) * 2,
    "mean": lambda x: (chosen := x[x > 0]).sum() / chosen.shape[0] ** 0.5,
    "equal masks": lambda x: x[x[:, 0] > 0].exp() + x.cos()[x[:, 0] > 0] * x[x[:, 0] > 0],
    "write": written_through_a_mask,
}


@pytest.mark.parametrize(
    ("name", "libraries"),
    [*((name, "auto") for name in MASKS), ("nonzero", "always"), ("mean", "always"), ("rows", "never")],
)
def test_sizes_from_masks_are_variable(name, libraries, gradients):
    sol.config["libraries"] = libraries

    def script(optimize):
        model = optimize(MASKS[name])
        for rows in (9, 12, 20, 15):
            x = torch.randn(rows, 4)
            x[:2, 0], x[2:4, 0] = 1, -1
            result = model(x.requires_grad_())
            first = result[0] if isinstance(result, tuple) else result
            yield result, first.stride(), torch.autograd.grad(first.sum(), x) if first.requires_grad else None

    with counting() as added:
        assert_same_training(script)
    assert (added["compiled_calls"], added["fallback_ops"]) == (4, 0) and requests(added) == 2 + (name == "write")


def changed_between_two_masks(x):
    y = x[:, 0].clone()
    first = x[y > 0]
    y.neg_()
    return first, x[y > 0], x[x[:, 0] > 0.5], x[x[:, 1] > 0.5], x[x[:, 1] < 0.5]


def test_masks_that_differ_share_nothing():
    fast = sol.optimize(changed_between_two_masks)
    for x in (torch.randn(rows, 4) for rows in (30, 40)):
        assert_matches(fast(x), changed_between_two_masks(x))


@pytest.mark.parametrize("name", ["elements", "rows", "nonzero", "write"])
def test_a_mask_may_select_nothing_one_element_or_all(name):
    fast, one = sol.optimize(MASKS[name]), -torch.ones(3, 4)
    one[1, 0] = 2
    for x in (-torch.ones(3, 4), one, torch.rand(3, 4), torch.randn(3, 4), -torch.ones(3, 4), torch.ones(0, 4)):
        assert_matches(fast(x), MASKS[name](x))


@pytest.mark.cpu_only
def test_a_mask_of_another_shape_raises_as_in_pytorch():
    fast = sol.optimize(lambda x, mask: x[mask] * 2)
    fast(torch.ones(4), torch.ones(4, dtype=torch.bool))
    with pytest.raises(IndexError, match="shape of the mask"):
        fast(torch.ones(4), torch.ones(3, dtype=torch.bool))


NORMS = {
    "spectral": nn.utils.parametrizations.spectral_norm,
    "weight": nn.utils.parametrizations.weight_norm,
    "spectral by hook": nn.utils.spectral_norm,
    "weight by hook": nn.utils.weight_norm,
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", NORMS)
def test_normalized_weights_compile_whole(norm, gradients):
    def script(optimize):
        plain = nn.Sequential(NORMS[norm](nn.Conv1d(4, 6, 3)), nn.Tanh(), NORMS[norm](nn.Linear(3, 2)))
        model, optimizer = optimize(plain), torch.optim.SGD(plain.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (model(torch.randn(2, 4, 5)).square().sum() + model(torch.randn(2, 4, 5)).sum()).backward()
            optimizer.step()
            yield gradients_of(plain), list(plain.buffers()), vars(plain[0]).get("weight")

    with counting() as added:
        assert_same_training(script)
    assert (added["compiled_calls"], added["fallback_ops"], requests(added)) == (6, 0, 1)


def remembering(module, x):
    module.state = torch.tanh(module.layer(x) + (0 if module.state is None else module.state))
    return module.state * 2


def with_a_grid(module, x):
    if module.shape != x.shape:
        module.grid, module.shape = torch.arange(x.shape[1]) / 2, x.shape
    return x + module.grid


def test_a_state_in_an_attribute_is_carried_and_can_be_reset(capsys):
    plain = Lambda(remembering, layer=nn.Linear(4, 4), state=None)
    fast = sol.optimize(copy.deepcopy(plain))
    with counting() as added:
        for step in range(8):
            if step == 5:
                plain.state = fast.state = None
            x = torch.randn(3, 4)
            assert_matches((fast(x), fast.state), (plain(x), plain.state))
    assert added["compiled_calls"] >= 7 and requests(added) <= 3 and warnings_in(capsys) == []


def test_a_cache_that_follows_the_inputs_size_needs_no_plan_for_each(capsys):
    plain = Lambda(with_a_grid, shape=None, grid=None)
    fast = sol.optimize(copy.deepcopy(plain))
    with counting() as added:
        for length in (3, 3, 5, 5, 7, 9, 9, 3, 11, 11):
            x = torch.randn(2, length)
            assert_matches((fast(x), fast.grid, tuple(fast.shape)), (plain(x), plain.grid, tuple(plain.shape)))
    assert added["compiled_calls"] >= 9 and requests(added) <= 3 and warnings_in(capsys) == []
    assert type(fast.shape) is torch.Size


def test_a_state_that_is_deleted_to_reset_it(capsys):
    def summing(module, x):
        module.total = x + module.total if hasattr(module, "total") else x * 1
        return module.total.exp()

    plain, fast = Lambda(summing), sol.optimize(Lambda(summing))
    for step in range(12):
        x = torch.randn(3, 4)
        assert_matches(fast(x), plain(x))
        if step % 3 == 2:
            del plain.total, fast.total
    assert warnings_in(capsys) == []


@pytest.mark.parametrize("reads_it", [False, True])
def test_a_stored_tensor_does_not_tie_a_call_to_the_one_before(reads_it, gradients):
    def forward(module, x):
        before = module.penalty.detach() if reads_it else 0
        module.penalty = module.layer.weight.square().sum() + x.mean()
        return (module.layer(x) + before).sum()

    fast, inputs = sol.optimize(Lambda(forward, layer=nn.Linear(4, 4), penalty=torch.zeros(()))), []
    for step in range(8):
        x = torch.randn(3, 4)
        inputs.append(weakref.ref(x))
        loss = fast(x)
        if step < 3:
            loss.backward()
            fast.penalty.backward()
    assert [each() is None for each in inputs[:-1]] == [True] * 7


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_tensor_that_a_hook_replaces_before_each_call_is_traced_a_few_times_only(gradients, monkeypatch):
    def script(optimize):
        plain = nn.utils.spectral_norm(nn.Linear(4, 4))
        model = optimize(plain)
        for step in range(6):
            if step == 3 and model is not plain:
                monkeypatch.setattr("sol.pytorch.dispatch.tracing.record", None)
            model(torch.randn(3, 4)).square().sum().backward()
            yield gradients_of(plain)

    assert_same_training(script)


def test_sizes_that_the_model_keeps_as_keys_are_plain_integers():
    def caching(module, x):
        if x.shape not in module.cache:
            module.cache[x.shape] = module.cache[x.shape[0], "rows"] = module.cache[len(x)] = torch.ones(x.shape)
        return x + module.cache[x.shape]

    fast = sol.optimize(Lambda(caching, cache={}))
    fast(torch.ones(3, 4))
    shape, pair, rows = fast.cache
    assert [type(shape), *map(type, (shape[0], pair[0], rows))] == [torch.Size, int, int, int]


@torch.library.custom_op("everyday::cube", mutates_args=())
def cube(x: torch.Tensor, scale: float) -> torch.Tensor:
    return x**3 * scale


cube.register_autograd(
    lambda context, gradient: (gradient * 3 * context.saved_tensors[0] ** 2 * context.scale, None),
    setup_context=lambda ctx, inputs, output: (ctx.save_for_backward(inputs[0]), setattr(ctx, "scale", inputs[1])),
)


@pytest.mark.slow
def test_a_custom_operator_is_a_library_call_with_its_gradient(gradients, capsys):
    models = []

    def script(optimize):
        plain = Lambda(lambda m, x: m.b(cube(m.a(x).tanh(), 0.5)), a=nn.Linear(4, 4), b=nn.Linear(4, 2))
        models.append(optimize(plain))
        for batch in (3, 5):
            models[-1](torch.randn(batch, 4)).square().sum().backward()
            yield gradients_of(plain)

    sol.config["libraries"] = "never"
    with counting() as added:
        assert_same_training(script)
    assert (added["compiled_calls"], added["library_calls"], added["fallback_ops"]) == (2, 2, 0)
    explanation = sol.explain(models[-1])
    assert [each.operator for each in explanation.library_calls] == ["everyday::cube"] and not explanation.fallbacks
    assert warnings_in(capsys) == []
