"""The examples of the README and of docs/, as they stand there, and the links between the pages."""

import inspect
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import sol
from c_programs import build, run
from cluster import free_port
from fake_gpus import FakeGpus
from harness import ROOT
from manual import BLOCKS, FENCE, PAGES, STAGES, example
from onnx_models import model_of, node

pytestmark = pytest.mark.debian

# Blocks go by their page and a piece of their text. These are not run here.
ELSEWHERE = {
    ("README", "./dev demo"): "It installs. test_packaging.py and test_deb.py install what it builds.",
    ("architecture", "import sol"): "test_architecture.py",
    ("usage", "./dev wheel"): "test_packaging.py",
    ("administration", "./dev deb"): "test_deb.py",
    ("cluster", "PrivateNetwork"): "test_deb.py",
    ("administration", "PrivateDevices"): "It needs a real GPU, as its page says.",
    ("deployment", "$NDK"): "It needs the NDK. test_deploy.py builds that project with another toolchain.",
    ("gpu-trial", "./dev gpu-trial"): "test_gpu_trial.py",
    ("gpu-trial", "--small"): "test_gpu_trial.py",
}
SETTINGS = """
import numpy as np, sol
sol.config["strict"], sol.config["autotuning::budget"] = True, 0.2
"""
TORCH = """
import torch
torch.set_grad_enabled(False)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, 8), torch.nn.ReLU()).eval()
example = torch.randn(1, 3, 224, 224)
expected = model(example)
def matches(result, share=1e-4):
    assert np.abs(np.asarray(result) - expected.numpy()).max() <= share * expected.abs().max()
"""
COMPILED = "assert sol.stats()['compiled_calls'] > 0"
TRAIN = """
import os, torch, torch.distributed as dist, sol
sol.config["strict"], sol.config["autotuning"] = True, False
model = sol.optimize(torch.nn.Linear(8, 4))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
model(torch.randn(2, 8)).sum().backward()
print(f"compiled {sol.stats()['networks_compiled']}\\n", end="", flush=True)
if "RANK" in os.environ:
    dist.destroy_process_group()
"""
SET_UP = example("cluster", "keys generate")
shown = {SET_UP}


class Reader:
    """Somebody in an empty folder, with a daemon of their own."""

    def __init__(self, site, folder):
        self.site, self.folder = site, folder
        (folder / "bin").mkdir(parents=True)
        site.env |= {"PATH": f"{folder}/bin:{site.env['PATH']}", "OMP_NUM_THREADS": "1"}

    def start(self, *command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=self.folder, env=self.site.env, text=True, **pipes)

    def python(self, *parts):
        return output_of(self.start(sys.executable, "-c", "\n".join([SETTINGS, *map(textwrap.dedent, parts)])))

    def shell(self, code):
        # A search fails on a busy machine. test_tuning.py has those.
        return output_of(self.start("bash", "-ec", code.replace("--time 10m", "--time 0s")))

    def program(self, name, text):
        (self.folder / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def onnx(self, nodes, inputs, weights=None):
        (self.folder / "model.onnx").write_bytes(model_of(nodes, inputs, {"y": None}, weights).SerializeToString())


def output_of(process):
    output = process.communicate(timeout=1800)[0]
    assert process.returncode == 0, output
    return output


@pytest.fixture
def reader(site, tmp_path):
    return Reader(site, tmp_path / "reader")


def showing(page, *pieces):
    """Gives a test the text of those blocks, as `blocks`."""
    blocks = [example(page, piece) for piece in pieces]
    shown.update(blocks)
    return pytest.mark.parametrize("blocks", [blocks], ids=[page])


@pytest.mark.slow
@showing("README", "import sol")
def test_the_first_example(reader, blocks):
    assert "torch.Size([1, 1000])" in reader.python(*blocks, COMPILED)


@showing("usage", "sol.optimize(model, args")
def test_the_signature(blocks):
    *named, _shapes = re.findall(r"(\w+)=", blocks[0])
    assert ["model", *named, "fwargs"] == list(inspect.signature(sol.optimize).parameters)


@pytest.mark.slow
@showing("inference", '"freeze"', "precision::never")
def test_settings_for_inference(reader, blocks):
    reader.python(TORCH, blocks[0], "matches(model(example), 0.02)", blocks[1], "matches(model(example))", COMPILED)


@pytest.mark.full
@showing("quantisation", "sol.calibrate", "changes most")
def test_quantising(reader, blocks):
    before = """
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 8), torch.nn.ReLU(), torch.nn.Conv2d(8, 16, 1))
    batches, expected = [example], model(example)
    """
    pattern = re.sub(r"BertModel|encoder\S*|[\d.]+", lambda _: r"\S+", blocks[1].strip().removeprefix("[SOL]"))
    assert re.search(pattern, reader.python(TORCH, before, blocks[0], "matches(model(example), 0.03)", COMPILED))


@pytest.mark.full
@showing("language-models", "generate")
def test_a_language_model(reader, blocks):
    after = "print(AutoTokenizer.from_pretrained(name).decode(tokens[0]))"
    assert "Paris" in reader.python("import sol", blocks[0], after, COMPILED)


@pytest.mark.slow
@showing("deployment", "StaticCache")
def test_a_library_with_methods(reader, blocks):
    before = """
    import torch, transformers
    sol.config["autotuning"] = False
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 5))
    """
    after = """
    library = sol.load("out")
    library.prefill(tokens[:, :4].numpy())
    logits = torch.from_numpy(library.decode(tokens[:, 4:].numpy()))
    torch.testing.assert_close(logits, model(tokens).logits[:, 4:])
    """
    reader.python(before, *blocks, after)


@showing("frameworks", "np.tanh")
def test_numpy(reader, blocks):
    reader.python("weights, bias = np.ones((8, 2)), 1", blocks[0], "assert fast(weights.T).min() > 0.99")


@showing("onnx", "sol.optimize(", "solctl compile", "import sol.onnx", "install()")
def test_onnx(reader, blocks):
    nodes = [node("Mul", "input_ids attention_mask", "m"), node("Gather", "w m", "e"), node("MatMul", "e w", "y")]
    tokens = ("i8", ["batch", "length"])
    reader.onnx(nodes, {"input_ids": tokens, "attention_mask": tokens}, {"w": np.eye(8, dtype="f")})
    for name in ("ids", "mask"):
        np.save(reader.folder / name, np.ones((1, 128), "i8"))
    arrays = "ids, mask = np.load('ids.npy'), np.load('mask.npy')"
    library = """
    import onnxruntime
    [again] = onnxruntime.InferenceSession("model.onnx").run(None, {"input_ids": ids, "attention_mask": mask})
    assert (again == logits).all() and (logits == np.load("logits.npy")).all() and sol.stats()["compiled_calls"] == 3
    """
    reader.python(arrays, blocks[0], "np.save('logits', logits)", blocks[2], blocks[3], library)
    reader.shell(blocks[1])
    np.testing.assert_array_equal(np.load(reader.folder / "results/y.npy"), np.load(reader.folder / "logits.npy"))


@pytest.mark.full
@showing("frameworks", "keras.applications", '"saved_model"')
def test_keras_and_another_framework(reader, blocks):
    data = """
        import keras, torch
        pictures, labels = np.random.rand(8, 32, 32, 3).astype("f"), np.arange(8)
        keras.Sequential([keras.Input([4]), keras.layers.Dense(2)]).export("saved_model")
    """
    step = "(y,) = layer(torch.ones(1, 4)).values(); y.sum().backward(); optimizer.step(); assert optimizer.state"
    reader.python(data, blocks[0], COMPILED, blocks[1], step)


@pytest.mark.slow
@showing("devices", "model.cuda()")
def test_a_model_on_a_card(site, tmp_path, blocks):
    rack = FakeGpus(tmp_path, "sm_80")
    env = {"LD_PRELOAD": str(rack.library), "LD_LIBRARY_PATH": str(rack.folder)}
    script = f"""import fake_cuda
sol.device.set("nvidia", options="emulated")
model, x = nn.Linear(8, 4), torch.randn(2, 8)
expected = model(x)
{blocks[0]}close(model(x.cuda()), expected)"""
    path = f"{ROOT}/tests/support:{site.env['PYTHONPATH']}"
    assert rack.run(site, script, PYTHONPATH=path, **env)["compiled_calls"] == 1


@pytest.mark.slow
@showing("devices", "sol.devices()", "nvidia:sm_90")
def test_other_devices(reader, blocks):
    reader.python(TORCH, blocks[0], "matches(model(example))", COMPILED, blocks[1])
    assert "nvidia:sm_90" in reader.shell("solctl cache list")


@pytest.mark.full
@showing("devices", "sol-conformance")
def test_the_conformance_suite(reader, blocks):
    assert len(re.findall(r"(\d+) of \1 ", reader.shell(blocks[0].replace("./dev run ", "")))) == 2


@pytest.mark.slow
@showing("tuning", "set_config", "solctl tune", "tuning export")
def test_tuning(reader, blocks):
    reader.python(TORCH, blocks[0], "model = sol.optimize(model)", "for _ in range(6): matches(model(example))")
    (plan, *_) = reader.site.report("cache", "list")
    reader.shell(blocks[1].replace("5e1f09c2", plan["hash"][:8]) + blocks[2])


@pytest.mark.slow
@showing("deployment", 'name="net"', "net_model* model", "solctl deploy")
def test_deployment(reader, blocks):
    reader.python(TORCH, blocks[0], "matches(net(example.numpy()))")
    # The comments say what the caller has to add.
    room = "for (int i = 0; i < net_{0}; ++i) {1}[i].data = calloc({1}[i].bytes, 1);\n"
    code = blocks[1].replace("net_shapes(", room.format("INPUTS", "inputs") + "net_shapes(")
    code = code.replace("net_run(", room.format("OUTPUTS", "outputs") + "int status = net_run(")
    source = f'#include <stdio.h>\n#include <stdlib.h>\n#include "net.h"\nint main(void) {{\n{code}return status;\n}}'
    (out := reader.folder / "out").joinpath("main.c").write_text(source)
    assert run(build("main.c", out, "-lnet"), cwd=out) == ""
    reader.onnx([node("Relu", "x", "y")], {"x": ["batch", 3, 224, 224]})
    assert "224" in reader.shell(blocks[2]).splitlines()[-1]


@pytest.mark.slow
@showing("deployment", 'via="ssh board"', "x.npy --via")
def test_a_board(reader, blocks):
    """The board is this machine, on which uname says AArch64 and the runner goes through qemu."""
    (board := reader.folder / "bin/board").mkdir()
    reader.program("ssh", f'shift; PATH={board}:$PATH exec sh -c "$*"')
    reader.program("board/uname", "echo aarch64")
    wrap = 'mv "$2" real; printf "#!/bin/sh\\nexec qemu-aarch64 real" >"$2"; /bin/chmod +x "$2" real'
    reader.program("board/chmod", wrap)
    reader.python(TORCH, "sol.config['autotuning::budget'] = 0", blocks[0], COMPILED)
    assert "arm64" in next(reader.folder.glob("out/*.json")).read_text()
    reader.onnx([node("Relu", "x", "y")], {"x": [2, 3]})
    np.save(reader.folder / "x", np.float32([[-1, 0, 1]] * 2))
    reader.shell(blocks[1])
    assert np.load(reader.folder / "y.npy").tolist() == [[0, 0, 1]] * 2


@pytest.mark.full
@showing("sdk", "examples/client", "sol::api::Network", "examples/device")
def test_the_sdk(reader, blocks):
    reader.shell(blocks[0])
    reader.onnx([node("Relu", "x", "y")], {"x": [1, 4]})
    given = "std::vector<float> pixels(4); std::vector<int64_t> shape{1, 4};"
    source = f"#include <sol/sol.hpp>\nint main() {{\n{given}\n{blocks[1]}return results.size() != 1;\n}}"
    (reader.folder / "main.cpp").write_text(source)
    flags = '$(PKG_CONFIG_PATH="$(solctl prefix)/lib/pkgconfig" pkg-config --cflags --libs sol)'
    reader.shell(f"c++ main.cpp {flags} && ./a.out")
    assert re.search(r"^toy +device", reader.shell(blocks[2]), re.M)


@pytest.fixture
def nodes(redis, machines, tmp_path):
    """Two machines with one home, which has the cluster's settings."""
    redis.login = ["-a", "password"]
    redis.start("--requirepass", "password")
    (home := tmp_path / "home").mkdir()
    readers = [Reader(machine, home / f"node{number}") for number, machine in enumerate(machines(2))]
    for each in readers:
        del each.site.env["XDG_CONFIG_HOME"]
        each.site.env["HOME"] = str(home)
        (each.folder / "train.py").write_text(TRAIN)
    assert "remote" in readers[0].shell(SET_UP.replace("cache.example:6379", f"127.0.0.1:{redis.port}"))
    return readers


@pytest.mark.full
@showing("cluster", "torchrun")
def test_torchrun_on_two_nodes(nodes, blocks):
    command = blocks[0].replace("node1:29500", f"127.0.0.1:{free_port()} --local-addr 127.0.0.1")
    outputs = [output_of(job) for job in [each.start("bash", "-c", command) for each in nodes]]
    assert sorted(re.findall(r"^compiled (\d)", "".join(outputs), re.M)) == ["0", "0", "0", "1"]


@pytest.mark.slow
@showing("cluster", "#SBATCH", "warm.sol")
def test_slurm_and_a_container(nodes, redis, blocks):
    first, second = nodes
    for each in nodes:
        each.program("srun", '"$@" && solctl stop')
        each.site.env["SLURM_CPUS_PER_TASK"] = "1"
    outputs = [each.shell(blocks[0].replace("/tmp/", f"{each.folder}/")) for each in nodes]
    assert [re.search(r"^compiled (\d)", output, re.M)[1] for output in outputs] == ["1", "0"]
    outside, inside = blocks[1].splitlines()
    first.shell(outside)
    redis.kill()
    (first.folder / "warm.sol").rename(second.folder / "warm.sol")
    assert "compiled 0" in second.shell(f"{inside}\npython train.py")


def test_every_example_is_run_or_accounted_for():
    recipes = {code for page, _, code in BLOCKS if page == "recipes"}  # test_recipes.py runs each of those.
    covered = shown | recipes | {example(*place) for place in ELSEWHERE} | set(STAGES.values())
    assert [code for _, language, code in BLOCKS if language and code not in covered] == []


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in PAGES[0].read_text()] == []
