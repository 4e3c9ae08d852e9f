"""The lazy arrays that a traced function works on. They follow NumPy's protocols, and are computed on demand."""

import contextlib
import dis
import math
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from sol._core.config import config
from sol._core.program.arrays import Array, DType, short_name
from sol._core.program.refusals import Unsupported
from sol._core.trees import Form, flatten, rebuild

from .memory import Memory, Place
from .plans import Plans, Step
from .trace import Recipe, Trace

# The tracing rule for each NumPy function. If a rule raises, NumPy runs the call.
RULES: dict[Any, Callable[..., Any]] = {}
_METHODS = """all any argmax argmin argsort clip cumprod cumsum dot max mean min prod ravel repeat round squeeze std
sum swapaxes take var"""

# These return a 0-d array where other functions return a scalar. So do the functions that make a view.
_KEEPING_ARRAYS: Any = (np.where, np.tensordot, np.copy, np.full_like, np.zeros_like, np.ones_like, np.empty_like)
_STORES = {dis.opmap[name] for name in ("STORE_SUBSCR", "STORE_SLICE") if name in dis.opmap}
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_COMPARISONS = "lt le eq ne gt ge"
_SHARING_NOTHING = (type(None), int, float, complex, str, bytes, np.generic, np.dtype)


def _astype(array: Any, /, *args: Any, **kwargs: Any) -> Any:
    return array.astype(*args, **kwargs)


def _copy(array: Any, /, *args: Any, **kwargs: Any) -> Any:
    return array.copy(*args, **kwargs)


_CONVERSIONS: Any = (_astype, _copy, np.astype)


class Run(Trace):
    """One call of a traced function."""

    def __init__(self, plans: Plans, verifies: bool = True, is_one_plan: bool = False) -> None:
        super().__init__(plans, verifies)
        self.memory = Memory(self, is_one_plan)
        self.over = False

    def end(self) -> None:
        """Ends the trace. Arrays that the function has kept get real memory, and act as plain ones afterwards."""
        try:
            with contextlib.suppress(Exception):  # Then the function has raised already, or its results have.
                self.memory.close()
        finally:
            self.over = True
            self.forget()


def is_array(value: Any) -> bool:
    return type(value) is Lazy or type(value) is np.ndarray


def _by_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self.typed(self.trace.memory.read(self.place)), *args)


class Lazy(np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("__weakref__", "is_scalar", "place", "trace")

    def __init__(self, trace: Run, value: int, shape: tuple[int, ...], dtype: DType) -> None:
        self.trace = trace
        self.place = Place(value, shape, dtype)
        self.is_scalar = False  # Whether it stands for a NumPy scalar, which is immutable.
        trace.memory.add(self)

    @classmethod
    def of(cls, trace: Run, array: Array, role: str) -> "Lazy":
        """A Lazy with the array's values."""
        return cls(trace, trace.input(array, role), array.shape, array.dtype)

    @classmethod
    def over(cls, trace: Run, array: Array, role: str) -> "Lazy":
        """A Lazy that shares the array's memory."""
        lazy = cls.of(trace, array, role)
        lazy.place.memory = array
        return lazy

    @property
    def id(self) -> int:
        return self.place.id

    @property
    def dtype(self) -> DType:
        return self.place.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.place.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        with self.trace.memory.opened([self.place]):
            (view := np.asarray(self.plain).view()).shape = shape
        self.place = Place(self.trace.input(view, "argument"), view.shape, view.dtype, view)

    @property
    def plain(self) -> Any:
        """The real array or scalar. Only valid once it has memory."""
        if self.place.memory is None:
            raise Unsupported("the call that made this array has failed")
        return self.typed(self.place.memory)

    def typed(self, array: Array) -> Any:
        return array[()] if self.is_scalar else array

    def then(self, op: str, *others: "Lazy | int", shape: Any = None, dtype: Any = None, **attributes: Any) -> "Lazy":
        """Adds one of the plugin's operators. The result has this array's shape and dtype unless others are given."""
        short_name(dtype := self.dtype if dtype is None else np.dtype(dtype))
        operands = (self.id, *[each if isinstance(each, int) else each.id for each in others])
        shape = self.shape if shape is None else tuple(shape)
        return Lazy(self.trace, self.trace.add(Step(op, operands, tuple(attributes.items())), len(shape)), shape, dtype)

    def viewed_as(self, view: "Lazy") -> "Lazy":
        """Marks `view` as a view of this array. `apply` then records the call that remakes it."""
        if view is not self and not self.is_scalar:
            view.place.base = self.place
        return view

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return apply(function, RULES.get(function), args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        target: Any = kwargs["out"][0] if len(kwargs.get("out", ())) == 1 else None
        if type(target) is Lazy and target.is_scalar and args[0] is target:
            return function(*args)
        if is_array(target) and len(kwargs) == 1 and function in RULES and not self.trace.over:
            result = function(*args)
            if result.shape == target.shape and np.can_cast(result.dtype, target.dtype, "same_kind"):
                result = result.astype(target.dtype, copy=False)
                _overwrite(self.trace, target, result)
                return target
            del result
        return apply(function, RULES.get(function), args, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        def asarray(array: Array) -> _Escaped:
            return _Escaped(np.array(array, dtype, copy=copy))

        return apply(asarray, None, (self,), {}, reason="it takes the array out of the trace").array  # type: ignore[no-any-return]

    def __getitem__(self, key: Any) -> Any:
        return apply(operator.getitem, RULES[operator.getitem], (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        # Native code that takes it for a list swaps rows through views, and so loses one.
        caller = sys._getframe(1)
        if self.ndim > 1 and caller.f_code.co_code[caller.f_lasti] not in _STORES and not self.trace.over:
            raise TypeError("native code, such as `shuffle`, sets the items of an array")
        if covers_all(self, key, value) and not self.trace.over:
            _overwrite(self.trace, self, apply(assigned, RULES[assigned], (self, key, value), {}))
        else:
            reason = "only the whole of an array, or a mask of it, can be set"
            apply(operator.setitem, None, (self, key, value), {}, reason=reason)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS.split():
            return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)
        if self.is_scalar and not name.startswith("__"):
            return getattr(_value_of(self), name)
        if name.startswith("__") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if callable(member := getattr(np.ndarray, name)):
            return lambda *args, **kwargs: apply(member, None, (self, *args), kwargs)
        return apply(member.__get__, None, (self,), {}, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type if self.is_scalar else np.ndarray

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
        return apply(_astype, RULES[np.ndarray.astype], (self, dtype), kwargs)

    def copy(self, *args: Any, **kwargs: Any) -> Any:
        return apply(_copy, RULES[np.ndarray.copy], (self, *args), kwargs)

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        return np.ravel(self, *args, **kwargs).copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __len__(self) -> int:
        return len(ghost(self.shape))

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __buffer__(self, _flags: int) -> memoryview:
        return self.__array__().data

    __copy__ = copy
    __hash__, __complex__ = _by_value(hash), _by_value(complex)
    __reduce_ex__ = _by_value(lambda x, n: x.__reduce_ex__(n))
    __bool__, __int__, __float__, __index__ = map(_by_value, (bool, int, float, operator.index))
    __repr__, __str__, __format__, __round__ = _by_value(repr), _by_value(str), _by_value(format), _by_value(round)
    item, tolist = _by_value(lambda x, *at: x.item(*at)), _by_value(lambda x: x.tolist())


def _yielding(name: str) -> Callable[[Lazy, Any], Any]:
    """An operand of another class, such as a sparse matrix, may take the operator over from a real array."""
    own, plain = getattr(np.lib.mixins.NDArrayOperatorsMixin, name), getattr(operator, name)

    def method(self: Lazy, other: Any) -> Any:
        if is_array(other) or isinstance(other, (int, float, complex, list, tuple, np.generic)):
            return own(self, other)
        return apply(plain, None, (self, other), {}, reason=f"an operand is a {type(other).__name__}")

    return method


for _name in (*_COMPARISONS.split(), *_OPERATORS.split(), *[f"i{each}" for each in _OPERATORS.split()]):
    setattr(Lazy, f"__{_name}__", _yielding(f"__{_name}__"))


def ghost(shape: Any) -> Array:
    """An array of that shape with zero-size elements, on which NumPy computes result shapes at no cost."""
    return np.empty(shape, _NOTHING)


_NOTHING = np.dtype([])


class _Escaped:
    """Keeps a result out of the trace."""

    def __init__(self, array: Array) -> None:
        self.array = array


def covers_all(array: Lazy, key: Any, value: Any) -> bool:
    """Whether an assignment amounts to an elementwise operation."""
    if isinstance(key, np.ndarray) and key.dtype == bool and key.shape == array.shape and np.ndim(value) == 0:
        return True
    return key is ... or (isinstance(key, slice) and key == slice(None) and bool(array.shape))


def assigned(array: Array, key: Any, value: Any) -> Array:
    (result := np.array(array))[key] = value
    return result


def _overwrite(trace: Run, target: Any, value: Any) -> None:
    memory = trace.memory
    is_traced = type(target) is Lazy and target.trace is trace
    if is_traced and memory.is_private(target.place):
        number = value.id if type(value) is Lazy else trace.input(np.array(value), "argument")
        target.place = Place(number, target.shape, target.dtype)
        return
    if memory.is_one_plan:
        raise Unsupported("it writes to an array that has views, or that it has not made")
    with memory.opened([target.place] if is_traced else []):
        values = memory.read(value.place) if type(value) is Lazy else value
        np.copyto(target.plain if type(target) is Lazy else target, values)


def _minds_errors() -> bool:
    """Whether a floating-point error would do more than print a warning. Kernels do not notice those."""
    modes = set(np.geterr().values())
    if "warn" in modes:
        for action, message, category, module, _ in warnings.filters:
            if issubclass(RuntimeWarning, category) and message is None and module is None:
                return action == "error" or not modes <= {"warn", "ignore"}
    return not modes <= {"warn", "ignore"}


def apply(
    function: Callable[..., Any],
    rule: Callable[..., Any] | None,
    args: Any,
    kwargs: Any,
    name: str = "",
    reason: str = "SOL lacks this function",
) -> Any:
    arrays, form = flatten((args, kwargs), is_array)
    trace = next((x.trace for x in arrays if type(x) is Lazy and not x.trace.over), None)
    # A Lazy from an earlier call acts as a plain array.
    arrays = [x.plain if type(x) is Lazy and x.trace is not trace else x for x in arrays]
    if trace is None:
        return _called(function, form, arrays)
    if rule is not None and kwargs.get("out") is not None:
        reason = "it writes to its `out`"
    elif rule is not None and _minds_errors():
        reason = "floating-point errors are set to raise or to be handled"
    elif rule is not None:
        try:
            result = _by_rule(trace, function, rule, form, arrays)
        except Unsupported as error:
            reason = str(error)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
            reason = "this form of it is not supported"  # Or it is wrong, which NumPy will say.
        else:
            if trace.memory.is_overdue:
                trace.memory.settle()
            return result
    name = name or (function.__name__[1:] if function in (_astype, _copy) else function.__name__)
    if trace.watched:
        raise Unsupported(f"no gradient passes through {name}: {reason}")
    result = _by_numpy(trace, function, form, arrays)
    trace.fallbacks[name, reason] += 1
    return result


def _called(function: Callable[..., Any], form: Form, arrays: list[Any]) -> Any:
    args, kwargs = rebuild(form, arrays)
    return function(*args, **kwargs)


def _operand_for(trace: Run, x: Any) -> Any:
    """An operand that keeps its values until the operation is computed."""
    if type(x) is np.ndarray:
        return trace.memory.steady(x, config["freeze"])
    if type(x) is Lazy and trace.memory.is_exposed(x.place):
        return Lazy.of(trace, trace.memory.steady(x.plain, is_frozen=False), "argument")
    return x


def _by_rule(trace: Run, function: Callable[..., Any], rule: Callable[..., Any], form: Form, arrays: list[Any]) -> Any:
    operands, first = [_operand_for(trace, x) for x in arrays], len(trace.values)
    result = _called(rule, form, operands)
    if given := [array for array, operand in zip(arrays, operands, strict=True) if operand is result]:
        return given[0]
    if type(result) is not Lazy:
        return result
    if result.id >= first:
        trace.recipes[result.id] = Recipe(function, form, [x.id if type(x) is Lazy else x for x in operands])
    base = operands[0].place if type(operands[0]) is Lazy else None
    if base is None or not _is_view_of(result.place, base):
        result.place.base = None
        keeps_array = function in _KEEPING_ARRAYS or (function in _CONVERSIONS and not operands[0].is_scalar)
        result.is_scalar = not result.shape and not keeps_array
        return result
    others = operands[1:]

    def remake(memory: Array) -> Any:
        return _called(function, form, [memory, *(_value_of(x) if type(x) is Lazy else x for x in others)])

    if operands[0] is not arrays[0]:
        return Lazy.over(trace, remake(arrays[0].plain), "argument")
    result.place.base, result.place.remake = base, remake
    return result


def _is_view_of(place: Place, base: Place) -> bool:
    while place.base is not None and place.base is not base:
        place = place.base
    return place.base is base


_value_of = _by_value(lambda value: value)


def _by_numpy(trace: Run, function: Callable[..., Any], form: Form, arrays: list[Any]) -> Any:
    """Runs the call in NumPy on real memory, so that it may write to its operands, and return views of them."""
    traced = [x for x in arrays if type(x) is Lazy]
    with trace.memory.opened(x.place for x in traced):
        made = _called(function, form, [x.plain if type(x) is Lazy else x for x in arrays])
        results, shape = flatten(made, lambda x: not isinstance(x, (list, tuple, dict, *_SHARING_NOTHING)))
        known = {id(x.place.memory): x for x in traced} | {id(x): x for x in arrays if type(x) is not Lazy}
        results = [known[id(x)] if id(x) in known else _taken_back(trace, x, arrays) for x in results]
        for x in traced if any(type(each) is not Lazy for each in results) else ():
            trace.memory.expose(np.asarray(x.plain))
    return rebuild(shape, results)


def _taken_back(trace: Run, result: Any, operands: list[Any]) -> Any:
    if type(result) is not np.ndarray or result.dtype.kind not in "biuf" or result.itemsize > 8:
        return result
    if any(type(x) is np.ndarray and np.may_share_memory(x, result) for x in operands):
        trace.memory.expose(result)
    return Lazy.over(trace, result, "argument")
