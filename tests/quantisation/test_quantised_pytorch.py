"""Models that torchao or torch.ao has quantized."""

import pytest
import torch
import torchao.quantization as ao
from torch import nn

import sol
from harness import assert_matches, full

pytestmark = pytest.mark.slow

GROUPS = ao.PerGroup(32)
RECIPES = {
    "int8": (ao.Int8DynamicActivationInt8WeightConfig, "integer_matmul", 0.3),
    "int8 weights": (ao.Int8WeightOnlyConfig, "dequantize", 0.3),
    "int4 weights": (lambda: ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=GROUPS), "unpack", 0.18),
    "int4": (
        lambda: ao.Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=GROUPS),
        "unpack",
        0.18,
    ),
}


def assert_runs_on(model, operator, share):
    fast = sol.optimize(model)
    for rows in (1, 20):
        x = torch.randn(2, rows, 128)
        assert_matches(fast(x), model(x))
    network = sol.explain(fast).networks[-1]
    assert any(operator in kernel.operators for kernel in network.kernels)
    assert network.prepacked_bytes < share * 4 * 128 * 64


def with_torchao(recipe):
    model = nn.Sequential(nn.Linear(128, 64), nn.ReLU()).eval()
    ao.quantize_(model, RECIPES[recipe][0]())
    return model


@pytest.mark.parametrize("recipe", RECIPES)
def test_torchao(recipe):
    model, (_, operator, share) = with_torchao(recipe), RECIPES[recipe]
    assert_runs_on(model, operator.replace("unpack", "dequantize"), share)  # It keeps each 4-bit code in a byte.
    sol.config["freeze"] = True
    assert_runs_on(model, operator, share)


def test_frozen_codes_follow_a_checkpoint_that_is_loaded():
    model, x = with_torchao("int8"), torch.randn(3, 128)
    sol.config["freeze"] = True
    (fast := sol.optimize(model))(x)
    for later in (x, x[None]):
        model.load_state_dict(with_torchao("int8").state_dict())
        assert_matches(fast(later), model(later))


@pytest.mark.parametrize("config", ["default_dynamic_qconfig", full("per_channel_dynamic_qconfig")])
def test_dynamic_linear_layers(config, both_settings):
    model = nn.Sequential(nn.Linear(128, 64), nn.ReLU()).eval()
    quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear: getattr(torch.ao.quantization, config)})
    assert_runs_on(quantized, "integer_matmul", 0.3)
