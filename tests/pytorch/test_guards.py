"""Later calls skip the model's Python, so whatever it read must be watched."""

import collections
import contextvars
import dataclasses
import functools
import gc
import struct
import subprocess
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import sol
from harness import Lambda, assert_matches, counting, requests

pytestmark = pytest.mark.drop_in

FACTOR = 2.0
options = types.ModuleType("options")
options.offset = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Key:
    gain = 1.0


def helper(x, lift=0.0):
    return x * FACTOR + options.offset + helper.extra + lift


helper.extra = 0.0


class Model(nn.Module):
    flipped = False

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        self.register_buffer("shift", torch.randn(4))
        self.config = types.SimpleNamespace(scales=[1.0, 2.0], by_name={"a": 3})
        self.slotted = Slotted()
        self.table = np.ones(4, np.float32)
        self.flags = set()
        self.ordered, self.user = collections.OrderedDict(a=1.0, b=2.0), collections.UserDict(k=1.0)
        self.local, self.context = threading.local(), contextvars.ContextVar("gain", default=1.0)
        self.local.gain = self.shift.gain = 1.0
        self.event, self.lookup, self.keyed, self.grid = threading.Event(), {"k": 1.0}.get, {Key(): 0}, np.ones((2, 3))
        self.register_buffer("unused", torch.ones(1))
        captured = 1.0

        def scale(x):
            return x * captured

        self.scale = scale

    def forward(self, x):
        x = helper(self.scale(self.layers(x)) + self.shift) * self.config.scales[1] + self.config.by_name["a"]
        x = x * self.slotted.gain * torch.from_numpy(self.table).to(x.device) + ("on" in self.flags) + self.training
        x = x * next(iter(self.ordered.values())) * self.user["k"] * self.local.gain * self.context.get()
        x = x * getattr(self.shift, "gain", 1.0)
        x = x * self.lookup("k") * next(iter(self.keyed)).gain + self.event.is_set() + len(self.grid)
        x = x + self.unused.itemsize + self.layers[0].weight.requires_grad
        return -x if self.flipped else x


CHANGES = {
    "weight in place": lambda m, patch: m.layers[0].weight.mul_(2),
    "weight's data": lambda m, patch: setattr(m.layers[0].weight, "data", torch.randn(4, 4).T),
    "parameter": lambda m, patch: setattr(m.layers[0], "bias", nn.Parameter(torch.ones(4))),
    "parameter removed": lambda m, patch: setattr(m.layers[0], "bias", None),
    "buffer": lambda m, patch: setattr(m, "shift", torch.randn(8)[::2]),
    "layer": lambda m, patch: m.layers.append(nn.Tanh()),
    "mode": lambda m, patch: m.eval(),
    "list in an object": lambda m, patch: m.config.scales.reverse(),
    "dict in an object": lambda m, patch: m.config.by_name.update(a=4),
    "slot": lambda m, patch: setattr(m.slotted, "gain", 5.0),
    "array": lambda m, patch: m.table.fill(3),
    "set": lambda m, patch: m.flags.add("on"),
    "class": lambda m, patch: setattr(m.layers[1], "__class__", nn.Tanh),
    "attribute of a tensor": lambda m, patch: setattr(m.shift, "gain", 3.0),
    "attribute of a function": lambda m, patch: patch.setattr(helper, "extra", 3.0),
    "default": lambda m, patch: patch.setattr(helper, "__defaults__", (3.0,)),
    "order of a dict": lambda m, patch: m.ordered.move_to_end("a"),
    "UserDict": lambda m, patch: m.user.update(k=3.0),
    "thread-local": lambda m, patch: setattr(m.local, "gain", 3.0),
    "context variable": lambda m, patch: m.context.set(3.0),
    "closure": lambda m, patch: setattr(m.scale.__closure__[0], "cell_contents", 7.0),
    "global": lambda m, patch: patch.setitem(globals(), "FACTOR", 3.0),
    "global function": lambda m, patch: patch.setitem(globals(), "helper", torch.exp),
    "attribute of a Python module": lambda m, patch: patch.setattr(options, "offset", 9.0),
    "library's object": lambda m, patch: m.event.set(),
    "stored method": lambda m, patch: m.lookup.__self__.update(k=3.0),
    "key of a dict": lambda m, patch: setattr(next(iter(m.keyed)), "gain", 3.0),
    "shape of an array": lambda m, patch: setattr(m.grid, "shape", (3, 2)),
    "dtype of an unused buffer": lambda m, patch: setattr(m.unused, "data", m.unused.half()),
    "frozen weight": lambda m, patch: m.layers[0].weight.requires_grad_(False),
    "class attribute": lambda m, patch: patch.setattr(Model, "flipped", True),
    "reloaded code": lambda m, patch: patch.setattr(helper, "__code__", (lambda x, lift=0.0: x).__code__),
    "method": lambda m, patch: patch.setattr(nn.ReLU, "forward", lambda self, x: x.sigmoid()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(name, monkeypatch):
    model, x = Model(), torch.randn(3, 4)
    fast = sol.optimize(model)
    before = fast(x)
    assert_matches(before, model(x))
    CHANGES[name](model, monkeypatch)
    assert not torch.allclose(model(x), before)
    assert_matches(fast(x), model(x))


def test_later_calls_skip_the_python_whatever_unrelated_globals_do(monkeypatch):
    model = Model()
    fast = sol.optimize(model)
    fast(torch.randn(3, 4))
    monkeypatch.setitem(globals(), "shift", torch.ones(1))
    monkeypatch.setattr("sol.pytorch.dispatch.tracing.record", None)
    x = torch.randn(5, 4)
    assert_matches(fast(x), model(x))


def test_unrelated_garbage_is_not_taken_for_the_model():
    class Garbage:
        def __del__(self):
            time.monotonic()

    def model(x):
        cycle = [Garbage()]
        cycle.append(cycle)
        del cycle
        return x * len([[] for _ in range(20000)])  # Enough to start a collection.

    assert sol.optimize(model)(torch.ones(1)).item() == 20000
    assert gc.isenabled()


def test_what_lru_cache_holds_is_constant_unless_it_was_made_from_an_argument(lenient):
    ramp, doubled = functools.lru_cache(torch.arange), functools.lru_cache(lambda x: x * 2)
    for model, compiled in [(lambda x: x + ramp(4), 1), (lambda x: x + doubled(x), 0)]:
        fast, first = sol.optimize(model), torch.randn(4)
        model(first)
        with counting() as added:
            assert_matches(fast(first), model(first))
        assert added["compiled_calls"] == compiled
        assert_matches(fast(first + 1), model(first + 1))


def test_an_argument_that_is_sometimes_the_models_own():
    own, weight = {"k": 1}, torch.ones(2)

    def model(x, table):
        table["k"] = 1
        return x + (x is weight) + 2 * (table is own) + weight

    fast, x = sol.optimize(model), torch.randn(2)
    for args in [(x, {"k": 1}), (weight, {"k": 1}), (x, own), (x, {"k": 1})]:
        assert_matches(fast(*args), model(*args))


@pytest.mark.cpu_only
def test_calls_that_differ_from_the_last_one_in_any_way(lenient):
    def model(a, b):
        return a * 2 + b if a is b else a - b

    fast, a, b = sol.optimize(model), torch.randn(2, 3), torch.randn(2, 3)
    others = [(a, a), (a.double(), b), (a[0], b), (a.T.contiguous().T, b), (torch._neg_view(a), b), (a, 1.5)]
    others += [(a.to_sparse(), b.to_sparse()), (a.to("meta"), b.to("meta")), (nn.Parameter(a), b), (a.cfloat(), b)]
    for args in others:
        assert_matches(fast(a, b), a - b)
        torch.testing.assert_close(fast(*args), model(*args))
    with torch.enable_grad():
        fast(a, b)
        assert fast(a.clone().requires_grad_(), b).requires_grad


@pytest.mark.cpu_only
def test_an_integer_that_python_reads_stays_out_of_the_cache(tmp_path):
    token = 0x1234_5678_9AB
    fast = sol.optimize(lambda x, ids: x * ids.tolist()[0] + x[int(ids[1])])
    for ids in ([token, 1], [5, 0]):
        assert_matches(fast(torch.ones(2), torch.tensor(ids)), torch.ones(2) * ids[0] + 1)
    subprocess.run(["solctl", "cache", "export", tmp_path / "export"], check=True, capture_output=True)
    stored = (tmp_path / "export").read_bytes()
    forms = struct.pack("<q", token), struct.pack("<d", token), b"%d" % token
    assert len(stored) > 1000 and not any(form in stored for form in forms)


def test_a_sweep_over_a_float_shares_one_plan():
    fast, x = sol.optimize(lambda x, temperature: (x / temperature).softmax(1)), torch.randn(2, 5)
    with counting() as added:
        for temperature in (0.5, 2.0, 1e-3):
            assert_matches(fast(x, temperature), (x / temperature).softmax(1))
    assert requests(added) == 1


def test_a_value_read_from_a_tensor_is_checked_on_every_call():
    def model(x, count):
        return x[:, : count.item()] * 2 if (x > 0).all() else x - 1

    fast = sol.optimize(model)
    with counting() as added:
        for sign, count in [(1, 2), (-1, 2), (1, 3), (1, 2), (-1, 3)]:
            args = torch.full((2, 4), float(sign)), torch.tensor(count)
            assert_matches(fast(*args), model(*args))
    assert requests(added) == 3


def test_the_structure_and_sharing_of_arguments():
    Pair = collections.namedtuple("Pair", "a b")

    def model(pair, *, extra=None, mode="add"):
        total = pair.a + pair.b if mode == "add" else pair.a - pair.b
        return {"total": [total, total], "same": pair.a is pair.b, "first": pair.a, "extra": extra and extra["y"] * 2}

    fast, a, b = sol.optimize(model), torch.randn(3), torch.randn(3)
    for pair in (Pair(a, a), Pair(a, b), Pair(a.long(), b)):
        for kwargs in ({}, {"mode": "sub"}, {"extra": {"y": b}}):
            result = fast(pair, **kwargs)
            assert_matches(result, model(pair, **kwargs))
            assert result["first"] is pair.a
            assert result["total"][0] is result["total"][1]


def test_inputs_with_any_strides_give_results_with_pytorchs():
    model, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
    fast = sol.optimize(model)
    for view in (x, x.contiguous(memory_format=torch.channels_last), x.mT, x[..., ::2], x[:1].expand_as(x), x[1:]):
        assert_matches(fast(view), model(view))
        assert fast(view).stride() == model(view).stride()


def test_a_number_counts_however_it_is_read():
    model = Lambda(lambda self, x: x * self.read(self.key), key="scale", scale=2.0)
    model.read = functools.partial(getattr, model)
    fast, x = sol.optimize(model), torch.randn(3)
    for scale in (2.0, 2.0, 5.0):
        model.scale = scale
        assert_matches(fast(x), model(x))


def test_pytorchs_hints_on_an_argument_are_set_again():
    from torch._dynamo import mark_static_address

    fast = sol.optimize(lambda x: (mark_static_address(x, guard=False), x + 1)[1])
    for x in torch.randn(3, 4).unbind():
        assert_matches(fast(x), x + 1)
        assert vars(x) == {"_dynamo_static_input_type": "unguarded"}
