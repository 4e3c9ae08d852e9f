"""The arrays that a traced function works on. They follow NumPy's protocols, and are computed when they must be."""

import math
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..flow.arrays import Array, DType, short_name
from ..flow.refusals import Unsupported
from ..flow.trees import flatten, rebuild
from .plans import Step
from .trace import NeedsNumPy, Recipe, Trace

# By NumPy's functions. A rule that raises leaves its call to NumPy.
RULES: dict[Any, Callable[..., Any]] = {}
_METHODS = """all any argmax argmin argsort clip cumprod cumsum dot max mean min prod ravel repeat round squeeze std
sum swapaxes take var"""


def is_array(value: Any) -> bool:
    return type(value) is Lazy or type(value) is np.ndarray


def _by_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self.trace.read(self.id)[()], *args)


class Lazy(np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("__weakref__", "dtype", "family", "id", "shape", "trace")

    def __init__(self, trace: Trace, value: int, shape: tuple[int, ...], dtype: DType) -> None:
        self.trace = trace
        self.id = value
        self.shape = shape
        self.dtype = dtype
        # The arrays that share its memory in NumPy. None stands for one outside the trace.
        self.family: list[weakref.ref[Lazy] | None] = [weakref.ref(self)]
        trace.holders.append(weakref.ref(self))

    @classmethod
    def of(cls, trace: Trace, array: Array, role: str) -> "Lazy":
        lazy = cls(trace, trace.input(array, role), array.shape, array.dtype)
        lazy.family.append(None)
        return lazy

    def then(self, op: str, *others: "Lazy | int", shape: Any = None, dtype: Any = None, **attributes: Any) -> "Lazy":
        """The result of an operator of the plugin's, which has this array's shape and dtype unless it is told."""
        short_name(dtype := self.dtype if dtype is None else np.dtype(dtype))
        operands = (self.id, *[each if isinstance(each, int) else each.id for each in others])
        value = self.trace.add(Step(op, operands, tuple(attributes.items())))
        return Lazy(self.trace, value, self.shape if shape is None else tuple(shape), dtype)

    def viewed_as(self, view: "Lazy") -> "Lazy":
        if view is not self:
            self.family.append(weakref.ref(view))
            view.family = self.family
        return view

    def overwrite(self, value: Any) -> None:
        if any(each is None or (each() is not None and each() is not self) for each in self.family):
            raise NeedsNumPy("it writes to an argument, or to an array that has views")
        self.id = value.id if type(value) is Lazy else self.trace.input(value, "argument")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return apply(function, RULES.get(function), args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if len(out := kwargs.get("out", ())) == 1 and type(target := out[0]) is Lazy and "where" not in kwargs:
            result = getattr(ufunc, method)(*args, **{key: value for key, value in kwargs.items() if key != "out"})
            if target.shape == () and args[0] is target:  # It stands for a scalar, which never changes.
                return result
            if result.shape != target.shape or not np.can_cast(result.dtype, target.dtype, "same_kind"):
                raise NeedsNumPy("a result does not fit the array that it is written to")
            target.overwrite(result.astype(target.dtype))
            return target
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return apply(function, RULES.get(function), args, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        _note_fallback(self.trace, "asarray", "it takes the array out of the trace")
        self.family.append(None)
        return np.array(self.trace.locked(self.trace.read(self.id)), dtype, copy=copy or None)

    def __getitem__(self, key: Any) -> Any:
        return apply(operator.getitem, RULES[operator.getitem], (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.overwrite(apply(assigned, RULES[assigned], (self, key, value), {}))

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS.split():
            return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)
        if name.startswith("__") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if callable(member := getattr(np.ndarray, name)):
            return lambda *args, **kwargs: apply(member, None, (self, *args), kwargs)
        return apply(member.__get__, None, (self,), {}, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def astype(self, dtype: Any, **kwargs: Any) -> Any:
        return apply(np.ndarray.astype, RULES[np.ndarray.astype], (self, dtype), kwargs)

    def copy(self, *args: Any, **kwargs: Any) -> Any:
        return np.copy(self, *args, **kwargs)

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        return np.ravel(self, *args, **kwargs).copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __len__(self) -> int:
        return len(ghost(self.shape))

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    __copy__ = copy
    __bool__, __int__, __float__, __index__ = map(_by_value, (bool, int, float, operator.index))
    __repr__, __str__, __format__, __round__ = _by_value(repr), _by_value(str), _by_value(format), _by_value(round)
    item, tolist = _by_value(lambda x, *at: x.item(*at)), _by_value(lambda x: x.tolist())


def ghost(shape: Any) -> Array:
    """It has no bytes, so NumPy works out shapes on it for nothing."""
    return np.empty(shape, _NOTHING)


_NOTHING = np.dtype([])


def assigned(array: Array, key: Any, value: Any) -> Array:
    (result := np.array(array))[key] = value
    return result


def _note_fallback(trace: Trace, name: str, reason: str) -> None:
    if trace.watched:
        raise Unsupported(f"no gradient passes through {name}: {reason}")
    trace.fallbacks[name, reason] += 1


def apply(function: Callable[..., Any], rule: Callable[..., Any] | None, args: Any, kwargs: Any, name: str = "") -> Any:
    arrays, form = flatten((args, kwargs), is_array)
    trace = next((x.trace for x in arrays if type(x) is Lazy and not x.trace.over), None)
    # One that an earlier call has left behind is a plain array now.
    arrays = [x.trace.read(x.id) if type(x) is Lazy and x.trace is not trace else x for x in arrays]
    if trace is None:
        args, kwargs = rebuild(form, arrays)
        return function(*args, **kwargs)
    reason = "SOL lacks this function"
    if rule is not None and kwargs.get("out") is None:
        held: list[Any] = [x if type(x) is Lazy else trace.held(x) for x in arrays]
        first = len(trace.values)
        args, kwargs = rebuild(form, held)
        try:
            result = rule(*args, **kwargs)
            if type(result) is Lazy and result.id >= first:
                trace.recipes[result.id] = Recipe(function, form, [x.id if type(x) is Lazy else x for x in held])
            return result
        except Unsupported as error:
            reason = str(error)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
            reason = "this form of it is not supported"  # Or it is wrong, which NumPy will say.
    elif rule is not None:
        reason = "it writes to an array that is not traced"
    args, kwargs = rebuild(form, [trace.locked(trace.read(x.id)) if type(x) is Lazy else x for x in arrays])
    results, shape = flatten(function(*args, **kwargs), lambda x: type(x) is np.ndarray)
    _note_fallback(trace, name or function.__name__, reason)
    return rebuild(shape, [_taken_back(trace, x, arrays) for x in results])


def _taken_back(trace: Trace, array: Array, operands: list[Any]) -> Any:
    if array.dtype.kind not in "biuf" or array.itemsize > 8 or any(array is each for each in operands):
        return array
    lazy = Lazy.of(trace, array, "argument")
    if array.base is None:
        lazy.family.pop()
    return lazy
