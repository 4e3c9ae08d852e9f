"""Compares a first compiled result with the framework's."""

from collections.abc import Iterable, Sequence

import numpy as np

from .._config import config
from .._determinism import Determinism
from .._options import Options
from .arrays import Array, is_float
from .refusals import Unsupported
from .runner import Mode

# A result may differ by this share of its largest finite element, plus a thousandth of the share. The coarsest dtype in
# the graph counts.
_TOLERANCES = {"float64": 1e-8, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
_LIBERTIES = {
    Determinism.GEMM_TF32 | Determinism.Conv_TF32 | Determinism.GEMM_FP16: "float16",
    Determinism.GEMM_BF16: "bfloat16",
}


def tolerance_for(dtypes: Iterable[str], options: Options, mode: Mode) -> float:
    precision = config.planning.precision
    determinism = mode.determinism if options.determinism is None else options.determinism
    if mode.placement is None and not config.planning.placement.offloads:
        determinism &= ~(Determinism.GEMM_TF32 | Determinism.Conv_TF32)  # No CPU has it.
    names = {*dtypes, precision.dtype, *(name for _, name in precision.accumulators)}
    names |= {name for flags, name in _LIBERTIES.items() if determinism & flags}
    return max((_TOLERANCES[name] for name in names if name in _TOLERANCES), default=_TOLERANCES["float32"])


def verify(compiled: Sequence[Array], expected: Sequence[Array], tolerance: float, framework: str) -> None:
    for position, (ours, theirs) in enumerate(zip(compiled, expected, strict=True)):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            raise Unsupported(f"output {position} has another dtype or shape than {framework}'s")
        if is_float(theirs.dtype):
            ours, theirs = (x.astype(np.float32) if x.itemsize < 4 else x for x in (ours, theirs))
            scale = np.abs(theirs).max(initial=0, where=np.isfinite(theirs))
            agrees = np.allclose(ours, theirs, rtol=0, atol=tolerance * (float(scale) + 1e-3), equal_nan=True)
        else:
            agrees = np.array_equal(ours, theirs)
        if not agrees:
            raise Unsupported(f"output {position} differs from {framework}'s")
