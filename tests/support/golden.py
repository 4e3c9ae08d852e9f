"""What the samples in tests/golden and their tests have in common."""

import json

import numpy as np

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 8)
WEIGHTS = np.linspace(-0.5, 0.5, 32, dtype=np.float32).reshape(8, 4)


def network(x, weights):
    return np.maximum(x @ weights, 0.25)


def shape_of(answer):
    """Its kind, and the keys that it has on every machine."""
    ((kind, content),) = answer.items()
    content = json.loads(content) if kind == "report" else content or {}
    rows = content if isinstance(content, list) else [content]
    return [kind, *sorted(set.intersection(*map(set, rows)) - {"reason"})]
