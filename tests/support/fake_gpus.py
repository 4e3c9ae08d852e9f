"""GPUs of NVIDIA, AMD and Intel, as the drivers in tests/fakes/drivers imitate them."""

import json
import os
import platform
import textwrap
from pathlib import Path

import pytest

from harness import ROOT, finish

POCL = Path(prefix) if (prefix := os.environ.get("RECENT_POCL")) else None
needs_recent_pocl = pytest.mark.skipif(POCL is None, reason="./dev needs micromamba to install a recent PoCL")

_LIBRARIES = {"nvidia": "cuda", "amd": "hip", "intel": "level_zero"}
_VARIABLES = {
    "nvidia": ["SOL_CUDA_LIBRARY", "SOL_NVML_LIBRARY", "SOL_CUBLASLT_LIBRARY"],
    "amd": ["SOL_HIP_LIBRARY", "SOL_ROCBLAS_LIBRARY"],
    "intel": ["ZE_ENABLE_ALT_DRIVERS", "SOL_SYCL_LIBRARY"],
}
_LEVEL_ZERO_LAYERS = ["VALIDATION_LAYER", "PARAMETER_VALIDATION", "LOADER_INTERCEPT"]
_PRELUDE = """
import json, os, pathlib, torch, sol
from torch import nn
torch.manual_seed(0)
torch.set_grad_enabled(False)
sol.config["strict"], sol.config["verify"], sol.config["autotuning"] = True, False, False
out = {}

def failure(action):
    try:
        action()
    except sol.Error as error:
        return str(error)

def close(ours, theirs, share=1e-4):
    torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=0, atol=share * float(theirs.detach().cpu().abs().max()))
"""


def vendor_of(architecture):
    vendor = {"sm_": "nvidia", "gfx": "amd"}.get(architecture[:3], "intel")
    if vendor == "intel" and platform.machine() != "x86_64":
        pytest.skip("Level Zero is for x86 alone")
    return vendor


class FakeGpus:
    """Cards of one vendor. `env` leads a process to them."""

    def __init__(self, folder, *architectures):
        self.folder, self.vendor = folder / "rack", vendor_of(architectures[0])
        self.folder.mkdir()
        self.library = self.folder / "libcuda.so.1"
        self.library.symlink_to(ROOT / f"build/dev/test-drivers/libtest_{_LIBRARIES[self.vendor]}.so")
        self.set("gpus", "\n".join(architectures))
        self.env = dict.fromkeys(_VARIABLES[self.vendor], str(self.library))
        if self.vendor == "intel":
            self.env |= {f"ZE_ENABLE_{layer}": "1" for layer in _LEVEL_ZERO_LAYERS}
        if self.vendor == "intel" and POCL:
            (self.folder / "opencl").symlink_to(POCL / "lib/libOpenCL.so.1")
            self.env |= {"OCL_ICD_VENDORS": f"{POCL}/etc/OpenCL/vendors"}

    def set(self, name, text):
        (self.folder / name).write_text(text)

    def events(self, pid=None):
        """Of one process or of all, in order."""
        journal = self.folder / "journal"
        lines = [line.split(" ", 1) for line in journal.read_text().splitlines()] if journal.exists() else []
        assert not [event for _, event in lines if event.startswith("violation")]
        return [event for owner, event in lines if pid in (None, int(owner))]

    def run(self, site, body, **env):
        """Returns the script's `out`, its counters, its log, and its `events`."""
        site.env |= self.env
        script = f"{_PRELUDE}rack = pathlib.Path({json.dumps(str(self.folder))})\n{textwrap.dedent(body)}"
        process = site.python("-c", script + "\nprint(json.dumps(out | sol.stats()))", **env)
        return finish(process) | {"events": self.events(process.pid)}
