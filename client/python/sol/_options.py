from typing import NamedTuple

from ._determinism import Determinism


class Options(NamedTuple):
    """What the user has asked of one model."""

    vdims: tuple[bool, ...] = ()
    determinism: Determinism | None = None
