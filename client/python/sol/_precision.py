"""The precision modes, and the lists that say which operators they reach."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from . import _native
from ._choices import unknown

# For each mode, the dtype of rounded operands and that of sums.
MODES = {
    "float32": ("float32", "float32"),
    "float16": ("float16", "float16"),
    "float16_acc32": ("float16", "float32"),
    "bfloat16": ("bfloat16", "float32"),
}
DTYPES = ("float32", "float16", "bfloat16")

_LISTS = {
    "precision::always": "attention attention_gradient conv conv_gradient matmul",
    "precision::follow": "abs add clamp div gelu gelu_tanh max min mul neg pool_max pool_sum reduce_max reduce_min "
    "relu select sigmoid silu sub tanh",
    "precision::never": "atan atan2 cos erf erfc exp expm1 floor log log1p normalize pow reduce_product reduce_sum rem "
    "round scan_max scan_min scan_product scan_sum scatter_max scatter_min scatter_product scatter_set scatter_sum "
    "sin softmax sqrt trunc",
}
LISTS = {key: tuple(names.split()) for key, names in _LISTS.items()}
OPERATORS = sorted(name for names in LISTS.values() for name in names)


class Precision(NamedTuple):
    """As in protocol.capnp."""

    dtype: str = ""
    always: tuple[str, ...] = ()
    follow: tuple[str, ...] = ()
    accumulators: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Precision":
        dtype, sums = MODES[settings["precision"]]
        if dtype == "float32":
            return cls()
        always = settings["precision::always"]
        accumulators = dict.fromkeys(always, sums) | settings["precision::accumulators"]
        narrow = tuple(sorted(pair for pair in accumulators.items() if pair[1] != "float32"))
        return cls(dtype, always, settings["precision::follow"], narrow)

    def native(self) -> _native.Precision:
        return _native.Precision(self.dtype, list(self.always), list(self.follow), dict(self.accumulators))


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
