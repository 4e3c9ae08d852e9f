"""Runs a stack of layers with SOL, checks the result against NumPy's, and prints the counters as JSON."""

import itertools
import json
import sys

import numpy as np

import sol


def stack(x, *weights):
    for weight in weights:
        x = np.tanh(x @ weight)
    return x


def check(widths):
    random = np.random.default_rng(0)
    shapes = itertools.pairwise([64, *widths])
    arrays = [random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5) for shape in shapes]
    model = sol.optimize(stack)
    np.testing.assert_allclose(model(*arrays), stack(*arrays), rtol=0, atol=1e-5)
    return model


def main(widths=(32, 48, 64, 80, 16), again=None, source=False, **settings):
    """`again` has the widths of a second network."""
    for key, value in ({"strict": True, "verify": False, "autotuning": False} | settings).items():
        sol.config[key] = value
    models = [check(each) for each in (widths, again) if each]
    assert sol.stats()["compiled_calls"] == len(models)
    print(json.dumps(sol.stats() | {"source": source and sol.explain(models[0]).source()}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
