"""Matches the positional and keyword arguments of a call to the inputs of a model."""

from collections.abc import Mapping, Sequence
from typing import Any

from sol._core.choices import unknown


def by_name(
    model: str, inputs: Sequence[str], optional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    if len(args) > len(inputs) + len(optional):
        raise TypeError(f"{model} takes the inputs {inputs}, and got {len(args)}")
    given = dict(zip([*inputs, *optional], args, strict=False))
    for name in kwargs:
        if name in given:
            raise TypeError(f"the input {name!r} is given twice")
        if name not in inputs and name not in optional:
            raise TypeError(unknown("input", name, [*inputs, *optional] or ["none"]))
    given |= kwargs
    if missing := [name for name in inputs if name not in given]:
        raise TypeError(f"{model} lacks the inputs {missing}")
    return given
