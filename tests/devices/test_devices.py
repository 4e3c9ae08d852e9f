"""Choosing a device, sharing its compiles, and what happens when it is absent or fails."""

import re
import stat
import subprocess
import textwrap

import pytest
import torch

import sol
from harness import ROOT, counting, finish, full
from software_gpus import DEBIAN_LAVAPIPE, GPUS, OCLGRIND, needs_recent_vulkan, software_drivers, validated

pytestmark = [pytest.mark.debian, pytest.mark.slow]

FAILING_DRIVER = str(ROOT / "build/dev/test-drivers/libfailing_driver.so")
PRELUDE = """
import ctypes, json, os, torch, sol
torch.manual_seed(0)
torch.set_grad_enabled(False)
sol.config["autotuning"] = False
model, x = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.ReLU(), torch.nn.Linear(96, 3)), torch.randn(40, 64)
fast, out = sol.optimize(model), {}

def agrees(x):
    return torch.allclose(fast(x), model(x), atol=1e-5)

def failure(action):
    try:
        action()
    except sol.Error as error:
        return str(error)
"""


def script(site, body, **env):
    return finish(site.python("-c", f"{PRELUDE}{textwrap.dedent(body)}\nprint(json.dumps(out | sol.stats()))", **env))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("vulcan",), sol.Error, r"nearest is 'vulkan'; the devices here are: .*opencl 0 \(.*vulkan 0 \(llvmpipe"),
        (("vulkan", 7), sol.Error, r"there is no vulkan device 7; the devices here are: .*vulkan 0"),
        (("cpu", 1), sol.Error, "there is no cpu device 1"),
        (("../vulkan",), sol.Error, "unknown device"),
        (("vulkan:rdna3",), sol.Error, "nearest is 'vulkan:rdna3-7900-linux'"),
        (("vulkan", -1), ValueError, "from 0 up, not -1"),
        ((torch.device("cpu"),), TypeError, "takes a name"),
    ],
)
def test_a_device_that_is_absent_raises_at_once(arguments, error, message):
    with pytest.raises(error, match=message):
        sol.device.set(*arguments)


def test_an_unknown_compiler_option_raises_at_once():
    with pytest.raises(ValueError, match="nearest is 'no-matrix'"):
        sol.device.set("vulkan", options="-O nomatrix")
    with pytest.raises(ValueError, match="cpu takes no compiler options"):
        sol.device.set("cpu", options="-O")


@pytest.mark.parametrize("device", ["vulkan", full("opencl")])
def test_a_second_process_compiles_and_tunes_nothing(site, device):
    body = f"""
        sol.config["strict"] = sol.config["autotuning"] = True
        sol.config["autotuning::budget"] = 2
        sol.device.set({device!r})
        assert agrees(x)
    """
    first, second = script(site, body), script(site, body)
    assert (first["networks_compiled"], first["kernels_compiled"] > 0, first["tuning_trials"] > 0) == (1, True, True)
    assert [second[name] for name in ("network_hits", "networks_compiled", "kernels_compiled", "tuning_trials")] == [
        1,
        0,
        0,
        0,
    ]


@pytest.mark.parametrize("device", ["vulkan", full("opencl")])
def test_the_drivers_cache_is_private_and_passed_over_if_damaged_or_open_to_others(site, device):
    site.env |= OCLGRIND  # PoCL keeps a cache of its own.
    body = f"sol.config['strict'] = True; sol.device.set({device!r}); assert agrees(x[:5])"
    script(site, body)
    (kept,) = site.folder.glob("drivers-*")
    assert stat.S_IMODE(kept.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in kept.iterdir()} == {0o600}
    damaged = {file: file.read_bytes()[:-9] for file in kept.iterdir()}
    for file, contents in damaged.items():
        file.write_bytes(contents)
    kept.chmod(0o755)
    script(site, body)
    assert all(file.read_bytes() == contents for file, contents in damaged.items())
    kept.chmod(0o700)
    script(site, body)
    assert all(file.read_bytes() != contents for file, contents in damaged.items())


def test_a_named_target_compiles_without_its_device():
    sol.device.set("vulkan:rdna3-7900-linux")
    model, x = torch.nn.Sequential(torch.nn.Linear(77, 128), torch.nn.Softmax(1)).eval(), torch.randn(8, 77)
    with counting() as added:
        sol.optimize(model, x)
        fast = sol.optimize(model, x)
    assert (added["networks_compiled"], added["network_hits"], added["bytes_uploaded"]) == (1, 1, 0)
    with pytest.raises(sol.Error, match=r"compiled for another device: llvmpipe .* lacks subgroups of 64"):
        fast(x)


@needs_recent_vulkan
def test_devices_go_by_their_index(site):
    site.env["VK_ICD_FILENAMES"] = f"{software_drivers()['VK_ICD_FILENAMES']}:{DEBIAN_LAVAPIPE}"
    listed = [device for device in site.report("devices") if device["name"] == "vulkan"]
    assert [device["index"] for device in listed] == [0, 1]
    script(site, "sol.config['strict'] = True\nfor i in 0, 1: sol.device.set('vulkan', i); assert agrees(x)")
    targets = {plan["target"] for plan in site.report("cache", "list")}
    assert targets == {f"vulkan:{device['architecture']}" for device in listed}
    assert len(targets) == 2


def test_without_drivers_the_reasons_are_named_and_the_cpu_works(site):
    site.env |= {"VK_ICD_FILENAMES": "/absent.json", "SOL_OPENCL_LIBRARY": "/absent.so"}
    seen = script(
        site, "out = {name: failure(lambda: sol.device.set(name)) for name in ('vulkan', 'opencl')}; assert agrees(x)"
    )
    reasons = {device["name"]: device.get("reason") for device in site.report("devices")}
    for name, reason in (("vulkan", "no Vulkan driver is installed"), ("opencl", "install the OpenCL ICD loader")):
        assert reason in seen[name]
        assert reason in reasons[name]
    assert seen["compiled_calls"] == 1

    site.env |= software_drivers()
    seen = script(site, "sol.device.set('vulkan'); assert agrees(x)")
    assert re.search(r"has no device \"vulkan:llvmpipe.*solctl stop", seen["log"])


@pytest.mark.parametrize("device", GPUS)
def test_a_device_that_fails_is_named_and_pytorch_takes_over(site, device):
    body = f"""
        sol.device.set({device!r})
        assert agrees(x)
        for fault, batch in (("memory", 300000), ("lost", 40)):
            os.environ["DRIVER_FAULT"], large = fault, torch.randn(batch, 64)
            model[0].weight += 0.01
            sol.config["strict"] = True
            out[fault] = failure(lambda: fast(large))
            sol.config["strict"] = False
            assert agrees(large)
        del os.environ["DRIVER_FAULT"]
        assert agrees(x)
    """
    seen = script(site, body, **{f"SOL_{device.upper()}_LIBRARY": FAILING_DRIVER})
    assert re.search(r"cannot allocate [\d.]+ MiB: the device has too little memory", seen["memory"])
    assert "the device was lost" in seen["lost"]
    assert seen["log"].count("runs in PyTorch") == 2
    assert (seen["compiled_calls"], seen["eager_calls"]) == (2, 2)


def test_a_kernel_that_lavapipe_cuts_short_is_an_error(site):
    body = """
        sol.config["strict"] = True
        sol.device.set("vulkan")
        softmax, row = sol.optimize(lambda x: x.softmax(0)), torch.randn(1000001)
        out["error"] = failure(lambda: torch.testing.assert_close(softmax(row), row.softmax(0)))
        assert agrees(x)
    """
    site.env["VK_ICD_FILENAMES"] = str(DEBIAN_LAVAPIPE)
    assert "ends a thread's loops after 65535 turns" in script(site, body)["error"]


def test_a_tensor_past_the_largest_allocation_is_refused():
    sol.device.set("vulkan")
    with pytest.raises(sol.Error, match=r"cannot allocate 2\.\d+ GiB: llvmpipe .* allows no more than 2"):
        sol.optimize(lambda x: x.expand(2**29 + 2**26).clone())(torch.ones(1))


def test_commands_are_recorded_once_and_a_call_waits_for_its_kernels_and_its_result(site):
    body = f"""
        sol.config["strict"] = True
        sol.device.set("vulkan")
        driver = ctypes.CDLL({FAILING_DRIVER!r})
        counts = lambda: [ctypes.c_int.in_dll(driver, name).value for name in ("recorded_launches", "waits")]
        assert agrees(x) and agrees(x)
        out["before"] = counts()
        assert agrees(x[:33]) and agrees(x[:7].clone())
        out["after"] = counts()
    """
    seen = script(site, body, SOL_VULKAN_LIBRARY=FAILING_DRIVER)
    assert seen["before"][0] == seen["after"][0] == 2
    assert seen["after"][1] - seen["before"][1] == 2 * 2


def test_a_forked_child_is_told_why_it_has_no_device(site):
    body = """
        sol.device.set("vulkan")
        assert agrees(x)
        torch.set_num_threads(1)
        assert agrees(x)
        if os.fork() == 0:
            os._exit(0 if agrees(x) else 1)
        out["status"] = os.wait()[1]
        assert agrees(x)
    """
    seen = script(site, body)
    assert (seen["status"], seen["eager_calls"]) == (0, 0)
    assert 'start processes with "spawn"' in seen["log"]


def test_the_validation_layers_find_nothing_in_a_training_step(site):
    body = """
        sol.config["strict"] = True
        sol.device.set("vulkan")
        torch.set_grad_enabled(True)
        for batch in 40, 2:
            fast(x[:batch]).sum().backward()
        out["layers"] = "libVkLayer_khronos_validation" in open("/proc/self/maps").read()
    """
    seen = script(site, body, **validated())
    assert seen["layers"]
    assert "validation" not in seen["log"]


def test_the_core_names_neither_api():
    core = ["sdk", "support", "runtime", "ir", "cache", "timing", "conformance", "daemon", "client"]
    core += ["plugins/frameworks", "plugins/interpreter", "plugins/devices/gpu"]
    words = ["grep", "-rliE", "--exclude-dir=__pycache__", "vulkan|opencl|spir-?v|glsl"]
    found = subprocess.run(
        [*words, *core, "plugins/devices/vulkan"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert {path.rpartition("vulkan/")[0] or path for path in found.stdout.split()} == {"plugins/devices/"}
