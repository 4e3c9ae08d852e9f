"""What SOL cannot vouch for runs in PyTorch, with one warning that names the cause. With strict on, it raises."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sol
from harness import assert_matches, counting, requests, wait_for, warnings_in
from sol._core.request import request_plan
from sol.pytorch.graph.trace import Trace

pytestmark = pytest.mark.drop_in


def write_after_a_fallback(x):
    y = x + 1
    row = y[0]
    y.normal_()
    row.mul_(2)
    return y, row * 3


def write_through_another_dtype(x):
    y = x + 1
    y.view(torch.int32).bitwise_and_(2**31 - 1)
    return y * 2


def sizes_from_before_a_fallback(x):
    rows = (x + 1).repeat(2, 1).shape[0]
    noise = torch.rand(rows, 4)
    return noise.view(rows // 2, 8) * 2, torch.ones(rows + 1), rows


def with_out(x):
    y = torch.empty_like(x, dtype=torch.float64)
    torch.add(x.exp(), 1, out=y)
    return y * 2


# By the operator that PyTorch runs between compiled parts.
SPLITS = {
    "aten::linalg_eigvalsh": lambda x: torch.linalg.eigvalsh(x.T @ x).relu() + 1,
    "aten::alpha_dropout": lambda x: F.alpha_dropout(x.tanh(), 0.5, training=True) @ x.T,
    "aten::_unique2": lambda x: (x * 2).round().unique().exp().cumsum(0),
    "aten::fft_rfft": lambda x: torch.fft.irfft(torch.fft.rfft(x + 1).conj() * 2) - 1,
    "aten::normal_": write_after_a_fallback,
    "aten::view": write_through_another_dtype,
    "aten::rand": sizes_from_before_a_fallback,
    "aten::add": with_out,
    "aten::topk": lambda x: (x + 1).topk(2, sorted=False).values.sum(1),
}


def run(model):
    torch.manual_seed(1)
    inputs = [torch.randn(batch, 4) for batch in (3, 3, 5, 2, 7)]
    return [model(x) for x in inputs], inputs, torch.rand(1)


@pytest.mark.parametrize("operator", SPLITS)
def test_an_operator_that_sol_lacks_runs_between_compiled_parts(operator, capsys):
    model = SPLITS[operator]
    with pytest.raises(sol.Error, match=operator):
        run(sol.optimize(model))
    sol.config["strict"], sol.config["verify"] = False, True
    fast = sol.optimize(model)
    with counting() as added:
        assert_matches(run(fast), run(model))
    assert (added["compiled_calls"], added["eager_calls"]) == (5, 0)
    explanation = sol.explain(fast)
    assert added["fallback_ops"] == 5 * sum(fallback.count for fallback in explanation.fallbacks) > 0
    assert requests(added) == len(explanation.networks) <= 2
    (warning,) = warnings_in(capsys)
    assert operator in warning


def test_one_refusal_names_every_call_that_the_plugin_cannot_translate(lenient, monkeypatch):
    def model(x):
        first = (x + 1).topk(2, sorted=False).values.sum(1, keepdim=True)
        return (x * first).exp().cumprod(1) * 2

    def noting(*arguments):
        try:
            return request_plan(*arguments)
        except sol.Error as error:
            refusals.append(error.refusals)
            raise

    refusals, x = [], torch.randn(3, 4, requires_grad=True)
    monkeypatch.setattr("sol.pytorch.execute.segment_compiler.request_plan", noting)
    with torch.enable_grad():
        assert_matches((fast := sol.optimize(model))(x), model(x))
    (reasons,) = refusals
    fallbacks = sol.explain(fast).fallbacks
    assert [each.operator for each in fallbacks] == ["aten::topk", "aten::cumprod"]
    assert list(reasons.values()) == [each.reason for each in fallbacks]


def test_a_call_with_nothing_to_compile_counts_as_pytorchs(lenient):
    with counting() as added:
        run(sol.optimize(torch.linalg.svdvals))
    assert (added["compiled_calls"], added["eager_calls"], added["fallback_ops"]) == (0, 5, 0)


@pytest.mark.cpu_only
def test_a_late_miss_takes_back_writes_and_random_draws(lenient):
    def model(x):
        x.add_(1)
        y = x + torch.rand_like(x)
        return y * 2 if x.sum() > 4 * len(x) else y

    assert_matches(run(sol.optimize(model)), run(model))
    fast = sol.optimize(lambda x, i: x.mul_(2)[torch.randperm(3)[:1] * 0 + i] + 1)
    fast(torch.ones(3), torch.tensor([1]))
    with pytest.raises(IndexError):
        fast(x := torch.ones(3), torch.tensor([3]))
    assert x.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "attempt", [lambda x: x[3], lambda x: x.view(5, -1), lambda x: torch.linalg.cholesky(x.T @ x - 9)]
)
def test_an_error_that_the_model_catches(lenient, attempt, capsys):
    def model(x):
        try:
            return attempt(x) + 1
        except (IndexError, RuntimeError):
            return -x

    assert_matches(run(sol.optimize(model)), run(model))
    assert "catches an error" in capsys.readouterr().err


def test_an_attribute_set_on_an_argument(lenient, capsys):
    _, inputs, _ = run(sol.optimize(lambda x: (setattr(x, "tag", 1), x.exp())))
    assert [x.tag for x in inputs] == [1] * 5
    assert "attribute on one of its arguments" in capsys.readouterr().err


def test_strict_also_refuses_a_program_that_was_made_without_it(lenient):
    fast = sol.optimize(SPLITS["aten::alpha_dropout"])
    run(fast)
    sol.config["strict"] = True
    with pytest.raises(sol.Error, match="aten::alpha_dropout"):
        run(fast)


def test_bad_input_raises_pytorchs_error_and_its_effects_happen_once():
    fast, x = sol.optimize(lambda x: x.add_(1) @ x), torch.zeros(2, 3)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(x)
    assert x.eq(1).all()


def test_an_unreachable_daemon(lenient, monkeypatch, capsys):
    monkeypatch.setenv("SOL_SOCKET", "/nowhere/sol.sock")
    model = nn.Linear(4, 2)
    with counting() as added:
        assert_matches(run(sol.optimize(model)), run(model), 0)
    assert added["eager_calls"] == 5
    (warning,) = warnings_in(capsys)
    assert "/nowhere/sol.sock" in warning


@pytest.mark.parametrize("examples", [False, True])
def test_verification_names_the_first_wrong_operator_and_writes_a_reproducer(lenient, examples, monkeypatch, capsys):
    text = Trace.text
    monkeypatch.setattr(Trace, "text", lambda trace: text(trace).replace("tanh", "erf"))
    sol.config["verify"] = True
    model = nn.Sequential(nn.Linear(4, 500), nn.ReLU(), nn.Linear(500, 8), nn.Tanh(), nn.Linear(8, 2), nn.Sigmoid())
    with counting() as added:
        assert_matches(run(sol.optimize(model, [torch.empty(3, 4)] if examples else [])), run(model), 0)
    assert (added["eager_calls"], added["compiled_calls"]) == (5, 0)
    (warning,) = warnings_in(capsys)
    assert "verification failed: output 0 differs" in warning
    assert "the first operator that differs is aten::tanh, call 4 of 6" in warning

    script = Path(re.search(r"; (\S+\.py) has it", warning)[1])
    source = script.read_text()
    script.unlink()
    assert len(source) < 1500
    with pytest.raises(AssertionError, match="not close"):
        exec(source, {})
    monkeypatch.undo()
    exec(source, {})


def test_a_failed_verification_leaves_the_effects_of_one_run(lenient, monkeypatch):
    text = Trace.text
    monkeypatch.setattr(Trace, "text", lambda trace: text(trace).replace("tanh", "erf"))
    monkeypatch.setattr("sol.pytorch.verify.verification.write_reproducer", lambda *_: "nowhere")
    sol.config["verify"] = True
    assert_matches(run(sol.optimize(lambda x: x.tanh_().sum() * 0)), run(lambda x: x.tanh_().sum() * 0), 0)


def test_with_compiling_off_only_the_cache_serves(lenient):
    fast, x = sol.optimize(nn.Linear(4, 1234)), torch.ones(3, 4)
    for allowed, counter in [(False, "eager_calls"), (True, "networks_compiled")]:
        sol.config["compile"] = allowed
        with counting() as added:
            fast(x)
        assert added[counter] == 1


def test_without_waiting_pytorch_answers_until_the_plan_is_ready(capsys):
    sol.config["wait"], sol.config["verify"] = False, True
    model, x = nn.Sequential(nn.Linear(4, 321), nn.Softplus()), torch.randn(3, 4)
    fast = sol.optimize(model)

    def runs_compiled():
        with counting() as added:
            assert_matches(fast(x), model(x))
        assert added["compiled_calls"] + added["eager_calls"] == 1
        return added["compiled_calls"]

    with counting() as added:
        assert not runs_compiled()
        wait_for(runs_compiled)
    assert requests(added) == 1
    assert "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_process_may_exit_while_it_is_not_waiting(site):
    script = """
import torch, torchvision, sol
sol.config["wait"] = False
with torch.no_grad():
    sol.optimize(torchvision.models.resnet18().eval())(torch.ones(1, 3, 64, 64))
"""
    done = subprocess.run([sys.executable, "-c", script], env=site.env, capture_output=True, text=True, check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)


@pytest.mark.parametrize("missing", ["_RestorePythonTLSSnapshot", "_are_functorch_transforms_active"])
def test_an_untried_release_that_breaks_recording(lenient, missing, monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", "3.7.0")
    monkeypatch.delattr(torch._C, missing)
    model = nn.Linear(4, 2)
    assert_matches(run(sol.optimize(model)), run(model), 0)
    (warning,) = warnings_in(capsys)
    assert "runs in PyTorch" in warning
    assert "3.7.0" in warning


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:Named tensors")
@pytest.mark.skipif(not hasattr(torch.Tensor, "refine_names"), reason="this release of PyTorch has no named tensors")
def test_named_tensors_keep_their_names(lenient, capsys):
    fast, x = sol.optimize(lambda x: x.relu() * 2), torch.randn(4, 8)
    assert [fast(each).names for each in (x, x, x.refine_names("a", "b"))] == [(None, None), (None, None), ("a", "b")]
    assert "named tensors are not supported" in warnings_in(capsys)[0]
    naming = sol.optimize(lambda x: x.relu().refine_names("a", "b") * 2)
    assert [naming(x).names for _ in range(4)] == [("a", "b")] * 4
