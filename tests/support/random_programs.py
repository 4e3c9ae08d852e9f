"""Seeded programs of operators, views, writes and reads of Python state, for PyTorch, Keras and NumPy.

A program works on a list of matrices of shape [batch, WIDTH]. Each step picks two, and adds one or writes to one.
"""

import os
import random
from dataclasses import dataclass, field

WIDTH = 6
ENVIRONMENT = "RANDOM_PROGRAM_GAIN"


@dataclass
class State:
    gain: float = 1.5
    flag: bool = False
    shifts: list = field(default_factory=lambda: [0.5])
    table: dict = field(default_factory=lambda: {"turn": 1})
    gain_0: float = 0.5
    calls: int = 0


CHANGES = [
    lambda state, draw: setattr(state, "gain", draw.choice([0.5, 1.5, 2])),
    lambda state, draw: setattr(state, "flag", not state.flag),
    lambda state, draw: state.shifts.append(draw.choice([-0.25, 0.25])),
    lambda state, draw: state.table.update(turn=draw.randrange(WIDTH)),
    lambda state, draw: setattr(state, f"gain_{0}", draw.choice([0.25, 0.75])),
    lambda state, draw: os.environ.update({ENVIRONMENT: draw.choice("12")}),
]

# Each takes the library, the state, the weights and two operands.
COMMON = {
    "product": lambda lib, s, w, a, b: a @ w[0],
    "other product": lambda lib, s, w, a, b: lib.tanh(a @ w[1]),
    "sum": lambda lib, s, w, a, b: a + b,
    "gate": lambda lib, s, w, a, b: a * lib.tanh(b),
    "sine": lambda lib, s, w, a, b: lib.sin(a) - b,
    "centred": lambda lib, s, w, a, b: a - lib.sum(a, axis=1, keepdims=True) / WIDTH,
    "over the batch": lambda lib, s, w, a, b: a + lib.mean(b, axis=0),
    "joined": lambda lib, s, w, a, b: lib.concatenate([a[:, 2:], b[:, :2]], axis=1),
    "scan": lambda lib, s, w, a, b: lib.cumsum(a, axis=1) / 3,
    "reshaped": lambda lib, s, w, a, b: lib.reshape(lib.reshape(a, (-1, 2, 3)), (-1, WIDTH)),
    "transposed": lambda lib, s, w, a, b: lib.swapaxes(lib.swapaxes(a, 0, 1), 0, 1),
    "attribute": lambda lib, s, w, a, b: a * s.gain,
    "branch": lambda lib, s, w, a, b: lib.cos(a) if s.flag else b,
    "list": lambda lib, s, w, a, b: a + sum(s.shifts),
    "dict": lambda lib, s, w, a, b: lib.roll(a, s.table["turn"], 1),
    "computed name": lambda lib, s, w, a, b: a * getattr(s, f"gain_{len(s.table) - 1}"),
    "environment": lambda lib, s, w, a, b: a / float(os.environ.get(ENVIRONMENT, "1")),
}


def counted(lib, s, w, a, b):
    s.calls += 1
    return a + s.calls % 3


def added_to(lib, s, w, a, b):
    a += b * 0.5
    return a


def part_written(lib, s, w, a, b):
    a[:, 1:4] = b[:, :3] * 0.5
    return a[:]


def written_through_a_view(lib, s, w, a, b):
    column = a.T[2]
    column *= -1
    return b + column[:, None]


def read_by_python(lib, s, w, a, b):
    return a * 0.5 if int((b[:1, :1] > 100).sum()) == 0 else a


WRITES = {"added to": added_to, "part written": part_written, "view written": written_through_a_view}
STEPS = {
    "pytorch": COMMON | WRITES | {"detached": lambda lib, s, w, a, b: a * b.detach().tanh(), "read": read_by_python},
    "keras": COMMON | {"stopped": lambda lib, s, w, a, b: a * lib.tanh(lib.stop_gradient(b))},
    "numpy": COMMON | WRITES | {"plain": lambda lib, s, w, a, b: lib.asarray(a), "read": read_by_python},
}


class Program:
    def __init__(self, framework, seed):
        draw, table = random.Random(seed), STEPS[framework]
        length = draw.randint(3, 9)
        self.names = draw.choices(list(table), k=length)
        self.steps = [(table[name], draw.randrange(i + 2), draw.randrange(i + 2)) for i, name in enumerate(self.names)]
        self.has_effects = draw.random() < 0.1
        if self.has_effects:
            self.steps[-1] = (counted, *self.steps[-1][1:])
        self.results = [*draw.sample(range(2, length + 1), draw.randint(0, 2)), length + 1]

    def __call__(self, lib, state, weights, x, y):
        values = [x, y]
        for step, a, b in self.steps:
            values.append(step(lib, state, weights, values[a], values[b]))
        return [values[position] for position in self.results]

    def __repr__(self):
        return f"{[(name, *step[1:]) for name, step in zip(self.names, self.steps, strict=True)]} -> {self.results}"
