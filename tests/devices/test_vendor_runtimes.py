"""The CUDA, HIP and Level Zero runtimes under strict test drivers, and the cards that the daemon tunes on."""

import json
import re

import pytest

from fake_gpus import FakeGpus, vendor_of
from harness import alive

pytestmark = [pytest.mark.debian, pytest.mark.slow]

CARDS = ["sm_90", "gfx90a", "dg2"]
VISIBILITY = {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "HIP_VISIBLE_DEVICES", "intel": "ZE_AFFINITY_MASK"}
TUNED = """
    sol.config["autotuning"], sol.config["autotuning::budget"] = True, 60
    sol.device.set("nvidia", options="emulated")
    model, x = nn.Linear(32, 32), torch.randn(8, 32)
    close(sol.optimize(model)(x), model(x))
"""


@pytest.mark.parametrize("card", CARDS)
def test_a_network_trains_and_then_the_device_fails(card, site, tmp_path):
    rack = FakeGpus(tmp_path, card, card, card)
    body = f"""
        sol.device.set({rack.vendor!r}, 1, options="emulated")
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5))
        fast, x = sol.optimize(model), torch.randn(6, 3, 8, 8)
        with torch.enable_grad():
            for batch in x, x[:5], x:
                ours, theirs = (torch.autograd.grad(m(batch).norm(), [*model.parameters()]) for m in (fast, model))
                [close(a, b) for a, b in zip(ours, theirs)]
        close(fast(x), model(x))
        for fault, batch in ("memory", 100000), ("lost", 6):
            (rack / "fault").write_text(fault)
            out[fault] = failure(lambda: fast(torch.randn(batch, 3, 8, 8)))
        (rack / "fault").unlink()
        close(fast(x), model(x))
    """
    seen = rack.run(site, body, **{VISIBILITY[rack.vendor]: "1,2"})
    assert re.search(r"cannot allocate [\d.]+ MiB: the device has too little memory", seen["memory"])
    assert "the device was lost" in seen["lost"]
    assert {event for event in rack.events() if event.startswith("opens")} == {"opens 2"}
    assert (seen["compiled_calls"], seen["eager_calls"]) == (5, 0)


def test_without_drivers_each_plugin_is_listed_with_the_reason(site):
    site.env |= dict.fromkeys(["SOL_CUDA_LIBRARY", "SOL_HIP_LIBRARY", "SOL_LEVEL_ZERO_LIBRARY"], "/absent.so")
    reasons = {device["name"]: device.get("reason") for device in site.report("devices")}
    for card, remedy in zip(CARDS, ["NVIDIA's driver", "ROCm's HIP", "the Level Zero loader"], strict=True):
        assert f"install {remedy}" in reasons[vendor_of(card)]


def test_cards_that_are_too_old_or_unknown_say_so(site, tmp_path):
    (tmp_path / "amd").mkdir()
    site.env |= FakeGpus(tmp_path, "sm_61", "sm_120").env | FakeGpus(tmp_path / "amd", "gfx803").env
    reasons = [device.get("reason") for device in site.report("devices") if device["name"] in ("amd", "nvidia")]
    assert [reason and reason.split(",")[0] for reason in reasons] == ["it is gfx803", "it is sm_61", None]


def test_sequences_that_repeat_become_graphs_and_follow_their_tensors(site, tmp_path):
    body = """
        sol.device.set("nvidia", options="emulated")
        model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.Softmax(1))))
        fast = sol.optimize(model)
        for batch in 5, 5, 5, 9, 200, 5:
            x = torch.randn(batch, 8)
            close(fast(x), model(x))
    """
    events = FakeGpus(tmp_path, "sm_80").run(site, body)["events"]
    assert (events.count("makes graph"), events.count("launches graph")) == (1, 4)


def test_the_toolkit_makes_a_cubin_and_an_older_driver_takes_the_ptx(site, tmp_path):
    import nvidia

    site.env["CUDA_HOME"] = f"{nvidia.__path__[0]}/cu13"
    site.env["LD_LIBRARY_PATH"] = f"{nvidia.__path__[0]}/cu13/lib"  # Or a worker may not read it.
    body = """
        sol.device.set("nvidia")
        sol.optimize(torch.sin)(torch.ones(3))
        (rack / "fault").write_text("old")
        sol.optimize(torch.cos)(torch.ones(3))
        sol.device.set("nvidia:sm_90")
        out["error"] = failure(lambda: sol.optimize(torch.sin)(torch.ones(3)))
    """
    seen = FakeGpus(tmp_path, "sm_75").run(site, body)
    assert [event for event in seen["events"] if event.startswith("loads")] == ["loads cubin", "loads ptx"]
    assert "compiled for another device" in seen["error"]


def test_identical_cards_share_a_compile_and_tuning_takes_the_requesters(site, tmp_path):
    rack = FakeGpus(tmp_path, "sm_80", "sm_80", "sm_80")
    first = rack.run(site, TUNED, CUDA_VISIBLE_DEVICES="2")
    assert (first["networks_compiled"], first["tuning_trials"] > 0) == (1, True)
    lines = (rack.folder / "journal").read_text().splitlines()
    opened = [line.split(" ", 1) for line in lines if " opens " in line]
    assert [event for _, event in opened] == ["opens 2"] * 2  # The worker, and the requester.
    assert not any(alive(pid) for pid, _ in opened)
    second = rack.run(site, TUNED, CUDA_VISIBLE_DEVICES="1")
    assert (second["network_hits"], second["tuning_trials"], "opens 1" in second["events"]) == (1, 0, True)


@pytest.mark.parametrize("spare", [True, False])
def test_tuning_passes_over_cards_that_are_hidden_taken_excluded_or_different(spare, site, tmp_path):
    rack = FakeGpus(tmp_path, "sm_80", "sm_80", "sm_90", *["sm_80"] * 4)
    rack.set("load-0", "80")
    rack.set("state-3", "exclusive")
    rack.set("state-4", "full")
    site.configure('never_tune_on = ["GPU-CA4D0000-0000-0000-0000-000000000001"]')
    seen = rack.run(site, TUNED, CUDA_VISIBLE_DEVICES="0,1,2,3,4" + ",6" * spare)
    assert {event for event in rack.events() if "opens" in event} == ({"opens 0", "opens 6"} if spare else {"opens 0"})
    assert (seen["tuning_trials"] > 0) == spare
    assert ("untuned, because every such GPU is in use, full or in exclusive mode" in seen["log"]) != spare


@pytest.mark.alone  # On a busy machine the record is provisional, and is not exported.
def test_trials_are_timed_by_events_and_large_results_are_compared_on_the_card(site, tmp_path):
    body = """
        sol.config["autotuning"], sol.config["autotuning::budget"] = True, 60
        sol.device.set("nvidia", options="emulated")
        model, x = nn.Linear(4, 520), torch.randn(520, 4)
        close(sol.optimize(model)(x), model(x))
    """
    (rack := FakeGpus(tmp_path, "sm_80")).run(site, body)
    assert {"records event", "adds bias"} <= set(rack.events())
    assert [event for event in rack.events() if event.startswith("downloads")].count(f"downloads {520 * 520 * 4}") == 1
    file = tmp_path / "records.json"
    assert site.solctl("tuning", "export", file).returncode == 0
    (record,) = json.loads(file.read_text())["records"]
    assert len(record["trials"]) > 1
    assert all(trial["seconds"] for trial in record["trials"])


def test_the_doctor_runs_kernels_on_a_device(site, tmp_path):
    checks = {check["check"]: check for check in site.report("doctor", "--device", "cpu")}
    assert re.search(r": (\d+) of \1 passed$", checks["cpu 0"]["detail"])
    site.env |= FakeGpus(tmp_path, "sm_80").env
    done = site.solctl("doctor", "--device", "nvidia", "--index", "3")
    assert (done.returncode, "has no device 3" in done.stdout) == (1, True)


def test_a_plan_runs_in_the_context_of_a_sycl_queue(site, tmp_path):
    """No PyTorch with xpu tensors works without a card, so these are host tensors at the device's addresses."""
    body = """
        import ctypes as c, mmap
        from sol import _native
        from sol._core.devices import local_placement
        from sol._core import request
        from sol.pytorch.base.tensors import DTYPES

        sol.device.set("intel", options="emulated")
        fast, x = sol.optimize(lambda x: x.sum(1) * 2), torch.randn(5, 300)
        close(fast(x), x.sum(1) * 2)
        ze, (driver, card, context) = c.CDLL("libze_loader.so.1"), (c.c_void_p() for _ in range(3))
        one, described = c.byref(c.c_uint32(1)), lambda kind: (c.c_uint64 * 3)(kind)
        assert not (ze.zeDriverGet(one, c.byref(driver)) or ze.zeDeviceGet(driver, one, c.byref(card)))
        assert not ze.zeContextCreate(driver, described(0xD), c.byref(context))

        def opened(tensor):
            c.CDLL(None).mprotect(c.c_void_p(tensor.data_ptr()), 1, mmap.PROT_READ | mmap.PROT_WRITE)
            return tensor

        def empty(shape, strides, dtype):
            start, count = c.c_void_p(), c.c_size_t(torch.Size(shape).numel() * dtype.itemsize)
            assert not ze.zeMemAllocDevice(context, described(0x15), count, c.c_size_t(64), card, c.byref(start))
            return torch.frombuffer((c.c_char * count.value).from_address(start.value), dtype=dtype).view(shape)

        (kind,) = fast._sol_dispatcher.tracer.kinds.values()
        placement = local_placement("intel", 0)._replace(options="emulated", offloads=False, zero_copy=True)
        (launch,) = kind.specializations[0].compiled.launches
        plan = request.request_plan(launch.plan.network, request.Settings.current(1, 0).placed(placement)).executable
        inputs = [opened(empty(t.shape, t.stride(), t.dtype)).copy_(t) for t in (x[:2], *launch.scalars)]

        def run(backend):
            queue = (c.c_uint64 * 2)(backend, context.value)
            zero_copy = _native.ZeroCopy((1, 0), empty, lambda: c.addressof(queue), set(), {}, True)
            return plan.run(inputs, _native.Allocator(empty, tuple(DTYPES), zero_copy=zero_copy))[0]

        close(opened(run(2)), x[:2].sum(1) * 2)
        out["opencl"] = failure(lambda: run(1))
    """
    seen = FakeGpus(tmp_path, "pvc").run(site, body)
    launches = [event for event in seen["events"] if event.startswith("launches")]
    assert (launches[0], launches[-1]) == ("launches in context 0", "launches in context 1")
    assert "does not run on Level Zero" in seen["opencl"]
