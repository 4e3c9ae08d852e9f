"""Other machines' devices, through the runner. qemu is the board, and `env` stands for a login."""

import itertools
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import sol
from c_programs import small_cnn, small_encoder
from harness import assert_close, assert_matches, assert_same_training, children_of, gradients_of, wait_for, warnings_in
from onnx_models import in_onnx_runtime, model_of, node
from workstation import ANN, BEN, needs_root

pytestmark = [pytest.mark.debian, pytest.mark.slow]

BOARD = "qemu-aarch64 -cpu cortex-a72"


def runners():
    return [pid for pid in children_of(os.getpid()) if b"sol-runner" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def write_model(folder, widths):
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.standard_normal((a, b), "f") / 8 for i, (a, b) in enumerate(itertools.pairwise(widths))}
    nodes = [node("MatMul", f"x{i} w{i}", f"x{i + 1}") for i in range(len(weights))]
    model = model_of(nodes, {"x0": [24, widths[0]]}, {f"x{len(weights)}": None}, weights)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "model.onnx").chmod(0o644)
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("device", "via", "target"),
    [
        ("arm64", BOARD, "arm64:neon"),
        ("cpu", "qemu-aarch64 -cpu max,sve256=on", "arm64:sve"),
        ("opencl", "env", "opencl:"),
    ],
)
def test_a_model_runs_there_and_its_weights_cross_once(device, via, target):
    sol.device.set(device, via=via)
    assert sol.config.planning.placement.device.startswith(target)
    for model, inputs_for in (small_cnn(), small_encoder())[: 1 if device == "opencl" else 2]:
        fast = sol.optimize(model)
        for batch in (2, 3):
            before, inputs = sol.stats()["weight_bytes_uploaded"], inputs_for(batch)
            with torch.enable_grad():
                expected = model(*inputs)
            assert_matches(fast(*inputs), expected)
            assert (sol.stats()["weight_bytes_uploaded"] > before) == (batch == 2)


def test_a_model_trains_there(gradients):
    def script(optimize):
        model, inputs_for = small_cnn()
        optimize(model)(*inputs_for(2)).square().sum().backward()
        yield gradients_of(model)

    sol.device.set("arm64", via=BOARD)
    assert_same_training(script)


def test_a_login_gets_the_runner_and_keeps_nothing(site, tmp_path):
    """It greets, joins its words as ssh does, and is an Arm machine as far as uname and its programs can tell."""
    for folder in ("bin", "tmp"):
        (tmp_path / folder).mkdir()
    scripts = {
        "login": f'echo "Welcome!"; PATH={tmp_path}/bin:$PATH TMPDIR={tmp_path}/tmp exec sh -c "$*"',
        "bin/uname": "echo aarch64",
        "bin/chmod": 'mv "$2" real; printf "#!/bin/sh\\nexec qemu-aarch64 real" >"$2"; /bin/chmod +x "$2" real',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    model, x = write_model(tmp_path, [16, 8]), np.ones((24, 16), "f")
    np.save(tmp_path / "x.npy", x)
    site.report("run", model, tmp_path / "x.npy", "--via", tmp_path / "login", "-o", tmp_path, "--no-autotuning")
    assert_close(np.load(tmp_path / "x1.npy"), in_onnx_runtime(str(model))(x))
    assert site.report("cache", "list")[0]["target"] == "arm64:sve512"
    wait_for(lambda: not os.listdir(tmp_path / "tmp"))
    assert "the command is empty" in site.solctl("run", model, tmp_path / "x.npy", "--via", "").stderr


@pytest.mark.parametrize(
    ("device", "via", "message"),
    [
        ("cpu", "no-such-command board", "cannot start `no-such-command board`: No such file"),
        ("cpu", "sh -c 'echo no route to board >&2; exit 255'", "exited with status 255; it said: no route to board"),
        ("cpu", "ssh board; true", "is not one plain command"),
        ("cpu", "yes", "prints something else"),
        ("cpu", ["sh", "-c", "echo SOL runner 2 x; cat", "sol-runner"], "this SOL needs version 1"),
        ("cpu", ["sh", "-c", r"printf 'SOL machine aarch64\r\n'; cat"], "goes through a terminal"),
        ("cpu", ["sh", "-c", "echo SOL machine riscv64; cat"], "the other machine is riscv64"),
        ("x86", BOARD, "that machine is arm64"),
        ("opencl", "env SOL_OPENCL_LIBRARY=/absent", "the remote opencl cannot run: /absent"),
        ("../x", "env", "is not a device's name"),
    ],
)
def test_a_device_that_cannot_be_reached_raises_at_once(device, via, message):
    with pytest.raises(sol.Error, match=message):
        sol.device.set(device, via=via)


def test_kernels_that_a_processor_lacks_are_refused_and_not_run():
    model, inputs_for = small_cnn()
    for name, via, message in (
        ("arm64:sve", BOARD, "need sve, which this processor lacks"),
        ("arm64:neon", None, "for another processor"),
    ):
        sol.device.set(name, via=via)
        with pytest.raises(sol.Error, match=message):
            sol.optimize(model)(*inputs_for(1))


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "it died of signal 9"), pytest.param(signal.SIGSTOP, "silent for 20 s", marks=pytest.mark.full)],
)
def test_pytorch_takes_over_from_a_lost_connection_until_it_is_made_again(number, cause, lenient, capsys):
    before, via = runners(), f"{BOARD} -E UNIQUE={number}"
    sol.device.set("arm64", via=via)
    model, inputs_for = small_cnn()
    fast, inputs = sol.optimize(model), inputs_for(1)
    fast(*inputs)
    (runner,) = set(runners()) - set(before)
    os.kill(runner, number)
    assert_matches(fast(*inputs), model(*inputs), 0)
    (warning,) = warnings_in(capsys)
    assert f"the connection through `{via}` is lost: " in warning
    assert cause in warning
    sol.device.set("arm64", via=via)
    sol.config["strict"] = True
    assert_matches(fast(*inputs), model(*inputs))


def test_the_next_compile_uses_the_records_of_a_remote_tuning_run(site, tmp_path):
    model, remote = write_model(tmp_path, [64, 48]), ["--via", BOARD, "--threads", "1"]
    assert site.report("compile", model, *remote)["tuning_trials"] > 1
    (plan,) = site.report("tune", model, *remote, "--time", "3s")
    assert (plan["target"], plan["trials"] > 0) == ("arm64:neon", True)
    # A record that no heuristic would choose shows where the next compile's schedule comes from.
    site.report("tuning", "export", file := tmp_path / "records.json")
    exported = json.loads(file.read_text())
    exported["records"] = [record for record in exported["records"] if not record["problem"].startswith("network")]
    (record,) = exported["records"]
    assert record["model"].startswith("remote of the owner: ")
    assert len(record["trials"]) > 1
    record |= {"winner": (odd := "rows=3 vectors=1 depth=17 block=64 share=1"), "effort": "exhaustive"}
    file.write_text(json.dumps(exported))
    site.report("tuning", "import", file)

    def deployed_schedules(*words):
        other = model_of(
            [node("MatMul", "x w", "y"), node("Relu", "y", "z")],
            {"x": [24, 64]},
            {"z": None},
            {"w": np.ones((64, 48), "f")},
        )
        (tmp_path / "other.onnx").write_bytes(other.SerializeToString())
        report = site.report("deploy", tmp_path / "other.onnx", "-o", tmp_path, *words)
        assert (report["targets"], report["tuning_trials"]) == (["arm64:neon"], 0)
        return site.solctl("explain", report["networks"][0]).stdout

    assert odd not in deployed_schedules("--target", "arm64", "--threads", "1")
    assert odd in deployed_schedules(*remote)
    site.report("cache", "clear")
    assert "--via" in site.solctl("tune", site.report("compile", model, *remote, "--budget", "0")["networks"][0]).stderr


def test_a_dropped_connection_keeps_the_finished_trials(site, tmp_path):
    model = write_model(tmp_path, [16, 24, 32, 40, 48, 56])
    words = ["solctl", "tune", model, "--via", BOARD, "--budget", "50"]
    site.report("plugins")
    tuning = subprocess.Popen(words, env=site.env, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: site.report("cache", "stats")["tuning_records"] > 0)
    (runner,) = children_of(tuning.pid)
    os.kill(runner, signal.SIGKILL)
    assert tuning.communicate()[1] == (
        f"solctl: the connection through `{BOARD}` is lost: it died of signal 9; "
        "the trials that were finished are kept, and tuning goes on from them next time\n"
    )
    assert tuning.returncode == 1
    wait_for(lambda: site.report("status")["jobs"] == 0)
    kept = site.report("cache", "stats")["tuning_records"]
    assert 0 < kept < 5
    site.report("compile", model, "--via", BOARD, "--budget", "50")
    (log,) = site.folder.glob("*/sold.log")
    assert (site.report("cache", "stats")["tuning_records"], log.read_text().count("] tuned ")) == (5, 5)


@needs_root
def test_one_users_remote_records_and_plans_are_not_anothers(station, tmp_path):
    station.start()
    words = ["compile", write_model(station.folder, [32, 16]), "--via", BOARD]
    first, second = station.user(ANN).report(*words), station.user(BEN).report(*words)
    assert (second["networks_compiled"], second["kernels_compiled"]) == (1, 0)
    assert first["tuning_trials"] == second["tuning_trials"] > 0
    assert station.user(ANN).report(*words)["network_hits"] == 1
