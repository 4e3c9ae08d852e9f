"""Finds the trace for each call of one function, and runs it in place of the function."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph

from .. import _native
from .._config import config
from .._explain import Explanation
from .._options import Options
from ..flow.refusals import Refusals, Unsupported
from ..flow.runner import Mode
from ..flow.trees import Form, flatten, rebuild
from . import modes
from .bridge import Operation, array_of, is_recording, unconverted
from .trace import Trace

_MOST_KINDS = 64
_MOST_TRACES = 16  # Of one kind.


def is_tensor(value: Any) -> bool:
    return isinstance(value, (tf.Tensor, tf.Variable, np.ndarray, np.generic))


class _Compiled(BaseException):
    pass


@dataclass
class Traced:
    specs: list[Any]
    trace: Trace | str = ""  # Or why there is none.
    result: Any = None  # With a TensorSpec in place of each tensor.
    operations: dict[tuple[str, bool, Mode], Operation] = field(default_factory=dict)

    def packed(self, tensors: Sequence[Any]) -> Any:
        rest = iter(tensors)
        return tf.nest.map_structure(lambda x: next(rest) if isinstance(x, tf.TensorSpec) else x, self.result)


class Dispatcher:
    def __init__(self, function: Callable[..., Any], name: str, options: Options) -> None:
        self.function = function
        self.refusals = Refusals(name, "TensorFlow")
        self._options = options
        self._kinds: dict[Any, list[Traced]] = {}
        self._lock = threading.RLock()
        self._example = False

    @unconverted
    def call(self, args: Sequence[Any], kwargs: dict[str, Any], state: Any = None) -> Any:
        """`state` is all else that the function's graph depends on."""
        if modes.is_saving() or _tracing.depth:
            return self.function(*args, **kwargs)
        try:
            if (reason := modes.obstacle()) is not None:
                raise Unsupported(reason)
            found, form = flatten((args, kwargs), lambda x: is_tensor(x) and not isinstance(x, tf.Variable))
            tensors = list(map(tf.convert_to_tensor, found))
            traced, trace = self.find(form, tensors, state)
            mode = modes.current_mode()
            if trace.custom_gradient is not None and is_recording():
                raise Unsupported(f"{trace.custom_gradient!r} has a custom gradient")
            if self._example:
                trace.compile(list(map(array_of, tensors)), config["freeze"], mode)
                raise _Compiled
        except _native.Error as error:
            if self._example:
                self.refusals.report(error, "cannot be compiled from its examples")
                raise _Compiled from None
            self.refusals.count(error)
        else:
            return traced.packed(self._run(traced, trace, tensors, mode))
        return self.function(*args, **kwargs)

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

    def find(self, form: Form, tensors: Sequence[Any], state: Any) -> tuple[Traced, Trace]:
        shapes = [tf.TensorShape(x.shape) for x in tensors]
        if any(shape.rank is None for shape in shapes):
            raise Unsupported("an argument's rank is not known")
        try:
            hash(key := (_keyed(form), tuple([(x.dtype, len(x.shape)) for x in tensors]), state))
        except TypeError as error:
            raise Unsupported(f"an argument is no plain tensor or value: {error}") from None
        with self._lock:
            known = self._kinds.setdefault(key, [])
            fitting = (
                each for each in known if all(s.is_subtype_of(t.shape) for s, t in zip(shapes, each.specs, strict=True))
            )
            if (traced := next(fitting, None)) is None:
                exact = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, tensors, strict=True)]
                traced = self._traced(form, exact, known[-1].specs if known else exact)
                known[:] = [*known[-_MOST_TRACES:], traced]
                if len(self._kinds) > _MOST_KINDS:
                    del self._kinds[next(iter(self._kinds))]
        if isinstance(traced.trace, str) or traced.trace.refusal is not None:
            raise Unsupported(traced.trace if isinstance(traced.trace, str) else str(traced.trace.refusal))
        return traced, traced.trace

    def variables(self) -> tuple[Any, ...]:
        """Those that calls have used so far."""
        return tuple({id(variable): variable for trace in self._traces() for variable in trace.variables}.values())

    def explain(self) -> Explanation:
        reports = [report for trace in self._traces() for report in trace.reports()]
        return Explanation(self.refusals.name, reports, [], dict(self.refusals.reasons), "TensorFlow")

    def _traces(self) -> list[Trace]:
        return [each.trace for known in list(self._kinds.values()) for each in known if isinstance(each.trace, Trace)]

    def _run(self, traced: Traced, trace: Trace, tensors: list[Any], mode: Mode) -> list[Any]:
        recording = is_recording()
        frozen = config["freeze"] and not recording
        run = trace.run if modes.can_stand_in() else trace.run_alone
        if (operation := traced.operations.get(key := (run.__name__, frozen, mode))) is None:
            operation = traced.operations[key] = Operation(functools.partial(run, frozen, mode), trace.outputs)
        values = trace.read(frozen, recording)
        learnable = [True] * len(tensors) + (
            [False] * len(values) if frozen else [v.trainable for v in trace.variables]
        )
        seed = tf.random.uniform((), maxval=2**62, dtype=tf.int64) if trace.draws else None
        outputs = operation.apply(tensors + values, learnable, seed)
        for position, value in zip(trace.written, outputs[len(outputs) - len(trace.written) :], strict=True):
            trace.variables[position].assign(value)
        return outputs

    def _traced(self, form: Form, exact: list[Any], before: list[Any]) -> Traced:
        """The batch is left open, and so is any size that has changed, if the function can do without them."""
        loose = [
            tf.TensorSpec(
                [
                    size if axis and size == old else None
                    for axis, (size, old) in enumerate(zip(a.shape, b.shape, strict=True))
                ],
                a.dtype,
            )
            for a, b in zip(exact, before, strict=True)
        ]
        for specs in (loose, exact):
            traced = Traced(specs)
            try:
                traced.trace = Trace(self._flattened(form, traced), specs, self.refusals, self._options)
            except _native.Error as error:
                traced.trace = str(error)
            except Exception as error:  # If the fault is the caller's, the function raises again when it runs.
                traced.trace = f"TensorFlow cannot trace it: {' '.join(str(error).split())[-300:]}"
                continue
            break
        return traced

    def _flattened(self, form: Form, traced: Traced) -> Callable[..., list[Any]]:
        @unconverted
        def flat(*tensors: Any) -> list[Any]:
            _tracing.depth += 1
            try:
                args, kwargs = rebuild(form, tensors)
                result = _converted(self.function)(*args, **kwargs)
            finally:
                _tracing.depth -= 1
            leaves = [tf.convert_to_tensor(x) if is_tensor(x) else x for x in tf.nest.flatten(result)]
            if any((tf.is_tensor(x) and not isinstance(x, tf.Tensor)) or isinstance(x, tf.TensorArray) for x in leaves):
                raise Unsupported("it returns a tensor that is sparse, ragged or a list")
            specs = [tf.TensorSpec(x.shape, x.dtype) if isinstance(x, tf.Tensor) else x for x in leaves]
            traced.result = tf.nest.pack_sequence_as(result, specs)
            return [x for x in leaves if isinstance(x, tf.Tensor)]

        return flat


class _Tracing(threading.local):
    depth = 0  # An optimized model inside another becomes part of that.


_tracing = _Tracing()


def _converted(function: Callable[..., Any]) -> Any:
    """As tf.function does, so that Python's `if` and `for` work on tensors."""
    return autograph.tf_convert(function, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))


def _keyed(form: Form) -> Any:
    """A variable counts by its identity."""
    if form is None:
        return None
    if len(form) == 3:
        return form[0], form[1], tuple(map(_keyed, form[2]))
    if tf.is_tensor(form[1]) and not isinstance(form[1], tf.Variable):
        raise Unsupported("sparse and ragged tensors are not supported")
    return form[1].ref() if isinstance(form[1], tf.Variable) else form
