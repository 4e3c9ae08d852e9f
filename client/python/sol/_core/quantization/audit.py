"""Judges a quantized plan's first results, and tells the user what quantizing has cost.

Two more plans run the same call. One computes in floats, which is what the framework's result is compared with, and
measures each layer. The other does the same quantized arithmetic plainly, on the kernels for floats.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from sol._core import log

from .measurements import Measurement, layers_of
from .state import Quantization, QuantizationReport

_ELEMENTS_AT_ONCE = 2**20
_LEAST_FACTOR = 2
_MOST_USABLE = 0.5  # A larger error is a warning.
_ODDS = 1e4  # Against a right plan's failing by chance.


class Distance(NamedTuple):
    """Norms over the elements that are finite in both tensors."""

    difference: float
    size: float  # Of the second.
    elements: int
    lost: int  # How many are finite only in the second.


def _distance(ours: Any, theirs: Any) -> Distance:
    """For any framework's float64 vectors."""
    is_finite = abs(theirs) < math.inf
    both = is_finite & (abs(ours) < math.inf)
    ours, theirs, count = ours[both], theirs[both], int(both.sum())
    return Distance(float(((ours - theirs) ** 2).sum()), float((theirs**2).sum()), count, int(is_finite.sum()) - count)


def distance(ours: Any, theirs: Any) -> Distance:
    ours, theirs = ours.reshape(-1), theirs.reshape(-1)
    parts = []
    for start in range(0, len(theirs), _ELEMENTS_AT_ONCE):
        pair = (x[start : start + _ELEMENTS_AT_ONCE] for x in (ours, theirs))
        parts.append(_distance(*(x.astype("float64") if hasattr(x, "astype") else x.cpu().double() for x in pair)))
    difference, size, elements, lost = (sum(part[i] for part in parts) for i in range(4))
    return Distance(math.sqrt(difference), math.sqrt(size), int(elements), int(lost))


def fault_in(fast: Sequence[Any], plain: Sequence[Any], floats: Sequence[Any], tolerance: float) -> str | None:
    """Takes the results that are floats.

    The least difference between two right plans moves some codes by a step, and after a few layers their rounding
    errors are as good as independent. So they may be as far apart as each is from the float result, and with few
    elements, by chance, much further.
    """
    for position, (ours, same, exact) in enumerate(zip(fast, plain, floats, strict=True)):
        if not ours.shape == same.shape == exact.shape:  # Its size depends on values.
            continue
        apart, noise = distance(ours, same), distance(same, exact)
        factor = _LEAST_FACTOR * _ODDS ** (1 / max(apart.elements, 1))
        if apart.lost or apart.difference > factor * noise.difference + tolerance * apart.size:
            return f"float result {position} differs from that of the same quantized arithmetic, done plainly"
    return None


def report(
    owner: Quantization,
    name: str,
    precision: str,
    measurements: Sequence[Measurement],
    fast: Sequence[Any],
    floats: Sequence[Any],
) -> None:
    layers = layers_of(measurements)
    distances = [distance(ours, exact) for ours, exact in zip(fast, floats, strict=True) if ours.shape == exact.shape]
    # An input that is not finite may spoil more of its sample than it does in floats.
    is_clean = all(bool((abs(x) < math.inf).all()) for x in floats) if any(each.lost for each in distances) else True
    errors = [
        math.inf if each.lost and is_clean else each.difference / each.size if each.size else 0.0 for each in distances
    ]
    made = QuantizationReport(name, precision, errors, list(layers.values()))
    before = owner.reports.get(key := (name, *(key for _, key in layers)))
    owner.reports[key] = made
    is_news = before is None or [(x.weights, x.inputs) for x in before.layers] != [
        (x.weights, x.inputs) for x in made.layers
    ]
    is_ruined = bool(errors) and errors[0] > _MOST_USABLE
    (log.debug if not is_news else log.warn if is_ruined else log.info)(made.summary())


def warn_of_gradients(name: str, precision: str) -> None:
    log.warn_once(
        f"{name} takes no notice of the precision {precision} in a call that needs gradients, and computes in floats. "
        "For inference, turn gradients off, as torch.no_grad() does."
    )
