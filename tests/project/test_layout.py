"""The check of the tree's layout finds each kind of fault."""

import subprocess
import sys

import pytest

from harness import ROOT

SOUND = {
    "ir/core/graph.h": '#include "sdk/error.h"',
    "ir/passes/fusion.cpp": '#include "ir/core/graph.h"',
    "sdk/examples/toy.cpp": '#include "ir/core/graph.h"',
    "client/python/sol/__init__.py": "from . import a",
    "client/python/sol/a.py": "from sol.inner.b import name",
    "client/python/sol/inner/__init__.py": "",
    "client/python/sol/inner/b.py": "import os\nfrom . import c",
    "client/python/sol/inner/c.py": "",
}
FAULTS = {
    "client/ must not use ir/": {"client/api/graph.cpp": '#include "ir/core/graph.h"'},
    "in ir, these need each other": {"ir/core/value.h": '#include "ir/passes/fusion.h"'},
    "in sol.inner, these need each other": {"client/python/sol/inner/c.py": "def late():\n    from .b import name"},
    "in sol, these need each other": {"client/python/sol/inner/c.py": "import sol.a"},
    "daemon/pool has 26 files": {f"daemon/pool/{number}.cpp": "" for number in range(26)},
}


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run([sys.executable, ROOT / "cmake/check_layout.py", root], capture_output=True, text=True)


def test_a_sound_tree_passes(tmp_path):
    assert check(tmp_path, SOUND).returncode == 0


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(tmp_path, message):
    done = check(tmp_path, SOUND | FAULTS[message])
    assert done.returncode == 1
    assert message in done.stdout
