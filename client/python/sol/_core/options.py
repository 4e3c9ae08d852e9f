"""The arguments of sol.optimize and sol.deploy that all adapters take."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sol._determinism import Determinism

from .quantization.state import Quantization

# Positional and keyword arguments for a model.
Examples = tuple[Sequence[Any], dict[str, Any]]


class Options(NamedTuple):
    """What the user has asked of one model."""

    vdims: tuple[bool, ...] = ()
    determinism: Determinism | None = None
    quantization: Quantization = Quantization()  # The default serves the graphs of torch.compile.


def checked_options(vdims: Sequence[bool] | None, determinism: Determinism | None) -> Options:
    if determinism is not None and not isinstance(determinism, Determinism):
        raise ValueError(f"determinism takes flags such as sol.Determinism.GEMM_TF32, not {determinism!r}")
    if vdims is not None and not (isinstance(vdims, Sequence) and all(isinstance(entry, bool) for entry in vdims)):
        raise ValueError(f"vdims takes a list of True and False, not {vdims!r}")
    return Options(tuple(vdims or ()), determinism, Quantization())


def checked_examples(args: Any, kwargs: Mapping[str, Any] | None) -> Examples:
    return tuple(args) if isinstance(args, (list, tuple)) else () if args is None else (args,), dict(kwargs or {})
