"""State that lies outside the model, in the standard library or in C, and effects that a recording must not repeat."""

import array
import ctypes
import decimal
import io
import itertools
import math
import operator
import os
import random
import sys
import time
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import sol
from harness import Lambda, assert_matches, counting

pytestmark = pytest.mark.drop_in


def imported(m, x):
    import knobs_of_a_test

    return x * knobs_of_a_test.gain


def by_identity(m, x):
    return x * m.gains.get(id(m.key), 1.0)


def set_first(sequence):
    sequence[0] = 3


# What the model computes, and a change that it must follow.
GUARDED = {
    "environment": (lambda m, x: x * float(os.getenv("GAIN", "1")), lambda m, patch: patch.setenv("GAIN", "3")),
    "function of Python's": (lambda m, x: x * math.sqrt(4), lambda m, patch: patch.setattr(math, "sqrt", abs)),
    "function of PyTorch's": (
        lambda m, x: m.layer(x),
        lambda m, patch: patch.setattr(nn.functional, "relu", lambda x, inplace: -x),
    ),
    "computed name": (lambda m, x: x * getattr(m, f"gain_{x.ndim}"), lambda m, patch: setattr(m, "gain_" + "2", 3.0)),
    "name that is absent": (lambda m, x: x + hasattr(m, f"n{x.ndim}"), lambda m, patch: setattr(m, "n" + "2", 0)),
    "all attributes": (lambda m, x: x * sum(vars(m.knobs).values()), lambda m, patch: setattr(m.knobs, "b", 3.0)),
    "attrgetter": (
        lambda m, x: x * operator.attrgetter("knobs.a")(m),
        lambda m, patch: vars(m.knobs).update(dict.fromkeys(vars(m.knobs), 3.0)),
    ),
    "import": (imported, lambda m, patch: setattr(sys.modules["knobs_of_a_test"], "gain", 3.0)),
    "identity": (by_identity, lambda m, patch: m.gains.update({id(m.key): 3.0})),
    "version": (lambda m, x: x * (m.table._version + 1), lambda m, patch: m.table.add_(0)),
    "array": (lambda m, x: x * m.array[0], lambda m, patch: set_first(m.array)),
    "bytes": (lambda m, x: x * m.bytes[0], lambda m, patch: set_first(m.bytes)),
    "ctypes": (lambda m, x: x * m.cell.value, lambda m, patch: setattr(m.cell, "value", 3)),
    "weak table": (lambda m, x: x * m.weak.get(m.key, 1.0), lambda m, patch: m.weak.update({m.key: 3.0})),
    "argv": (lambda m, x: x * len(sys.argv), lambda m, patch: patch.setattr(sys, "argv", [*sys.argv, "more"])),
    "folder": (lambda m, x: x * len(os.getcwd()), lambda m, patch: patch.chdir("/")),
}


def model_with(function):
    key = type("Key", (), {})()
    return Lambda(
        function,
        layer=nn.ReLU(),
        gain_2=1.0,
        knobs=types.SimpleNamespace(a=1.0),
        gains={},
        key=key,
        weak=weakref.WeakKeyDictionary(),
        table=torch.ones(2),
        array=array.array("d", [1]),
        bytes=bytearray([1]),
        cell=ctypes.c_int(1),
    )


@pytest.mark.parametrize("name", GUARDED)
def test_a_change_is_noticed_and_the_model_stays_compiled(name, monkeypatch, both_settings):
    knobs = types.ModuleType("knobs_of_a_test")
    knobs.gain = 1.0
    monkeypatch.setitem(sys.modules, knobs.__name__, knobs)
    function, change = GUARDED[name]
    model, x = model_with(function), torch.randn(3, 4)
    fast = sol.optimize(model)
    with counting() as added:
        before = fast(x), fast(x)
        assert_matches(before, (model(x),) * 2)
        change(model, monkeypatch)
        assert_matches(fast(x), model(x))
    assert not torch.allclose(model(x), before[0]) and added["compiled_calls"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["environment", "weak table"])
def test_a_model_that_moves_to_dynamo_follows_what_that_does_not_guard(name, monkeypatch, lenient):
    function, change = GUARDED[name]
    model, x = model_with(lambda m, x: setattr(m, "last", function(m, x)) or m.last), torch.randn(3, 4)
    fast = sol.optimize(model)
    before = [fast(x) for _ in range(5)][-1]
    change(model, monkeypatch)
    assert_matches(fast(x), before * 3)


def lookup(m, x):
    return m.seen.setdefault(id(x), x * (len(m.seen) + 1))


def with_precision(m, x):
    decimal.getcontext().prec += 1
    return x * decimal.getcontext().prec


EFFECTS = {
    "random": lambda m, x: x * random.random(),
    "NumPy's generator": lambda m, x: x * np.random.rand(),
    "a generator of its own": lambda m, x: x * m.generator.random(),
    "one of NumPy's": lambda m, x: x * m.numbers.random(),
    "counter in C": lambda m, x: x * next(m.counter),
    "stream": lambda m, x: x * m.stream.write("ab") * m.stream.tell(),
    "file": lambda m, x: x * len(m.file.read_text()) * m.file.write_text(m.file.read_text() + "a"),
    "decimal": with_precision,
    "identity of an argument": lookup,
    "attribute": lambda m, x: x * len(m.seen.setdefault(len(m.seen), m.seen)),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_happens_once_in_each_call_and_never_for_an_example(name, lenient, tmp_path):
    def observe(optimize):
        random.seed(0), np.random.seed(0), Path(tmp_path, "file").write_text("a")
        members = {"generator": random.Random(0), "counter": itertools.count(1), "stream": io.StringIO()}
        model = Lambda(EFFECTS[name], seen={}, numbers=np.random.default_rng(0), file=tmp_path / "file", **members)
        xs = [torch.full((2,), 1.0 + step) for step in range(2)]
        with decimal.localcontext():
            call = optimize(model)
            return [call(x) for x in xs * 2]

    assert_matches(observe(lambda model: sol.optimize(model, [torch.empty(2)])), observe(lambda model: model))


def test_a_first_step_that_changes_state_writes_its_argument_once(lenient, gradients):
    def forward(m, x):
        x[1:] *= 2
        m.calls += 1
        return x + m.calls

    assert sol.optimize(Lambda(forward, calls=0))(torch.ones(2, requires_grad=True) * 1).tolist() == [2, 3]


def test_the_clock_is_read_in_each_call(lenient):
    start = time.monotonic()
    fast = sol.optimize(lambda x: x + (time.monotonic() - start))
    times = [float(fast(torch.zeros(()))) for _ in range(4)]
    assert times == sorted(set(times))
