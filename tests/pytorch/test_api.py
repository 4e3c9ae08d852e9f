import copy
import gc
import inspect
import json
import os
import pickle
import pty
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import sol
from harness import assert_matches, counting, finish, requests

pytestmark = pytest.mark.drop_in

SCRIPT = """
import json, sys, torch, sol
sol.config["strict"], sol.config["autotuning"] = True, False
model = type("Net\\x1b[0m", (torch.nn.Sequential,), {})(torch.nn.Linear(500, 100))
with torch.no_grad():
    sol.optimize(model)(torch.ones(3, 500))
print(json.dumps(sol.stats() | {"dynamo": "torch._dynamo" in sys.modules}))
"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 512)

    def forward(self, x, gain=2):
        return self.layer(x).relu() * gain

    def twice(self, x):
        return self(x) + self(x)


def test_the_result_is_an_ordinary_module_and_the_original_stays_eager():
    model, x = Net(), torch.randn(3, 64)
    fast = sol.compile(model)
    assert isinstance(fast, Net)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert fast.state_dict().keys() == model.state_dict().keys()
    assert not fast.eval().training
    assert not model.training
    with counting() as added:
        assert_matches(fast.twice(x), model.twice(x))
    assert added["compiled_calls"] == 2


def test_copies_have_their_own_weights():
    model, x = Net(), torch.randn(3, 64)
    fast = sol.optimize(model)
    before = fast(x)
    copies = [copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))]
    model.layer.weight.zero_()
    with counting() as added:
        assert_matches([twin(x) for twin in copies], [before, before])
    assert added["compiled_calls"] == 2


def test_a_deleted_model_is_freed():
    fast = sol.optimize(Net())
    fast(torch.randn(3, 64))
    weight = weakref.ref(fast.layer.weight)
    gc.disable()
    try:
        del fast
        assert weight() is None
    finally:
        gc.enable()


def test_arguments_results_and_replaced_weights_are_not_kept():
    fast, x = sol.optimize(Net()), torch.randn(3, 64)
    references = [weakref.ref(tensor) for tensor in (x, fast(x), fast.layer.weight)]
    fast.load_state_dict(Net().state_dict(), assign=True)
    del x
    fast(torch.randn(3, 64))
    assert [reference() for reference in references] == [None] * 3


def test_to_another_dtype_and_back():
    model, x = nn.Sequential(Net(), nn.BatchNorm1d(512)).eval(), torch.randn(3, 64)
    fast = sol.optimize(model)
    for dtype, share in [(torch.float32, 1e-5), (torch.float64, 1e-12), (torch.bfloat16, 2e-2), (torch.float32, 1e-5)]:
        assert fast.to(dtype) is fast
        assert_matches(fast(x.to(dtype)), model(x.to(dtype)), share)


def test_hooks_that_only_compute_are_compiled():
    model, x = Net(), torch.randn(3, 64)
    fast = sol.optimize(model)
    fast(x)
    handle = model.layer.register_forward_hook(lambda module, args, out: out.tanh())
    assert_matches(fast(x), model(x))
    handle.remove()
    assert_matches(fast(x), model(x))


@pytest.mark.cpu_only
@pytest.mark.parametrize("warm", [False, True])
def test_in_the_workers_of_a_data_loader(warm):
    model, rows = Net(), torch.randn(8, 64)
    fast = sol.optimize(model)
    if warm:
        fast(rows)

    def collate(batch):
        with counting() as added:
            return fast(torch.stack(batch)), added

    loader = torch.utils.data.DataLoader(
        list(rows), 2, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=60
    )
    results, counts = zip(*loader, strict=True)
    assert_matches(torch.cat(results), model(rows))
    assert [added["compiled_calls"] for added in counts] == [1] * 4


def test_examples_compile_at_once_and_their_values_do_not_count():
    sol.config["verify"] = True
    model, x = Net().eval(), torch.randn(5, 64)
    with torch.enable_grad(), counting() as early:
        fast = sol.optimize(model, [torch.full((1, 64), torch.nan)], {"gain": 3})
    with counting() as late:
        assert_matches(fast(x, gain=3), model(x, gain=3))
    assert (requests(early), early["compiled_calls"], requests(late), late["compiled_calls"]) == (1, 0, 0, 1)


def test_examples_leave_no_trace_in_a_model_that_starts_from_its_first_input(lenient):
    class Centred(nn.Module):
        mean = None

        def forward(self, x):
            if self.mean is None:
                self.mean = x.mean(0)
            return x - self.mean

    x = torch.randn(3, 4)
    fast = sol.optimize(Centred(), [x])
    with counting() as added:
        assert_matches([fast(x), fast(x)], [x - x.mean(0)] * 2)
    assert (added["compiled_calls"], added["networks_compiled"]) == (1, 0)


def test_a_module_whose_class_changes():
    model, x = nn.LazyLinear(3), torch.randn(2, 5)
    fast = sol.optimize(model)
    assert_matches(fast(x), model(x))
    assert fast.__class__ is type(model) is nn.Linear
    nn.utils.parametrizations.weight_norm(fast).parametrizations.weight.original0.mul_(2)
    assert_matches((fast(x), fast.weight), (model(x), model.weight))


def test_a_module_with_slots():
    model, x = type("Slotted", (Net,), {"__slots__": ("note",)})(), torch.randn(3, 64)
    with counting() as added:
        assert_matches(sol.optimize(model)(x), model(x))
    assert added["compiled_calls"] == 1


def test_an_optimized_part_of_an_optimized_model():
    inner, x = Net(), torch.randn(3, 64)
    with counting() as added:
        assert_matches(sol.optimize(nn.Sequential(sol.optimize(inner), nn.Tanh()))(x), inner(x).tanh())
    assert added["compiled_calls"] == 1


def test_inference_mode():
    model = Net()
    with torch.inference_mode():
        x = torch.randn(3, 64)
        assert_matches(sol.optimize(model)(x), model(x))


def test_threads_share_one_plan():
    model, inputs = Net().requires_grad_(False), [torch.randn(1 + i, 64) for i in range(40)]
    with ThreadPoolExecutor(4) as pool, counting() as added:
        assert_matches(list(pool.map(sol.optimize(model), inputs)), list(map(model, inputs)))
    assert requests(added) == 1


@pytest.mark.cpu_only
@pytest.mark.parametrize("libraries", ["never", "always"])
def test_a_forked_child_runs_its_parents_plan(libraries):
    sol.config["libraries"] = libraries
    fast, x = sol.optimize(Net()), torch.randn(48, 64)
    before = fast(x).numpy()
    context = torch.multiprocessing.get_context("fork")
    child = context.Process(target=lambda: os._exit(0 if (fast(x).numpy() == before).all() else 1), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.cpu_only
def test_a_tuned_plan_gives_the_same_bits():
    sol.config["libraries"] = "never"
    model, x = nn.Sequential(nn.Conv2d(96, 40, 3, padding=1), nn.ReLU()), torch.randn(2, 96, 20, 20)
    plain = sol.optimize(model)(x)
    sol.config["autotuning"], sol.config["autotuning::budget"] = True, 10
    with counting() as added:
        assert torch.equal(sol.optimize(model)(x), plain)
    assert added["tuning_trials"] > 1


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: sol.config["autotunning"], KeyError, "nearest is 'autotuning'"),
        (lambda: sol.config.__setitem__("Strict", True), KeyError, "nearest is 'strict'"),
        (lambda: sol.config.__setitem__("strict", "false"), ValueError, "True or False"),
        (lambda: sol.config.__setitem__("autotuning::budget", float("nan")), ValueError, "seconds"),
        (lambda: sol.optimize(Net(), vdim=[True]), TypeError, "nearest is 'vdims'"),
        (lambda: sol.optimize(Net(), vdims="yes"), ValueError, "True and False"),
        (lambda: sol.optimize(Net(), framework="torch"), ValueError, "nearest is 'pytorch'"),
        (lambda: sol.optimize(Net(), determinism=True), ValueError, "sol.Determinism"),
        (lambda: sol.explain(Net()), TypeError, "what sol.optimize has returned"),
        (lambda: sol.optimize(Net), TypeError, "torch.nn.Module"),
    ],
)
def test_mistakes_raise_at_once(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_plugins_and_devices_are_printed_and_returned(capsys):
    assert {plugin["name"] for plugin in sol.plugins()} >= {"cpu", "nvidia", "onnx", "opencl", "pytorch", "vulkan"}
    device, *_ = sol.devices()
    printed = capsys.readouterr().out
    assert "sol_framework_pytorch.so" in printed
    assert device["model"] in printed


def test_clearing_the_cache_leaves_loaded_models_running():
    model, x = Net(), torch.randn(3, 64)
    fast = sol.optimize(model)
    fast(x)
    sol.cache.clear()
    with counting() as added:
        assert_matches(fast(x), sol.optimize(model)(x))
    assert (added["networks_compiled"], added["kernel_hits"]) == (1, 0)


def test_sol_disable(monkeypatch):
    monkeypatch.setenv("SOL_DISABLE", "1")
    model = Net()
    assert sol.optimize(model) is model


@pytest.mark.cpu_only
@pytest.mark.slow
def test_the_log_of_a_compile_and_of_a_hit(site):
    first, second = (finish(site.python("-c", SCRIPT)) for _ in range(2))
    for part in (
        r"compiling Net\x1b[0m (",
        "shape=[#0, 500]",
        "shape=[#0, 100]",
        "parameters: 0.2 MB",
        "1/1",
        "peak memory",
    ):
        assert part in first["log"]
    assert "\x1b" not in first["log"] + second["log"]
    (line,) = second["log"].splitlines()
    assert "cache hit" in line
    assert not second["dynamo"]


@pytest.mark.cpu_only
@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(site):
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", SCRIPT], env=site.env, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    assert b"\r[SOL]   compiling [####" in os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)


@pytest.mark.cpu_only
@pytest.mark.slow
def test_sol_clear_cache_clears_once_for_a_whole_job(site):
    finish(site.python("-c", SCRIPT))
    job = f"import sol, subprocess, sys\nfor _ in range(2): subprocess.check_call([sys.executable, '-c', {SCRIPT!r}])"
    out, _ = site.python("-c", job, SOL_CLEAR_CACHE="Yes").communicate(timeout=180)
    assert [json.loads(line)["networks_compiled"] for line in out.splitlines()] == [1, 0]


@pytest.mark.cpu_only
def test_a_misspelt_log_level(site):
    assert "the nearest is 'debug'" in site.python("-c", "import sol", SOL_LOG="DEBG").communicate()[1]


@pytest.mark.cpu_only
def test_configuring_other_loggers_hides_no_fallback_and_a_level_set_before_the_import_stays(site):
    script = """
import logging.config
logging.getLogger("sol").setLevel(logging.WARNING)
import numpy, sol
logging.config.dictConfig({"version": 1})
sol.optimize(lambda x: numpy.median(x + 1) * x)(numpy.ones(3))
"""
    (line,) = site.python("-c", script, SOL_LOG="").communicate()[1].splitlines()
    assert line.startswith("[SOL] warning: ") and "median" in line


@pytest.mark.cpu_only
def test_importing_loads_no_framework_or_compiler(site):
    maps, _ = site.python("-c", "import sol; print(open('/proc/self/maps').read())").communicate()
    assert "libsol" in maps
    assert not any(name in maps for name in ("libtorch", "libLLVM", "librocksdb"))


@pytest.mark.cpu_only
def test_sizes_that_overflow_are_named():
    fast = sol.optimize(lambda x: (x[:, None, None] * x[None, :, None] + x).cumsum(0).sum())
    assert [fast(torch.ones(n)).item() for n in (3, 4)] == [108, 320]
    with pytest.raises(sol.Error, match="overflows 64 bits when the variable sizes are 3000000"):
        fast(torch.ones(3_000_000))


@pytest.mark.parametrize("count", [0, 1])
def test_shapes_are_refused_with_or_without_examples(count):
    with pytest.raises(TypeError, match="example inputs in place of shapes"):
        sol.optimize(torch.nn.Linear(4, 2), [torch.ones(1, 4)] * count, shapes={"input": [1, 4]})
