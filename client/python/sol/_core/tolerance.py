"""How far each element of a compiled result may be from the framework's."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

# By the coarsest dtype in the graph.
TOLERANCES = {"float64": 1e-8, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
_FLOOR = 1e-3
# To see how far a network magnifies rounding errors, the framework runs it again on slightly changed inputs.
NUDGE = 4  # The size of that change, in ULPs.
SLACK = 8  # A result may differ by this many times what the change does to it.


def absolute_tolerance(tolerance: float, largest_below: Callable[[float], float]) -> float:
    """The absolute tolerance of an element, on top of `tolerance` times its own magnitude.

    An element near zero comes from cancellation between ordinary ones, and has their error. Ordinary magnitudes are
    those up to 1, and those that follow without a wide gap, so a fill value such as -1e9 does not count.
    `largest_below` gives the largest magnitude in the framework's result that is below a limit.
    """
    gap = 16 if tolerance < TOLERANCES["float16"] else 256
    ordinary = largest_below(1)
    while (larger := largest_below(gap * max(ordinary, 1))) > ordinary:
        ordinary = larger
    return tolerance * (ordinary + _FLOOR)


class Spread(NamedTuple):
    """Root mean squares over a gradient's elements, apart from those that are not finite in the framework's."""

    error: float
    size: float


def first_wrong_gradient(spreads: Sequence[Spread], cotangent: float, tolerance: float) -> int | None:
    """The index of the first gradient whose RMS error is too large. Single elements may flip at a kink, as in ReLU.

    One that is 0 in theory, like that of a bias before a normalization, is noise in proportion to the others.
    """
    noise = tolerance * max([cotangent, *[spread.size for spread in spreads]])
    right = [spread.error <= math.sqrt(tolerance) * spread.size + noise for spread in spreads]
    return right.index(False) if False in right else None
