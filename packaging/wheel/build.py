"""usage: build.py BUILD FOLDER [CMAKE-OPTION...]. Makes a manylinux wheel in FOLDER, and prints its path."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
RUNTIME = "libstdc++.so.6"
OWN_RUNTIME = "libstdc++-sol.so.6"
# GCC 12's, which manylinux_2_35 promises.
NEWEST_VERSIONS = {"GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13)}
# Only the daemon's programs load these.
COMPILERS = ("bin/sol-*", "lib/plugins/sol_device_*", "lib/plugins/sol_framework_*")


def run(*words: str | Path, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(words, env=env, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit("\n".join([*(done.stdout + done.stderr).splitlines()[-60:], f"wheel: {words[0]} failed"]))
    return done.stdout


def binaries_in(package: Path) -> list[Path]:
    """The kits are left out: they are for other machines, and need only those machines' own libraries."""
    patterns = ("*.so", "bin/*", "lib/*.so", "lib/plugins/*.so")
    return [file for pattern in patterns for file in package.glob(pattern)]


def libraries_of(file: Path) -> dict[str, Path]:
    return {name: Path(path) for name, path in re.findall(r"(\S+) => (/.*) \(0x", run("ldd", file))}


def is_too_new(file: Path) -> bool:
    needs = run("readelf", "--version-info", "--wide", file).partition("Version needs")[2]
    versions = re.findall(r"(GLIBCXX|CXXABI)_([\d.]+)", needs)
    return any(tuple(map(int, number.split("."))) > NEWEST_VERSIONS[name] for name, number in versions)


def stage_libraries(package: Path, folder: Path) -> None:
    """Copies the libraries that the package loads into `folder`, for auditwheel to take from there.

    conda-forge's LLVM needs a newer C++ library than manylinux allows, and auditwheel never carries one. So the
    compilers get it under another name. A user's process must not: two C++ libraries spoil each other's locales.
    """
    compilers = {file for pattern in COMPILERS for file in package.glob(pattern)}
    needs = {file: libraries_of(file) for file in binaries_in(package)}
    libraries = {name: path for found in needs.values() for name, path in found.items() if package not in path.parents}
    renews = any(map(is_too_new, [*needs, *libraries.values()]))
    for file, found in needs.items():
        late = [each for each in (file, *found.values()) if is_too_new(each)]
        if late and file not in compilers:
            sys.exit(f"wheel: {late[0].name} needs a newer C++ library than GCC 12's, and {file.name} may not")
        run("patchelf", "--set-rpath", ":".join(inner_paths(file)), file)
        if renews and file in compilers and RUNTIME in found:
            run("patchelf", "--replace-needed", RUNTIME, OWN_RUNTIME, file)
    for name, path in libraries.items():
        if name == RUNTIME and renews:
            run("patchelf", "--set-soname", OWN_RUNTIME, shutil.copy(path, folder / OWN_RUNTIME))
        elif name != RUNTIME and not path.resolve().is_relative_to("/usr"):
            copy = shutil.copy(path, folder / name)
            if is_too_new(path):
                run("patchelf", "--replace-needed", RUNTIME, OWN_RUNTIME, copy)


def inner_paths(file: Path) -> list[str]:
    """Its run path, without the folders of the machine that built it."""
    return [path for path in run("patchelf", "--print-rpath", file).strip().split(":") if path.startswith("$ORIGIN")]


def main(build: str, folder: Path, options: list[str]) -> None:
    print(f"wheel: building for Python {sys.version.split()[0]} in {build}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        defines = [option.removeprefix("-D").split("=", 1) for option in options]
        settings = [f"build-dir={build}", *(f"cmake.define.{key}={value}" for key, value in defines)]
        flags = ["--no-build-isolation", "--no-deps", *(f"--config-settings={setting}" for setting in settings)]
        run(sys.executable, "-m", "pip", "wheel", *flags, "--wheel-dir", work / "plain", ROOT)
        run("wheel", "unpack", "--dest", work / "tree", *work.glob("plain/*.whl"))
        (tree,) = work.glob("tree/*")
        (libraries := work / "libraries").mkdir()
        stage_libraries(tree / "sol", libraries)
        run("wheel", "pack", "--dest-dir", work, tree)
        env = os.environ | {"AUDITWHEEL_LD_LIBRARY_PATH": str(libraries)}
        run("auditwheel", "repair", "--wheel-dir", work / "done", *work.glob("*.whl"), env=env)
        (wheel,) = work.glob("done/*.whl")
        folder.mkdir(exist_ok=True)
        print(shutil.move(wheel, folder / wheel.name))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
