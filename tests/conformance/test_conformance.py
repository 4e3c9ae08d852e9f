"""Every device against the interpreter. The short run takes a share of each group of cases, and the full one all."""

import re
import subprocess

import pytest

from harness import full
from software_gpus import DEBIAN_LAVAPIPE, OCLGRIND, conform, needs_recent_vulkan, validated

pytestmark = [pytest.mark.debian, pytest.mark.slow]

TARGETS = ["rdna3-7900-linux", "ampere-rtx3080-linux", "arc-770-linux", "adreno-740-android"]
SHARING = ["products", "convolutions", "chains", "attention", "winograd/3", "rows/softmax-1", "scans/long", "sorts/i8"]
# All but the groups that only compute. Oclgrind rounds a cast from 64-bit integers twice.
ACCESSES = [*SHARING, "rows", "scans", "sorts", "scatters", "depthwise", "winograd", "rounded", "gradients", "random"]
ACCESSES += ["updates", "groups", "loops", "selections", "masks"]


@pytest.mark.parametrize("every", ["12", full("1")])
def test_the_cpu(every):
    conform("cpu", "--every", every)


@pytest.mark.parametrize("every", ["36", full("1")])
def test_vulkan_under_the_validation_layers(every):
    conform("vulkan", "--every", every, env=validated())


@pytest.mark.parametrize(
    "words", [("products", "chains", "attention", "casts", "updates", "loops", "--every", "60"), full(())]
)
def test_opencl(words):
    conform("opencl", *words)


@pytest.mark.parametrize(
    "words", [("attention/6", "products/f32-deep", "scatters/many", "functions/exp-f64"), full(())]
)
def test_debians_older_lavapipe(words):
    conform("vulkan", *words, env={"VK_ICD_FILENAMES": str(DEBIAN_LAVAPIPE)})


@pytest.mark.parametrize(
    "words",
    [
        ("--every", "60", *SHARING[:2]),
        full(("--every", "30", *SHARING)),
        full(("--every", "3", "--schedules", "2", *ACCESSES)),
    ],
)
def test_oclgrind_finds_no_race_and_no_stray_access(words):
    """Without optimisation, whose results it cannot all run."""
    assert conform("opencl", "--exact", "--options=-cl-opt-disable", *words, env=OCLGRIND) == "Oclgrind Simulator"


@needs_recent_vulkan
def test_cooperative_matrices_run_unless_they_are_turned_off(tmp_path):
    cases = ["products/f16-0-variable", "products/f16-6-aligned", "chains/2"]
    for options, expected in (("", True), ("no-matrix", False)):
        conform("vulkan", *cases, "--options", options, "--sources", tmp_path / "text", env=validated())
        assert ("= multiply(" in (tmp_path / "text").read_text()) == expected


def test_subgroups_shuffle_unless_they_are_turned_off(tmp_path):
    for options, expected in (("", True), ("no-subgroups", False)):
        conform("vulkan", "rows/softmax-1", "--options", options, "--sources", tmp_path / "text", env=validated())
        assert ("subgroupShuffleXor" in (tmp_path / "text").read_text()) == expected


@pytest.mark.parametrize(
    "cases",
    [
        ["arithmetic/f64", "casts/f64", "functions/sin-f32", "random/29"],
        full(["casts", "functions", "scans", "random"]),
    ],
)
def test_a_device_without_float64(cases, tmp_path):
    conform("vulkan", *cases, "--options", "no-float64", "--sources", tmp_path / "text", env=validated())
    assert not re.search(r"\bdouble\b", (tmp_path / "text").read_text())


@pytest.mark.parametrize("options", ["-g", "-O", "-Os"])
def test_vulkans_compiler_options(options):
    conform(
        "vulkan", "products/f16-1-batched", "attention/6", "--schedules", "0", f"--options={options}", env=validated()
    )


@pytest.mark.parametrize("every", ["20", full("1")])
@pytest.mark.parametrize("target", TARGETS)
def test_named_targets_compile_without_a_driver(target, every):
    conform("vulkan", "--target", target, "--compile-only", "--every", every, env={"SOL_VULKAN_LIBRARY": "/absent"})


@pytest.mark.parametrize("every", ["120", full("1")])
def test_a_cards_schedules_run_on_lavapipe(every):
    """This target asks for nothing that lavapipe lacks, and gets the tiles of a real GPU."""
    conform("vulkan", "--target", "adreno-740-android", "--every", every, env=validated())


def test_a_device_that_cannot_run_a_targets_code_says_what_it_lacks():
    words = ["sol-conformance", "vulkan", "rows/softmax-1", "--target", "ampere-rtx3080-linux"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "lacks subgroups of 32" in done.stdout
