"""Writes the licences of the code of others that a package of SOL holds.

Nothing is listed by hand. The build says which headers and static libraries went into SOL's files, the packer says
which shared libraries it bundles, and the package managers say whose those are.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from origins import Package, origins

ROOT = Path(__file__).resolve().parents[1]
# The headers of the compiler, the C library, the kernel and Python describe the system that SOL runs on.
_SYSTEM = re.compile(
    r"(libc6-dev|linux-libc-dev|libcrypt-dev|lib(gcc|stdc\+\+)-\d+-dev|libpython[\d.]+-dev"
    r"|python|sysroot_.*|kernel-headers_.*|gcc_impl_.*|lib(gcc|stdcxx)-devel_.*)"
)
_RULE = "=" * 100
_INTRODUCTION = """\
Third-party notices

This copy of SOL, or of its output, holds code from the packages below, whose licences follow. Of some it holds only
what their headers define. These terms cover that code alone, and not SOL's own."""


def _ninja(build: Path, *words: str) -> str:
    return subprocess.check_output(["ninja", "-C", build, "-t", *words], text=True)


def compiled_in(build: Path, with_python: bool = True) -> set[Path]:
    """The headers, sources and static libraries from outside the project that the installed files are made of."""
    installed = r"stage/sol/(?:bin/[^/:]+|lib/(?:plugins/)?[^/:]+\.so" + (r"|_native[^/:]+)" if with_python else ")")
    targets = re.findall(f"^({installed}): ", _ninja(build, "targets", "all"), re.M)
    inputs = _ninja(build, "inputs", *targets).splitlines()
    listing = _ninja(build, "deps", *(name for name in inputs if name.endswith(".o")))
    names = {line.strip() for line in listing.splitlines() if line.startswith(" ")}
    files = {(build / name).resolve() for name in names | {name for name in inputs if name.endswith(".a")}}
    # Python's headers lie in a folder that is named for it, wherever that Python came from.
    foreign = {file for file in files if not re.search(r"/include/(.*/)?python3", str(file))}
    return {file for file in foreign if not file.is_relative_to(ROOT) and not file.is_relative_to(build.resolve())}


def packages_of(compiled: Iterable[Path], bundled: Iterable[Path] = ()) -> list[Package]:
    """Fails if one of them has no licence to pass on."""
    whole = {file.resolve() for file in bundled}
    found = origins({file.resolve() for file in compiled} | whole)
    packages = {package for file, package in found.items() if file in whole or not _SYSTEM.fullmatch(package.name)}
    if lacking := sorted(package.name for package in packages if not package.licences):
        sys.exit(f"notices: no licence can be found for {', '.join(lacking)}")
    return sorted(packages)


def text_of(packages: list[Package], remarks: Iterable[str] = ()) -> str:
    """Each licence stands once, under the names of all the packages that have it."""
    holders: dict[str, list[str]] = {}
    for package in packages:
        for licence in dict.fromkeys(package.licences):
            holders.setdefault(licence, []).append(package.name)
    sources = [f"- {each.name} {each.version}".rstrip() + (each.source and f": {each.source}") for each in packages]
    sections = [f"{_RULE}\n{', '.join(names)}\n{_RULE}\n\n{licence}" for licence, names in holders.items()]
    return "\n\n".join([_INTRODUCTION, *remarks, "\n".join(sources), *sections]) + "\n"


def static_runner(build: Path) -> tuple[list[Path], list[str]]:
    """The C library inside the runner for AArch64, if the build has one, and what has to be said of it."""
    cache = (build / "CMakeCache.txt").read_text()
    if not (build / "runtime-aarch64/complete").exists() or not (found := re.search(r"SOL_AARCH64_C:\w+=(.*)", cache)):
        return [], []
    archive = subprocess.check_output([found[1], "-print-file-name=libc.a"], text=True).strip()
    remark = (
        "lib/runtime/aarch64-linux/sol-runner-static has the GNU C Library linked in, so that it runs on a board\n"
        "that has another. To link it with a C library of your own, build lib/runtime/source with\n"
        "-DSOL_STATIC_RUNNER=ON."
    )
    return [Path(archive)], [remark]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--build", type=Path, help="for all that this finished build installs")
    choice.add_argument("--files", type=Path, nargs="+", help="for these headers and libraries")
    parser.add_argument("--without-python", action="store_true", help="leave the Python package out")
    options = parser.parse_args()
    if options.build:
        archives, remarks = static_runner(options.build)
        text = text_of(packages_of(compiled_in(options.build, not options.without_python), archives), remarks)
    else:
        text = text_of(packages_of([], options.files))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
