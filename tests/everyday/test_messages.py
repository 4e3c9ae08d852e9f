"""What a user sees of SOL: the log, sol.explain and the profiler."""

import json
import subprocess

import pytest
import torch
from torch import nn

import sol
from harness import Lambda, counting, warnings_in

pytestmark = pytest.mark.usefixtures("defaults")


def network():
    layers = {
        "stem": nn.Conv2d(3, 8, 3),
        "norm": nn.BatchNorm2d(8),
        "pool": nn.MaxPool2d(2),
        "head": nn.Conv2d(8, 2, 1),
    }
    return Lambda(lambda m, x: m.head(m.pool(m.norm(m.stem(x)).relu())), **layers).eval()


def test_a_compile_is_a_few_short_lines_however_many_tensors_it_has(capsys):
    sol.optimize(lambda tensors: [each + 1 for each in tensors])([torch.ones(2, size) for size in range(1, 61)])
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) <= 6 and max(map(len, lines)) < 400 and "57 more" in lines[1]


def test_the_first_result_waits_for_no_tuning_unless_there_is_a_budget():
    with counting() as added:
        sol.optimize(nn.Linear(200, 300))(torch.ones(100, 200))
    assert (added["networks_compiled"], added["tuning_trials"]) == (1, 0)
    sol.config["autotuning::budget"] = 0.1
    with counting() as added:
        sol.optimize(nn.Linear(200, 300))(torch.ones(100, 200))
    assert added["tuning_trials"] > 0
    with counting() as added:
        sol.optimize(nn.Linear(200, 300))(torch.ones(100, 200))
    assert (added["network_hits"], added["tuning_trials"]) == (1, 0)


def test_a_warning_names_the_argument_or_the_line_and_what_to_do(capsys):
    sol.optimize(lambda *, edges: edges["first"] * 2)(edges={"first": torch.eye(3).to_sparse()})
    sol.optimize(lambda x: torch.linalg.eigvalsh(x.exp()))(torch.eye(3))
    of_argument, of_line = warnings_in(capsys)
    assert "argument edges['first']" in of_argument and "Pass a dense tensor" in of_argument
    assert f"aten::linalg_eigvalsh (SOL lacks the operator) at {__file__}:" in of_line and "move them" in of_line


def test_a_warning_has_no_long_list_of_values(capsys):
    def model(x):
        if not isinstance(x, torch.Tensor) or torch._C._len_torch_dispatch_stack():
            raise ValueError(list(range(10_000)))
        return x

    sol.optimize(model)(torch.ones(3))
    (warning,) = warnings_in(capsys)
    assert len(warning) < 700 and __file__ in warning


def test_an_ordinary_fallback_is_no_failure_of_the_daemons():
    with counting() as added:
        sol.optimize(lambda x: (x + 1).topk(2, sorted=False).values.sum(1))(torch.randn(3, 4))
    status = json.loads(subprocess.run(["solctl", "status", "--json"], capture_output=True, check=True).stdout)
    assert (added["fallback_ops"], status["failures"]) == (1, 0)


def test_a_miss_is_compared_only_with_an_entry_that_is_near():
    def miss(model, *shape):
        fast = sol.optimize(model)
        fast(torch.ones(shape))
        return sol.explain(fast).networks[0].miss

    miss(nn.Sequential(nn.Linear(7, 9), nn.Softplus()), 2, 7)
    assert "no plan of this user's that is like it" in miss(nn.Sequential(nn.GroupNorm(1, 5), nn.AvgPool1d(2)), 2, 5, 4)
    assert "[9, 7] → [11, 7]" in miss(nn.Sequential(nn.Linear(7, 11), nn.Softplus()), 2, 7)


@pytest.mark.parametrize("freeze", [False, True])
def test_explain_opens_with_the_times_names_the_layers_and_plots_memory(freeze, tmp_path):
    sol.config["freeze"], fast = freeze, sol.optimize(network())
    fast(torch.randn(2, 3, 34, 34))
    with counting() as added:
        explanation = sol.explain(fast)
    assert not added
    (time,), (report,) = explanation.times, explanation.networks
    assert repr(explanation).startswith("Lambda on [2, 3, 34, 34]: ") and " ms in PyTorch" in repr(explanation)
    assert time.seconds > 0 and time.framework_seconds > 0
    layers = [report.kernels[launch.kernel].layers for launch in report.launches]
    assert ("stem", "norm") in layers and ("after norm",) in layers and ("head",) in layers
    pictures, stem, pooled = (4 * 2 * elements for elements in (3 * 34 * 34, 8 * 32 * 32, 8 * 16 * 16))
    assert (
        pictures + stem + pooled
        <= max(launch.bytes_in_use for launch in report.launches)
        <= 2 * pictures + stem + pooled
    )
    assert "█" in repr(explanation)


def test_the_profiler_shows_compiled_calls_and_their_backward_passes(gradients):
    fast, x = sol.optimize(nn.Linear(4, 4)), torch.ones(3, 4)
    for tracked in (False, False, True):
        with torch.set_grad_enabled(tracked):
            fast(x)
    with torch.profiler.profile() as profile:
        fast(x).sum().backward()
        with torch.no_grad():
            fast(x), fast(x)
    counts = {event.key: event.count for event in profile.key_averages() if event.key.startswith("sol::")}
    assert counts == {"sol::Linear": 3, "sol::Linear backward": 1}
