"""PyTorch's own samples. ./dev test takes a draw of them, and --full all."""

import random

import pytest
import torch

from harness import ROOT, full
from operator_samples import OPERATORS, outcomes, outcomes_at_other_sizes

pytestmark = pytest.mark.slow

COMMON_DTYPES = [torch.float64, torch.bfloat16, torch.int64, torch.bool]
RARER_DTYPES = [torch.float16, torch.int32, torch.int8, torch.uint8]


def listed_as_compiled():
    (row,) = [line for line in (ROOT / "docs/operators.md").read_text().splitlines() if "Every sample compiled" in line]
    return [name for name in row.split("`")[1::2] if name in OPERATORS]


def check(names, dtype, most, run=outcomes):
    """Returns the names of those that were wholly compiled."""
    found = {
        name: set(run(OPERATORS[name], dtype, most))
        for name in names
        if dtype in OPERATORS[name].supported_dtypes("cpu")
    }
    assert {name: wrong for name, seen in found.items() if (wrong := seen - {"compiled", "fallback"})} == {}
    return [name for name, seen in found.items() if seen == {"compiled"}]


@pytest.mark.parametrize("every", [5, full(1)])
def test_one_sample_of_the_operators_that_the_docs_list_as_compiled(lenient, every):
    names = listed_as_compiled()
    assert check(names[::every], torch.float32, 1) == names[::every]
    assert len(names) >= 300


@pytest.mark.parametrize("dtype", [*COMMON_DTYPES, *map(full, RARER_DTYPES)], ids=str)
def test_a_draw_in_another_dtype(lenient, dtype):
    assert len(check(random.Random(str(dtype)).sample(sorted(OPERATORS), 50), dtype, 1)) >= 10


@pytest.mark.parametrize("count", [16, full(40)])
def test_a_draw_at_other_sizes(lenient, count):
    names = ["grid_sampler_3d", "index_add", "unflatten", *random.Random(0).sample(listed_as_compiled(), count)]
    assert len(check(names, torch.float32, 2, outcomes_at_other_sizes)) >= count * 3 / 4


@pytest.mark.full
def test_all_operators_at_other_sizes(lenient):
    assert len(check(listed_as_compiled(), torch.float32, 4, outcomes_at_other_sizes)) >= 300


@pytest.mark.full
def test_all_float32_samples(lenient):
    assert check(sorted(OPERATORS), torch.float32, None) == listed_as_compiled()


@pytest.mark.full
@pytest.mark.parametrize("dtype", COMMON_DTYPES + RARER_DTYPES, ids=str)
def test_all_operators_in_another_dtype(lenient, dtype):
    assert len(check(sorted(OPERATORS), dtype, 4)) >= 200
