"""Makes a manylinux wheel that carries its libraries and their licences, and prints its path."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import elf_files
import notices
from elf_files import CXX_LIBRARY, PRIVATE_CXX_LIBRARY, patchelf

ROOT = Path(__file__).parents[1]
PLATFORM = "manylinux_2_28_x86_64"
# The manylinux policy lets a wheel take these from the system.
SYSTEM_LIBRARIES = re.compile(r"lib(c|m|dl|pthread|rt|gcc_s|z)\.so")
# LLVM has libxml2, and through it ICU, for the manifests of Windows programs.
UNUSED_BY_LLVM = re.compile(r"libxml2\.so")
# The bundled OpenSSL would look for certificate authorities where the build machine has them. Red Hat's systems have
# the first, and Debian's and SUSE's the second. SSL_CERT_FILE and SSL_CERT_DIR still take their places.
CERTIFICATES = {rb"/ssl/cert\.pem": b"/etc/pki/tls/cert.pem", rb"/ssl/certs": b"/etc/ssl/certs"}
REPLACING = """\
The shared libraries, those under the LGPL among them, lie in sol_compiler.libs. To use a build of your own, put it
there under the name of the file that it replaces. In C++ libraries, the symbol versions of libstdc++ are renamed, as
packaging/elf_files.py in SOL's source does it."""


def run(*words: str | Path) -> str:
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit("\n".join([*(done.stdout + done.stderr).splitlines()[-60:], f"wheel: {words[0]} failed"]))
    return done.stdout


def build_tree(build: Path, options: list[str], work: Path) -> Path:
    """The contents of a wheel that needs this machine's libraries."""
    defines = [option.removeprefix("-D").split("=", 1) for option in options]
    settings = [f"build-dir={build}", *(f"cmake.define.{key}={value}" for key, value in defines)]
    flags = ["--no-build-isolation", "--no-deps", *(f"--config-settings={setting}" for setting in settings)]
    run(sys.executable, "-m", "pip", "wheel", *flags, "--wheel-dir", work / "plain", ROOT)
    run("wheel", "unpack", "--dest", work / "tree", *work.glob("plain/*.whl"))
    (tree,) = work.glob("tree/*")
    return tree


def search_in(file: Path, *folders: Path | str) -> None:
    """Keeps only the part of its run path that moves with it. conda-forge's compilers add their own folder."""
    own = [path for path in patchelf("--print-rpath", file).strip().split(":") if path.startswith("$ORIGIN")]
    paths = ":".join(dict.fromkeys([*own, *map(str, folders)]))
    patchelf(*(["--set-rpath", paths] if paths else ["--remove-rpath"]), file)


def needed_by(file: Path) -> list[str]:
    names = patchelf("--print-needed", file).split()
    return [name for name in names if not SYSTEM_LIBRARIES.match(name) and not name.startswith("ld-linux")]


def gather_libraries(files: list[Path], folder: Path) -> dict[str, Path]:
    """Copies what the files use into the folder, and ties all to the private C++ library. Returns the originals."""
    originals: dict[str, Path] = {}
    known = {name: path for file in files for name, path in elf_files.libraries_of(file).items()}
    folder.mkdir()
    pending = [*files]
    for file in pending:
        for name in needed_by(file):
            if file.name.startswith("libLLVM") and UNUSED_BY_LLVM.match(name):
                elf_files.drop_library(file, name, known[name])
            elif name not in originals and name != "libsol.so":
                originals[name] = known[name]
                pending.append(copy := folder / (PRIVATE_CXX_LIBRARY if name == CXX_LIBRARY else name))
                run("strip", "--strip-unneeded", "-o", copy, known[name])
        if CXX_LIBRARY in needed_by(file) or file.name == PRIVATE_CXX_LIBRARY:
            elf_files.use_private_cxx_library(file)
        # auditwheel names a library by its contents, which must therefore not hold the name of a temporary folder.
        search_in(file, *(["$ORIGIN" if file.parent == folder else folder] if needed_by(file) else []))
    return originals


def system_libraries(files: list[Path]) -> dict[str, Path]:
    """Those that auditwheel will bundle, for a wheel that needs the system's C++ library."""
    known = {name: path for file in files for name, path in elf_files.libraries_of(file).items()}
    stay = (CXX_LIBRARY, "libsol.so")
    return {name: path for name, path in known.items() if not SYSTEM_LIBRARIES.match(name) and name not in stay}


def use_system_certificates(wheel: Path, work: Path) -> None:
    run("wheel", "unpack", "--dest", work, wheel)
    (library,) = work.glob("*/*.libs/libcrypto*")
    contents = library.read_bytes()
    for ending, path in CERTIFICATES.items():
        (old,) = set(re.findall(rb"\0(/[^\0]*" + ending + rb")\0", contents))
        if len(old) < len(path):
            sys.exit(f"wheel: {library.name} has no room for {path.decode()} in place of {old.decode()}")
        # Slashes fill the front, because the linker may have let another string share the end.
        contents = contents.replace(b"\0" + old + b"\0", b"\0" + path.rjust(len(old), b"/") + b"\0")
    library.write_bytes(contents)
    run("wheel", "pack", "--dest-dir", wheel.parent, library.parents[1])


def write_notices(tree: Path, build: Path, libraries: dict[str, Path]) -> None:
    archives, remarks = notices.static_runner(build)
    bundled = [file for file in libraries.values() if not file.is_relative_to(build)]
    packages = notices.packages_of(notices.compiled_in(build), [*bundled, *archives])
    (folder := next(tree.glob("*.dist-info")) / "licenses").mkdir(exist_ok=True)
    (folder / "THIRD_PARTY_NOTICES.txt").write_text(notices.text_of(packages, [REPLACING, *remarks]), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--portable", action="store_true", help=f"for {PLATFORM}, with conda-forge's toolchain")
    options, definitions = parser.parse_known_args()
    print(f"wheel: building for Python {sys.version.split()[0]} in {options.build}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        tree = build_tree(options.build, [*definitions, f"-DSOL_PORTABLE_WHEEL={options.portable}"], work)
        print("wheel: adding its libraries and their licences", file=sys.stderr)
        files = [file for file in sorted(tree.rglob("*")) if file.is_file() and elf_files.is_native(file)]
        libraries = gather_libraries(files, work / "libraries") if options.portable else system_libraries(files)
        for file in [*tree.glob("sol/lib/runtime/*/*.so"), *tree.glob("sol/lib/runtime/*/sol-runner")]:
            search_in(file)
        write_notices(tree, options.build, libraries)
        run("wheel", "pack", "--dest-dir", work, tree)
        # conda-forge's C library is for x86-64-v2, as SOL's oldest kernels are.
        flags = ["--disable-isa-ext-check", *(["--plat", PLATFORM, "--only-plat"] if options.portable else [])]
        run("auditwheel", "repair", *flags, "--wheel-dir", work / "done", *work.glob("*.whl"))
        (wheel,) = work.glob("done/*.whl")
        use_system_certificates(wheel, work / "repaired")
        options.folder.mkdir(parents=True, exist_ok=True)
        print(shutil.move(wheel, options.folder / wheel.name))


if __name__ == "__main__":
    main()
