"""Prints a key and a source on each line: ``tidy_keys.py BUILD SOURCE...``.

A key stands for all that clang-tidy reads for that source: its command, and the project's files that it includes.
"""

import functools
import hashlib
import json
import subprocess
import sys
from pathlib import Path


@functools.cache
def contents(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def main(build: Path, sources: list[str]) -> None:
    root = Path.cwd()
    resolve = functools.cache(lambda name: (build / name).resolve())
    listing = subprocess.run(["ninja", "-C", build, "-t", "deps"], capture_output=True, text=True, check=True).stdout
    included: dict[Path, set[Path]] = {}
    for paragraph in listing.split("\n\n"):
        files = [resolve(line.strip()) for line in paragraph.splitlines()[1:]]
        if files:
            included.setdefault(files[0], set()).update(f for f in files if f.is_relative_to(root) and f.exists())
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"].replace(str(root), "") for entry in entries}
    headers = {root / name for name in sources if name.endswith((".h", ".hpp"))}
    version = subprocess.run(["clang-tidy-22", "--version"], capture_output=True, check=True).stdout.splitlines()[0]
    for name in (name for name in sources if not name.endswith((".h", ".hpp"))):
        source = root / name
        settings = {file for folder in source.parents if (file := folder / ".clang-tidy").exists()}
        files = sorted({source} | settings | included.get(source, headers))
        key = hashlib.sha256(version + commands.get(source, name).encode() + b"".join(map(contents, files)))
        print(key.hexdigest()[:32], name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
