"""Compares a first compiled result with the framework's."""

from collections.abc import Iterable, Sequence

import numpy as np

from sol._core.config import config
from sol._core.options import Options
from sol._core.tolerance import TOLERANCES, Spread, absolute_tolerance, first_wrong_gradient
from sol._determinism import Determinism

from .arrays import Array, is_float
from .refusals import Mismatch
from .runner import Mode

_FAST_MATH_DTYPES = {
    Determinism.GEMM_TF32 | Determinism.Conv_TF32 | Determinism.GEMM_FP16: "float16",
    Determinism.GEMM_BF16: "bfloat16",
}


def tolerance_for(dtypes: Iterable[str], options: Options, mode: Mode) -> float:
    precision = config.planning.precision
    determinism = mode.determinism if options.determinism is None else options.determinism
    if mode.placement is None and not config.planning.placement.offloads:
        determinism &= ~(Determinism.GEMM_TF32 | Determinism.Conv_TF32)  # No CPU has TF32.
    names = {*dtypes, precision.dtype, *(name for _, name in precision.accumulators)}
    names |= {name for flags, name in _FAST_MATH_DTYPES.items() if determinism & flags}
    return max((TOLERANCES[name] for name in names if name in TOLERANCES), default=TOLERANCES["float32"])


def agrees(ours: Array, theirs: Array, tolerance: float) -> bool:
    if not is_float(theirs.dtype):
        return np.array_equal(ours, theirs)
    ours, theirs = (x.astype(np.float32) if x.itemsize < 4 else x for x in (ours, theirs))
    magnitudes = np.abs(theirs)
    with np.errstate(all="ignore"):
        floor = absolute_tolerance(tolerance, lambda limit: float(magnitudes.max(initial=0, where=magnitudes < limit)))
        return np.allclose(ours, theirs, rtol=tolerance, atol=floor, equal_nan=True)


def verify(compiled: Sequence[Array], expected: Sequence[Array], tolerance: float, framework: str) -> None:
    for position, (ours, theirs) in enumerate(zip(compiled, expected, strict=True)):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            raise Mismatch(f"output {position} has another dtype or shape than {framework}'s")
        if not agrees(ours, theirs, tolerance):
            raise Mismatch(f"output {position} differs from {framework}'s")


def verify_gradients(
    compiled: Sequence[Array | None],
    expected: Sequence[Array | None],
    cotangents: Sequence[Array | None],
    tolerance: float,
    framework: str,
) -> None:
    spreads = [_spread_of(ours, theirs) for ours, theirs in zip(compiled, expected, strict=True)]
    cotangent = max((_spread_of(x, x).size for x in cotangents), default=0)
    if (position := first_wrong_gradient(spreads, cotangent, tolerance)) is not None:
        raise Mismatch(f"the gradient of input {position} differs from {framework}'s")


def _spread_of(ours: Array | None, theirs: Array | None) -> Spread:
    if theirs is None or not theirs.size:
        return Spread(0, 0)
    exact = theirs.astype(np.float64)
    with np.errstate(all="ignore"):
        parts = exact if ours is None else exact - ours, exact
        return Spread(*[float(np.sqrt(np.sum(x * x, where=np.isfinite(exact)) / x.size)) for x in parts])
