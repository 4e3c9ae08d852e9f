"""The gradients of PyTorch's own samples. ./dev test takes a draw of operators, and --full all."""

import random

import pytest
import torch

from harness import full
from operator_samples import OPERATORS, gradient_outcomes
from test_operator_samples import check, listed_as_compiled

pytestmark = pytest.mark.slow

OTHER_DTYPES = [torch.float64, torch.bfloat16]


@pytest.mark.parametrize("count", [48, full(120)])
def test_a_draw_of_the_operators_that_the_docs_list_as_compiled(lenient, count):
    names = random.Random(0).sample(listed_as_compiled(), count)
    assert len(check(names, torch.float32, 1, gradient_outcomes)) >= count * 7 / 12


@pytest.mark.parametrize("name", ["diff", "linalg.vector_norm"])
def test_gradients_that_pytorch_leaves_undefined_stay_so(lenient, name):
    assert set(gradient_outcomes(OPERATORS[name], torch.float32)) == {"compiled", "fallback"}


@pytest.mark.parametrize("dtype", OTHER_DTYPES, ids=str)
def test_a_draw_in_another_dtype(lenient, dtype):
    names = random.Random(str(dtype)).sample(listed_as_compiled(), 30)
    assert len(check(names, dtype, 1, gradient_outcomes)) >= 15


@pytest.mark.full
def test_all_float32_samples(lenient):
    assert len(check(sorted(OPERATORS), torch.float32, None, gradient_outcomes)) >= 300


@pytest.mark.full
@pytest.mark.parametrize("dtype", OTHER_DTYPES, ids=str)
def test_all_operators_in_another_dtype(lenient, dtype):
    assert len(check(sorted(OPERATORS), dtype, 3, gradient_outcomes)) >= 250
