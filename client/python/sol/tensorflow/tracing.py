"""Runs a function's Python to get a trace, and decides whether that may stand for it."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph

from sol import _native
from sol._core.guards.conditions import Conditions
from sol._core.guards.watch import Abandoned
from sol._core.options import Options
from sol._core.program.refusals import NotYet, Refusals, Unsupported
from sol._core.trees import Form, rebuild

from .guards import TracingWatch
from .host import unconverted
from .results import Results, put_notes
from .trace import Trace


class Subject(NamedTuple):
    function: Callable[..., Any]
    model: Any  # The root from which its state is reached.
    refusals: Refusals
    options: Options
    is_foreign: bool = False  # Another framework gets it as it is traced, and cannot run its Python.


@dataclass
class Traced:
    specs: list[Any]
    conditions: Conditions | None = field(default_factory=Conditions)  # None if it is right for one call only.
    trace: Trace | str = ""  # Or why there is none.
    is_unsettled: bool = False  # The function has changed Python's state, which it may do in its first call only.
    is_for_graphs: bool = True  # False for a refusal that is due to the function's effects.

    def fits(self, shapes: Sequence[Any]) -> bool:
        if not (self.is_for_graphs or tf.executing_eagerly()):
            return False
        fitting = all(shape.is_subtype_of(spec.shape) for shape, spec in zip(shapes, self.specs, strict=True))
        return fitting and self.conditions is not None and self.conditions.hold()

    def usable(self) -> Trace:
        if isinstance(self.trace, str):
            kind = NotYet if self.is_unsettled else Unsupported
            raise kind(self.trace)
        if self.trace.refusal is not None:
            raise Unsupported(str(self.trace.refusal))
        return self.trace


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


def is_tracing() -> bool:
    """Whether this thread is tracing a model. An optimized model inside it then becomes part of that trace."""
    return _nesting.depth > 0


def trace_for(subject: Subject, form: Form, attempts: Sequence[list[Any]], is_example: bool) -> Traced:
    """Traces the function with the first of the specs in `attempts` that TensorFlow accepts."""
    for specs in attempts:
        attempt = _Attempt(subject, form, is_example)
        try:
            return attempt.traced(specs)
        except Exception as error:  # If the fault is the caller's, the function raises again when it runs.
            failed = attempt.refused(specs, f"TensorFlow cannot trace it: {' '.join(str(error).split())[-300:]}")
    return failed


def result_shapes(subject: Subject, form: Form, specs: list[Any]) -> list[Any]:
    """The result shapes that TensorFlow infers for these arguments, without side effects. Empty if that fails."""
    with tf.init_scope():
        return _Attempt(subject, form, is_example=False).shapes(specs)


class _Attempt:
    def __init__(self, subject: Subject, form: Form, is_example: bool) -> None:
        self._subject = subject
        self._form = form
        self._is_example = is_example
        # A tf.function around the call runs its Python once too, so there its effects may stay.
        self._keeps_effects = not tf.executing_eagerly() and not is_example
        self._watch: TracingWatch | None = None
        self._results: Results

    def traced(self, specs: list[Any]) -> Traced:
        subject = self._subject
        try:
            with tf.init_scope():
                concrete = tf.function(self._run, autograph=False).get_concrete_function(*specs)
            trace = Trace(concrete, specs, self._results, subject.refusals, subject.options)
        except _native.Error as error:
            return self.refused(specs, str(error))
        except Abandoned:
            assert self._watch is not None
            if self._watch.lasting is not None:
                return replace(self.refused(specs, self._watch.lasting), is_for_graphs=False)
            self._watch.undo()
            return Traced(specs, None, "the model makes variables", is_unsettled=True)
        if (watch := self._watch) is None:
            return Traced(specs, trace=trace)
        changed, has_stored_tensors = watch.change()
        if changed is None and watch.lasting is None:
            return Traced(specs, None if watch.has_built else watch.guards(), trace)
        if (self._keeps_effects or watch.has_built) and not has_stored_tensors:
            return Traced(specs, None, trace)
        watch.undo()
        return Traced(specs, None, f"the model changes {changed}", is_unsettled=not self._keeps_effects)

    def shapes(self, specs: list[Any]) -> list[Any]:
        try:
            return [x.shape for x in tf.function(self._run, autograph=False).get_concrete_function(*specs).outputs]
        except (Abandoned, Exception):
            return []
        finally:
            if self._watch is not None:
                self._watch.undo()

    def refused(self, specs: list[Any], reason: str) -> Traced:
        if (watch := self._watch) is None:
            return Traced(specs, trace=reason)
        is_steady = watch.change()[0] is None
        watch.undo()
        return Traced(specs, watch.guards() if is_steady else Conditions(), reason)

    @unconverted
    def _run(self, *tensors: Any) -> list[Any]:
        subject = self._subject
        args, kwargs, notes = rebuild(self._form, tensors)
        for tensor, each in zip(tensors, notes, strict=False):
            put_notes(tensor, each)
        # As tf.function does, so that Python's `if` and `for` work on tensors.
        function = autograph.tf_convert(subject.function, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))
        if not subject.is_foreign:
            self._watch = TracingWatch(tensors, self._keeps_effects, may_create=self._is_example)
        _nesting.depth += 1
        try:
            with self._watch.tracing(subject.model, args, kwargs) if self._watch else contextlib.nullcontext():
                returned = function(*args, **kwargs)
        finally:
            _nesting.depth -= 1
        self._results = Results(returned, tensors, subject.is_foreign)
        return self._results.tensors
