"""Which package a file of this machine came from, and that package's licence: conda-forge's, PyPI's or Debian's."""

import contextlib
import functools
import importlib.metadata
import itertools
import json
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

_GPL_3 = re.compile(r"GNU GENERAL PUBLIC LICENSE\s+Version 3")


class Package(NamedTuple):
    name: str
    version: str
    source: str  # Where its source code can be had.
    licences: tuple[str, ...]  # Their whole texts.


def _texts(files: Iterable[Path]) -> tuple[str, ...]:
    return tuple(file.read_text("utf-8", "replace").strip() for file in sorted(files) if file.is_file())


def _conda_licences(prefix: Path, record: dict[str, Any]) -> tuple[str, ...]:
    """Some packages have theirs among the files that they install."""
    installed = [prefix / name for name in record["files"] if name.startswith("share/licenses/")]
    return _texts([*Path(record["extracted_package_dir"]).glob("info/licenses/**/*"), *installed])


def _conda_source(record: dict[str, Any]) -> str:
    recipes = [file.read_text() for file in sorted(Path(record["extracted_package_dir"]).glob("info/recipe/*.yaml"))]
    address = re.search(r"^[ -]*url:\s*(?:- )?(\w+://[^\s{]+)$", "\n".join(recipes), re.M)
    return f"conda-forge's {record['name']} {record['version']}" + (f", from {address[1]}" if address else "")


def _conda_packages(prefix: Path, files: set[Path]) -> dict[Path, Package]:
    records = [json.loads(description.read_text()) for description in prefix.glob("conda-meta/*.json")]
    found: dict[Path, Package] = {}
    for record in records:
        if own := files & {prefix / name for name in record["files"]}:
            texts = _conda_licences(prefix, record)
            if "GCC-exception" in record.get("license", ""):  # It has the exception without the GPL that it amends.
                others = (text for other in records for text in _conda_licences(prefix, other))
                texts += tuple(itertools.islice(filter(_GPL_3.match, others), 1))
            found |= dict.fromkeys(own, Package(record["name"], record["version"], _conda_source(record), texts))
    return found


def _python_packages(folder: Path, files: set[Path]) -> dict[Path, Package]:
    found: dict[Path, Package] = {}
    for each in importlib.metadata.distributions(path=[str(folder)]):
        listed = [folder / name for name in each.files or ()]
        # What a package has taken from another, as nanobind has its hash map, has its licence in its headers.
        if own := {file for file in files.intersection(listed) if "ext" not in file.relative_to(folder).parts}:
            texts = _texts(file for file in listed if re.match("licen[cs]e|copying", file.name, re.I))
            found |= dict.fromkeys(own, Package(each.name, each.version, f"PyPI's {each.name} {each.version}", texts))
    return found


def _debian_licences(documents: Path) -> tuple[str, ...]:
    texts = _texts([documents / "copyright"])
    return texts + _texts(map(Path, set(re.findall(r"/usr/share/common-licenses/[\w.+-]*\w", "".join(texts)))))


def _unpacked_packages(folder: Path, files: set[Path]) -> dict[Path, Package]:
    """Debian's, of which cmake/FetchHeaders.cmake has unpacked the headers."""
    found: dict[Path, Package] = {}
    for listing in folder.glob("usr/share/doc/*/headers"):
        name = listing.parent.name
        own = files & {folder / header for header in listing.read_text().splitlines()}
        found |= dict.fromkeys(own, Package(name, "", f"Debian's package {name}", _debian_licences(listing.parent)))
    return found


@functools.cache
def _debian_package(name: str) -> Package:
    query = ["dpkg-query", "--show", "--showformat=${Package} ${Version} ${source:Package} ${source:Version}", name]
    name, version, source, source_version = subprocess.check_output(query, text=True).split()
    licences = _debian_licences(Path("/usr/share/doc", name))
    return Package(name, version, f"Debian's source package {source} {source_version}", licences)


def _debian_packages(files: set[Path]) -> dict[Path, Package]:
    # dpkg knows some of the files in /usr/lib by their older names in /lib.
    names = {name: file for file in files for name in (str(file), str(file).removeprefix("/usr"))}
    found: dict[Path, Package] = {}
    with contextlib.suppress(FileNotFoundError):  # This is not Debian.
        listing = subprocess.run(["dpkg-query", "--search", *names], capture_output=True, text=True, check=False)
        for owners, _, name in (line.rpartition(": ") for line in listing.stdout.splitlines()):
            if name in names and not owners.startswith("diversion"):
                found[names[name]] = _debian_package(owners.split(", ")[0])
    return found


def _loose_header(file: Path) -> Package:
    """Of no package that this machine knows. Its licence is the comment that it opens with."""
    opening = re.match(r"(?:\s*(?://[^\n]*|/\*.*?\*/))*", file.read_text("utf-8", "replace"), re.S)
    comment = opening[0].strip() if opening and file.suffix in (".h", ".hpp") else ""
    name = "/".join(file.parts[-2:]).removeprefix("include/")
    return Package(name, "", "", (comment,) if re.search("copyright|licen[cs]e", comment, re.I) else ())


def origins(files: set[Path]) -> dict[Path, Package]:
    """The files' paths must be resolved."""
    found: dict[Path, Package] = {}
    folders = {folder for file in files for folder in file.parents}
    for folder in sorted(folders):
        if (folder / "conda-meta").is_dir():
            found |= _conda_packages(folder, files)
        elif folder.name in ("site-packages", "dist-packages"):
            found |= _python_packages(folder, files)
        elif folder.name.startswith("headers-"):
            found |= _unpacked_packages(folder, files)
    if rest := files - found.keys():
        found |= _debian_packages(rest)
    return {file: _loose_header(file) for file in files - found.keys()} | found
