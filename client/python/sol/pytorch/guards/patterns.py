"""Recognizes a call with an earlier call's key, without making that key. A KV cache has hundreds of parts."""

import contextlib
import operator
from typing import Any

from sol import _native
from sol.pytorch.base.objects import VALUE_TYPES, form_of, is_reference

from .arguments import Call, Leaves, Unfit, tensor_key

# The kinds of pattern, as client/python/native/patterns.cpp reads them.
_VALUE, _INTEGER, _TENSOR, _TENSOR_AGAIN, _OBJECT_AGAIN, _ATTRIBUTES, _SPLIT = range(7)

_rows_of = operator.attrgetter("rows")


class _Irregular(Exception):
    """A key treats this part in a way of its own."""


class Pattern:
    def __init__(self, call: Call) -> None:
        """For a call that has not run yet."""
        self._patterns: tuple[Any, ...] | None = None
        self._caches = call.caches
        self._cached = sorted(call.caches)
        self._others = [position for position in range(len(call.tensors)) if position not in call.caches]
        self._keys = [tensor_key(call.tensors[position]) for position in self._others + self._cached]
        if call.carried is None and not call.opaque:
            tensors = {id(tensor): (_TENSOR_AGAIN, position) for position, tensor in enumerate(call.tensors)}
            objects = {id(each): (_OBJECT_AGAIN, position) for position, each in enumerate(call.objects)}
            with contextlib.suppress(_Irregular):
                seen = set[int]()
                self._patterns = tuple(_pattern_of(each, tensors | objects, seen) for each in (call.args, call.kwargs))

    def leaves_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leaves | None:
        """None unless the call has that key."""
        if self._patterns is None or not (found := _native.match_patterns(self._patterns, (list(args), dict(kwargs)))):
            return None
        tensors = found[0]
        try:
            keys = [tensor_key(tensors[position]) for position in self._others]
        except Unfit:
            return None
        keys += [rows.key for rows in map(_rows_of, map(tensors.__getitem__, self._cached))]
        return Leaves(*found, [], self._caches) if keys == self._keys else None


def _pattern_of(value: Any, again: dict[int, tuple[int, int]], seen: set[int]) -> tuple[Any, ...]:
    kind = type(value)
    if kind in VALUE_TYPES or is_reference(value):
        return _VALUE, value
    if id(value) in seen:
        return again[id(value)]
    if id(value) in again:
        seen.add(id(value))
        if again[id(value)][0] == _TENSOR_AGAIN:
            return _TENSOR, kind
    if (form := form_of(kind)) is None:
        raise _Irregular
    names, values = form.split(value)
    parts = tuple((_INTEGER, int) if form.mutable and type(v) is int else _pattern_of(v, again, seen) for v in values)
    if form.has_attributes_alone:
        return _ATTRIBUTES, kind, True, names[1], parts
    return _SPLIT, kind, form.mutable, names, parts, form.split
