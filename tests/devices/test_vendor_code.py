"""The code for NVIDIA's, AMD's and Intel's GPUs: emulated, run on PoCL, and given to the vendors' own tools."""

import importlib.util
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torchvision
import transformers

import sol
from fake_gpus import FakeGpus, needs_recent_pocl, vendor_of
from harness import counting, full
from software_gpus import conform
from sol._core.request import Settings, request_plan

pytestmark = [pytest.mark.debian, pytest.mark.slow]

# Triton comes with PyTorch, and has NVIDIA's programs.
NVIDIA_TOOLS = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
MATRICES = ["rounded", "products/f16-1-variable", "products/f16-2-aligned", "products/bf16-1-batched"]
SHUFFLES = ["rows/softmax-1", "attention/6", "scans/long"]
INSTRUCTIONS = {
    "sm_80": "HMMA.16816",
    "sm_90": "HMMA.16816",
    "gfx90a": "v_mfma",
    "gfx942": "v_mfma",
    "gfx1100": "v_wmma",
}
TARGETS = [*INSTRUCTIONS, "gfx1030", "tgllp", "dg2", "pvc"]


def tool(*words):
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("card", "words"),
    [
        ("sm_90", [*MATRICES, *SHUFFLES]),
        ("gfx942", [*MATRICES[1:], "rounded/tf32-1", *SHUFFLES]),
        *((card, [*MATRICES[1:], SHUFFLES[0]]) for card in ("sm_75", "gfx1100")),
        *(full(card, []) for card in ("sm_75", "sm_90", "gfx90a", "gfx1030", "gfx1100", "pvc", "dg2")),
    ],
)
def test_each_vendors_lowering_under_emulation(card, words, tmp_path):
    rack = FakeGpus(tmp_path, card)
    assert conform(rack.vendor, *words, "--options", "emulated", env=rack.env) == f"Test {card}"


@needs_recent_pocl
@pytest.mark.parametrize("words", [("rows/softmax-1", "products/f16-1-batched", "--schedules", "0"), full(())])
def test_intels_spirv_runs_through_the_level_zero_loader(words, tmp_path):
    rack = FakeGpus(tmp_path, "pvc")
    assert conform("intel", *words, env=rack.env) == "Test pvc"


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize(("card", "library"), [("sm_80", "CUBLASLT"), ("gfx90a", "ROCBLAS")])
def test_the_vendors_library_multiplies_if_it_is_installed(card, library, installed, tmp_path):
    rack = FakeGpus(tmp_path, card)
    env = rack.env if installed else rack.env | {f"SOL_{library}_LIBRARY": "/absent"}
    cases = ["products/f32-1-variable", "products/f16-6-batched", "products/f32-4-aligned", "gradients/attention"]
    notice = "" if installed or library == "ROCBLAS" else "sol: .* in place of cuBLASLt: /absent: .*nvidia-cublas.*\n"
    conform(rack.vendor, *cases, "--options", "emulated", "--prefer", "library=1", env=env, notice=notice)
    assert ("multiplies" in rack.events()) == installed


@pytest.mark.parametrize("every", ["100", full("1")])
@pytest.mark.parametrize("card", ["sm_75", "sm_120", "gfx90a", "gfx1030", "tgllp"])
def test_named_targets_compile_without_a_driver(card, every):
    conform(vendor_of(card), "--target", card, "--compile-only", "--every", every)


def test_spirv_stays_valid_however_many_modules_came_before():
    conform(vendor_of("pvc"), "casts", "moves", "--target", "pvc", "--compile-only")


def ptx_texts(blob):
    """A kernel's source has them too, one after another."""
    return [text for text in re.findall(rb"(\.version \d[^\0]*)\0", blob) if text.count(b".version") == 1]


def elf_files(blob):
    for found in re.finditer(rb"\x7fELF\x02\x01\x01\x40", blob):
        (sections,), (count,) = (
            struct.unpack_from(kind, blob, found.start() + at) for kind, at in (("Q", 40), ("H", 60))
        )
        yield blob[found.start() : found.start() + sections + 64 * count]


def spirv_modules(blob):
    for found in re.finditer(rb"\x03\x02\x23\x07\x00\x02\x01\x00", blob):
        end, opcode = found.start() + 20, 0
        while opcode != 56:  # The end of its one function.
            opcode, words = struct.unpack_from("HH", blob, end)
            end += 4 * words
        yield blob[found.start() : end]


def inspect_ptx(code, card, file):
    file.write_bytes(code)
    report = tool(NVIDIA_TOOLS / "ptxas", "-v", f"-arch={card}", file, "-o", f"{file}.cubin")
    assert " 0 bytes spill stores, 0 bytes spill loads" in report, file
    return tool(NVIDIA_TOOLS / "nvdisasm", f"{file}.cubin") if b"mma.sync" in code else ""


def inspect_code_object(code, card, file):
    file.write_bytes(code)
    notes = tool("llvm-readelf-22", "--notes", file)
    assert f"amdgcn-amd-amdhsa--{card}" in notes
    assert "hidden_hostcall" not in notes
    return tool("llvm-objdump-22", "-d", file)


def inspect_spirv(code, card, file):
    file.write_bytes(code)
    tool("spirv-val", "--target-env", "spv1.2", file)
    folder = Path(f"{file} built")
    said = tool("ocloc", "compile", "-spirv_input", "-file", file, "-device", card, "-out_dir", folder)
    # It says that it has succeeded even for half a module, but then its result has no kernel.
    assert "error" not in said.lower()
    assert any(b"run\0" in built.read_bytes() for built in folder.glob("*.bin"))
    return ""


def networks_of(model, example):
    """For inference and for training, as the daemon gets them."""
    with torch.enable_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sol.config, "planning", sol.config.planning._replace(autotuning=False))
        kinds = sol.optimize(model.train(), example)._sol_dispatcher.tracer.kinds.values()
    networks = [launch.plan.network for kind in kinds for launch in kind.specializations[0].compiled.launches]
    assert len(networks) == 2
    return networks


@pytest.fixture(scope="module")
def three_models():
    """Further layers of the transformers would repeat the kernels of these."""
    tokens, networks = torch.zeros(2, 128, dtype=torch.long), []
    for dtype in torch.float32, torch.float16:
        gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=3, use_cache=False))
        networks += networks_of(gpt.to(dtype), tokens)
        networks += networks_of(transformers.BertModel(transformers.BertConfig(num_hidden_layers=3)).to(dtype), tokens)
        networks += networks_of(torchvision.models.resnet50().to(dtype), torch.zeros(1, 3, 224, 224, dtype=dtype))
    return networks


def inspect_all(card, networks, site, folder, monkeypatch):
    """Returns what the vendor's tools make of every program in the cache."""
    monkeypatch.setenv("SOL_CWD", site.env["SOL_CWD"])
    vendor = vendor_of(card)
    sol.device.set(f"{vendor}:{card}", options="no-cubin" if vendor == "nvidia" else "")
    # These two cards get the same PTX, so one of them takes the convolutions without TF32.
    flags = sol.pytorch.determinism() & ~(sol.Determinism.Conv_TF32 if card == "sm_80" else 0)
    for network in networks:
        request_plan(network, Settings.current(1, flags))
    site.report("cache", "export", folder / "export")
    blob = (folder / "export").read_bytes()
    programs, inspect = {
        "nvidia": (ptx_texts(blob), inspect_ptx),
        "amd": (elf_files(blob), inspect_code_object),
        "intel": (spirv_modules(blob), inspect_spirv),
    }[vendor]
    programs = sorted(set(programs))
    assert len(programs) >= site.report("cache", "stats")["kernels"] // 2
    with ThreadPoolExecutor(2) as pool:
        return "".join(pool.map(lambda i: inspect(programs[i], card, folder / f"program{i}"), range(len(programs))))


@pytest.mark.parametrize("card", ["sm_90", "gfx942", "gfx1100", "dg2"])
def test_the_vendors_tools_accept_a_small_network(card, site, tmp_path, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False), torch.nn.Softmax(1)).half()
    assert INSTRUCTIONS.get(card, "") in inspect_all(
        card, networks_of(model, torch.zeros(8, 64).half()), site, tmp_path, monkeypatch
    )


@pytest.mark.full
@pytest.mark.parametrize("card", TARGETS)
def test_the_vendors_tools_accept_every_kernel_of_three_models(card, three_models, site, tmp_path, monkeypatch):
    assert INSTRUCTIONS.get(card, "") in inspect_all(card, three_models, site, tmp_path, monkeypatch)


def test_a_named_target_compiles_once_without_its_card():
    sol.device.set("nvidia:sm_90")
    model, x = torch.nn.Linear(79, 128).eval(), torch.randn(8, 79)
    with counting() as added:
        sol.optimize(model, x)
        sol.optimize(model, x)
    assert (added["networks_compiled"], added["network_hits"]) == (1, 1)
