"""What SOL does on a release of PyTorch that it does not support. DEV_PYTORCH runs all tests on one that it does."""

import pytest
import torch

import sol
from harness import counting, warnings_in
from sol._core import log, pytorch_releases


@pytest.fixture
def too_old(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu124")
    log.warn_once.cache_clear()


def test_an_older_release_gets_one_warning_and_its_models_back(too_old, lenient, capsys):
    models = [torch.nn.Linear(4, 2), torch.relu]
    assert [sol.optimize(model, [torch.ones(1, 4)]) for model in models] == models
    (warning,) = warnings_in(capsys)
    assert warning.endswith("runs in PyTorch, unchanged: SOL needs PyTorch 2.6 or later, and this is 2.5.1+cu124")


def test_torch_compile_on_an_older_release_runs_its_graphs_unchanged(too_old, lenient, capsys):
    x = torch.randn(3)
    with counting() as added:
        assert torch.equal(torch.compile(lambda x: x.sin() + 1, backend="sol")(x), x.sin() + 1)
    assert (len(warnings_in(capsys)), added) == (1, {})


def test_what_pytorch_cannot_do_in_sols_place_raises(too_old, lenient, tmp_path):
    model, examples = torch.nn.Linear(4, 2), [torch.ones(1, 4)]
    with pytest.raises(sol.Error, match=r"needs PyTorch 2\.6"):
        sol.deploy(model, examples, path=tmp_path)
    with pytest.raises(sol.Error, match=r"needs PyTorch 2\.6"):
        sol.optimize(model, examples, framework="numpy")
    sol.config["strict"] = True
    with pytest.raises(sol.Error, match=r"needs PyTorch 2\.6"):
        sol.optimize(model)


@pytest.mark.parametrize(("version", "named"), [("2.10.0", False), ("2.16.1+cpu", False), ("2.17.0a0+git1", True)])
def test_only_a_newer_release_is_named_as_the_likely_cause_of_a_failure(monkeypatch, version, named):
    monkeypatch.setattr(torch, "__version__", version)
    assert (version in pytorch_releases.if_untried("it failed")) == named
