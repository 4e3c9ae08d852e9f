"""Rules for indexing, and for the functions that only move elements or make them."""

import inspect
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from sol._core.program.arrays import short_name
from sol._core.program.refusals import Unsupported

from .arithmetic import cast, lifted, promoted
from .lazy import RULES, Lazy, assigned, ghost, is_array

# NumPy implements these with operations that a Lazy already supports.
_GENERIC: Any = (np.array_split, np.flip, np.hsplit, np.moveaxis, np.ndim, np.shape, np.size, np.split, np.vsplit)


def _sizes(x: Lazy, sizes: Any) -> int:
    """Adds sizes as an input, so that they become variable once they change."""
    return x.trace.input(np.array(sizes, np.int64).reshape(-1), "argument")


def _copy(a: Lazy) -> Lazy:
    return Lazy(a.trace, a.id, a.shape, a.dtype)


def _copy_by_rows(a: Lazy) -> Lazy:
    if a.id not in a.trace.permuted:
        return _copy(a)
    result = a.then("astype", to=short_name(a.dtype))
    a.trace.permuted.discard(result.id)
    return result


def _astype(a: Lazy, dtype: Any, *, copy: bool = True) -> Lazy:
    return _copy(a) if copy and a.dtype == dtype else cast(a, dtype)


def _reshape(a: Lazy, shape: Any) -> Lazy:
    given = shape if isinstance(shape, (Sequence, np.ndarray)) else [shape]
    sizes = [max(operator.index(size), -1) for size in given]
    return a.viewed_as(a.then("reshape", _sizes(a, sizes), shape=ghost(a.shape).reshape(sizes).shape))


def _transpose(a: Lazy, axes: Any = None) -> Lazy:
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    return a.viewed_as(a.then("transpose", shape=ghost(a.shape).transpose(order).shape, axes=order))


def _swapaxes(a: Lazy, axis1: int, axis2: int) -> Lazy:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return _transpose(a, order)


def _expand_dims(a: Lazy, axis: Any) -> Lazy:
    shape = np.expand_dims(ghost(a.shape), axis).shape
    return a.viewed_as(a.then("expand_dims", shape=shape, axes=normalize_axis_tuple(axis, len(shape))))


def _squeeze(a: Lazy, axis: Any = None) -> Lazy:
    axes = normalize_axis_tuple([i for i, size in enumerate(a.shape) if size == 1] if axis is None else axis, a.ndim)
    return a.viewed_as(a.then("squeeze", shape=ghost(a.shape).squeeze(axes).shape, axes=axes)) if axes else a


def _broadcast_to(array: Lazy, shape: Any) -> Lazy:
    shape = np.broadcast_to(ghost(array.shape), shape).shape
    return array.viewed_as(array.then("broadcast_to", _sizes(array, shape), shape=shape))


def _full_like(a: Lazy, fill_value: Any, dtype: Any = None) -> Lazy:
    filling = lifted((a, fill_value), (None, np.dtype(a.dtype if dtype is None else dtype)))[1]
    return filling.then("broadcast_like", a, shape=np.broadcast_to(ghost(filling.shape), a.shape).shape)


def _concatenate(arrays: Any, axis: int = 0) -> Lazy:
    first, *others = parts = promoted(list(arrays))
    shape = np.concatenate([ghost(part.shape) for part in parts], axis).shape
    return first.then("concatenate", *others, shape=shape, axis=normalize_axis_index(axis, first.ndim))


def _at_least(rank: int, x: Lazy) -> Lazy:
    return x if x.ndim >= rank else _expand_dims(x, tuple(range(rank - x.ndim)))


def _hstack(tup: Any) -> Lazy:
    parts = [_at_least(1, x) for x in lifted(list(tup))]
    return _concatenate(parts, min(parts[0].ndim - 1, 1))


def _tile(A: Lazy, reps: Any) -> Lazy:
    counts = [operator.index(count) for count in np.ravel(reps)]
    x = _at_least(len(counts), A)
    counts = [1] * (x.ndim - len(counts)) + counts
    return x.then("tile", _sizes(x, counts), shape=ghost([a * b for a, b in zip(x.shape, counts, strict=True)]).shape)


def _repeat(a: Lazy, repeats: int, axis: int | None = None) -> Lazy:
    x = _reshape(a, -1) if axis is None else a
    axis = normalize_axis_index(axis or 0, x.ndim)
    counts = [operator.index(repeats) if i == axis + 1 else 1 for i in range(x.ndim + 1)]
    tiled = _tile(_expand_dims(x, axis + 1), counts)
    return _reshape(tiled, [size * repeats if i == axis else size for i, size in enumerate(x.shape)])


def _pad(array: Lazy, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Lazy:
    amounts = np.broadcast_to(np.asarray(pad_width).astype(np.int64, casting="safe"), (array.ndim, 2))
    is_known_mode = mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    if not is_known_mode or np.ndim(constant_values) or amounts.min() < 0:
        raise Unsupported("this way to pad is not supported")
    filling = lifted((array, constant_values), (None, array.dtype))[1]
    shape = [size + int(both.sum()) for size, both in zip(array.shape, amounts, strict=True)]
    return array.then("pad", _sizes(array, amounts), filling, shape=shape, mode=mode)


def _positions(x: Lazy, size: int) -> Lazy:
    """Indices as int64. Known ones are range-checked at once, so that NumPy raises where the function expects it."""
    if x.dtype.kind not in "iu":
        raise Unsupported("a mask makes its shape depend on the data")
    if (known := x.trace.known.get(x.id)) is not None and known.size and not -size <= known.min() <= known.max() < size:
        raise IndexError
    return cast(x, np.int64)


def _indexed(a: Lazy, axis: int, indices: list[Any]) -> Lazy:
    places = [_positions(x, a.shape[axis + i]) for i, x in enumerate(lifted((a, *indices))[1:])]
    shape = (*a.shape[:axis], *np.broadcast_shapes(*[x.shape for x in places]), *a.shape[axis + len(places) :])
    return a.then("index", *places, shape=shape, axis=axis)


def _sliced(a: Lazy, slices: list[slice]) -> Lazy:
    if all(each == slice(None) for each in slices):
        return a
    bounds = [None if end is None else operator.index(end) for each in slices for end in (each.start, each.stop)]
    return a.then(
        "slice",
        _sizes(a, [end or 0 for end in bounds]),
        shape=ghost(a.shape)[tuple(slices)].shape,
        open=tuple(int(end is None) for end in bounds),
        steps=tuple(operator.index(each.step or 1) for each in slices),
    )


def _getitem(a: Any, key: Any) -> Lazy:
    given = list(key) if isinstance(key, tuple) else [key]
    if type(a) is not Lazy:
        a = lifted([a, *(each for each in given if type(each) is Lazy)])[0]
    [dots] = [i for i, each in enumerate(given) if each is ...] or [len(given)]
    rest = a.ndim - sum(each is not None and each is not ... for each in given)
    items = [*given[:dots], *[slice(None)] * rest, *given[dots + 1 :]]
    # With its traced indices left out, NumPy can check the key.
    ghost(a.shape)[tuple(slice(None) if is_array(each) or isinstance(each, list) else each for each in given)]
    x = _sliced(a, [each if isinstance(each, slice) else slice(None) for each in items if each is not None])
    if added := tuple(i for i, each in enumerate(items) if each is None):
        x = _expand_dims(x, added)
    picked = [i for i, each in enumerate(items) if each is not None and not isinstance(each, slice)]
    if all(isinstance(items[i], (int, np.integer)) for i in picked):
        for i in reversed(picked):
            x = _indexed(x, i, [items[i]])
        return _copy(x) if not x.shape and dots == len(given) else a.viewed_as(_copy(x))
    places = [i for i, each in enumerate(given) if each is not None and each is not ... and not isinstance(each, slice)]
    if places[-1] - places[0] < len(places):
        return _indexed(x, picked[0], [items[i] for i in picked])
    picked_first = _transpose(x, picked + [i for i in range(x.ndim) if i not in picked])
    return _indexed(picked_first, 0, [items[i] for i in picked])


def _assigned(a: Lazy, key: Any, value: Any) -> Any:
    """For the keys that `covers_all` accepts."""
    return np.where(key, _full_like(a, value), a) if is_array(key) else _full_like(a, value)


def _take(a: Any, indices: Any, axis: int | None = None) -> Lazy:
    a, indices = lifted((a, indices))
    return _indexed(_reshape(a, -1) if axis is None else a, normalize_axis_index(axis or 0, max(a.ndim, 1)), [indices])


def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Lazy:
    x, places = lifted((arr, indices))
    shape = list(x.shape)
    shape[axis := normalize_axis_index(axis, x.ndim)] = places.shape[axis]
    if np.broadcast_shapes(tuple(shape), places.shape) != tuple(shape) or places.ndim != x.ndim:
        raise ValueError
    return x.then("take_along_axis", _positions(places, x.shape[axis]), shape=shape, axis=axis)


def _band(m: Lazy, **limit: int) -> Lazy:
    if m.ndim < 2:
        raise ValueError
    return m.then("band", shape=None, dtype=None, **limit)


def add_rules() -> None:
    RULES.update({function: inspect.unwrap(function) for function in _GENERIC})
    RULES.update(
        {
            operator.getitem: _getitem,
            assigned: _assigned,
            np.ndarray.astype: _astype,
            np.astype: _astype,
            np.copy: _copy,
            np.ndarray.copy: _copy_by_rows,
            np.result_type: lambda *given: np.result_type(*[x.dtype if type(x) is Lazy else x for x in given]),
            np.reshape: _reshape,
            np.ravel: lambda a: _reshape(a, -1),
            np.transpose: _transpose,
            np.swapaxes: _swapaxes,
            np.expand_dims: _expand_dims,
            np.squeeze: _squeeze,
            np.atleast_1d: lambda x: _at_least(1, x),
            np.atleast_2d: lambda x: _at_least(2, x),
            np.broadcast_to: _broadcast_to,
            np.full_like: _full_like,
            np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
            np.empty_like: lambda a, dtype=None: _full_like(a, 0, dtype),
            np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
            np.concatenate: _concatenate,
            np.stack: lambda arrays, axis=0: _concatenate([_expand_dims(x, axis) for x in lifted(list(arrays))], axis),
            np.hstack: _hstack,
            np.vstack: lambda tup: _concatenate([_at_least(2, x) for x in lifted(list(tup))]),
            np.tile: _tile,
            np.repeat: _repeat,
            np.pad: _pad,
            np.take: _take,
            np.take_along_axis: _take_along_axis,
            np.triu: lambda m, k=0: _band(m, lowest=operator.index(k)),
            np.tril: lambda m, k=0: _band(m, highest=operator.index(k)),
        }
    )
