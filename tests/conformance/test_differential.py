"""Random programs give what their framework gives, call after call, under the default settings.

DIFFERENTIAL_SECONDS=N goes on to further seeds for that long in each framework, from DIFFERENTIAL_SEED.
"""

import itertools
import os
import random
import time
import traceback

import numpy as np
import pytest
import torch

import sol
from harness import assert_close, counting, warnings_in
from random_programs import CHANGES, ENVIRONMENT, WIDTH, WRITES, Program, State

CALLS = 6


def calls_of(seed, state):
    """Yields a generator and the inputs, and changes the state in between."""
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    os.environ.pop(ENVIRONMENT, None)
    for _ in range(CALLS):
        if draw.random() < 0.5:
            draw.choice(CHANGES)(state, draw)
        yield draw, numbers.normal(size=(2, draw.choice([1, 3, 3, 4]), WIDTH)).astype("f")


def weights_of(seed):
    return np.random.default_rng(seed).normal(0, 0.4, (2, WIDTH, WIDTH)).astype("f")


def some_of(results, draw):
    return draw.sample(results, draw.randint(1, len(results)))


def in_numpy(program, seed, optimize):
    state, weights = State(), weights_of(seed)
    function = optimize(lambda x, y: program(np, state, weights, x, y))
    for draw, (x, y) in calls_of(seed, state):
        results = function(x, x if draw.random() < 0.2 else y)
        arrays = [x, y, *results]
        yield [each.copy() for each in arrays], [np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2)]
        weights *= 0.9
    yield state


def in_pytorch(program, seed, optimize):
    def arrays(tensors):
        return [None if each is None else each.detach().numpy().copy() for each in tensors]

    state, weights = State(), [torch.nn.Parameter(torch.from_numpy(each)) for each in weights_of(seed)]
    function = optimize(lambda x, y: program(torch, state, weights, x, y))
    for draw, (x, y) in calls_of(seed, state):
        leaf, y = torch.from_numpy(x).requires_grad_(), torch.from_numpy(y)
        with torch.set_grad_enabled(draw.random() < 0.8):
            results = function(x := leaf * 1, y)
            tracked = [each for each in results if each.requires_grad]
            losses = [each.sin().sum() for each in some_of(tracked, draw)] if tracked and x.requires_grad else []
            storages = [each.untyped_storage().data_ptr() for each in (x, y, *results)]
            yield arrays([x, y, *results]), list(map(storages.index, storages)), len(tracked)
            for weight in weights:
                weight.data.mul_(0.9)
            # A write cuts one view off from another in PyTorch's graph, and not in SOL's.
            asked = [each for each in tracked if each._base is None or WRITES.keys().isdisjoint(program.names)]
            for loss in losses:
                yield arrays(torch.autograd.grad(loss, [leaf, *weights, *asked], retain_graph=True, allow_unused=True))
    yield state


def in_keras(program, seed, optimize):
    import keras
    import tensorflow as tf

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.state = State()
            self.matrices = [keras.Variable(each) for each in weights_of(seed)]

        def call(self, x, y):
            return program(keras.ops, self.state, self.matrices, x, y)

    model = Model()
    model.built = True
    function = optimize(model)
    for draw, inputs in calls_of(seed, model.state):
        x, y = map(tf.constant, inputs)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            results = function(x, y)
            losses = [tf.reduce_sum(tf.sin(each)) for each in some_of(results, draw)]
        yield results
        for weight in model.matrices:
            weight.assign(weight * 0.9)
        for loss in losses:
            yield tape.gradient(loss, [x, *model.matrices, *results])
    yield model.state


def seeds(count):
    first, seconds = int(os.environ.get("DIFFERENTIAL_SEED", "0")), float(os.environ.get("DIFFERENTIAL_SECONDS", "0"))
    end = time.monotonic() + seconds
    return itertools.takewhile(lambda seed: seed < first + count or time.monotonic() < end, itertools.count(first))


@pytest.mark.parametrize(
    "framework, run, count",
    [("numpy", in_numpy, 12), ("pytorch", in_pytorch, 8), pytest.param("keras", in_keras, 4, marks=pytest.mark.slow)],
)
def test_random_programs(framework, run, count, capsys, monkeypatch):
    sol.config["strict"], sol.config["verify"] = False, True
    monkeypatch.setenv(ENVIRONMENT, "1")
    faults, programs = [], 0
    with counting() as added:
        for seed in seeds(count):
            program = Program(framework, seed)
            try:
                expected = list(run(program, seed, lambda model: model))
            except (
                RuntimeError
            ) as error:  # The program overwrites a tensor that autograd has saved, or its own operand.
                assert framework == "pytorch" and ("inplace" in str(error) or "single memory location" in str(error))
                continue
            programs += 1
            try:
                assert_close(list(run(program, seed, sol.optimize)), expected, floor=1e-5)
                assert not [line for line in warnings_in(capsys) if "verification" in line or "differs" in line]
            except Exception as error:
                faults.append(f"seed {seed}, {program}: {' '.join(traceback.format_exception(error)[-3:])[-600:]}")
    with capsys.disabled():
        print(f"{programs} programs, {dict(added)}" if "DIFFERENTIAL_SECONDS" in os.environ else "", end="")
    assert not faults, "\n".join(faults)
    assert added["compiled_calls"] > programs * CALLS / 2
