"""usage: check_layout.py [ROOT]. Checks the rules of docs/architecture.md for folders and for what depends on what.

- A folder has at most 25 files.
- A top-level folder includes only those that MAY_INCLUDE gives it.
- No two entries of one folder need each other, directly or through others. In C and C++ the entries are the folder's
  subfolders, and its own files together. In Python they are a package's modules and subpackages, and imports inside
  functions and for type checking count too.
"""

import ast
import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

MOST_FILES = 25
MAY_INCLUDE = {
    "sdk": set(),
    "runtime": set(),  # Deployed libraries carry it, so it has only the C headers of sdk/include.
    "support": {"sdk", "runtime"},
    "ir": {"sdk"},
    "cache": {"sdk", "support"},
    "timing": {"sdk", "support"},
    "conformance": {"sdk", "support", "ir"},
    "daemon": {"sdk", "support", "ir", "cache", "timing"},
    "client": {"sdk", "runtime", "support", "timing"},
    "plugins": {"sdk", "runtime", "support", "ir"},
}
OTHER_SOURCES = ("bench", "cmake", "examples", "packaging", "tests")
OUTSIDE_PROGRAMS = "sdk/examples"  # They are built against an installed SOL, and are no part of the SDK's code.
PYTHON = "client/python"

Name = tuple[str, ...]  # The parts of a path, or of a module's name.


def crowded_folders(root: Path) -> Iterator[str]:
    for top in (*MAY_INCLUDE, *OTHER_SOURCES):
        for folder in sorted(root.glob(f"{top}/**/")):
            count = sum(entry.is_file() for entry in folder.iterdir())
            if count > MOST_FILES and folder.name != "__pycache__":
                yield f"{folder.relative_to(root)} has {count} files, and may have {MOST_FILES}; split it by job"


def includes(root: Path) -> Iterator[tuple[Path, Path]]:
    for top in MAY_INCLUDE:
        for file in sorted(root.glob(f"{top}/**/*")):
            if file.suffix in (".h", ".c", ".cpp") and not file.is_relative_to(root / OUTSIDE_PROGRAMS):
                for header in re.findall(r'^#include "(.+/.+)"', file.read_text(), re.MULTILINE):
                    yield file.relative_to(root), Path(header)


def imports(root: Path) -> Iterator[tuple[Name, Name]]:
    files = sorted((root / PYTHON).glob("**/*.py*"))
    modules = {file.relative_to(root / PYTHON).with_suffix("").parts: file for file in files if file.suffix != ".pyc"}
    for module, file in modules.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names = [tuple(alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                start = module[: -node.level] if node.level else ()
                names = [(*start, *filter(None, (node.module or "").split(".")), alias.name) for alias in node.names]
            else:
                continue
            for name in names:
                # The last part is a module, a package, or a name in one of those.
                choices = name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__")
                if found := next((choice for choice in choices if choice in modules), None):
                    yield module, found


def circles(dependencies: list[tuple[Name, Name]], separator: str) -> Iterator[str]:
    """Each dependency counts in the folder where its two names part."""
    folders: dict[Name, graphlib.TopologicalSorter[str]] = defaultdict(graphlib.TopologicalSorter)
    for user, used in dependencies:
        for depth, (ours, theirs) in enumerate(zip(user, used, strict=False)):
            if ours != theirs:
                folders[user[:depth]].add(ours, theirs)
                break
    for folder, entries in folders.items():
        try:
            entries.prepare()
        except graphlib.CycleError as error:
            circle = " -> ".join(reversed(error.args[1]))
            yield f"in {separator.join(folder) or 'the root'}, these need each other: {circle}"


def faults_in(root: Path) -> Iterator[str]:
    yield from crowded_folders(root)
    included = list(includes(root))
    for file, header in included:
        ours, theirs = file.parts[0], header.parts[0]
        if theirs != ours and theirs not in MAY_INCLUDE[ours]:
            yield f"{file} includes {header}, and {ours}/ must not use {theirs}/"
    own = "(its own files)"
    yield from circles([((*file.parent.parts, own), (*header.parent.parts, own)) for file, header in included], "/")
    yield from circles(list(imports(root)), ".")


if __name__ == "__main__":
    faults = list(faults_in(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1]))
    print("\n".join(faults) or "layout: no findings")
    sys.exit(bool(faults))
