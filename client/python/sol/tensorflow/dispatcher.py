"""Finds the trace for each call of one function, and runs it in place of the function."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from sol import _native
from sol._core.config import config
from sol._core.explanation import Explanation
from sol._core.guards.conditions import Conditions
from sol._core.program.refusals import Unsupported
from sol._core.trees import Form, flatten

from . import modes
from .host import array_of, as_the_caller_would, is_recording, is_tensor, spec_of, unconverted
from .results import notes_of
from .trace import Trace
from .tracing import Subject, Traced, is_tracing, result_shapes, trace_for

_MOST_KINDS = 64
_MOST_TRACES = 16  # Of one kind.
# A kind of call is retraced for up to this many changes of Python's state, and once more per _CALLS_PER_MISS calls.
_MOST_MISSES = 8
_CALLS_PER_MISS = 200


class _Compiled(BaseException):
    pass


@dataclass
class _Kind:
    traces: list[Traced] = field(default_factory=list)
    misses: float = 0
    is_unsettled: bool = False  # Whether its latest trace was.


class Dispatcher:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._kinds: dict[Any, _Kind] = {}
        self._lock = threading.RLock()
        self._example = False

    @unconverted
    def call(self, args: Sequence[Any], kwargs: dict[str, Any], state: Any = None) -> Any:
        """`state` is what the function's graph depends on, and no guard covers."""
        function, refusals = self._subject.function, self._subject.refusals
        if modes.is_saving() or is_tracing():
            return as_the_caller_would(function)(*args, **kwargs)
        try:
            if (reason := modes.obstacle()) is not None:
                raise Unsupported(reason)
            found, form = flatten((args, kwargs), _is_argument)
            noted, notes = flatten(list(map(notes_of, found)), _is_argument)
            tensors = list(map(tf.convert_to_tensor, found + noted))
            form = _with_notes(form, notes)
            trace, mode = self.find(form, tensors, state), modes.current_mode()
            if (reason := trace.obstacle_to_gradients(tensors)) is not None:
                raise Unsupported(reason)
            if self._example:
                trace.compile(list(map(array_of, tensors)), config.planning.freezes, mode)
                raise _Compiled
        except _native.Error as error:
            if self._example:
                refusals.report(error, "cannot be compiled from its examples")
                raise _Compiled from None
            refusals.count(error)
        else:
            outputs, in_graph = trace.apply(tensors, mode), not tf.executing_eagerly()
            if in_graph and trace.has_open_sizes() and (specs := list(map(spec_of, tensors))) != trace.specs:
                for output, shape in zip(outputs, result_shapes(self._subject, form, specs), strict=False):
                    output.set_shape(shape)
            return trace.results.packed(outputs, tensors, in_graph or is_recording())
        return as_the_caller_would(function)(*args, **kwargs)

    @contextlib.contextmanager
    def only_compiling(self) -> Iterator[None]:
        """The block ends at its first call, once that has its plans."""
        self._example = True
        try:
            yield
        except _Compiled:
            pass
        finally:
            self._example = False

    def find_bare(self, form: Form, tensors: Sequence[Any]) -> Trace:
        """Like `find`, for plain arrays, which carry none of Keras's attributes."""
        return self.find(_with_notes(form, flatten([], _is_argument)[1]), tensors, None)

    def find(self, form: Form, tensors: Sequence[Any], state: Any) -> Trace:
        shapes = [tf.TensorShape(x.shape) for x in tensors]
        if any(shape.rank is None for shape in shapes):
            raise Unsupported("an argument's rank is not known")
        try:
            hash(key := (_keyed(form), tuple([(x.dtype, len(x.shape)) for x in tensors]), state))
        except TypeError as error:
            raise Unsupported(f"an argument is no plain tensor or value: {error}") from None
        with self._lock:
            kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind())
            kind.misses = max(kind.misses - 1 / _CALLS_PER_MISS, 0)
            if (traced := next((each for each in reversed(kind.traces) if each.fits(shapes)), None)) is None:
                exact = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, tensors, strict=True)]
                traced = self._add(kind, form, exact)
                if len(self._kinds) > _MOST_KINDS:
                    del self._kinds[next(iter(self._kinds))]
        return traced.usable()

    def variables(self) -> tuple[Any, ...]:
        """The variables that calls have used so far."""
        return tuple({id(variable): variable for trace in self._traces() for variable in trace.variables}.values())

    def explain(self) -> Explanation:
        reports, refusals = [report for trace in self._traces() for report in trace.reports()], self._subject.refusals
        return Explanation(
            refusals.name,
            reports,
            [],
            dict(refusals.reasons),
            "TensorFlow",
            quantization=[*self._subject.options.quantization.reports.values()],
        )

    def _traces(self) -> list[Trace]:
        return [each.trace for kind in list(self._kinds.values()) for each in kind.traces if type(each.trace) is Trace]

    def _add(self, kind: _Kind, form: Form, exact: list[Any]) -> Traced:
        """Adds a trace. The batch and any size that has changed are left open, if the function allows that."""
        before = kind.traces[-1].specs if kind.traces else exact
        if tf.executing_eagerly() and all(a.is_subtype_of(b) for a, b in zip(exact, before, strict=True)):
            if kind.misses > _MOST_MISSES - 1:
                raise Unsupported("the Python state that it reads keeps changing")
            kind.misses += 1
        loose = [tf.TensorSpec(_loosened(a.shape, b.shape), a.dtype) for a, b in zip(exact, before, strict=True)]
        traced = trace_for(self._subject, form, (loose, exact), self._example)
        if traced.is_unsettled and kind.is_unsettled:
            traced.is_unsettled, traced.conditions, traced.is_for_graphs = False, Conditions(), False
        kind.is_unsettled = traced.is_unsettled and not self._example
        kind.traces = [*kind.traces[-_MOST_TRACES:], traced]
        return traced


def _is_argument(value: Any) -> bool:
    return is_tensor(value) and not isinstance(value, tf.Variable)


def _with_notes(form: Form, notes: Form) -> Form:
    """The form of the arguments, the keyword arguments, and Keras's attributes on each tensor among them."""
    assert form is not None
    return tuple, None, (*form[2], notes)


def _loosened(shape: Any, before: Any) -> list[int | None]:
    return [size if axis and size == old else None for axis, (size, old) in enumerate(zip(shape, before, strict=True))]


def _keyed(form: Form) -> Any:
    """The form as a hashable key, in which a variable counts by its identity."""
    if form is None:
        return None
    if len(form) == 3:
        return form[0], form[1], tuple(map(_keyed, form[2]))
    if tf.is_tensor(form[1]) and not isinstance(form[1], tf.Variable):
        raise Unsupported("sparse and ragged tensors are not supported")
    return form[1].ref() if isinstance(form[1], tf.Variable) else form
