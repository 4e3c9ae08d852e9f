"""usage: make_wheel.py BUILD FOLDER [CMAKE-OPTION...]. Makes a manylinux wheel in FOLDER, and prints its path."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(*words: str | Path) -> str:
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit("\n".join([*(done.stdout + done.stderr).splitlines()[-60:], f"wheel: {words[0]} failed"]))
    return done.stdout


def forget_this_machine(kit: Path) -> None:
    """conda-forge's compilers add their own folder to each run path, and auditwheel passes over the kits."""
    for file in [*kit.glob("*/*.so"), *kit.glob("*/sol-runner")]:
        paths = run("patchelf", "--print-rpath", file).strip().split(":")
        run("patchelf", "--set-rpath", ":".join(path for path in paths if path.startswith("$ORIGIN")), file)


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
        forget_this_machine(tree / "sol/lib/kit")
        run("wheel", "pack", "--dest-dir", work, tree)
        # conda-forge's C library is for x86-64-v2, as SOL's oldest kernels are.
        run("auditwheel", "repair", "--disable-isa-ext-check", "--wheel-dir", work / "done", *work.glob("*.whl"))
        (wheel,) = work.glob("done/*.whl")
        folder.mkdir(exist_ok=True)
        print(shutil.move(wheel, folder / wheel.name))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
