"""Sizes stay variable where they can. Where one cannot, SOL names the line, and soon stops compiling."""

import gc
import inspect
import math
import operator
import os
import random
import re
from math import sqrt

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sol
from harness import IS_NEWEST_PYTORCH, assert_matches, counting, requests, warnings_in
from sol.pytorch.graph.expressions import Guards, evaluate
from sol.pytorch.graph.size_node import SizeNode
from sol.pytorch.graph.symbolic import expression_of, number_of, plain

pytestmark = pytest.mark.drop_in

VARIABLE = {
    "quotient": lambda x: x.sum(1) * (1.0 / x.shape[1]) + x.shape[1] / x.shape[0],
    "power": lambda x: x * x.shape[1] ** -0.5 + x.shape[1] ** 2,
    "math": lambda x: x / math.sqrt(x.shape[1]) + math.log(x.shape[1] + 0.5) - sqrt(2.0 * x.size(1)),
    "rounding": lambda x: x[:, math.floor(x.shape[1] * 0.25) : math.ceil(x.shape[1] / 2)] * 2,
    "len": lambda x: x.T.reshape(len(x.T), -1).sum(0) / len(x.T),
    "integers": lambda x: (x > 0).sum(1) * (0.5 * x.shape[1]),
    "float64": lambda x: x.double() / (x.shape[1] * 0.1),
    "fill": lambda x: x.masked_fill(x > 0, -1 / x.shape[1]),
}


@pytest.mark.parametrize("name", VARIABLE)
def test_sizes_in_float_arithmetic_stay_variable(name, both_settings, capsys):
    fast = sol.optimize(VARIABLE[name], vdims=[True, True])
    with counting() as added:
        for x in (torch.randn(3, length) for length in (9, 6, 14, 31)):
            assert_matches(fast(x), VARIABLE[name](x), 1e-6)
    assert (added["compiled_calls"], requests(added), warnings_in(capsys)) == (4, 1, [])


@pytest.mark.parametrize(("more", "plans"), [("", 2), ("WHOLE = lambda x: x.to(int)", 4)])
def test_int_and_float_keep_a_size_variable_where_no_code_could_tell(more, plans, both_settings, tmp_path):
    (file := tmp_path / "model.py").write_text(f"""
def model(x, scale: float | int = 2):
    assert isinstance(scale, (int, float)) and isinstance(int(x.shape[1]), int) and int("11", 2) == 3
    return x[:, : int(x.shape[1] * 0.5)].sum(1) / float(x.size(1)) * scale
{more}""")
    exec(compile(file.read_text(), file, "exec"), scope := {"__file__": str(file), "__name__": "model"})
    fast = sol.optimize(scope["model"])
    with counting() as added:
        for x in (torch.randn(3, length) for length in (9, 6, 14, 31)):
            assert_matches(fast(x), scope["model"](x), 1e-6)
    assert requests(added) == plans and not scope.keys() & {"int", "float"}


def test_a_size_that_python_cannot_divide_by_still_raises(both_settings):
    fast = sol.optimize(lambda x: x * (1.0 / (x.shape[0] - 2)) * math.sqrt(x.shape[0] - 2.0))
    fast(torch.ones(5))
    with pytest.raises(ZeroDivisionError):
        fast(torch.ones(2))
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        fast(torch.ones(1))


BINARY = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, max, min]
BINARY += [torch.sym_max, torch.sym_min, lambda a, b: a if a < b else -b, lambda a, _: a**2, lambda a, _: a**-0.5]
UNARY = [math.floor, math.ceil, math.trunc, abs, operator.neg, round, int, float, torch.sym_float, torch.sym_int]


def test_symbolic_numbers_agree_with_pythons_wherever_their_guards_hold():
    def run(program, a, b):
        values = [a, b, 0.5, 3, -2, 0.3]
        for function, operands in program:
            values.append(function(*(values[each % len(values)] for each in operands)))
        return values[-1]

    def outcome(program, *sizes):
        try:
            result = run(program, *sizes)
        except (ArithmeticError, TypeError, ValueError, AssertionError):
            return None
        return result if isinstance(result, (int, float)) else None

    draw, reuses = random.Random(0), 0
    for _ in range(1500):
        functions = [draw.choice(draw.choice([BINARY, BINARY, UNARY])) for _ in range(3)]
        program = [(f, [draw.choice([-1, -1, 0, 1, 2, 3, 4, 5]) for _ in range(1 + (f in BINARY))]) for f in functions]
        sizes, guards = (draw.randint(1, 9), draw.randint(1, 9)), Guards()
        if (expected := outcome(program, *sizes)) is None:
            continue
        result = run(program, *(number_of(SizeNode(n, ("size", 0, axis), guards)) for axis, n in enumerate(sizes)))
        assert plain(result) == expected
        for other in [(draw.randint(1, 9), draw.randint(1, 9)) for _ in range(4)]:
            if all(evaluate(guard, [sizes].__getitem__) == evaluate(guard, [other].__getitem__) for guard in guards):
                assert evaluate(expression_of(result, guards), [other].__getitem__) == outcome(program, *other)
                reuses += 1
    assert reuses > 2000


def test_the_node_has_all_that_pytorchs_cpp_calls():
    header = os.path.join(os.path.dirname(torch.__file__), "include/torch/csrc/utils/python_symnode.h")
    with open(header) as file:
        text = file.read()
    called = {
        *re.findall(r'attr\("(\w+)"\)', text),
        *re.findall(r"(\w+)\([^()]*\)\s+override\s+{\s+return dispatch_", text),
    }
    of_layouts = {name for name in called if re.match("is_(contiguous|channels_last|non_overlapping)", name)}
    assert len(called) > 40 and {name for name in called - of_layouts if not hasattr(SizeNode, name)} == set()


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.skipif(not IS_NEWEST_PYTORCH, reason="torchao is installed for the newest release only")
def test_a_tensor_subclass_that_computes_with_sizes_is_traced(defaults, capsys):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    class Net(nn.Sequential):
        def forward(self, x):
            return super().forward(x.view(x.shape[0], -1, 32))

    model, x = Net(nn.Linear(32, 32), nn.ReLU()), torch.randn(3, 64)
    quantize_(model, Int8DynamicActivationInt8WeightConfig())
    assert_matches(sol.optimize(model)(x), model(x))
    assert not warnings_in(capsys)


def test_a_u_net_takes_all_heights_that_it_can_halve_and_double(both_settings):
    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = nn.Conv2d(2, 2, 3, 2, 1), nn.Conv2d(4, 2, 1)

        def forward(self, x, depth=2):
            low = self.down(x) if depth == 1 else self.forward(self.down(x), depth - 1)
            return self.up(torch.cat([x, F.interpolate(low, scale_factor=2.0)], 1))

    model = UNet()
    fast = sol.optimize(model)
    with counting() as added:
        for x in (torch.randn(1, 2, *sizes) for sizes in ((16, 16), (32, 64), (12, 20), (8, 36), (4, 4))):
            assert_matches(fast(x), model(x))
    assert requests(added) == 2
    with pytest.raises(RuntimeError, match="must match"):
        fast(torch.randn(1, 2, 10, 12))


def through_int(x):
    return x[:, : int(x.shape[1] * 0.3)].sum(1)


def through_an_operator(x):
    return torch.kron(x, x).sum(1)


def through_the_plugin(x):
    return x.unbind(1)[0] * 2


def through_a_type_test(x):
    return x * 2 if type(x.shape[1]) is int else x


FIXING = {
    "such as int()": through_int,
    "aten::kron": through_an_operator,
    "aten::unbind": through_the_plugin,
    "type(n) is int": through_a_type_test,
}


@pytest.mark.parametrize("cause", FIXING)
def test_a_fixed_size_is_traced_to_its_line_and_compiles_stop(cause, defaults, capsys):
    model = FIXING[cause]
    fast, first = sol.optimize(model), inspect.getsourcelines(model)[1]
    with counting() as added:
        for x in (torch.randn(2, length) for length in [*range(4, 14), 5]):
            assert_matches(fast(x), model(x))
    assert (requests(added), added["compiled_calls"], added["eager_calls"]) == (6, 7, 4)
    anew, stopped = warnings_in(capsys)
    lines = [f"{__file__}:{line}" for line in (first, first + 1)]
    for text in (anew, stopped, repr(sol.explain(fast))):
        assert cause in text and any(line in text for line in lines)
    assert "compiled 6 times" in stopped and "pad the inputs" in anew
    assert "dimension 1 of argument 0" in anew or model is through_a_type_test


@pytest.mark.slow
def test_sizes_are_variable_behind_dynamo(defaults):
    layer = nn.Linear(4, 4)
    fast = torch.compile(lambda x: (layer(x).flatten(1) / x.shape[1] ** 0.5).view(x.shape[0], -1, 4), backend="sol")
    with counting() as added:
        for x in (torch.randn(2, length, 4) for length in (3, 5, 7, 11, 6)):
            assert_matches(fast(x), layer(x) / x.shape[1] ** 0.5)
    assert (added["compiled_calls"], requests(added)) == (5, 2)


@pytest.mark.slow
def test_behind_dynamo_a_warning_has_the_users_line(defaults, capsys):
    def model(x):
        return torch.linalg.eigvalsh(x.exp())

    torch.compile(model, backend="sol")(torch.eye(3))
    (warning,) = warnings_in(capsys)
    assert f"{__file__}:{model.__code__.co_firstlineno + 1}." in warning


@pytest.mark.cpu_only
def test_plans_that_are_no_longer_used_let_go_of_their_descriptors():
    def descriptors():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    sol.optimize(through_int)(torch.ones(2, 3))
    fast, before = sol.optimize(through_int), descriptors()
    for length in range(4, 28):
        fast(torch.ones(2, length))
    assert descriptors() - before == 16
    for _ in range(2100):
        fast(torch.ones(2, 27))
    assert descriptors() - before == 1
    del fast
    assert descriptors() == before
