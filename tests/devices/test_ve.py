"""NEC's Vector Engine: its objects, and its lowering and runtime on the stand-ins in tests/fakes/drivers/veo.cpp."""

import os
import re

import pytest
import torch
import torchvision

import sol
from c_programs import run
from harness import ROOT, finish, warnings_in
from software_gpus import conform

pytestmark = [pytest.mark.debian, pytest.mark.slow]

LIBRARY = ROOT / "build/dev/test-drivers/libtest_veo.so"
SCRIPT = """
import json, torch, sol
sol.config["strict"], sol.config["verify"], sol.config["autotuning::budget"] = True, False, 0.1
sol.device.set("ve", options="emulate")
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(288, 4))
fast = sol.optimize(model)
with torch.no_grad():
    for x in (torch.randn(2, 3, 8, 8), torch.randn(9, 3, 8, 8)):
        torch.testing.assert_close(fast(x), model(x))
print(json.dumps(sol.stats()))
"""


@pytest.fixture
def card(tmp_path):
    """The host's compiler stands in for NEC's, without OpenMP, because emulated registers are shared."""
    words = '$(echo "$@" | sed s/-fopenmp//)'
    (ncc := tmp_path / "ncc").write_text(f"#!/bin/sh\necho >>{tmp_path}/links\nexec cc {words} {LIBRARY}\n")
    ncc.chmod(0o755)
    return {"SOL_NCC": str(ncc), "SOL_VEO_LIBRARY": str(LIBRARY), "VE_NODE_NUMBER": "0"}


def test_each_of_resnet18s_kernels_is_an_object_with_vector_instructions(tmp_path, capsys):
    model = torchvision.models.resnet18().eval()
    sol.deploy(model, [torch.randn(1, 3, 224, 224)], device="ve", name="net", path=tmp_path)
    assert "install NEC's VE Offloading to run the kernels" in warnings_in(capsys)[0]
    _, *objects = run("llvm-objdump-22", "-d", tmp_path / "net_kernels.a").split("file format ")
    assert len(objects) > 20
    for text in objects:
        assert text.startswith("elf64-ve")
        assert re.search(r"\tv(ld|gt)\S*\s+%v\d", text)
        assert re.search(r"\tv(st|sc)\S*\s+%v\d", text)
    assert sum("pvfmad.up" in text for text in objects) > 15
    with pytest.raises(sol.Error, match=r"ve:aurora: libveo.so.1: .*install NEC's VE Offloading"):
        sol.load(tmp_path)
    with pytest.raises(sol.Error, match="install NEC's VE Offloading"):
        sol.device.set("ve")


@pytest.mark.parametrize("every", ["60", pytest.param("1", marks=pytest.mark.full)])
def test_the_suite_compiles_for_the_card_and_passes_in_emulation(every, card):
    schedules = ["--schedules", str(int(every == "1"))]
    conform("ve", "--target", "aurora", "--compile-only", "--every", every, *schedules)
    conform("ve", "--options", "emulate", "--every", every, *schedules, env=card)


def test_a_model_is_tuned_and_run_through_ve_offloading_and_linked_once(site, card, tmp_path):
    first = finish(site.python("-c", SCRIPT, **card))
    links = (tmp_path / "links").read_text()
    second = finish(site.python("-c", SCRIPT, **card))
    assert (first["compiled_calls"], first["tuning_trials"] > 0, second["network_hits"]) == (2, True, 1)
    assert (tmp_path / "links").read_text() == links


@pytest.mark.parametrize(
    ("compiler", "message"), [("/absent", "only NEC's compiler can link"), ("/bin/false", "cannot link the kernels")]
)
def test_a_compiler_that_is_missing_or_fails_is_named(compiler, message, card):
    done = run("sol-conformance", "ve", "sorts/f32", env=os.environ | card | {"SOL_NCC": compiler}, check=False)
    assert done.returncode == 1
    assert message in done.stdout + done.stderr
