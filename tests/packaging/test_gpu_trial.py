"""The trial for a borrowed GPU, rehearsed on the CPU and on the test driver."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from environments import dev, new_python, without_this_build
from fake_gpus import FakeGpus
from harness import ROOT, alive
from workstation import needs_root

pytestmark = pytest.mark.debian

# What the borrowed machine has, and the trial uses.
PACKAGES = ["torch==2.11.*", "torchvision", "transformers==5.17.*", "timm", "pytest-xdist", "scikit-learn"]
PACKAGES += ["onnx", "onnxruntime", "onnxscript"]


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("gpu_trial.jobs")


@pytest.fixture
def rack():
    """Open to every user, and with a compute-sanitizer that only runs its program, since the real one needs a card."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        rack = FakeGpus(Path(folder), "sm_90")
        Path(shutil.copy(rack.library, folder)).replace(rack.library)
        (sanitizer := rack.folder / "compute-sanitizer").write_text('#!/bin/sh\nshift 6\nexec "$@"\n')
        sanitizer.chmod(0o755)
        yield rack


def from_this_build(rack, folder, *words, **variables):
    env = os.environ | rack.env | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT / 'bench'}"} | variables
    flags = ["--state", folder, "--out", folder, "--device", "emulated", "--small"]
    command = [sys.executable, "-m", "gpu_trial", *flags, *words]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def test_a_part_ends_on_time_and_keeps_what_its_jobs_have_found(jobs):
    hanging = jobs.Job("hangs", ["sh", "-c", """sleep 600 & echo 'ROW {"child": '$!'}'; wait"""])
    batch = [jobs.Job("fails", ["false"]), jobs.Job("absent", ["/absent"]), hanging, jobs.Job("late", ["true"])]
    outcomes = list(jobs.run_all([jobs.Batch(batch)], time.monotonic() + 2))
    assert [outcome.verdict for outcome in outcomes] == [jobs.FAILED, jobs.FAILED, jobs.STOPPED, jobs.NOT_RUN]
    (row,) = outcomes[2].rows()
    assert not alive(row["child"])


@pytest.mark.slow
def test_without_cublaslt_the_matmul_fails_and_prints_no_time(rack, tmp_path):
    done = from_this_build(rack, tmp_path, "4", "--only", "matmul", SOL_CUBLASLT_LIBRARY="/absent")
    assert (done.returncode, "cuBLASLt is missing" in done.stdout, "TFLOP" in done.stdout) == (1, True, False)
    done = from_this_build(rack, tmp_path, "4", "--only", "matmul", "--again")
    assert (done.returncode, done.stdout.count("2 x 32^3")) == (0, 4), (tmp_path / "part4.txt").read_text()
    assert "multiplies" in rack.events()


@pytest.mark.slow
def test_a_model_trains_beside_its_peers_and_a_second_run_repeats_nothing(rack, tmp_path):
    first, second = (from_this_build(rack, tmp_path, "3", "--only", "gpt2 training bfloat16") for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0), (tmp_path / "part3.txt").read_text()
    assert ["passed in" in done.stdout for done in (first, second)] == [True, False]
    assert "error strict" in second.stdout
    assert "SOL's kernels, strict" in (tmp_path / "part3.txt").read_text()


@pytest.fixture(scope="module")
def borrowed(tmp_path_factory):
    """A folder outside the checkout with the pack, and the machine's Python."""
    folder = tmp_path_factory.mktemp("borrowed")
    dev("gpu-trial", folder / "pack")
    return folder, new_python(folder / "python", "3.12", *PACKAGES)


@needs_root
@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu", "emulated"])
@pytest.mark.parametrize("part", "12345")
def test_every_part_runs_from_the_pack(borrowed, rack, part, device):
    folder, python = borrowed
    env = without_this_build() | rack.env | {"PYTHON": str(python), "SOL_TRIAL_FOLDER": f"/tmp/sol-trial-{os.getpid()}"}
    env["PATH"] = f"{rack.folder}:{env['PATH']}"
    command = [folder / "pack/run.sh", "--device", device, "--small", "--seconds", "3000", part]
    try:
        assert subprocess.run(command, cwd=folder, env=env, check=False).returncode == 0
    finally:
        shutil.rmtree(env["SOL_TRIAL_FOLDER"])


@pytest.mark.full
def test_a_rebuilt_sol_needs_its_libraries_only_once(borrowed, tmp_path):
    folder, python = borrowed
    env = without_this_build() | {"PYTHON": str(python), "SOL_TRIAL_FOLDER": str(tmp_path / "unpacked")}
    shutil.copytree(folder / "pack", tmp_path / "rebuilt", ignore=shutil.ignore_patterns("libraries.tar.xz"))

    def doctor(pack):
        command = [pack / "run.sh", "--device", "cpu", "--only", "doctor", "--again", "1"]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)

    assert "needs the libraries.tar.xz" in doctor(tmp_path / "rebuilt").stderr
    assert [doctor(pack).returncode for pack in (folder / "pack", tmp_path / "rebuilt")] == [0, 0]
