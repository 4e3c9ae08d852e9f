"""Language models under "int8" and "int4": their error, their bytes, their cache and their memory."""

import copy
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import sol
from harness import counting
from language_models import language_model
from sol.pytorch.base.mapped import release_mapped

MOST_ERROR = {"int8": 0.03, "int4": 0.3}


def logits_of(model, tokens, lengths=(9, 1, 1, 1)):
    cache = transformers.DynamicCache(config=model.config)
    return torch.cat([model(part, cache=cache).logits for part in tokens.split(lengths, 1)], 1).float(), cache


def error_of(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def check_error(name, precision, dtype=torch.float32):
    widths = {"n_embd": 128} if name == "gpt2" else {"hidden_size": 128, "head_dim": 32, "intermediate_size": 160}
    model, tokens = (
        language_model(name, dtype, initializer_range=0.03, vocab_size=500, **widths),
        torch.randint(2, 300, (2, 12)),
    )
    sol.config["precision"] = precision
    with counting() as added:
        logits, cache = logits_of(fast := sol.optimize(model), tokens)
    expected, floats = logits_of(copy.deepcopy(model).float(), tokens)
    of_its_dtype = error_of(logits_of(model, tokens)[0], expected)
    assert added["compiled_calls"] == 4
    assert 0 < error_of(logits, expected) < MOST_ERROR[precision] + of_its_dtype
    assert cache.layers[1].keys.buffer.values.dtype == torch.int8
    assert cache.layers[1].keys.dtype == dtype
    assert error_of(cache.layers[0].keys.float(), floats.layers[0].keys.float()) < MOST_ERROR[precision]
    return model, sol.explain(fast)


@pytest.mark.slow
def test_tied_weights_are_stored_once_and_neighbours_are_one_product():
    model, explanation = check_error("qwen", "int8")
    weights = sum(each.numel() for each in model.parameters() if each.dim() > 1)
    for network in explanation.networks:
        assert weights < network.prepacked_bytes < 1.15 * weights  # An inner width of 160 is padded to 192.
        products = [kernel for kernel in network.kernels if "grouped_matmul" in kernel.operators]
        assert sum(kernel.launches for kernel in products) == 2 * 4 + 1


@pytest.mark.slow
def test_experts_are_quantised_and_their_router_keeps_eight_bits():
    _, explanation = check_error("experts", "int4")
    bits = {layer.name.split(".", 3)[-1]: layer.weights for layer in explanation.quantization[0].layers}
    assert (bits["mlp.gate"], bits["mlp.experts.gate_up_proj"]) == ("int8", "int4")


@pytest.mark.full
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma", "phi", "batched-experts"])
@pytest.mark.parametrize(("precision", "dtype"), [("int8", torch.bfloat16), ("int4", torch.float32)])
def test_each_family(name, precision, dtype, both_settings):
    check_error(name, precision, dtype)


@pytest.mark.full
def test_a_cache_stays_in_floats_if_attention_is_not_listed():
    sol.config["precision"] = "int8"
    sol.config["precision::always"] = set(sol.config["precision::always"]) - {"attention"}
    _, cache = logits_of(sol.optimize(language_model("llama")), torch.randint(2, 300, (1, 12)))
    assert cache.layers[0].keys.buffer.values.dtype == torch.float32


@pytest.mark.full
def test_a_loud_channel_costs_little_and_calibration_removes_it():
    model, tokens = language_model("qwen", initializer_range=0.05), torch.randint(2, 300, (4, 12))
    for layer in model.model.layers:
        layer.mlp.up_proj.weight[7] *= 100
        layer.mlp.down_proj.weight[:, 7] /= 100
    expected, errors = model(tokens).logits, []
    for precision in ("int8", "int4"):
        sol.config["precision"] = precision
        errors.append(error_of((fast := sol.optimize(model))(tokens).logits, expected))
    sol.calibrate(fast, [torch.randint(2, 300, (8, 12))])
    assert errors[0] < 0.1
    assert error_of(logits_of(fast, tokens)[0], expected) < min(errors[1] / 2, MOST_ERROR["int4"])


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen", "experts"])
def test_on_vulkan(name):
    sol.device.set("vulkan")
    model, tokens = language_model(name, initializer_range=0.05), torch.randint(2, 300, (2, 12))
    sol.config["precision"] = "int4"
    logits, cache = logits_of(sol.optimize(model), tokens)
    assert cache.layers[0].keys.is_deferred()
    assert 0 < error_of(logits, logits_of(model, tokens)[0]) < MOST_ERROR["int4"]


def resident_kib(path):
    [mapping] = Path("/proc/self/smaps").read_text().split(str(path))[1:]
    return int(mapping.partition("Rss:")[2].split()[0])


@pytest.mark.parametrize("is_written", [False, True])
def test_a_checkpoints_pages_are_released_unless_some_have_changed(is_written, tmp_path):
    count, path = 9 << 20, tmp_path / "weights"
    torch.ones(count).numpy().tofile(path)
    weights = torch.from_file(str(path), shared=False, size=count)
    if is_written:
        weights[5] = 2
    assert weights.min() == 1 and resident_kib(path) > 30_000
    release_mapped([weights])
    assert (resident_kib(path) > 30_000) == is_written
    assert weights.max() == 1 + is_written


def test_reading_a_checkpoints_vectors_brings_no_other_pages_back(tmp_path):
    path = tmp_path / "weights"
    torch.ones(20, 1 << 19).numpy().tofile(path)
    layers = torch.from_file(str(path), shared=False, size=20 << 19).view(20, -1)
    vectors, matrices = [layer[:1500] for layer in layers], [layer[1500:].view(4, -1) for layer in layers]
    assert layers.min() == 1
    release_mapped(vectors + matrices)
    assert all(vector.sum() == 1500 for vector in vectors)
    assert resident_kib(path) <= 20 * 2 * resource.getpagesize() // 1024


@pytest.mark.full
def test_the_chat_remembers():
    words = [sys.executable, Path(__file__).parents[2] / "examples/chat.py", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    turns = "What is the capital of France?\n\nWhich river flows through it?\n"
    replies = subprocess.run(words, input=turns, capture_output=True, text=True, check=True).stdout
    assert "Paris" in replies and "Seine" in replies


@pytest.mark.slow
def test_the_first_error_that_is_reported_is_that_of_the_logits():
    model, tokens = language_model("llama"), torch.randint(2, 300, (2, 9))
    sol.config["precision"] = "int4"
    logits, _ = logits_of(fast := sol.optimize(model), tokens, (9,))
    (report,) = sol.explain(fast).quantization
    assert len(report.errors) > 1
    assert report.errors[0] == pytest.approx(error_of(logits, logits_of(model, tokens, (9,))[0]), rel=1e-3)
