"""The precisions "int8" and "int4", and sol.calibrate, on PyTorch's models."""

import copy
import math

import pytest
import torch
from torch import nn

import sol
from harness import Lambda, assert_matches, counting, full, resident_bytes, warnings_in
from sol._core.quantization.audit import fault_in

pytestmark = [pytest.mark.drop_in, pytest.mark.slow]


def error_of(result, expected):
    return float((result - expected).norm() / expected.norm())


def perceptron(width=96):
    return nn.Sequential(nn.Linear(width, 128), nn.GELU(), nn.Linear(128, 67)).eval()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2))
        self.branch = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.ReLU6(), nn.Conv2d(32, 32, 3, padding=1)
        )
        self.head = nn.Conv2d(32, 70, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.branch(x)).relu()).mean((2, 3))


def report_of(fast):
    return sol.explain(fast).quantization[-1]


@pytest.mark.parametrize(("precision", "most", "share"), [("int8", 0.02, 0.28), ("int4", 0.15, 0.17)])
def test_the_cost_is_small_and_is_shown(precision, most, share, both_settings, capsys):
    model = perceptron()
    sol.config["precision"] = precision
    fast = sol.optimize(model)
    errors = [error_of(fast(x), model(x)) for x in (torch.randn(rows, 96) for rows in (40, 1, 3))]
    assert all(1e-4 < error < most for error in errors)
    assert f"2 layers in {precision}, and its result is {errors[0]:.2%} from" in capsys.readouterr().err
    assert [(layer.name, layer.weights) for layer in report_of(fast).layers] == [("0", precision), ("2", precision)]
    assert "changes most" in repr(sol.explain(fast))
    assert 0 < sol.explain(fast).networks[-1].prepacked_bytes < share * 4 * 128 * (96 + 80)


def test_int8_is_the_arithmetic_that_the_manual_describes(torch_device):
    model, x = nn.Linear(64, 80, bias=False), torch.randn(9, 64)
    scales = model.weight.abs().amax(1, keepdim=True) / 127
    weights, rounded = (model.weight / scales).round() * scales, x
    if torch_device == "cpu":
        low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
        step = (high - low) / 255
        zero = (-low / step).round()
        rounded = (((x / step).round() + zero).clamp(0, 255) - zero) * step
    sol.config["precision"] = "int8"
    assert_matches(sol.optimize(model)(x), rounded @ weights.T, 1e-5)


@pytest.mark.parametrize("precision", ["int4", full("int8")])
def test_a_size_need_be_no_multiple_of_the_group(precision):
    model, x = perceptron(45), torch.randn(2, 7, 45)
    sol.config["precision"] = precision
    assert 1e-4 < error_of(sol.optimize(model)(x), model(x)) < 0.15


@pytest.mark.parametrize(("precision", "value"), [("int8", math.nan), ("int4", math.inf)])
def test_weights_that_are_not_finite_name_their_layer(precision, value):
    model = perceptron()
    model[2].weight[3, 5] = value
    sol.config["precision"] = precision
    with pytest.raises(sol.Error, match="layer 2 has weights that are NaN or infinite"):
        sol.optimize(model)(torch.randn(4, 96))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_row_that_is_not_finite_spoils_only_its_own_result(precision):
    model, x = perceptron(), torch.randn(5, 96)
    sol.config["precision"] = precision
    fast = sol.optimize(model)
    clean = fast(x)
    x[1, 7], x[2, 9], x[3] = math.nan, math.inf, 0
    result = fast(x)
    assert torch.equal(result[[0, 4]], clean[[0, 4]])
    assert not result[1:3].isfinite().any()
    assert error_of(result[3], model(x)[3]) < 0.15


def test_changed_weights_are_quantized_again():
    model, x = perceptron(), torch.randn(4, 96)
    sol.config["precision"] = "int8"
    fast = sol.optimize(model)
    fast(x)
    model.load_state_dict(perceptron().state_dict())
    assert error_of(fast(x), model(x)) < 0.02


def test_the_precision_lists_apply():
    model, x = nn.Sequential(nn.Conv1d(8, 16, 3), nn.Linear(32, 32)), torch.randn(2, 8, 34)
    sol.config["precision"], sol.config["precision::never"] = "int8", ["conv"]
    (fast := sol.optimize(model))(x)
    assert [layer.name for layer in report_of(fast).layers] == ["1"]


def test_a_call_with_gradients_says_that_it_computes_in_floats(gradients, capsys):
    model, x = perceptron(), torch.randn(4, 96)
    sol.config["precision"] = "int8"
    assert_matches(sol.optimize(model)(x), model(x))
    assert ["takes no notice of the precision int8" in line for line in warnings_in(capsys)] == [True]


def test_verification_tells_a_wrong_plan_from_rounding():
    exact = torch.randn(50, 50)
    plain, right = (exact + 0.01 * torch.randn_like(exact) for _ in range(2))
    assert fault_in([right], [plain], [exact], 1e-4) is None
    assert "differs" in fault_in([right * 1.05], [plain], [exact], 1e-4)
    assert "differs" in fault_in([right.index_fill(0, torch.tensor([3]), math.nan)], [plain], [exact], 1e-4)


@pytest.mark.cpu_only
def test_calibration_keeps_a_convolutional_network_in_bytes(both_settings):
    model, x = Residual().eval(), torch.randn(4, 3, 12, 12)
    sol.config["precision"] = "int8"
    sol.calibrate(fast := sol.optimize(model), [torch.randn(4, 3, 12, 12) for _ in range(3)])
    with counting() as added:
        assert 1e-4 < error_of(fast(x), model(x)) < 0.02
    assert added["compiled_calls"] == 1
    assert {layer.inputs for layer in report_of(fast).layers} == {"int8, static"}
    *inner, _ = [each for each in sol.explain(fast).networks[-1].kernels if "conv" in each.operators]
    assert [each.output[:2] for each in inner] == ["u8"] * 3
    assert torch.equal(copy.deepcopy(fast)(x), clean := fast(x))
    x[1, 2, 3, 4], x[2, 0, 0, 0] = math.nan, math.inf
    assert fast(x)[1:3].isnan().all()
    assert torch.equal(fast(x)[[0, 3]], clean[[0, 3]])


@pytest.mark.parametrize("has_run", [True, full(False)])
@pytest.mark.parametrize("changed", ["stem.1.weight", full("stem.0.weight"), full("branch.2.bias")])
def test_a_calibration_ends_when_a_weight_changes(changed, has_run, capsys):
    model, x = Residual().eval(), torch.randn(4, 3, 12, 12)
    sol.config["precision"] = "int8"
    sol.calibrate(fast := sol.optimize(model), [x])
    if has_run:
        fast(x)
    model.get_parameter(changed).mul_(5)
    assert all(error_of(fast(x), model(x)) < 0.02 for _ in range(2))
    assert ["have changed since sol.calibrate" in line for line in warnings_in(capsys)] == [True]


@pytest.mark.parametrize("precision", [pytest.param("int8", marks=pytest.mark.cpu_only), "int4"])
def test_calibration_smooths_outliers(precision):
    model, loud = nn.Linear(128, 96), torch.ones(128).index_fill(0, torch.tensor([3, 70]), 60)
    model.weight /= loud.sqrt()
    x, *batches = (torch.randn(32, 128) * loud for _ in range(4))
    sol.config["precision"] = precision
    before = error_of((fast := sol.optimize(model))(x), model(x))
    sol.calibrate(fast, batches)
    assert error_of(fast(x), model(x)) < 0.6 * before


@pytest.mark.full
def test_the_layer_that_suffers_most_keeps_more_bits():
    layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(4))
    layers[2].weight[:, 32:] = -layers[2].weight[:, :32].flip(1) + 0.01 * layers[2].weight[:, 32:]
    layers[2].weight[:, 0] += 1
    layers[2].weight[:, 1] -= 1
    model = Lambda(lambda self, x: torch.stack([layer(x) for layer in self.layers]), layers=layers)
    half = torch.randn(64, 32)
    half[:, 1] = half[:, 0]
    x = torch.cat([half, half.flip(1)], 1)  # Its terms nearly cancel in that layer, and its errors do not.
    sol.config["precision"] = "int4"
    sol.calibrate(fast := sol.optimize(model), [x])
    fast(x)
    assert [layer.weights for layer in report_of(fast).layers] == ["int4", "int4", "int8", "int4"]


def test_a_calibration_that_fails_says_why_and_changes_nothing():
    model, x = perceptron(), torch.randn(4, 96)
    sol.config["precision"] = "int8"
    before = (fast := sol.optimize(model))(x)
    with pytest.raises(ValueError, match="no batches"):
        sol.calibrate(fast, [])
    for useless, cause in ((x[:0], "no samples"), (x * 0, "only zeros")):
        with pytest.raises(ValueError, match=cause):
            sol.calibrate(fast, [useless])
    with pytest.raises(TypeError, match="list of batches"):
        sol.calibrate(fast, x)
    with pytest.raises(ValueError, match="found no layer to quantize"):
        sol.calibrate(model, [x])
    with pytest.raises(sol.Error, match="layer 0 gets inputs that are NaN"):
        sol.calibrate(fast, [x, x / 0])
    assert torch.equal(fast(x), before)


@pytest.mark.full
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_language_model_generates_with_its_cache(precision, defaults):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=300, tie_word_embeddings=True, **sizes)
    ).eval()
    options = {
        "max_new_tokens": 6,
        "min_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    sol.config["precision"] = precision
    with counting() as added:
        made = sol.optimize(model).generate(torch.randint(3, 300, (2, 9)), **options)
    assert (added["compiled_calls"], added["eager_calls"]) == (6, 0)
    assert 1e-4 < error_of(torch.stack(made.logits, 1), model(made.sequences).logits[:, 8:-1]) < 0.2


def test_the_first_calls_checks_keep_no_memory(defaults):
    sol.config["precision"] = "int8"
    model, x = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 64)).eval(), torch.randn(16384, 64)
    sol.optimize(model)(x[:9])
    before = resident_bytes()
    (fast := sol.optimize(model))(x)
    assert resident_bytes() - before < 1.5 * sol.explain(fast).networks[0].inference_bytes
