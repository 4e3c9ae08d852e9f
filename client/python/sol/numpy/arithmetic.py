"""Rules for ufuncs, reductions and contractions. NumPy itself decides which dtype each works in."""

import functools
import math
import operator
import string
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from sol._core.program.arrays import short_name
from sol._core.program.refusals import Unsupported

from .lazy import RULES, Lazy
from .plans import Constant

_UFUNCS = """absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or bitwise_xor ceil
conjugate copysign cos cosh deg2rad degrees divide equal exp exp2 expm1 fabs float_power floor floor_divide fmax fmin
fmod greater greater_equal hypot invert isfinite isinf isnan left_shift less less_equal log log10 log1p log2 logaddexp
logical_and logical_not logical_or logical_xor matmul maximum minimum multiply negative not_equal positive power rad2deg
radians reciprocal remainder right_shift rint sign signbit sin sinh sqrt square subtract tan tanh trunc"""
_WEAK = (int, float)


def cast(x: Lazy, dtype: Any) -> Lazy:
    dtype = np.dtype(dtype)
    return x if x.dtype == dtype else x.then("astype", dtype=dtype, to=short_name(dtype))


def lifted(values: Any, dtypes: Any = None) -> list[Lazy]:
    """Turns all values into Lazy arrays; one must be already. Python numbers become inputs, so plans are reused."""
    trace = next(x.trace for x in values if type(x) is Lazy)
    result = []
    for x, dtype in zip(values, dtypes or [None] * len(values), strict=True):
        if type(x) is np.ndarray and x.ndim == 2 and x.flags.f_contiguous and not x.flags.c_contiguous:
            x = Lazy.of(trace, x.T, "parameter").T
        elif type(x) is not Lazy:
            if isinstance(x, np.ndarray) and type(x) is not np.ndarray:
                raise Unsupported(f"a {type(x).__name__} is not supported")
            x = Lazy.of(trace, np.asarray(x, dtype if type(x) in _WEAK else None), "parameter")
        result.append(x if dtype is None else cast(x, dtype))
    return result


def promoted(values: Any) -> list[Lazy]:
    common = np.result_type(*[x if type(x) in _WEAK else _dtype_of(x) for x in values])
    return lifted(values, [common] * len(values))


def _dtype_of(x: Any) -> Any:
    return x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype


def _product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if a[-1] != b[-min(2, len(b))]:
        raise ValueError
    return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _ufunc(ufunc: np.ufunc, *args: Any) -> Lazy:
    *dtypes, result = ufunc.resolve_dtypes((*[type(x) if type(x) in _WEAK else _dtype_of(x) for x in args], None))
    if len(set(dtypes)) > 1 or (ufunc is np.matmul and result.kind == "b"):
        raise Unsupported("these dtypes are not supported")
    if ufunc is np.power and type(args[1]) in _WEAK and not math.isnan(args[1]):
        exponent = args[0].trace.add(Constant(result, np.asarray(args[1], result).item()))
        return cast(args[0], result).then("power", exponent)
    first, *others = operands = lifted(args, dtypes)
    shapes = [x.shape for x in operands]
    shape = _product_shape(*shapes) if ufunc is np.matmul else np.broadcast_shapes(*shapes) if others else None
    return first.then(ufunc.__name__, *others, shape=shape, dtype=result)


def _axes_of(x: Lazy, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _reduced(op: str, x: Lazy, axis: Any, keepdims: bool, dtype: Any = None) -> Lazy:
    axes = _axes_of(x, axis)
    if op not in ("sum", "prod") and any(x.shape[each] == 0 for each in axes):
        raise Unsupported("it reduces no elements")
    shape = [1 if i in axes else size for i, size in enumerate(x.shape) if keepdims or i not in axes]
    return x.then(op, shape=shape, dtype=dtype, axes=axes, keepdims=bool(keepdims))


@functools.cache
def _working_dtype(function: Any, given: Any, asked: Any) -> Any:
    return function(np.ones(1, given), dtype=asked).dtype


def _total(function: Any, a: Lazy, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Lazy:
    return _reduced(function.__name__, cast(a, _working_dtype(function, a.dtype, dtype)), axis, keepdims)


def _extreme(op: str, dtype: Any, a: Lazy, axis: Any = None, *, keepdims: bool = False) -> Lazy:
    return _reduced(op, cast(a, dtype or a.dtype), axis, keepdims)


def _place(op: str, a: Lazy, axis: Any = None, *, keepdims: bool = False) -> Any:
    if axis is not None:
        return _reduced(op, a, operator.index(axis), keepdims, np.intp)
    found = _reduced(op, a.ravel(), 0, False, np.intp)
    return found.reshape((1,) * a.ndim) if keepdims else found


def _running(function: Any, a: Lazy, axis: Any = None, dtype: Any = None) -> Lazy:
    x = cast(a.ravel() if axis is None else a, _working_dtype(function, a.dtype, dtype))
    return x.then(function.__name__, axis=normalize_axis_index(axis or 0, x.ndim))


def _variance(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    squares = np.mean(np.square(a - np.mean(a, axis, keepdims=True)), axis, keepdims=keepdims)
    count = math.prod(a.shape[each] for each in _axes_of(a, axis))
    return squares * (count / max(count - ddof, 0)) if ddof else squares


def _norm(x: Any, ord: None = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and not (ord == 2 and (x.ndim == 1 or isinstance(axis, int))):
        raise Unsupported("only the Euclidean norm is supported")
    return np.sqrt(np.sum(np.square(x if x.dtype.kind == "f" else x.astype(float)), axis, keepdims=keepdims))


def _einsum(equation: str, *operands: Any, optimize: Any = False) -> Lazy:
    first, *others = arrays = promoted(operands)
    terms, arrow, result = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    rest: tuple[int, ...] = ()
    for term, x in zip(terms.split(","), arrays, strict=True):
        head, dots, tail = term.partition("...")
        end = x.ndim - len(tail) if dots else len(head)
        rest = np.broadcast_shapes(rest, x.shape[len(head) : end])
        for letter, size in zip(head + tail, x.shape[: len(head)] + x.shape[end:], strict=True):
            [sizes[letter]] = np.broadcast_shapes(size, sizes.get(letter, 1))
    result = result if arrow else "." * 3 * ("..." in terms) + "".join(sorted(c for c in sizes if terms.count(c) == 1))
    shape = [size for c in result.replace("...", ".") for size in (rest if c == "." else [sizes[c]])]
    return first.then("einsum", *others, shape=shape, equation=f"{terms}->{result}")


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Lazy:
    a, b = promoted((a, b))
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for i, k in zip(normalize_axis_tuple(ours, a.ndim), normalize_axis_tuple(theirs, b.ndim), strict=True):
        if a.shape[i] != b.shape[k]:
            raise ValueError
        right[k] = left[i]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    return _einsum("{},{}->{}".format(*map("".join, (left, right, free))), a, b)


def _dot(a: Any, b: Any) -> Any:
    a, b = promoted([x if hasattr(x, "dtype") else np.asarray(x) for x in (a, b)])
    return a * b if 0 in (a.ndim, b.ndim) else a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


def _where(condition: Any, x: Any, y: Any) -> Lazy:
    common = np.result_type(*[each if type(each) in _WEAK else _dtype_of(each) for each in (x, y)])
    test, *choices = operands = lifted((condition, x, y), (np.dtype(bool), common, common))
    return test.then("where", *choices, shape=np.broadcast_shapes(*[each.shape for each in operands]), dtype=common)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = a.copy() if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind != "f" or decimals < 0:
        raise Unsupported("only floats are rounded, and only after the point")
    return np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a)


def _argsort(a: Lazy, axis: int = -1, kind: Any = None) -> Lazy:
    return a.then("argsort", dtype=np.intp, axis=normalize_axis_index(axis, a.ndim))


def add_rules() -> None:
    partial = functools.partial
    RULES.update({getattr(np, name): partial(_ufunc, getattr(np, name)) for name in _UFUNCS.split()})
    RULES.update({function: partial(_total, function) for function in (np.sum, np.prod, np.mean)})
    RULES.update({function: partial(_running, function) for function in (np.cumsum, np.cumprod)})
    RULES.update(dict.fromkeys((np.max, np.amax), partial(_extreme, "max", None)))
    RULES.update(dict.fromkeys((np.min, np.amin), partial(_extreme, "min", None)))
    for ufunc, function in {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}.items():
        RULES[ufunc.reduce] = partial(RULES[function], axis=0)
    RULES.update(
        {
            np.any: partial(_extreme, "max", bool),
            np.all: partial(_extreme, "min", bool),
            np.argmax: partial(_place, "argmax"),
            np.argmin: partial(_place, "argmin"),
            np.var: _variance,
            np.std: lambda *args, **kwargs: np.sqrt(_variance(*args, **kwargs)),
            np.linalg.norm: _norm,
            np.einsum: _einsum,
            np.tensordot: _tensordot,
            np.dot: _dot,
            np.outer: lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
            np.where: _where,
            np.clip: _clip,
            np.round: _round,
            np.around: _round,
            np.argsort: _argsort,
            np.sort: lambda a, axis=-1, kind=None: np.take_along_axis(a, np.argsort(a, axis), axis),
        }
    )
