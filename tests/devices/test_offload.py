"""Models whose tensors are on the CPU, run on another device."""

import copy
import dataclasses
import gc
import pickle
import threading

import pytest
import torch
from torch import nn

import sol
from harness import assert_matches, assert_same_training, counting, gradients_of
from software_gpus import GPUS, needs_recent_vulkan
from sol.pytorch.base.resident import DeviceTensor

pytestmark = [pytest.mark.debian, pytest.mark.slow]

NO_TEXTURES = sol.Determinism.Conv_NoTextureMemory


@pytest.fixture(params=GPUS)
def gpu(request):
    sol.device.set(request.param)
    return request.param


@pytest.fixture
def vulkan():
    sol.device.set("vulkan")


def layers():
    return nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 8))


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 6, 3))


def bytes_of(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def test_weights_cross_once_and_again_when_they_change(gpu):
    model = layers()
    fast = sol.optimize(model)

    def uploaded(batch):
        x = torch.randn(batch, 32)
        with counting() as added:
            assert_matches(fast(x), model(x))
        assert (added["bytes_uploaded"], added["bytes_downloaded"]) == (batch * 32 * 4, batch * 8 * 4)
        return added["weight_bytes_uploaded"]

    assert [uploaded(batch) for batch in (5, 1, 70)] == [bytes_of(model.parameters()), 0, 0]
    model[0].weight.data[3, 4] += 1  # PyTorch does not count this as a change.
    assert [uploaded(5), uploaded(5)] == [model[0].weight.nbytes, 0]
    model[2].bias.data = torch.randn(8)
    assert uploaded(5) == model[2].bias.nbytes


def test_freeze_skips_the_checksums_that_explain_shows(vulkan):
    model, x = layers(), torch.randn(5, 32)
    live = sol.optimize(model)
    live(x)
    (network,) = sol.explain(live).networks
    assert network.transfers.checksum_bytes == bytes_of(model.parameters())
    assert network.transfers.checksum_seconds > 0
    assert "ms to checksum" in repr(sol.explain(live))

    sol.config["freeze"] = True
    frozen = sol.optimize(model)
    assert_matches(frozen(x), model(x))
    assert sol.explain(frozen).networks[0].transfers.checksum_bytes == 0
    with counting() as added:
        frozen(x)
    assert added["weight_bytes_uploaded"] == 0
    model.load_state_dict(layers().state_dict())
    assert_matches(frozen(x), model(x))


def test_a_model_follows_the_device_that_is_set():
    model, x = layers(), torch.randn(5, 32)
    fast = sol.optimize(model)
    for name in ("vulkan", "cpu", "opencl", sol.devices()[0]["name"], "vulkan"):
        sol.device.set(name)
        with counting() as added:
            assert_matches(fast(x), model(x))
        assert (added["bytes_uploaded"] > 0) == (name in GPUS)
    source = sol.explain(fast).source()
    assert "#version 460" in source
    assert "kernel __attribute__" in source


@dataclasses.dataclass
class State:
    total: torch.Tensor


def accumulate(x, state):
    state.total = state.total * 0.5 + x
    return state.total.sum(1)


@pytest.mark.parametrize(("keep", "crossings"), [("state", (1, 0)), ("none", (2, 1))])
def test_state_among_the_arguments_stays_on_the_device(gpu, keep, crossings):
    sol.config["device::keep"] = keep
    fast, ours, theirs, x = (
        sol.optimize(accumulate),
        State(torch.zeros(4, 100)),
        State(torch.zeros(4, 100)),
        torch.randn(4, 100),
    )
    for _ in range(3):
        with counting() as added:
            assert_matches(fast(x, ours), accumulate(x, theirs))
    assert (added["bytes_uploaded"] // x.nbytes, added["bytes_downloaded"] // x.nbytes) == crossings
    assert_matches(ours.total + 0, theirs.total)
    ours.total[0] = theirs.total[0] = 7
    assert_matches(fast(x, ours), accumulate(x, theirs))
    sol.device.set("cpu")
    assert_matches(fast(x, ours), accumulate(x, theirs))


@pytest.mark.parametrize(
    "use",
    [
        lambda t: t.tolist(),
        lambda t: torch.from_numpy(t.numpy()),
        lambda t: torch.cat([t, t]),
        lambda t: torch.tensor(t.tolist()) + torch.as_tensor(t),
        lambda t: t.unsqueeze_(0).shape == t.shape,
        lambda t: pickle.loads(pickle.dumps(t)),
        lambda t: copy.deepcopy(t),
        lambda t: repr(t),
        lambda t: torch.from_dlpack(t),
        lambda t: torch.ops.aten.add.Tensor(torch.ones(3), t),
        lambda t: torch.ones(2, 3).copy_(t),
    ],
)
def test_a_result_on_the_device_acts_as_a_tensor(vulkan, use):
    sol.config["device::keep"] = "all"
    fast, x = sol.optimize(lambda x: x * 2), torch.arange(6.0).view(2, 3)
    fast(x)
    with counting() as added:
        result = fast(fast(x))
        assert (type(result), result.shape, result.dtype, len(result)) == (DeviceTensor, x.shape, x.dtype, 2)
    assert added["bytes_downloaded"] == 0
    assert_matches(use(result), use(x * 4))


def test_a_result_on_one_device_serves_another():
    sol.config["device::keep"] = "all"
    fast, x = sol.optimize(torch.tanh), torch.randn(9)
    result = expected = x
    for name in GPUS * 2:
        sol.device.set(name)
        result, expected = fast(result), expected.tanh()
    assert_matches(result + 0, expected)


def test_gradients_reach_the_parameters_and_saved_tensors_stay(vulkan, gradients):
    def script(optimize):
        model = layers()
        fast, optimizer = optimize(model), torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in (64, 7, 64):
            optimizer.zero_grad()
            with counting() as added:
                fast(torch.randn(batch, 32)).square().mean().backward()
            yield gradients_of(model)
            optimizer.step()
        assert added["bytes_downloaded"] <= bytes_of(model.parameters()) + 64 * 8 * 4
        assert all(type(parameter.grad) is torch.Tensor for parameter in model.parameters())

    assert_same_training(script)


def test_checks_fallbacks_and_updates_work_on_a_device(vulkan, lenient):
    def model(x, total):
        total += x.sum()
        return torch.linalg.matrix_exp(x) + 1 if x.sum() > 0 else x * 2

    fast, ours, theirs = sol.optimize(model), torch.zeros(()), torch.zeros(())
    for sign in (1, -1, 1, -1):
        x = torch.rand(3, 3) * sign
        with counting() as added:
            assert_matches((fast(x, ours), ours), (model(x, theirs), theirs))
    assert (added["compiled_calls"], added["bytes_uploaded"] > 0) == (1, True)


def test_threads_share_a_device(vulkan):
    model = layers()
    fast, failures = sol.optimize(model), []

    @torch.no_grad()
    def work(batch):
        try:
            for _ in range(20):
                x = torch.randn(batch, 32)
                assert_matches(fast(x), model(x))
        except Exception as error:
            failures.append(error)

    work(2)
    threads = [threading.Thread(target=work, args=[batch]) for batch in (1, 3, 9, 40)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []


def test_a_tensor_larger_than_a_binding_and_more_workgroups_than_an_axis_has(vulkan):
    x = torch.arange(2**25 + 1001, dtype=torch.int32)
    assert torch.equal(sol.optimize(lambda x: x.flip(0) + x)(x), x.flip(0) + x)
    gc.collect()


@pytest.mark.parametrize(("precision", "share"), [("float32", 1e-4), ("float16", 5e-3), ("float16_acc32", 5e-3)])
def test_opencl_keeps_pictures_in_images(precision, share):
    sol.device.set("opencl")
    sol.config["precision"] = precision
    model = convolutions()
    fast = sol.optimize(model)
    for batch in (2, 1, 5):
        x = torch.randn(batch, 3, 12, 10)
        assert_matches(fast(x), model(x), share)
    source = sol.explain(fast).source()
    assert "read_imagef" in source
    assert "write_imagef" in source
    assert ("f16[#0, 8, 6, 5] order [0, 2, 3, 1] image" in source) == (precision != "float32")


def test_a_batch_that_is_higher_than_an_image_starts_a_new_column():
    sol.device.set("opencl")
    model, x = nn.MaxPool2d(2), torch.randn(70, 2, 1000, 2)
    fast = sol.optimize(model)
    assert_matches(fast(x), model(x))
    assert "read_imagef" in sol.explain(fast).source()


@pytest.mark.parametrize(("width", "determinism"), [(10, NO_TEXTURES), (40000, None)])
def test_pictures_stay_in_buffers_if_asked_or_too_large(width, determinism):
    sol.device.set("opencl")
    model, x = nn.Conv2d(3, 4, 3), torch.randn(1, 3, 3, width)
    fast = sol.optimize(model, determinism=determinism)
    assert_matches(fast(x), model(x))
    assert "image" not in sol.explain(fast).source()


@needs_recent_vulkan
@pytest.mark.parametrize(("options", "uses_matrices"), [("", True), ("no-matrix", False)])
def test_float16_uses_cooperative_matrices(options, uses_matrices):
    sol.device.set("vulkan", options=options)
    sol.config["precision"] = "float16_acc32"
    model, x = nn.Sequential(convolutions(), nn.Flatten(), nn.Linear(72, 20)), torch.randn(9, 3, 12, 10)
    fast = sol.optimize(model)
    assert_matches(fast(x), model(x), 5e-3)
    assert ("= multiply(" in sol.explain(fast).source()) == uses_matrices
