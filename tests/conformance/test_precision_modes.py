import copy

import pytest
import torch
from torch import nn

import sol
from harness import assert_matches, counting, gradients_of
from sol._core.precision import OPERATORS

MODES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float16_acc32": torch.float16}


def network():
    layers = [nn.Conv2d(4, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32), nn.MaxPool2d(2), nn.Flatten(2)]
    return nn.Sequential(*layers, nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)).eval()


@pytest.mark.slow
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_results_are_near_and_keep_their_dtype(mode, freeze):
    model, x = network(), torch.randn(3, 4, 12, 12)
    fast = sol.optimize(model)
    exact = fast(x)
    sol.config["precision"], sol.config["freeze"], sol.config["verify"] = mode, freeze, True
    result = fast(x)
    assert_matches(result, model(x), 4 * torch.finfo(MODES[mode]).eps)
    assert not torch.equal(result, exact)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("mode", MODES)
def test_operands_are_rounded_and_sums_as_the_accumulator_says(mode, rows):
    model, x, low = nn.Linear(64, 48, bias=False), torch.randn(rows, 64), MODES[mode]
    sol.config["precision"] = mode
    fast = sol.optimize(model)
    product = x.to(low).float() @ model.weight.to(low).float().T

    def is_rounded(result):
        return torch.equal(result, result.to(low).float())

    assert is_rounded(fast(x)) == (mode == "float16")
    sol.config["precision::accumulators"] = {"matmul": "float32"}
    assert_matches(fast(x), product, 1e-6)
    sol.config["precision::accumulators"] = {"matmul": str(low).removeprefix("torch.")}
    assert is_rounded(fast(x))


def test_the_lists_can_be_changed():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Softmax(1)), torch.randn(6, 32) * 5
    fast = sol.optimize(model)
    exact = fast(x)
    sol.config["precision"] = "bfloat16"
    sol.config["precision::never"] = [*sol.config["precision::never"], "matmul"]
    assert "matmul" not in sol.config["precision::always"]
    assert torch.equal(fast(x), exact)
    sol.config["precision::always"] = ["softmax"]
    assert {"conv", "matmul"} <= set(sol.config["precision::never"])
    assert_matches(fast(x), model[0](x).bfloat16().float().softmax(1), 1e-5)


def test_the_daemon_knows_every_operator_of_the_lists():
    sol.config["precision"], sol.config["precision::always"] = "bfloat16", OPERATORS
    x = torch.randn(40)
    assert_matches(sol.optimize(torch.neg)(x), -x.bfloat16().float(), 0)


def test_other_dtypes_are_left_alone():
    model, x = nn.Linear(16, 16).double(), torch.randn(5, 16, dtype=torch.float64)
    sol.config["precision"] = "bfloat16"
    assert_matches(sol.optimize(model)(x), model(x), 1e-13)


def test_gradients_are_near_and_keep_their_dtype(gradients):
    model = nn.Sequential(nn.Conv2d(4, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(256, 8))
    twin, x = copy.deepcopy(model), torch.randn(6, 4, 6, 6)
    sol.config["precision"] = "bfloat16"
    with counting() as added:
        sol.optimize(model)(x).square().sum().backward()
    twin(x).square().sum().backward()
    assert added["compiled_calls"] == 1
    assert_matches(gradients_of(model), gradients_of(twin), 2e-2)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("precision", "bf16", "nearest is 'bfloat16'"),
        ("precision", torch.bfloat16, "nearest is 'bfloat16'"),
        ("precision::always", ["conv2d"], "nearest is 'conv'"),
        ("precision::never", "conv", "a list of operators"),
        ("precision::accumulators", {"conv": "float"}, "unknown dtype"),
        ("precision::accumulators", ["conv"], "a dict"),
    ],
)
def test_mistakes_raise_at_once_and_change_nothing(key, value, message):
    before = dict(sol.config)
    with pytest.raises(ValueError, match=message):
        sol.config[key] = value
    assert dict(sol.config) == before
