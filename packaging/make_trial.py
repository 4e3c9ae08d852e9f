"""Packs ./dev gpu-trial's folder: a wheel's contents in two archives, with the checks and their run.sh."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

import notices

ROOT = Path(__file__).parents[1]
MIB = 1 << 20
# Of the pack with the project's tracked files, and of what has to be sent again after a change to SOL.
MOST_BYTES = 64 * MIB
MOST_REBUILT_BYTES = 6 * MIB
# The borrowed machine has no use for these: what others build against, and the plugins for other vendors' devices and
# for TensorFlow.
UNUSED = [
    "include",
    "share",
    "lib/sdk",
    "lib/runtime/aarch64-linux",
    *(f"lib/plugins/*_{n}.*" for n in ("amd", "intel", "ve", "tensorflow")),
]
LOADERS = ["libvulkan.so.1", "libEGL.so.1", "libGLdispatch.so.0"]
CHECKS = ["pyproject.toml", "bench", "examples", "tests/*.py"]


def tracked(*paths: str) -> list[Path]:
    words = ["git", "-C", str(ROOT), "ls-files", "-z", "--cached", "--others", "--exclude-standard", *paths]
    return [file for name in subprocess.check_output(words, text=True).split("\0") if (file := ROOT / name).is_file()]


def mebibytes(files: Iterable[Path]) -> float:
    return sum(file.stat().st_size for file in files) / MIB


def archive(folder: Path, file: Path, level: str) -> None:
    """The highest level has a dictionary that spans the plugins, which share much of their code."""
    with tempfile.NamedTemporaryFile() as plain:
        with tarfile.open(plain.name, "w") as contents:
            contents.add(folder, ".")
        with (draft := file.with_suffix(".draft")).open("wb") as output:
            flags = ["--x86", f"--lzma2=preset={level}", "--threads=0", "--block-size=96MiB"]
            subprocess.run(["xz", *flags, "--stdout", plain.name], stdout=output, check=True)
    draft.replace(file)


def lay_out_sol(wheel: Path, folder: Path) -> None:
    flags = ["--quiet", "--no-compile", "--no-deps", "--root-user-action=ignore", f"--target={folder / 'site'}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, wheel], check=True)
    shutil.rmtree(folder / "site/bin")
    for unused in [path for pattern in UNUSED for path in (folder / "site/sol").glob(pattern)]:
        if unused.is_dir():
            shutil.rmtree(unused)
        else:
            unused.unlink()
    for file in tracked(*CHECKS):
        (copy := folder / file.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)


def lay_out_libraries(bundled: Path, prefix: Path, folder: Path) -> str:
    """Returns their list. The names of the wheel's libraries hold hashes of their contents."""
    (folder / "loaders").mkdir(parents=True)
    shutil.move(bundled, folder)
    loaders = [(prefix / "lib" / name).resolve() for name in LOADERS]
    for name, loader in zip(LOADERS, loaders, strict=True):
        shutil.copy(loader, folder / "loaders" / name)
    (folder / "loaders/THIRD_PARTY_NOTICES.txt").write_text(notices.text_of(notices.packages_of([], loaders)), "utf-8")
    return "".join(f"{file.name}\n" for file in [*sorted(folder.glob("sol_compiler.libs/*")), *loaders])


def listing_in(file: Path) -> str | None:
    if not file.exists():
        return None
    with tarfile.open(file) as contents:
        member = next(member for member in contents if member.name == "./libraries.txt")
        stream = contents.extractfile(member)
        return stream.read().decode() if stream else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("prefix", type=Path, help="where packaging/conda-trial.txt is installed")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    own, libraries, script = (options.folder / name for name in ("sol.tar.xz", "libraries.tar.xz", "run.sh"))
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        lay_out_sol(options.wheel, work / "sol")
        listing = lay_out_libraries(work / "sol/site/sol_compiler.libs", options.prefix, work / "libraries")
        for part in ("sol", "libraries"):
            (work / part / "libraries.txt").write_text(listing)
        archive(work / "sol", own, "9e")
        if listing_in(libraries) != listing:
            print("gpu-trial: compressing the libraries", file=sys.stderr)
            archive(work / "libraries", libraries, "4")
    shutil.copy(ROOT / "bench/gpu_trial/run.sh", script)

    rebuilt, pack, tree = mebibytes([own]), mebibytes([own, libraries, script]), mebibytes(tracked())
    print(f"{options.folder}: {pack:.1f} MiB, of which SOL's own are {rebuilt:.1f}. Copy it over, and there: ./run.sh")
    if pack + tree >= MOST_BYTES / MIB:
        sys.exit(f"gpu-trial: with the project's {tree:.1f} MiB, that is past the limit of {MOST_BYTES // MIB} MiB")
    if rebuilt > MOST_REBUILT_BYTES / MIB:
        sys.exit(f"gpu-trial: {own.name} is past the limit of {MOST_REBUILT_BYTES // MIB} MiB")


if __name__ == "__main__":
    main()
