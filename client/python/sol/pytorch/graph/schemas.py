"""What the recorder needs to know about each of PyTorch's operators."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sol import _native
from sol.pytorch.base.dispatch_keys import AUTOCAST_KEYS

# The build lists the operators that the plugin translates.
_TRANSLATED = frozenset((Path(_native.__file__).parent / "pytorch" / "operators.txt").read_text().split())
_VALUE_READS = {"aten::is_nonzero", "aten::item", "aten::_local_scalar_dense", "aten::equal"}
_OUTSIDE_WORLD = {"c10d", "_c10d_functional", "c10d_functional", "symm_mem"}
_NUMBERS = ("number", "Optional[number]", "Tensor")
_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Schema:
    name: str
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()  # The arguments that it declares to write.
    # The arguments in which an integer is a value to compute with, and no size or dimension.
    numbers: frozenset[str] = frozenset()
    statistics: tuple[str, ...] = ()  # Those that it writes in training mode, declared or not.
    translated: bool = False
    writes_out: bool = False  # It is the `out=` form of an operator that the plugin translates.
    composite: bool = False  # PyTorch's C++ has it as a sequence of other operators.
    autocast_rules: frozenset[str] = frozenset()  # The device types for which it has an autocast rule.
    may_share: bool = False
    reads_value: bool = False
    reshapes_in_place: bool = False
    random: bool = False
    pointwise: bool = False
    sized_by_values: bool = False
    custom: bool = False  # It comes from torch.library or from an extension.
    is_library_call: bool = False  # PyTorch runs it between two plans by design. So it does every custom operator.
    effectful: bool = False  # Running it twice, or undoing it, is not safe.
    rate: str | None = None  # If it draws from SOL's generator: the argument that holds the probability.


def own_schema(name: str, rate: str | None = None, written: tuple[str, ...] = ()) -> Schema:
    """For a call that is no operator of PyTorch's. The plugin knows those with a rate."""
    return Schema(
        name, written=written, translated=rate is not None, random=True, sized_by_values=rate is None, rate=rate
    )


@functools.cache
def schema_of(func: Any) -> Schema:
    declared = func._schema
    name, tags = declared.name, func.tags
    names = tuple(argument.name for argument in declared.arguments)
    statistics = tuple(argument for argument in _STATISTICS if argument in names)
    written = tuple(
        argument.name
        for argument in declared.arguments
        if argument.alias_info is not None and argument.alias_info.is_write and argument.name not in statistics
    )
    functional = name[:-1] if written and name.endswith("_") and not name.endswith("__") else name
    builtin = func.namespace == "aten" or name in _TRANSLATED  # The plugin knows what some of torchao's do.

    def has_kernel(key: str) -> bool:
        return bool(torch._C._dispatch_has_kernel(func.name()) and func.has_kernel_for_dispatch_key(key))

    return Schema(
        name=name,
        arguments=names,
        written=written,
        numbers=frozenset(argument.name for argument in declared.arguments if str(argument.type) in _NUMBERS),
        statistics=statistics,
        translated=(functional in _TRANSLATED or name in _VALUE_READS) and written in ((), names[:1]),
        writes_out=written == ("out",) and name in _TRANSLATED and torch.Tag.nondeterministic_seeded not in tags,
        composite=func.namespace == "aten" and has_kernel("CompositeImplicitAutograd"),
        autocast_rules=frozenset(kind for kind, key in AUTOCAST_KEYS.items() if has_kernel(key.name)),
        may_share=not written and any(result.alias_info is not None for result in declared.returns),
        reads_value=name in _VALUE_READS,
        reshapes_in_place=torch.Tag.inplace_view in tags,
        random=torch.Tag.nondeterministic_seeded in tags or not builtin,
        pointwise=torch.Tag.pointwise in tags,
        sized_by_values=torch.Tag.dynamic_output_shape in tags or not builtin,
        custom=not builtin,
        is_library_call=not builtin,
        effectful=func.namespace in _OUTSIDE_WORLD
        or name == "aten::_print"
        or not (builtin or written or declared.returns),
    )
