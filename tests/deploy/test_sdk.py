"""What other people build against an installed SOL: programs, and plugins for a daemon that knows nothing of them."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from c_programs import PROGRAMS, run
from harness import LONG, ROOT, assert_close, finish, frozen
from onnx_models import model_of, node
from workstation import ANN, needs_root

pytestmark = [pytest.mark.debian, pytest.mark.slow]

SCRIPT = """
import json, sys, torch, sol
sol.config["strict"], sol.config["verify"] = True, False
sol.device.set("toy")
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GELU(), torch.nn.Flatten(), torch.nn.Linear(288, 4))
x = torch.randn(2, 3, 8, 8, requires_grad=True)
ours, theirs = sol.optimize(model)(x), model(x)
torch.testing.assert_close(ours, theirs)
torch.testing.assert_close(*[torch.autograd.grad(y.sum(), [x, *model.parameters()]) for y in (ours, theirs)])
torch.testing.assert_close(torch.from_numpy(sol.load(sol.deploy(model, [x], path=sys.argv[1]))(x.detach())), theirs)

def with_state(cache, x):  # The device asks for no aliases and no further outputs, and so gets none.
    cache[:, 1:3] = lstm(x)[0][:, :2]
    return torch.nn.functional.scaled_dot_product_attention(cache, cache, cache, is_causal=True), cache.median(1)[0]
lstm, caches, x = torch.nn.LSTM(4, 4), torch.randn(3, 5, 4).repeat(2, 1, 1, 1), torch.randn(3, 6, 4)
with torch.no_grad():
    torch.testing.assert_close(sol.optimize(with_state)(caches[0], x), with_state(caches[1], x))
torch.testing.assert_close(*caches)
print(json.dumps(sol.stats()))
"""
HEADER = '#include <sol/plugin.h>\n#define HEADER {sizeof(SolFrameworkPlugin), SOL_ABI_VERSION, "x", "1"}\n'
TABLE = "SolFrameworkPlugin t = {HEADER, %s}; const SolFrameworkPlugin* sol_framework_plugin(void) { return &t; }"
CALL = "SolStatus parse(SolBytes request, const SolSink* answer)"
BROKEN = {
    "absent": ("int other;", "lacks the symbol sol_framework_plugin"),
    "unlinked": (f"{CALL};" + TABLE % "parse", "undefined symbol: parse"),
    "empty": (TABLE % "0", "has no parse in its table"),
    "future": ("#undef SOL_ABI_VERSION\n#define SOL_ABI_VERSION 2\n" + TABLE % "0", "has ABI version 2"),
}


@pytest.fixture(scope="module")
def outside():
    """An installed SOL, which has been moved, and its examples, built with nothing of the tree's."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run("cmake", "--install", ROOT / "build/dev", "--prefix", folder / "first")
        prefix = (folder / "first/sol").rename(folder / "sol")
        assert run(prefix / "bin/solctl", "prefix") == f"{prefix}\n"
        (folder / "plugins").mkdir()
        for example in ("client", "device", "framework"):
            words = ["-S", prefix / "share/examples" / example, "-B", folder / example, "-GNinja"]
            run("cmake", *words, f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_CXX_FLAGS=-Wall -Werror")
            assert str(ROOT) not in run("cmake", "--build", folder / example, "--verbose")
            for plugin in (folder / example).glob("sol_*.so"):
                shutil.copy(plugin, folder / "plugins")
        run("chmod", "-R", "a+rX,go-w", folder)
        yield folder


@pytest.fixture
def extended(site, outside):
    site.env["SOL_PLUGIN_PATH"] = str(outside / "plugins")
    return site


def plugin_from(text, file, outside):
    (source := file.with_suffix(".c")).write_text(HEADER + text)
    run("cc", "-shared", "-fPIC", f"-I{outside}/sol/include", source, "-o", file)
    return file


def test_the_cpp_example_builds_a_graph_and_runs_two_batches_with_one_request(site, outside):
    lines = run(outside / "client/classifier", env=site.env).splitlines()
    chances = torch.tensor([[-1.5, 3], [-1.5, 3], [0.5, 0]]).softmax(1)
    np.testing.assert_allclose([list(map(float, line.split())) for line in lines[:3]], chances, atol=1e-4)
    assert lines[3:] == ["requests: 1"]


def test_a_c_program_through_pkg_config(site, outside, tmp_path):
    env = {"PKG_CONFIG_PATH": str(outside / "sol/lib/pkgconfig"), "PATH": os.defpath}
    flags = run("pkg-config", "--cflags", "--libs", "sol", env=env).split()
    run(
        "cc",
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-pedantic",
        "-Werror",
        PROGRAMS / "client.c",
        *flags,
        "-o",
        tmp_path / "client",
    )
    model = model_of(
        [node("MatMul", "x w", "y")], {"x": ["n", 3]}, {"y": None}, {"w": np.array([[1], [10], [100]], "f")}
    )
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert run(tmp_path / "client", tmp_path / "model.onnx", env=site.env).splitlines() == [
        "1 a graph that was read cannot be added to",
        "0 ",
        "0 ",
        "x y 1 321 654 strides 1 1",
        "1 the model has 1 outputs, and there is room for 2",
        "1 the list of inputs is null",
        '1 the input "x" takes float32[n, 3], and got float32[2, 2]',
        "2 a tensor lies on DLPack's device 2, and not on the host",
        "1 7 is no value of this graph",
        "1 a node's attributes are a JSON object, and not {",
        "1 the graph has no output",
        '2 SOL lacks an operator: Frobnicate ("node 0")',
    ]
    flags = run("pkg-config", "--cflags", "--libs", "sol-sdk", env=env).split()
    source = outside / "sol/share/examples/framework/mlp.cpp"
    run("c++", "-std=c++20", "-shared", "-fPIC", "-Wl,--no-undefined", source, *flags, "-o", tmp_path / "plugin.so")


def test_the_example_device_trains_and_deploys_a_pytorch_model(extended, tmp_path):
    assert finish(extended.python("-c", SCRIPT, str(tmp_path)))["compiled_calls"] == 3
    assert json.loads((tmp_path / "Sequential.json").read_text())["targets"] == ["toy"]


@pytest.mark.parametrize("device", ["cpu", "toy"])
def test_the_example_framework_runs_on_any_device(device, extended, outside, tmp_path):
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in ((5, 64), (32, 64), (32,), (32, 32), (32,), (10, 32), (10,))]
    for number, x in enumerate(inputs):
        np.save(tmp_path / f"{number}.npy", x)
    files, model = sorted(tmp_path.glob("*.npy")), outside / "sol/share/examples/framework/digits.mlp"
    extended.report("run", model, *files, "--device", device, "--no-autotuning", "-o", tmp_path)
    f = torch.nn.functional
    hidden = f.linear(*inputs[:3]).relu()
    expected = f.linear(hidden + f.gelu(f.linear(f.layer_norm(hidden, [32]), *inputs[3:5])), *inputs[5:]).softmax(1)
    assert_close(np.load(tmp_path / "output_0.npy"), expected.numpy())
    (tmp_path / "bad.mlp").write_text("input 4\ndense four\n")
    assert 'line 2: "four" is not a number' in extended.solctl("compile", tmp_path / "bad.mlp").stderr


@pytest.mark.parametrize("every", ["25", pytest.param("1", marks=pytest.mark.full)])
def test_the_example_device_passes_the_suite(every, site, outside):
    report = json.loads(
        run(
            "solctl",
            "plugins",
            "check",
            "sol_device_toy.so",
            "--every",
            every,
            "--json",
            cwd=outside / "plugins",
            env=site.env,
        )
    )
    *_, passed, _, total, _ = report["detail"].split()
    assert passed == total != "0"


def test_a_framework_is_checked_too(site, outside, tmp_path):
    model = outside / "sol/share/examples/framework/digits.mlp"
    assert (
        site.solctl("plugins", "check", outside / "plugins/sol_framework_mlp.so", model).stdout
        == "mlp: 2 of 2 passed\n"
    )
    for body, message in (("return SOL_INVALID;", "without a message"), ("__builtin_trap();", "died of signal")):
        done = site.solctl(
            "plugins",
            "check",
            plugin_from(f"{CALL} {{ {body} }}" + TABLE % "parse", tmp_path / "sol_framework_x.so", outside),
        )
        assert (done.returncode, message in done.stdout) == (1, True)


def test_each_plugin_that_does_not_load_is_listed_with_its_reason(site, outside):
    (folder := outside / "broken").mkdir()
    for name, (text, _) in BROKEN.items():
        plugin_from(text, folder / f"sol_framework_{name}.so", outside)
    shutil.copy(outside / "plugins/sol_device_toy.so", folder)
    shutil.copy(folder / "sol_framework_absent.so", folder / "sol_runtime_toy.so")
    Path(shutil.copy(outside / "plugins/sol_framework_mlp.so", folder)).chmod(0o666)
    (folder / "sol_framework_text.so").write_text("no library")
    site.env["SOL_PLUGIN_PATH"] = str(folder)
    errors = {plugin["name"]: plugin["error"] for plugin in site.report("plugins") if "error" in plugin}
    expected = {name: reason for name, (_, reason) in BROKEN.items()}
    expected |= {"toy": "lacks the symbol sol_runtime_plugin", "mlp": "other users can write to", "text": "too short"}
    assert errors.keys() == expected.keys()
    assert all(reason in errors[name] for name, reason in expected.items()), errors


def test_reload_picks_up_plugins_while_a_job_goes_on(site, outside, tmp_path):
    (folder := outside / "later").mkdir()
    (model := tmp_path / "a.mlp").write_text("input 4\ntanh\n")
    site.env["SOL_PLUGIN_PATH"] = str(folder)
    pid, job = site.ask() and site.report("status")["pid"], site.start(widths=LONG)
    assert job.stdout.readline() == "compiling\n"
    with frozen([job.pid]):
        shutil.copy(outside / "plugins/sol_framework_mlp.so", folder)
        assert 'no plugin reads the framework "mlp"' in site.solctl("compile", model).stderr
        assert "mlp" in [plugin["name"] for plugin in site.report("plugins", "reload")]
    assert "error" not in finish(job)
    assert site.report("compile", model)["networks_compiled"] == 1
    assert site.ask(widths=LONG)["hit"]

    (folder / "sol_framework_mlp.so").unlink()
    newer = (
        f'{CALL} {{ answer->write(answer->context, (SolBytes){{"newer", 5}}); return SOL_INVALID; }}' + TABLE % "parse"
    )
    plugin_from(
        '#undef HEADER\n#define HEADER {sizeof(SolFrameworkPlugin), 1, "mlp", "2"}\n' + newer,
        folder / "sol_framework_mlp.so",
        outside,
    )
    site.report("plugins", "reload")
    assert site.solctl("compile", model).stderr == "solctl: newer\n"
    site.env["SOL_PLUGIN_PATH"] = str(outside / "plugins")
    assert "toy" in [plugin["name"] for plugin in site.report("plugins", "reload")]
    assert site.report("status")["pid"] == pid


@needs_root
def test_only_administrators_reload_and_an_unreadable_plugin_says_so(station, installation, outside):
    station.start()
    secret = Path(shutil.copy(outside / "plugins/sol_framework_mlp.so", installation / "test-plugins"))
    try:
        secret.chmod(0o600)
        assert "administrators" in station.user(ANN).solctl("plugins", "reload").stderr
        (plugin,) = [each for each in station.root.report("plugins", "reload") if each["name"] == "mlp"]
        assert "Permission denied" in plugin["error"]
    finally:
        secret.unlink()
