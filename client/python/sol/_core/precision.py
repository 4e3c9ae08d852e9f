"""The precision modes, and the lists of the operators that they apply to."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sol import _native

from .choices import unknown

# For each mode, the dtype of rounded operands and that of accumulators.
MODES = {
    "float32": ("float32", "float32"),
    "float16": ("float16", "float16"),
    "float16_acc32": ("float16", "float32"),
    "bfloat16": ("bfloat16", "float32"),
    "int8": ("int8", "float32"),
    "int4": ("int4", "float32"),
}
DTYPES = ("float32", "float16", "bfloat16")

# The build writes each operator's name and class from the IR's table.
_TABLE = (Path(_native.__file__).parent / "lib" / "precision_classes.txt").read_text()
_CLASSES = sorted(line.split() for line in _TABLE.splitlines())
LISTS = {
    f"precision::{wanted}": tuple(name for name, given in _CLASSES if given == wanted)
    for wanted in ("always", "follow", "never")
}
OPERATORS = sorted(name for names in LISTS.values() for name in names)


class Precision(NamedTuple):
    """As in protocol.capnp."""

    dtype: str = ""
    always: tuple[str, ...] = ()
    follow: tuple[str, ...] = ()
    accumulators: tuple[tuple[str, str], ...] = ()
    purpose: str = "run"
    calibrations: int = 0  # How many the process has made or dropped. Older plans are not used again.

    @property
    def quantizes(self) -> bool:
        return self.dtype.startswith("int")

    @property
    def measures(self) -> bool:
        """Whether its plans compute in floats, and have further outputs."""
        return self.purpose in ("errors", "ranges")

    @classmethod
    def of(cls, settings: Mapping[str, Any], calibrations: int) -> "Precision":
        dtype, sums = MODES[settings["precision"]]
        if dtype == "float32":
            return cls()
        always = settings["precision::always"]
        if cls(dtype).quantizes:
            return cls(dtype, always, calibrations=calibrations)
        accumulators = dict.fromkeys(always, sums) | settings["precision::accumulators"]
        narrow = tuple(sorted(pair for pair in accumulators.items() if pair[1] != "float32"))
        return cls(dtype, always, settings["precision::follow"], narrow)

    def native(self) -> _native.Precision:
        lists = list(self.always), list(self.follow), dict(self.accumulators)
        return _native.Precision(self.dtype, *lists, _native.Purpose[self.purpose])


def choice(kind: str, value: object, valid: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in valid:
        raise ValueError(unknown(kind, value, valid))
    return value


def operators(key: str, value: object) -> tuple[str, ...]:
    if isinstance(value, (str, Mapping)) or not isinstance(value, Iterable):
        raise ValueError(f"sol.config[{key!r}] takes a list of operators, not {value!r}")
    return tuple(sorted({choice("operator", name, OPERATORS) for name in value}))


def accumulators(key: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError(f"sol.config[{key!r}] takes a dict from operators to dtypes, not {value!r}")
    return {choice("operator", name, OPERATORS): choice("dtype", dtype, DTYPES) for name, dtype in value.items()}
