"""Deployed libraries, from C and through sol.load."""

import dataclasses
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import sol
from c_programs import (
    ARM_CC,
    PROGRAMS,
    QEMU,
    SYSTEM_LIBRARIES,
    arm_kernels_in,
    build,
    check_program,
    libraries_of,
    masks,
    run,
    small_cnn,
    small_encoder,
    tensors_of,
)
from harness import Lambda, assert_close, counting, full, warnings_in
from onnx_models import in_onnx_runtime, model_of, node
from software_gpus import GPUS, software_drivers

pytestmark = pytest.mark.debian


def deploy_both(folder, models, **options):
    for name, (model, inputs_for) in zip(("first", "second"), models, strict=True):
        sol.deploy(model, inputs_for(1), name=name, path=folder, **options)
    return models


def pretrained():
    import timm
    import transformers

    resnet = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    bert = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased").eval()
    return [
        (resnet, lambda batch: [torch.randn(batch, 3, 224, 224)]),
        (bert, lambda batch: [torch.randint(1000, 30000, (batch, 24)), masks(batch, 24)]),
    ]


def small():
    return [small_cnn(), small_encoder()]


MODELS = [small, pytest.param(pretrained, marks=pytest.mark.full)]


def agrees(loaded, model, *inputs, share=1e-4):
    results = loaded(*[x.numpy() for x in inputs])
    expected = [y.numpy() for y in tensors_of(model(*inputs))]
    assert_close(list(results) if isinstance(results, tuple) else [results], expected, share)


@pytest.mark.slow
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("make", MODELS)
def test_two_models_in_one_c_program_with_no_daemon(make, static, tmp_path):
    models = deploy_both(tmp_path, make(), static=static)
    subprocess.run(["solctl", "stop"], capture_output=True, check=True)
    program = build(PROGRAMS / "two_models.c", tmp_path, "-lfirst", "-lsecond")
    assert check_program(tmp_path, models, [1, 3])[1:] == [
        f"{name} {batch}: 0 allocations" for batch in (1, 3) for name in ("first", "second")
    ]
    assert subprocess.run(["solctl", "status"], capture_output=True, check=False).returncode == 1
    assert libraries_of(program) - SYSTEM_LIBRARIES == (set() if static else {"libfirst", "libsecond"})
    listing = ["libfirst.a"] if static else ["--dynamic", "libfirst.so"]
    symbols = run("nm", "--extern-only", "--defined-only", "--format=just-symbols", *listing, cwd=tmp_path).split()
    assert {name.partition("_")[0] for name in symbols} == {"first"}


@pytest.mark.slow
@pytest.mark.parametrize(("target", "processor"), [("neon", "cortex-a53"), ("sve", "max,sve256=on")])
@pytest.mark.parametrize("make", MODELS)
def test_aarch64_gives_the_same_results(make, target, processor, tmp_path):
    models = deploy_both(tmp_path, make(), device=f"arm64:{target}", static=target == "sve")
    build(
        PROGRAMS / "two_models.c", tmp_path, "-lfirst", "-lsecond", f"-DTHREADS={int(make is small)}", compiler=ARM_CC
    )
    assert check_program(tmp_path, models, [1, 2], [*QEMU, "-cpu", processor])[0] == f"arm64:{target} arm64:{target}"
    if target == "sve":
        run("ar", "x", "libfirst.a", cwd=tmp_path)
        assert re.search(r"fmla\s+z\d+\.s", arm_kernels_in(tmp_path / "model.o"))
    with pytest.raises(sol.Error, match="is for aarch64-linux"):
        sol.load(tmp_path, "first")


@pytest.mark.parametrize(
    ("device", "command", "choices"),
    [
        (
            "x86",
            ["qemu-x86_64"],
            {"Haswell": "x86:avx2", "Nehalem": "x86:avx512: the kernels need avx512.*x86:avx2: .*it is x86:sse4"},
        ),
        ("arm64:neon+sve", QEMU, {"a64fx": "arm64:sve", "max,sve128=on": "arm64:neon", "cortex-a72": "arm64:neon"}),
    ],
)
def test_a_library_chooses_among_its_versions(device, command, choices, tmp_path):
    model, inputs_for = small_cnn()
    sol.deploy(model, inputs_for(1), name="net", device=device, path=tmp_path)
    program = build("net_example.c", tmp_path, "-lnet", compiler="cc" if device == "x86" else ARM_CC)
    for processor, expected in choices.items():
        done = run(*command, "-cpu", processor, program, cwd=tmp_path, check=False)
        assert re.search(expected, done.stdout or done.stderr)
    if device == "x86":
        agrees(sol.load(tmp_path, target="x86:avx2"), model, *inputs_for(2))
        with pytest.raises(sol.Error, match='no target "x86:sse4"; it has x86:avx512 x86:avx2'):
            sol.load(tmp_path, target="x86:sse4")


def test_any_name_becomes_one_in_c_and_the_package_builds_its_example(tmp_path):
    model = Lambda(lambda self, x: {'a */ "b"\n#error': self.linear(x)}, linear=nn.Linear(3, 2))
    folder = tmp_path / "a folder's name"
    description = sol.deploy(model, [torch.ones(1, 3)], name='my model-v2"', path=folder)
    assert description == folder / "my_model_v2.json"
    (tmp_path / "CMakeLists.txt").write_text("""cmake_minimum_required(VERSION 3.18)
        project(user C)
        find_package(my_model_v2 REQUIRED)
        add_executable(example "${my_model_v2_DIR}/my_model_v2_example.c")
        target_compile_options(example PRIVATE -std=c99 -Wall -Wextra -pedantic -Werror)
        target_link_libraries(example my_model_v2::my_model_v2)""")
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={folder}")
    run("cmake", "--build", tmp_path / "build")
    printed = run(tmp_path / "build/example", folder / "my_model_v2.safetensors").split()[-2:]
    np.testing.assert_allclose(list(map(float, printed)), model.linear.bias, rtol=1e-5)
    run("c++", "-fsyntax-only", "-xc++", "-Wall", "-Werror", folder / "my_model_v2.h")
    assert sol.load(folder, 'my model-v2"').output_names == ['a */ "b"\n#error']
    names = {
        "3d": "model_3d",
        "../x": "x",
        "": "model",
        "shm": "shm_net",
        "模型": "model_[0-9a-f]{6}",
        "a" * 99: "a{64}_.{6}",
    }
    for title, pattern in names.items():
        assert re.fullmatch(pattern, sol.deploy(model, [torch.ones(1, 3)], name=title, path=folder).stem)


def test_a_wrong_call_gets_a_status_and_a_message_and_a_forked_child_runs(tmp_path):
    sol.deploy(nn.Linear(256, 512), [torch.ones(64, 256)], name="first", path=tmp_path)
    assert run(build(PROGRAMS / "misuse.c", tmp_path, "-lfirst"), cwd=tmp_path).splitlines() == [
        "1 the model is not open",
        "1 the weights' path is null",
        "1 the options' struct_size is not sizeof(SolOpenOptions)",
        "0 ",
        '1 the input "input" needs 65536 bytes, and has 0',
        '1 the output "output" needs 131072 bytes, and has 131071',
        "0 ",
        "child 0",
        f"2 first cannot take float32[{2**63 - 1}, 256]: a tensor would be past the limit of 2147483647 elements",
        "1",
    ]


def test_the_weights_are_safetensors_and_only_the_librarys_own_are_taken(tmp_path):
    model, x = nn.Linear(8, 4), torch.ones(1, 8)
    sol.deploy(nn.Linear(8, 4), [x], name="other", path=tmp_path)
    sol.deploy(nn.Linear(8, 4), [x], name="net", path=tmp_path)
    file = tmp_path / "net.safetensors"
    earlier, loaded = file.read_bytes(), sol.load(tmp_path, "net")
    description = sol.deploy(model, [x], name="net", path=tmp_path)
    agrees(sol.load(description), model, x)
    assert not np.allclose(loaded(x), model(x))
    torch.testing.assert_close(safetensors.torch.load_file(file), dict(model.state_dict()), rtol=0, atol=0)
    whole = file.read_bytes()
    faults = {
        whole[:-1] + bytes([whole[-1] ^ 1]): 'is damaged: the tensor "bias" fails its checksum',
        whole[:-4]: f"is cut short: it has {len(whole) - 4} bytes in place of {len(whole)}",
        b"": "is cut short",
        whole + b"x": "is damaged",
        whole.replace(b"[4,8]", b"[8,4]"): "is damaged: its list of tensors",
        whole.replace(b'format":"1"', b'format":"2"'): "has format 2, and the library of net reads 1",
        earlier: "is from another deployment of net",
        (tmp_path / "other.safetensors").read_bytes(): "holds the weights of the model other, and not of net",
        safetensors.torch.save(model.state_dict()): "is damaged, or is not the weights file that was deployed with net",
        b"version https://git-lfs.github.com/spec/v1\n": "is a Git LFS pointer",
    }
    for contents, message in faults.items():
        file.write_bytes(contents)
        with pytest.raises(sol.Error, match=re.escape(f"{file} {message}")):
            sol.load(description)
    file.unlink()
    with pytest.raises(sol.Error, match=r"cannot read .*net.safetensors: No such file"):
        sol.load(description)
    description.write_text(json.dumps(json.loads(description.read_text()) | {"version": 2}))
    with pytest.raises(sol.Error, match="has format 2, and this SOL reads 1"):
        sol.load(description)
    with pytest.raises(sol.Error, match="holds net, other; choose one"):
        sol.load(tmp_path)


@pytest.mark.parametrize(("device", "packages"), [("cpu", ["xxhash"]), ("nvidia:sm_90", ["fmt", "xxhash", "opencl"])])
def test_it_has_the_licences_of_what_it_holds(device, packages, tmp_path):
    sol.deploy(nn.ReLU(), [torch.ones(1, 8)], name="net", path=tmp_path, device=device)
    notices = (tmp_path / "net_notices.txt").read_text()
    assert re.findall(r"^- (?:lib)?([a-z]+)\S* \S+: ", notices, re.M) == packages
    assert "Yann Collet" in notices


def test_it_replaces_its_own_files_and_no_others(tmp_path):
    model, x = nn.Linear(8, 4), torch.ones(1, 8)
    (tmp_path / "model.safetensors").write_text("a checkpoint")
    with pytest.raises(sol.Error, match=r"model.safetensors is there already"):
        sol.deploy(model, [x], name="model", path=tmp_path)
    sol.deploy(model, [x], name="net", path=tmp_path)
    with pytest.raises(sol.Error, match='did you mean "arm64:neon"'):
        sol.deploy(model, [x], name="net", path=tmp_path, device="arm64:neo")
    agrees(sol.load(tmp_path), model, x)
    (tmp_path / "net_example.c").write_text("my program")
    sol.deploy(model, [x], name="net", path=tmp_path, static=True)
    own = ["libnet.a", "net.h", "net.json", "net.safetensors", "netConfig.cmake", "net_example.c", "net_notices.txt"]
    assert sorted(os.listdir(tmp_path)) == sorted([*own, "model.safetensors"])
    assert (tmp_path / "model.safetensors").read_text() == "a checkpoint"
    with pytest.raises(sol.Error, match="static library"):
        sol.load(tmp_path)
    for file, message in (("libnet.so", "is there already"), ("libnet.a", "has changed since it was deployed")):
        (tmp_path / file).write_text("mine")
        with pytest.raises(sol.Error, match=f"{file} {message}"):
            sol.deploy(model, [x], name="net", path=tmp_path)
        assert (tmp_path / file).read_text() == "mine"
        (tmp_path / file).unlink()
    for system in ("android", "android", None):
        sol.deploy(model, [x], name="net", path=tmp_path, system=system)
    assert not (tmp_path / "net_project/model.o").exists()
    assert (tmp_path / "net_example.c").read_text() == "my program"


@pytest.mark.parametrize("vdims", [None, [True, True]])
def test_a_recurrent_layers_state_shares_the_batch(vdims, tmp_path, capsys):
    lstm = nn.LSTM(4, 5, batch_first=True, proj_size=3)

    def step(x, hidden, cell):
        y, state = lstm(x, (hidden, cell))
        return y, *state

    def inputs(batch, length):
        return torch.randn(batch, length, 4), torch.randn(1, batch, 3), torch.randn(1, batch, 5)

    agrees(sol.load(sol.deploy(step, inputs(2, 6), vdims=vdims, path=tmp_path)), step, *inputs(7, 9 if vdims else 6))
    assert not warnings_in(capsys)
    sol.deploy(lambda x: x.view(round(x.shape[0]), -1) * 2, [torch.ones(2, 3)], vdims=vdims, path=tmp_path)
    assert "takes only batches of 2" in warnings_in(capsys)[0]


def test_an_optimized_model_deploys_as_its_original(tmp_path):
    graph, x = model_of([node("Abs", "x", "y")], {"x": [2]}, {"y": [2]}), np.array([-1, 2], "f")
    for model in (graph, lambda x: abs(x)):
        assert sol.load(sol.deploy(sol.optimize(model), [x], name="net", path=tmp_path))(x).tolist() == [1, 2]
    with pytest.raises(sol.Error, match="deploy its original"):
        sol.deploy(sol.optimize(graph, framework="pytorch"), [x], path=tmp_path)


def test_lengths_can_be_variable_and_a_mask_is_not_taken_for_granted(tmp_path, capsys):
    import transformers

    config = transformers.DistilBertConfig(
        vocab_size=99, dim=32, n_layers=1, n_heads=2, hidden_dim=64, max_position_embeddings=40
    )
    model, tokens = transformers.DistilBertModel(config).eval(), torch.randint(99, (1, 12))
    examples = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "return_dict": True}
    loaded = sol.load(sol.deploy(model, kwargs=examples, vdims=[True, True], path=tmp_path))
    assert (loaded.input_names, loaded.output_names) == (["input_ids", "attention_mask"], ["last_hidden_state"])
    assert not warnings_in(capsys)
    assert not torch.compiler.is_compiling()
    for batch, length in ((3, 17), (1, 2), (2, 40)):
        agrees(loaded, model, torch.randint(99, (batch, length)), masks(batch, length))
    ones = np.ones((2, 5), int)
    assert_close(loaded(attention_mask=ones, input_ids=ones.tolist()), loaded(ones, ones), 0)
    with pytest.raises(sol.Error, match="an index is out of range"):
        loaded(ones * 99, ones)
    with pytest.raises(sol.Error, match=r'"attention_mask" takes int64\[#0, #1\], and got int64\[1, 5\]'):
        loaded(ones, ones[:1])
    with pytest.raises(sol.Error, match=r"cannot take int64\[1, 41\], int64\[1, 41\]"):
        loaded(*np.ones((2, 1, 41), int))
    with pytest.raises(TypeError, match="each once"):
        loaded(ones)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
        self.lstm = nn.LSTM(8, 5, batch_first=True)
        self.register_buffer("gaps", torch.randn(5, 4)[:, ::2])
        self.register_buffer("steps", torch.arange(3, dtype=torch.int8))

    def forward(self, x, unused, scale=1.0):
        y = self.lstm(self.conv(x).flatten(2).mT)[0] * scale
        return y.mT, y, y, x, self.gaps * 2, self.steps + 1, y[:, :0], (y @ self.gaps).argmax(-1), y.half()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_layouts_loops_views_and_constants(device, tmp_path):
    model, x = Awkward().eval(), torch.randn(2, 4, 5, 5).to(memory_format=torch.channels_last)
    loaded = sol.load(sol.deploy(model, [x, torch.ones(3)], {"scale": 0.5}, path=tmp_path, device=device))
    agrees(loaded, lambda *inputs: model(*inputs, scale=0.5), torch.randn(3, 4, 5, 5), torch.ones(3), share=1e-3)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (nn.BatchNorm1d(3), "its BatchNorm1d is in training mode"),
        (lambda x: x + torch.rand_like(x), "random"),
        (lambda x: x.mul_(2) + 1, "writes to an input"),
        (lambda x: x[x > 0] * 2, "depend on values"),
        (lambda x: torch.linalg.eigvalsh(x.T @ x) * 2, "needs PyTorch for"),
        (lambda x: (x * 2, x.shape[0]), "its result '1' is a int"),
    ],
)
def test_what_is_not_one_plan_is_refused_with_its_reason(model, reason, tmp_path):
    with pytest.raises(sol.Error, match=f"cannot be deployed: .*{reason}"):
        sol.deploy(model, [torch.ones(2, 3)], path=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_branch_on_a_value_is_announced_and_checked(tmp_path, capsys):
    loaded = sol.load(sol.deploy(lambda x: x * 2 if x.sum() > 0 else -x, [torch.ones(2)], path=tmp_path))
    assert "reads a value out of a tensor" in warnings_in(capsys)[0]
    assert loaded([1, 2]).tolist() == [2, 4]
    with pytest.raises(sol.Error, match="another way than the example's"):
        loaded([-1, -2])


@pytest.mark.slow
@pytest.mark.parametrize("device", [*GPUS, full("opencl:adreno")])
def test_gpus_deploy_with_their_runtime_beside_them(device, tmp_path):
    model, inputs_for = small_cnn()
    loaded = sol.load(sol.deploy(model, inputs_for(1), name="net", device=f"{device},cpu", path=tmp_path))
    assert loaded.target.startswith(device)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(torch.no_grad()(lambda batch: agrees(loaded, model, *inputs_for(batch))), [1, 4, 2, 3] * 2))
    assert libraries_of(tmp_path / "libnet_runtime.so") <= SYSTEM_LIBRARIES | {"libstdc++", "libgcc_s"}
    program = build("net_example.c", tmp_path, "-lnet")
    on_gpu = run(program, cwd=tmp_path, env=software_drivers() | {"PATH": os.defpath, "HOME": str(tmp_path)}).split()
    without = run(program, cwd=tmp_path, env={"SOL_VULKAN_LIBRARY": "/absent", "SOL_OPENCL_LIBRARY": "/absent"}).split()
    assert (on_gpu[0], without[0]) == (loaded.target, sol.load(tmp_path, target=without[0]).target)
    assert not without[0].startswith(device)
    np.testing.assert_allclose(np.array(on_gpu[-4:], float), np.array(without[-4:], float), atol=1e-5)


@pytest.mark.full
def test_threads_take_turns_on_a_driver_that_is_still_building_its_kernels(tmp_path):
    model, inputs_for = small_cnn()
    sol.deploy(model, inputs_for(1), device="opencl", path=tmp_path)
    script = """if True:
        import concurrent.futures, numpy, sol
        batches = [numpy.ones((size, 3, 16, 16), "f") for size in [1, 40, 2, 3, 17, 300] * 20]
        print(len(list(concurrent.futures.ThreadPoolExecutor(6).map(sol.load("."), batches))))"""
    env = os.environ | {"POCL_CACHE_DIR": str(tmp_path / "pocl")}
    assert run(sys.executable, "-c", script, cwd=tmp_path, env=env) == "120\n"


def test_opencl_for_a_board_names_the_driver_that_it_lacks(tmp_path):
    model, inputs_for = small_cnn()
    sol.deploy(model, inputs_for(1), name="net", device="opencl:adreno", system="aarch64-linux", path=tmp_path)
    done = run(*QEMU, build("net_example.c", tmp_path, "-lnet", compiler=ARM_CC), cwd=tmp_path, check=False)
    assert re.match("open: opencl:adreno: libOpenCL.so.1: .*install the OpenCL ICD loader", done.stderr)


@pytest.mark.slow
def test_androids_project_builds_a_library_and_a_runner(tmp_path, capsys):
    """With GNU's toolchain for AArch64, in place of the NDK."""
    models = deploy_both(tmp_path, small(), system="android")
    assert "libfirst.so still has to be built for android" in warnings_in(capsys)[0]
    registers = re.findall(r"\b[xw](1[789])\b", arm_kernels_in(tmp_path / "first_project/model.o"))
    assert set(registers) == {"17", "19"}, "Android reserves x18"
    for project in (tmp_path / "first_project", tmp_path / "second_project"):
        run(
            "cmake",
            "-S",
            project,
            "-B",
            project / "build",
            "-GNinja",
            "-DCMAKE_SYSTEM_NAME=Linux",
            f"-DCMAKE_C_COMPILER={ARM_CC}",
        )
        run("cmake", "--build", project / "build", "--target", "install")
    build(PROGRAMS / "two_models.c", tmp_path, "-lfirst", "-lsecond", compiler=ARM_CC)
    assert check_program(tmp_path, models, [2], QEMU)[0] == "arm64:android arm64:android"
    sol.device.set("arm64:android", via=[*QEMU, tmp_path / "sol-runner"])
    model, inputs_for = models[0]
    torch.testing.assert_close(sol.optimize(model)(x := inputs_for(1)[0]), model(x))


def test_without_a_kit_for_the_system_it_writes_the_project(site, installation, tmp_path):
    shutil.copytree(installation, tmp_path / "sol", ignore=shutil.ignore_patterns("aarch64-linux", "sdk"))
    (tmp_path / "a.onnx").write_bytes(model_of([node("Relu", "x", "y")], {"x": [2]}, {"y": [2]}).SerializeToString())
    done = run(
        tmp_path / "sol/bin/solctl", "deploy", "a.onnx", "--target", "arm64", cwd=tmp_path, env=site.env, check=False
    )
    assert (done.returncode, (tmp_path / "a_project/model.o").exists()) == (0, True)
    assert "liba.so still has to be built for aarch64-linux" in done.stderr


def test_onnx_from_python_and_from_solctl(site, tmp_path):
    rng = np.random.default_rng(0)
    weights = {"w": rng.standard_normal((6, 4), "f"), "to": np.array([0, -1])}
    nodes = [node("MatMul", "x w", "y"), node("Reshape", "y to", "z"), node("Identity", "y", "again")]
    model = model_of(nodes, {"x": ["n", "m", 6]}, {"z": None, "y": None, "again": None, "x": None}, weights)
    (file := tmp_path / "my net.onnx").write_bytes(model.SerializeToString())
    assert 'give a typical shape, as in --shape "x=1,128,6"' in site.solctl("deploy", file, "-o", tmp_path / "a").stderr
    report = site.report("deploy", file, "--shape", "x=1,5,6", "-o", tmp_path / "a", "--no-autotuning")
    assert (report["library"], report["networks_compiled"]) == (str(tmp_path / "a/libmy_net.so"), 1)
    with counting() as added:
        sol.deploy(file, shapes={"x": [1, 5, 6]}, path=tmp_path / "b")
    assert added["networks_compiled"] + added["network_hits"] == 1
    x = rng.standard_normal((3, 2, 6), "f")
    for folder in "ab":
        assert_close(sol.load(tmp_path / folder, "my_net")(x), in_onnx_runtime(model)(x))
    with pytest.raises(sol.Error, match="depends on a tensor's values"):
        sol.deploy(model_of([node("NonZero", "x", "y")], {"x": [4]}, {"y": ("i8", None)}), path=tmp_path / "c")


def test_keras(tmp_path):
    import keras

    inputs = keras.Input((8, 8, 3))
    features = keras.layers.BatchNormalization()(keras.layers.Conv2D(4, 3, activation="relu")(inputs))
    model = keras.Model(inputs, {"maps": features, "class": keras.layers.Dense(2)(keras.layers.Flatten()(features))})
    loaded, x = sol.load(sol.deploy(model, path=tmp_path)), np.random.default_rng(0).standard_normal((3, 8, 8, 3), "f")
    assert_close(dict(zip(loaded.output_names, loaded(x), strict=True)), {k: v.numpy() for k, v in model(x).items()})


def test_a_numpy_function_keeps_its_sizes_unless_it_is_vouched_for(tmp_path):
    rng = np.random.default_rng(0)
    weights, x = rng.standard_normal((6, 4)), rng.standard_normal((5, 6))

    def layer(x, y):
        return np.tanh(x @ weights) * 2, x - y

    loaded = sol.load(sol.deploy(layer, [x, x], path=tmp_path))
    assert_close(loaded(x, y=-x), layer(x, -x))
    with pytest.raises(sol.Error, match=r"takes float64\[5, 6\]"):
        loaded(x[:2], x[:2])
    assert_close(sol.load(sol.deploy(layer, [x, x], path=tmp_path, vdims=[True]))(x[:2], x[3:]), layer(x[:2], x[3:]))
    with pytest.raises(sol.Error, match="something else for another batch size"):
        sol.deploy(lambda x: np.sum(x, 0) / len(x), [x], path=tmp_path, vdims=[True])


def test_a_numpy_function_with_a_state_or_random_numbers_is_refused(tmp_path):
    state, rng, counter = {"sum": np.zeros(3)}, np.random.default_rng(0), itertools.count()

    def total(x):
        state["sum"] = state["sum"] + x
        return state["sum"]

    for function in (total, lambda x: x + rng.random(3), lambda x: x * rng.random(), lambda x: x + next(counter)):
        with pytest.raises(sol.Error, match=r"something else in each call|may advance a count"):
            sol.deploy(function, [np.zeros(3)], path=tmp_path)
    assert (state["sum"].any(), rng.random(), next(counter)) == (False, np.random.default_rng(0).random(), 0)


def test_tensors_in_a_dataclass_are_refused_by_its_name(tmp_path):
    batch = dataclasses.make_dataclass("Batch", ["x"])(torch.ones(2, 3))
    with pytest.raises(sol.Error, match="an argument is a Batch; give its tensors alone"):
        sol.deploy(lambda batch: torch.relu(batch.x), [batch], path=tmp_path)


@pytest.mark.parametrize(("precision", "share"), [("int4", 0.2), full("int8", 0.3)])
def test_a_quantized_library_has_only_the_small_weights(precision, share, tmp_path):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 128)).eval(), torch.randn(9, 256)
    sol.config["precision"], sol.config["verify"] = precision, True
    sol.calibrate(fast := sol.optimize(model), [torch.randn(20, 256)])
    loaded = sol.load(sol.deploy(fast, [x], path=tmp_path))
    assert_close(loaded(x.numpy()), fast(x).numpy(), 1e-5)
    assert not np.allclose(loaded(x.numpy()), model(x), atol=1e-4)
    (weights,) = tmp_path.glob("*.safetensors")
    assert weights.stat().st_size < share * sum(each.nbytes for each in model.parameters())


@pytest.mark.full
def test_a_quantized_library_of_an_onnx_file_runs_on_any_x86(tmp_path):
    rng = np.random.default_rng(0)
    weights, x = {"w": rng.standard_normal((128, 96), "f")}, rng.standard_normal((5, 128), "f")
    model = model_of([node("MatMul", "x w", "y")], {"x": ["n", 128]}, {"y": None}, weights)
    sol.config["precision"] = "int8"
    assert_close(sol.load(sol.deploy(model, path=tmp_path, device="x86"))(x), sol.optimize(model)(x), 1e-5)
    assert next(tmp_path.glob("*.safetensors")).stat().st_size < 0.3 * weights["w"].nbytes
    weights["w"][3, 4] = np.nan
    with pytest.raises(sol.Error, match="w has weights that are NaN or infinite"):
        sol.deploy(model_of([node("MatMul", "x w", "y")], {"x": ["n", 128]}, {"y": None}, weights), path=tmp_path / "b")
