"""The package is installed, serves two users, is upgraded and is purged: package_check.sh has the steps."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import sol
from debian import apt_install, new_debian
from harness import BARE_CLIENT, ROOT
from manual import example
from workstation import needs_root

pytestmark = [needs_root, pytest.mark.debian, pytest.mark.slow]

UNIT = """[Unit]
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force
[Service]
Type=oneshot
WorkingDirectory=/opt/check
ExecStart=/bin/sh -c 'sh package_check.sh || journalctl -u sold --no-pager'
StandardOutput=tty
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle") / "check"
    for revision in "12":
        subprocess.run([ROOT / "packaging/deb/build.sh", ROOT / "build/dev", folder, revision], check=True)
    shutil.copytree(Path(sol.__file__).parent, folder / "sol")
    for script in (BARE_CLIENT, ROOT / "tests/packaging/package_check.sh"):
        shutil.copy(script, folder)
    (folder / "network.conf").write_text(example("cluster", "PrivateNetwork"))
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


def test_it_has_the_licences_of_what_is_compiled_into_it(bundle, tmp_path):
    subprocess.run(["dpkg-deb", "--extract", next(bundle.glob("*.deb")), tmp_path], check=True)
    notices = (tmp_path / "usr/share/doc/sol-compiler/THIRD_PARTY_NOTICES.txt").read_text()
    listed = set(re.findall(r"^- (\S+) ", notices, re.M))
    assert listed >= {"liblld-22-dev", "glslang-dev", "spirv-tools", "libcli11-dev", "nlohmann-json3-dev"}
    assert not listed & {"nanobind", "libgtest-dev", "libc6-dev"}
    assert "Apache License" in notices


def test_without_systemd_in_a_copy_of_this_machine(bundle, tmp_path):
    script = """set -e
        mount -t tmpfs tmpfs "$1" && cd "$1" && mkdir upper work root
        mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work overlay root
        mount -t proc proc root/proc && mount --rbind /dev root/dev
        mount -t tmpfs -o mode=755 tmpfs root/run && mount -t tmpfs tmpfs root/tmp
        rm -f root/etc/dpkg/dpkg.cfg.d/* && cp -r "$0" root/opt
        chroot root sh -c 'cd /opt/check && sh package_check.sh'"""
    command = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "bash", "-c", script, bundle, tmp_path]
    done = subprocess.run(
        command, env={"PATH": "/usr/sbin:/usr/bin"}, capture_output=True, text=True, timeout=300, check=False
    )
    assert "the package works" in done.stdout, done.stdout + done.stderr


@pytest.mark.full
def test_with_systemd_on_a_new_debian_machine(bundle, tmp_path):
    """It has only what the package says that it needs, and runs under emulation."""
    apt_install("qemu-system-x86")
    depends = subprocess.check_output(["dpkg-deb", "-f", next(bundle.glob("*.deb")), "Depends"], text=True)
    packages = [item.split()[0] for item in depends.split(",")]
    packages += ["systemd-sysv", "udev", "linux-image-cloud-amd64", "python3", "man-db", "redis-tools"]
    root = new_debian(tmp_path / "root", packages)
    shutil.copytree(bundle, root / "opt/check")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")  # Debian's installer would have.
    (root / "etc/systemd/system/check.service").write_text(UNIT)
    subprocess.run(["mkfs.ext4", "-q", "-d", root, tmp_path / "disk", "2G"], check=True)

    boot = ["-kernel", root / "vmlinuz", "-initrd", root / "initrd.img"]
    boot += [
        "-append",
        "root=/dev/vda rw quiet console=ttyS0 systemd.wants=check.service systemd.mask=serial-getty@ttyS0.service",
    ]
    machine = [
        "-cpu",
        "Westmere",
        "-smp",
        str(min(2, os.cpu_count())),
        "-m",
        "2G",
        "-nic",
        "none",
        "-nographic",
        "-no-reboot",
    ]
    command = ["qemu-system-x86_64", *machine, *boot, "-drive", f"file={tmp_path}/disk,format=raw,if=virtio"]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=1200, check=True
    )
    assert "\nthe package works" in done.stdout, done.stdout
