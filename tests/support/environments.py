"""Users' machines, as folders: another Python with its own packages, and the oldest C library that the wheel is for."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness import ROOT


def without_this_build():
    own = ("PYTHONPATH", "VIRTUAL_ENV", "DEV_TOOLCHAIN", "DEV_PYTORCH")
    env = {name: value for name, value in os.environ.items() if name not in own}
    return env | {"PATH": ":".join(part for part in env["PATH"].split(":") if "/stage/sol/" not in part)}


def dev(*words, **variables):
    return subprocess.check_output([ROOT / "dev", *words], env=without_this_build() | variables, text=True).strip()


def from_conda(prefix, *packages, flags=()):
    program = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))))
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run([program, "create", "--yes", "--quiet", "--prefix", prefix, *channel, *flags, *packages], check=True)
    return prefix


def install(python, *requirements):
    command = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--python", python, *requirements]
    subprocess.run(command, env=without_this_build() | {"UV_NATIVE_TLS": "1"}, check=True)


def new_python(prefix, release, *requirements):
    python = from_conda(prefix, f"python={release}") / "bin/python"
    install(python, *requirements)
    return python


def root_like_rhel8(folder):
    """AlmaLinux 8's glibc 2.28, as conda-forge has it, and the C++ library of GCC 8. It has no program at all."""
    packages = ["sysroot_linux-64=2.28", "libstdcxx-ng=8", "libgcc-ng=8", "libzlib"]
    prefix = from_conda(folder / "packages", *packages, flags=["--no-deps"])
    root = shutil.copytree(prefix / "x86_64-conda-linux-gnu/sysroot", folder / "root", symlinks=True)
    for name in ("libstdc++.so.6", "libgcc_s.so.1", "libz.so.1"):
        shutil.copy(prefix / "lib" / name, root / "lib64")
    for name in ("proc", "dev", "sys", "tmp"):
        (root / name).mkdir(exist_ok=True)
    (root / "tmp").chmod(0o1777)
    return root


def run_inside(root, folders, *command, **env):
    """As a user who is not root. It sees those folders of this machine, at the same paths."""
    script = """root=$0; mount -t proc proc "$root/proc"; mount --rbind /dev "$root/dev"; mount --rbind /sys "$root/sys"
        while [ "$1" != -- ]; do mkdir -p "$root$1"; mount --bind "$1" "$root$1"; shift; done; shift; exec "$@" """
    variables = [f"{name}={value}" for name, value in ({"HOME": "/tmp", "USER": "ann"} | env).items()]
    enter = ["env", "-i", *variables, shutil.which("chroot"), "--userspec=61001:61001", root]
    namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
    subprocess.run([*namespaces, "sh", "-ec", script, root, *folders, "--", *enter, *command], check=True, umask=0o022)
