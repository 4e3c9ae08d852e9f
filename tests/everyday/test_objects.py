"""The one line on objects that hold a network: wrappers, pipelines, exported programs and busy models."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sol
from harness import assert_matches, counting, requests, warnings_in

pytestmark = [pytest.mark.drop_in, pytest.mark.cpu_only]


def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 2))


class Pipeline:
    """It is no module, and starts from plain numbers."""

    def __init__(self):
        self.stages, self.calls, self.runner = {"main": network()}, 0, None

    def __call__(self, numbers):
        self.calls += 1
        return self.stages["main"](torch.tensor([numbers])).tolist()

    def directly(self, x):
        return self.stages["main"].forward(x)

    def stream(self, batches):
        for x in batches:
            yield self.stages["main"](x)

    def with_a_copy(self, x):
        self.runner = self.runner or Holder(copy.deepcopy(self.stages["main"]))
        return self.runner.model(x)

    def with_a_new_one(self, x):
        torch.manual_seed(1)
        self.runner = Holder(None)
        self.runner.model = network(6)
        return [self.runner.model(x) for _ in range(3)]

    def look(self):
        main = self.stages["main"]
        return type(main) == nn.Sequential, type(main[0]) is nn.Linear, pickle.dumps(main), self  # noqa: E721

    def converse(self):
        try:
            x = yield
            yield self.stages["main"](x)
        except KeyError:
            return "ended"

    def fail(self):
        raise KeyError("its own")


class Holder:
    def __init__(self, model):
        self.model = model


def compiled_calls(action):
    with counting() as added:
        action()
    assert added["eager_calls"] == 0
    return added["compiled_calls"]


def test_a_pipeline_is_used_as_the_original_was_and_the_original_stays_eager(both_settings):
    plain, x = Pipeline(), torch.randn(3, 4)
    fast = sol.optimize(plain)
    assert isinstance(fast, Pipeline)
    uses = {
        1: lambda each: torch.tensor(each([1.0, 2.0, 3.0, 4.0])),
        2: lambda each: [each.directly(x), each.directly(x[:2])],
        3: lambda each: list(each.stream([x] * 3)),
    }
    for calls, use in uses.items():
        assert compiled_calls(lambda use=use: assert_matches(use(fast), use(plain))) == calls
    assert plain.calls == 2 and type(plain.stages["main"]) is nn.Sequential
    assert sol.explain(fast).networks


@pytest.mark.parametrize("first", ["plain", "fast"])
def test_a_copy_that_the_object_keeps_runs_compiled_for_the_optimized_one_alone(first):
    plain, x = Pipeline(), torch.randn(3, 4)
    both = {"plain": plain, "fast": sol.optimize(plain)}
    for name in (first, "fast", "plain", "fast"):
        assert compiled_calls(lambda name=name: both[name].with_a_copy(x)) == (name == "fast")


def test_a_network_that_a_method_builds_is_compiled_from_its_second_call():
    plain, x = Pipeline(), torch.randn(3, 4)
    fast = sol.optimize(plain)
    assert compiled_calls(lambda: assert_matches(fast.with_a_new_one(x), plain.with_a_new_one(x))) == 2
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_method_sees_its_modules_as_they_are_even_if_it_raises():
    plain = Pipeline()
    fast = sol.optimize(plain)
    assert fast.look() == (True, True, plain.look()[2], fast)
    with pytest.raises(KeyError, match="its own"):
        fast.fail()
    assert type(plain.stages["main"]) is nn.Sequential
    assert compiled_calls(lambda: pickle.loads(pickle.dumps(fast))([0.0] * 4)) == 1


def test_a_generator_takes_values_and_errors():
    talk = sol.optimize(Pipeline()).converse()
    next(talk)
    assert compiled_calls(lambda: talk.send(torch.ones(1, 4))) == 1
    with pytest.raises(StopIteration, match="ended"):
        talk.throw(KeyError())


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_part_inside_a_checkpoint_is_repeated_as_it_ran(reentrant, lenient, gradients, capsys):
    class Trainer(Holder):
        def step(self, x):
            return checkpoint(self.model, x, use_reentrant=reentrant)

    fast = sol.optimize(Trainer(nn.Sequential(nn.Dropout(0.5), nn.PReLU(init=1))))
    for _ in range(3):
        y = fast.step(x := torch.ones(4, 8, requires_grad=True))
        y.sum().backward()
        assert torch.equal(x.grad, y)
    (warning,) = warnings_in(capsys)
    assert "inside a checkpoint" in warning


def test_a_module_that_is_replaced_further_down_is_found(monkeypatch):
    monkeypatch.setattr("sol.pytorch.dispatch.parts._LONG_SECONDS", 0)
    monkeypatch.setattr("sol.pytorch.dispatch.parts._SECONDS_BETWEEN_SEARCHES", 0)
    fast, x = sol.optimize(Pipeline()), torch.randn(3, 4)
    fast.directly(x)
    fast.stages["main"] = network(5)
    assert [compiled_calls(lambda: fast.directly(x)) for _ in range(2)] == [0, 1]


def test_the_search_for_parts_runs_none_of_the_objects_code():
    class Touchy(dict):
        def __getattribute__(self, name):
            raise AssertionError(name)

    class Unhashable(nn.Sequential):
        __hash__ = None

    plain = Pipeline()
    plain.odd = [weakref.proxy(plain.stages["main"]), weakref.proxy(network()), Touchy(a=1), Unhashable(*network())]
    plain.half_made, plain.itself = object.__new__(nn.Linear), [plain]
    assert compiled_calls(lambda: sol.optimize(plain)([0.0] * 4)) == 1


def test_another_thread_runs_the_original_in_pytorch_meanwhile():
    class Waiting(Holder):
        def run(self, x, other=None):
            if other is not None:
                other.start()
                other.join()
            return self.model(x)

    plain, x = Waiting(network()), torch.randn(3, 4)
    assert compiled_calls(lambda: sol.optimize(plain).run(x, threading.Thread(target=plain.run, args=(x,)))) == 1


def test_a_module_whose_call_goes_to_an_inner_one(both_settings):
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(3, 4, 3)

        def __call__(self, picture):
            return self.layer(torch.from_numpy(picture)).numpy()

    plain, picture = Detector(), np.random.rand(1, 3, 8, 8).astype("float32")
    fast = sol.optimize(plain)
    assert compiled_calls(lambda: np.testing.assert_allclose(fast(picture), plain(picture), atol=1e-5)) == 1


def test_a_callable_object_of_tensors_is_traced_whole():
    class Residual(Holder):
        def __call__(self, x):
            return self.model(x).exp() + 1

    plain, x = Residual(network()), torch.randn(3, 4)
    fast = sol.optimize(plain)
    assert_matches(fast(x), plain(x))
    (report,) = sol.explain(fast).networks
    assert any("exp" in kernel.operators for kernel in report.kernels)


def test_an_object_whose_call_is_no_plain_method_is_a_function():
    class Doubling:
        __call__ = staticmethod(lambda x: torch.mul(x, 2))

    assert compiled_calls(lambda: sol.optimize(Doubling(), [torch.ones(3)])(torch.ones(3))) == 1


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.seen = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(12))), []

    def forward(self, x, labels=None):
        if labels is not None:
            return self.forward(x)[:, : len(labels.unique())].sum()
        return self.body(x)


def test_a_large_model_whose_python_has_effects_runs_around_its_compiled_body(defaults, capsys):
    class Logging(Busy):
        def forward(self, x):
            print("called")
            return self.body(x) * 2

    plain, x = Logging(), torch.randn(3, 4)
    fast, expected = sol.optimize(plain), plain.body(x) * 2
    assert_matches(fast(x), expected)
    assert compiled_calls(lambda: assert_matches([fast(x), fast(x)], [expected] * 2)) == 2
    printed = capsys.readouterr()
    (warning,) = [line for line in printed.err.splitlines() if "warning" in line]
    assert printed.out == "called\n" * 3 and "the large modules inside it compiled" in warning and __file__ in warning


def test_a_loss_with_sizes_from_its_labels_leaves_the_network_one_plan(defaults, capsys):
    plain, x = Busy(), torch.randn(3, 4)
    fast = sol.optimize(plain)
    with counting() as added:
        for labels in ([0, 0, 0], [0, 1, 1], [0, 1, 2], [2, 2, 1]):
            assert_matches(fast(x, torch.tensor(labels)), plain(x, torch.tensor(labels)))
    assert (added["compiled_calls"], requests(added), len(warnings_in(capsys))) == (3, 1, 1)


def test_a_model_that_is_never_called_says_where_the_line_goes(capsys):
    gc.collect()
    capsys.readouterr()
    model, x = network(), torch.randn(3, 4)
    sol.optimize(model)
    (warning,) = warnings_in(capsys)
    assert "Sequential was optimized but never called" in warning and "in place of the original" in warning
    sol.optimize(model)(x), sol.optimize(model, [x]), sol.optimize(Pipeline())([0.0] * 4)
    copy.deepcopy(sol.optimize(model))
    sol.optimize(nn.Sequential(sol.optimize(model)))(x)
    gc.collect()
    assert warnings_in(capsys) == []


def test_an_object_without_a_network_says_so(lenient, capsys):
    assert sol.optimize(Holder(torch.ones(3))).model.sum() == 3
    (warning,) = warnings_in(capsys)
    assert "Holder has nothing to optimize" in warning and "put the line on" in warning
    assert sol.optimize(lambda text: torch.__name__ + text)("!") == "torch!"
    (warning,) = warnings_in(capsys)
    assert "computes nothing" in warning


@pytest.mark.slow
def test_an_exported_program_and_its_file(both_settings, tmp_path):
    model, x = network(), torch.randn(5, 4)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=9)},))
    torch.export.save(program, tmp_path / "net.PT2")
    for fast in (sol.optimize(program), sol.optimize(program).module(), sol.optimize(tmp_path / "net.PT2")):
        assert compiled_calls(lambda fast=fast: assert_matches([fast(x), fast(x[:3])], [model(x), model(x[:3])])) == 2
    with pytest.raises((AssertionError, RuntimeError), match="9"):
        fast(torch.randn(10, 4))
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "net.PT2").read_bytes()[:100])
    with pytest.raises(ValueError, match=r"cut\.pt2 is no file of torch\.export\.save"):
        sol.optimize(tmp_path / "cut.pt2")
