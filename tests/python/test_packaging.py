import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from debian import new_debian
from support import ROOT
from workstation import needs_root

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


def without_this_build():
    return {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}


def make_wheel(*python, **variables):
    command = [ROOT / "dev", "wheel", *python]
    return Path(subprocess.check_output(command, env=without_this_build() | variables, text=True).strip())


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
@pytest.mark.parametrize(("toolchain", "platform"), [("debian", "manylinux_2_36"), ("conda", "manylinux_2_35")])
def test_the_wheel_runs_for_a_user_of_a_machine_that_has_only_python(toolchain, platform, tmp_path):
    wheel = make_wheel(DEV_TOOLCHAIN=toolchain)
    assert f"{platform}_" in wheel.name
    root = new_debian(tmp_path / "root", ["python3-venv", "qemu-user"])
    shutil.copy(wheel, root / "opt")
    (root / "opt/check.py").write_text(RESNET + DEPLOYED + EVERY_PLUGIN)
    # It borrows PyTorch, which is 3 GB to download.
    inside = """cd /tmp && python3 -m venv env && . env/bin/activate && pip install --quiet --no-index /opt/*.whl
        echo /mnt >env/lib/python3.11/site-packages/torch.pth && python /opt/check.py && solctl doctor"""
    outside = """mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && mount --bind "$1" "$0/mnt"
        chroot --userspec=61001:61001 "$0" env -i HOME=/tmp USER=ann PATH=/usr/bin sh -ec "$2" """
    namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
    subprocess.run([*namespaces, "sh", "-ec", outside, root, sysconfig.get_path("purelib"), inside], check=True)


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
@pytest.mark.parametrize(("python", "release"), [("3.10", "2.14"), ("3.13", "2.15")])
def test_older_pytorch_releases_on_other_pythons(python, release, tmp_path):
    """uv fetches the Python if pyenv and the system have none."""
    env = without_this_build()
    pyenv = map(str, Path.home().glob(f".pyenv/versions/{python}.*/bin"))
    env["PATH"] = os.pathsep.join([f"{tmp_path}/bin", *pyenv, os.defpath])

    def run(*command):
        return subprocess.run(command, cwd=ROOT, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    run(Path(sys.executable).with_name("uv"), "venv", "--quiet", "--python", python, tmp_path)
    run("python", "-m", "ensurepip")
    run("python", "-m", "pip", "install", "--quiet", f"torch=={release}.*", "torchvision", "numpy", "pytest")
    run("python", "-m", "pip", "install", "--quiet", make_wheel(tmp_path / "bin/python"))
    assert run("python", "-c", "import torch; print(torch.__version__)").startswith(release)
    files = ["api", "dynamo", "explain", "fallback", "guards", "memory", "operators", "precision", "sizes"]
    tests = [f"tests/python/test_{name}.py" for name in files]
    done = subprocess.run(["pytest", "-q", "-p", "no:cacheprovider", *tests], cwd=ROOT, env=env, check=False)
    assert done.returncode == 0
