"""docs/architecture.md shows one network at each stage, and this compares those texts with the real ones."""

import platform
import re
from pathlib import Path

import pytest

from harness import finish
from manual import STAGES, example

pytestmark = [
    pytest.mark.debian,
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the page's code is for x86"),
]

GATHER = """
import json, os, subprocess, sys
from pathlib import Path

def run(*words):
    return subprocess.check_output(words, text=True)

(kind,) = fast._sol_dispatcher.tracer.kinds.values()
(launch,) = kind.specializations[0].compiled.launches
(code,) = [file for file in Path(f"/proc/{os.getpid()}/fd").iterdir() if "memfd:sol" in str(file.resolve())]
source = sol.explain(fast).source()
print(json.dumps({
    "trace": launch.plan.network.model,
    "graph": run("solctl", "cache", "show", launch.plan.hash),
    "plan": run("solctl", "explain", launch.plan.hash),
    "kernel": source,
    "loops": source,
    "machine": run("objdump", "--disassemble", "--no-show-raw-insn", "--no-addresses", code),
}))
"""


def comparable(stage, text):
    """The page lays text out for reading. Which registers the code has depends on the release of LLVM."""
    return re.sub(r"\s", "", re.sub(r"%[a-z]\w+", "%", text) if stage == "machine" else text)


def test_the_page_has_the_real_text_of_each_stage(site):
    if "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("the page's code is for AVX2")
    real = finish(site.python("-c", example("architecture", "import sol") + GATHER))
    assert STAGES.keys() == real.keys() - {"log"}
    for stage, shown in STAGES.items():
        rest = comparable(stage, real[stage])
        for part in filter(None, comparable(stage, shown).split("…")):
            _, found, rest = rest.partition(part)
            assert found, f"the {stage} no longer has {part!r}, and is now:\n{real[stage]}"
