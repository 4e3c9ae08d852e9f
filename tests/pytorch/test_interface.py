"""Every way of calling SOL that scripts for NEC's SOL rely on, once each. Other files go into what each does."""

import json

import pytest
import torch
from torch import nn

import sol
from harness import assert_close, assert_matches, counting, finish
from onnx_models import model_of, node

X = torch.linspace(-1, 1, 12).reshape(3, 4)
TRAFFIC = {"library_calls", "weight_bytes_uploaded", "bytes_uploaded", "bytes_downloaded"}
Flags = sol.Determinism


@pytest.mark.parametrize(
    "optimize",
    [
        lambda model: sol.optimize(model),
        lambda model: sol.optimize(model, [torch.empty(3, 4)]),
        lambda model: sol.optimize(model, (torch.empty(3, 4),), {}),
        lambda model: sol.optimize(model, args=[], kwargs={"input": torch.empty(3, 4)}),
        lambda model: sol.compile(model=model, args=[X], framework="pytorch"),
        lambda model: sol.optimize(model, [X], vdims=[True]),
        lambda model: sol.optimize(model, [X], vdims=[False], determinism=sol.pytorch.determinism()),
        lambda model: sol.optimize(model, determinism=Flags.GEMM_TF32 | Flags.Conv_NoTextureMemory),
        lambda model: sol.optimize(model, determinism=Flags.GEMM_BF16 | Flags.GEMM_FP16),
        lambda model: sol.optimize(lambda x: model(x), [X]),
    ],
)
def test_the_ways_to_optimize(optimize):
    model = nn.Linear(4, 2)
    with counting() as added:
        assert_matches(optimize(model)(X), model(X))
    assert (added["compiled_calls"], added["eager_calls"], added["fallback_ops"]) == (1, 0, 0)


@pytest.mark.parametrize("hints", [{"shapes": {"input_1": [1, 4]}}, {"fwargs": {"shapes": {"input_1": [1, 4]}}}])
def test_onnx_by_path_or_message_and_by_position_or_name(hints, tmp_path):
    nodes = [node("Relu", "input_1", "a"), node("Neg", "input_1", "b")]
    message = model_of(nodes, {"input_1": ["n", "m"]}, {"a": None, "b": None})
    (path := tmp_path / "model.onnx").write_bytes(message.SerializeToString())
    x = X.numpy()
    for model in (sol.optimize(source, **hints) for source in (message, path, str(path))):
        assert_close([model(x), model(input_1=x)], [(x.clip(0), -x)] * 2)


def test_a_numpy_input_is_cast_to_the_models_dtype():
    model = nn.Linear(4, 2)
    assert_close(sol.optimize(model, [X], framework="numpy")(X.double().numpy()), model(X).numpy())


def test_settings_have_their_defaults_and_take_their_values(site):
    defaults = {"autotuning": True, "autotuning::budget": None, "wait": True, "compile": True, "strict": False}
    defaults |= {"verify": True, "freeze": False, "framework_rng": False, "precision": "float32", "libraries": "auto"}
    shown, _ = site.python("-c", "import json, sol; print(json.dumps(dict(sol.config)))").communicate()
    assert defaults.items() <= json.loads(shown).items()
    for key in ("precision::always", "precision::never", "precision::follow"):
        sol.config[key] = [*sol.config[key], "matmul"]
        assert "matmul" in sol.config[key]
    model = nn.Linear(4, 2)
    for precision in ("float16", "float16_acc32", "bfloat16"):
        sol.config["precision"] = precision
        assert_matches(sol.optimize(model)(X), model(X), 0.02)


@pytest.mark.slow
def test_the_other_functions(site, tmp_path):
    (tmp_path / "tuning.json").write_text('{"kernel": {"enable": false}, "layout": {"enable": true}}')
    script = """
import json, os, platform, sys, torch, sol
os.chdir(sys.argv[1])
sol.config["strict"] = True
sol.autotune.set_config(None)
sol.autotune.set_config({"kernel": {"enable": True, "tuning_range": [1, 2]}, "dataloader": {"enable": False}})
sol.autotune.set_config("tuning.json")
sol.device.set("x86" if platform.machine() == "x86_64" else "arm64", index=0)
assert "cpu" in [plugin["name"] for plugin in sol.plugins()] and sol.devices()
model, x = torch.nn.Linear(4, 2).eval().requires_grad_(False), torch.ones(3, 4)
(fast := sol.optimize(model))(x)
assert "matmul" in str(sol.explain(fast)) and "matmul" in sol.explain(fast).source()
sol.cache.clear()
sol.deploy(model, [x], device="cpu", name="net", path="out", determinism=sol.Determinism.PRECISE)
torch.testing.assert_close(torch.from_numpy(sol.load("out")(x.numpy())), model(x))
print(json.dumps(sol.stats()))
"""
    counters = finish(site.python("-c", script, tmp_path, SOL_LOG="Debug"))
    assert (counters["eager_calls"], counters["network_hits"], counters["tuning_trials"]) == (0, 0, 0)
    assert {"compiled_calls", "eager_calls", "fallback_ops", "kernels_compiled", "kernel_hits"} <= counters.keys()
    assert "shape=[#0, 4]" in counters["log"]
    assert {"libnet.so", "net.h", "net.safetensors"} <= {file.name for file in (tmp_path / "out").iterdir()}


def test_the_commands_reports(site, tmp_path):
    model = model_of([node("Relu", "x", "y")], {"x": [2, 4]}, {"y": None})
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    for target in ("nvidia:sm_90", "amd:gfx942", "arm64:sve", "vulkan:rdna3-7900-linux"):
        counters = site.report("compile", path, "--target", target)
        assert counters["networks_compiled"] == 1 and counters.keys() >= sol.stats().keys() - TRAFFIC
    assert {"pid", "socket", "store", "version"} <= site.report("status").keys()
    assert all({"name", "kind", "version", "path"} <= plugin.keys() for plugin in site.report("plugins"))
