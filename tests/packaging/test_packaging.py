import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from debian import new_debian
from environments import dev, from_conda, install, new_python, root_like_rhel8, run_inside, without_this_build
from harness import ROOT
from workstation import needs_root

pytestmark = [pytest.mark.debian, pytest.mark.slow]

RESNET = """
import sys, torch, torchvision, sol
assert sol.__file__.startswith(sys.prefix)
sol.config["strict"] = True
model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)
with torch.no_grad():
    assert (sol.optimize(model)(x) - model(x)).abs().max() < 1e-4 * model(x).abs().max()
assert sol.stats()["compiled_calls"] == 1
"""
DEPLOYED = """
import numpy, sol
x = numpy.array([-1.0, 2.0])
assert sol.load(sol.deploy(lambda x: abs(x), [x], name="net"))(x).tolist() == [1, 2]
sol.device.set("arm64", via="qemu-aarch64")
sol.config["strict"] = True
assert sol.optimize(lambda x: abs(x), [x])(x).tolist() == [1, 2]
"""
EVERY_PLUGIN = """
for target in ("nvidia:sm_90", "amd:gfx942", "intel:pvc", "vulkan:rdna3-7900-linux", "opencl:adreno"):
    sol.device.set(target)
    before = sol.stats()["networks_compiled"]
    sol.optimize(torch.nn.Linear(8, 4).eval(), [torch.empty(2, 8)])
    assert sol.stats()["networks_compiled"] == before + 1
"""
CERTIFICATES = """
import ctypes, pathlib
crypto = ctypes.CDLL(str(next(pathlib.Path(sol.__file__).parents[1].glob("sol_compiler.libs/libcrypto*"))))
crypto.X509_get_default_cert_file.restype = crypto.X509_get_default_cert_dir.restype = ctypes.c_char_p
assert crypto.X509_get_default_cert_file().lstrip(b"/") == b"etc/pki/tls/cert.pem"
assert crypto.X509_get_default_cert_dir().lstrip(b"/") == b"etc/ssl/certs"
"""
OLD_SYSTEM = """
import ctypes, os, subprocess, sys
assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
os.chdir("/tmp")
# Where the loader looks first, as it is once a library has been loaded with RTLD_GLOBAL.
ctypes.CDLL("/lib64/libstdc++.so.6", ctypes.RTLD_GLOBAL)
"""
TRAINING = """
sol.config["autotuning::budget"] = 1
fast, labels = sol.optimize(model.train().double()), torch.tensor([1, 2, 3])
x = torch.randn(3, 3, 64, 64).double()
def gradients(version):
    return torch.autograd.grad(torch.nn.functional.cross_entropy(version(x), labels), list(model.parameters()))
torch.testing.assert_close(gradients(fast), gradients(model), rtol=0, atol=1e-8)
subprocess.run([sys.prefix + "/bin/solctl", "doctor", "--device", "cpu"], check=True)
"""


def make_wheel(*python, **variables):
    return Path(dev("wheel", *python, **variables))


@pytest.mark.full
def test_a_copy_that_pip_builds_from_git_runs_resnet18(tmp_path):
    env = without_this_build()
    env |= {"PATH": f"{tmp_path}/env/bin:{os.defpath}", "SOL_CWD": str(tmp_path / "store")}

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=env, check=True)

    run(sys.executable, "-m", "venv", "env")
    run("pip", "install", "--quiet", f"git+file://{ROOT}")
    # Borrows PyTorch, which is 3 GB to download.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "torch.pth").write_text(sysconfig.get_path("purelib"))
    try:
        run("python", "-c", RESNET)
        run("solctl", "status")
        run("python", "-c", DEPLOYED)
        run("sh", "-ec", 'P=$(solctl prefix); cmake -S "$P/share/examples/client" -B b -DCMAKE_PREFIX_PATH="$P"')
        run("cmake", "--build", "b")
        run("b/classifier")
    finally:
        run("solctl", "stop")


@needs_root
@pytest.mark.full
@pytest.mark.parametrize(("toolchain", "platform"), [("debian", "manylinux_2_36"), ("conda", "manylinux_2_28")])
def test_the_wheel_runs_for_a_user_of_a_machine_that_has_only_python(toolchain, platform, tmp_path):
    wheel = make_wheel(DEV_TOOLCHAIN=toolchain)
    assert f"{platform}_" in wheel.name
    root = new_debian(tmp_path / "root", ["python3-venv", "qemu-user"])
    shutil.copy(wheel, root / "opt")
    (root / "opt/check.py").write_text(RESNET + DEPLOYED + EVERY_PLUGIN + CERTIFICATES)
    # It borrows PyTorch, which is 3 GB to download.
    inside = """cd /tmp && python3 -m venv env && . env/bin/activate && pip install --quiet --no-index /opt/*.whl
        echo /mnt >env/lib/python3.11/site-packages/torch.pth && python /opt/check.py && solctl doctor"""
    outside = """mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && mount --bind "$1" "$0/mnt"
        chroot --userspec=61001:61001 "$0" env -i HOME=/tmp USER=ann PATH=/usr/bin sh -ec "$2" """
    namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
    subprocess.run([*namespaces, "sh", "-ec", outside, root, sysconfig.get_path("purelib"), inside], check=True)


@needs_root
@pytest.mark.full
def test_the_wheel_trains_and_deploys_under_glibc_2_28_and_an_lgpl_library_can_be_replaced(tmp_path):
    python = new_python(tmp_path / "python", "3.12", "torch==2.11.*", "torchvision")
    install(python, wheel := make_wheel(python))
    assert wheel.name.endswith("-manylinux_2_28_x86_64.whl")
    (bundled,) = tmp_path.glob("python/lib/python3.12/site-packages/sol_compiler.libs/libseccomp*")
    other = from_conda(tmp_path / "other", "libseccomp") / "lib/libseccomp.so.2"
    bundled.unlink()
    shutil.copy(other, bundled)
    deployed = DEPLOYED.partition("sol.device.set")[0]
    script = OLD_SYSTEM + RESNET + TRAINING + deployed + EVERY_PLUGIN
    run_inside(root_like_rhel8(tmp_path), [tmp_path / "python"], python, "-c", script)


@pytest.mark.full
def test_the_wheel_has_the_licence_of_each_library_and_none_that_it_does_not_use():
    with zipfile.ZipFile(make_wheel()) as wheel:
        names = wheel.namelist()
        (notices,) = [wheel.read(name).decode() for name in names if name.endswith("/THIRD_PARTY_NOTICES.txt")]
    bundled = " ".join(name for name in names if name.startswith("sol_compiler.libs/"))
    assert "libLLVM" in bundled
    assert not re.search("libz3|libicu|libxml", bundled)
    listed = set(re.findall(r"^- (\S+) ", notices, re.M))
    assert listed >= {"libllvm22", "lld", "rocksdb", "openssl", "libseccomp", "libstdcxx", "nanobind", "glslang"}
    assert "GNU LESSER GENERAL PUBLIC LICENSE" in notices


def test_without_sudo_dev_says_what_it_needs_before_it_downloads(tmp_path):
    (programs := tmp_path / "bin").mkdir()
    for name in re.findall(r"\w+", "bash cat cut df dirname flock head mkdir readlink sha256sum tail uname"):
        (programs / name).symlink_to(shutil.which(name))
    env = {"PATH": str(programs), "HOME": str(tmp_path), "DEV_TOOLCHAIN": "conda"}
    done = subprocess.run([ROOT / "dev", "demo"], env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(r"conda-forge.* GB of disk.* minutes.*(micromamba, mamba or conda|for x86-64)", done.stderr, re.S)


def test_missing_system_packages_are_named_with_their_command(tmp_path):
    options = ["-GNinja", "-DCMAKE_DISABLE_FIND_PACKAGE_spdlog=ON", f"-DSOL_LLVM_ROOT={tmp_path}"]
    done = subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, *options], capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert "sudo apt-get install libspdlog-dev llvm-22-dev liblld-22-dev" in done.stderr


@pytest.mark.full
@pytest.mark.parametrize(("python", "release"), [("3.10", "2.7"), ("3.13", "2.9"), ("3.14", "2.14")])
def test_other_releases_of_python_and_pytorch(python, release, tmp_path):
    program = new_python(tmp_path, python, f"torch=={release}.*", "torchvision", "transformers", "pytest-xdist")
    install(program, make_wheel(program))
    env = without_this_build()
    env["PATH"] = f"{program.parent}:{env['PATH']}"
    words = ["-q", "-p", "no:cacheprovider", "-m", "drop_in and not slow and not full"]
    assert subprocess.run([program, "-m", "pytest", *words], cwd=ROOT, env=env, check=False).returncode == 0


@pytest.mark.full
def test_a_real_older_release_gets_one_warning_and_runs_its_model(tmp_path):
    python = new_python(tmp_path, "3.12", "torch==2.5.*", "numpy")
    install(python, make_wheel(python))
    script = """import torch, sol
for model in (torch.nn.Linear(4, 2), torch.nn.ReLU()):
    assert sol.optimize(model) is model
    assert torch.equal(torch.compile(model, backend="sol")(torch.ones(4)), model(torch.ones(4)))"""
    done = subprocess.run([python, "-c", script], env=without_this_build(), capture_output=True, text=True, check=True)
    (warning,) = [line for line in done.stderr.splitlines() if line.startswith("[SOL]")]
    assert "SOL needs PyTorch 2.6 or later, and this is 2.5" in warning
