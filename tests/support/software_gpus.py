"""The software devices that stand in for GPUs: lavapipe for Vulkan, and PoCL for OpenCL."""

import os
import re
import subprocess
from pathlib import Path

import pytest

GPUS = ["vulkan", "opencl"]
# ./dev puts a lavapipe that has cooperative matrices here, with validation layers that know them.
RECENT = Path(prefix) if (prefix := os.environ.get("RECENT_VULKAN")) else None
DEBIAN_LAVAPIPE = next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"), None)
# A device of its own, which says what it finds on standard error.
OCLGRIND = {
    "SOL_OPENCL_LIBRARY": "/usr/lib/oclgrind/liboclgrind-rt.so",
    "OCLGRIND_DATA_RACES": "1",
    "OCLGRIND_UNIFORM_WRITES": "1",
    "OCLGRIND_CHECK_API": "1",
}

needs_recent_vulkan = pytest.mark.skipif(RECENT is None, reason="./dev needs micromamba to install a recent lavapipe")


def software_drivers():
    """The environment in which they are device 0, whatever cards the machine has."""
    lavapipe = next(RECENT.glob("share/vulkan/icd.d/lvp_icd*.json")) if RECENT else DEBIAN_LAVAPIPE
    system = os.environ["RECENT_POCL"] if os.environ.get("DEV_TOOLCHAIN") == "conda" else ""
    return {"VK_ICD_FILENAMES": str(lavapipe), "OCL_ICD_VENDORS": f"{system}/etc/OpenCL/vendors/pocl.icd"}


def validated():
    """The environment in which any complaint of the validation layers is an error."""
    if RECENT is None:
        return {"SOL_VULKAN_VALIDATION": "1"}
    layers = {"VK_LAYER_PATH": f"{RECENT}/share/vulkan/explicit_layer.d", "LD_LIBRARY_PATH": f"{RECENT}/lib"}
    return {"SOL_VULKAN_VALIDATION": "1", **layers}


def conform(*words, env=None, notice=""):
    """Runs the conformance suite, which must pass in silence but for a pattern, and returns the device's model."""
    done = subprocess.run(
        ["sol-conformance", *words], env=os.environ | (env or {}), capture_output=True, text=True, check=False
    )
    assert done.returncode == 0 and re.fullmatch(notice, done.stderr), done.stdout + done.stderr
    *_, passed, _, total, _ = done.stdout.split()
    assert passed == total != "0"
    return done.stdout.rpartition(":")[0]
