"""Runs a function of NumPy arrays. Its Python runs in each call, so it needs no guards."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._explain import Explanation, Fallback
from .._options import Options
from .._stats import count
from ..flow.arrays import Array, converted, is_float
from ..flow.refusals import Refusals, Unsupported
from ..flow.source import Call, Outcome, Source, Weight
from ..flow.trees import flatten, rebuild
from . import arithmetic, shapes
from .captured import with_arrays
from .lazy import Lazy, is_array
from .plans import Plans
from .trace import NeedsNumPy, Trace

arithmetic.add_rules()
shapes.add_rules()


def _traced(trace: Trace, arrays: Sequence[Array]) -> list[Lazy]:
    batch = next((x.shape[0] for x in arrays if x.ndim), None)
    return [Lazy.of(trace, trace.locked(x), "batch" if x.shape[:1] == (batch,) else "argument") for x in arrays]


class Function(Source):
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self.function = function
        self._plans = Plans(self.name, options)
        self._refusals = Refusals(self.name, "NumPy")
        self._fallbacks: Counter[tuple[str, str]] = Counter()
        self._untraceable: Unsupported | None = None
        self._weights: list[Weight] = []

    def call(self, args: Sequence[Any], kwargs: dict[str, Any], is_example: bool = False) -> Any:
        arrays, form = flatten((args, kwargs), is_array)
        if any(type(x) is Lazy and not x.trace.over for x in arrays):  # It is part of a larger function.
            return self.function(*args, **kwargs)
        refusal = self._untraceable
        if refusal is None:
            trace = Trace(self._plans, verifies=not is_example)
            try:
                traced = rebuild(
                    form, _traced(trace, [np.zeros_like(x) if is_example else np.asarray(x) for x in arrays])
                )
                results, shape = flatten(self.function(*traced[0], **traced[1]), lambda x: type(x) is Lazy)
                trace.settle()
            except Unsupported as error:
                refusal = error
            except TypeError as error:  # Native code may insist on real arrays.
                refusal = Unsupported(f"it does not take traced arrays: {error}")
            except (NeedsNumPy, ValueError) as error:
                if isinstance(error, ValueError) and "read-only" not in str(error):
                    raise
                reason = str(error) if isinstance(error, NeedsNumPy) else "it writes to an array that it has read"
                refusal = self._untraceable = Unsupported(reason)
            else:
                self._account(trace, is_example)
                return rebuild(shape, _distinct(results))
            finally:
                trace.end()
        if is_example:
            return self._refusals.report(refusal, "cannot be compiled from its examples")
        result = self.function(*args, **kwargs)  # If the fault is the caller's, this raises.
        self._refusals.count(refusal)
        return result

    def weights(self) -> list[Weight]:
        def note(name: str, array: Array) -> Array:
            self._weights.append(Weight(name, array, True))
            return array

        if not self._weights:
            with_arrays(self.function, note)
        return self._weights

    def run(self, call: Call) -> Outcome:
        dtype = next((x.dtype for x in call.weights), None)
        inputs = [converted(x, dtype, "input") if dtype and is_float(x.dtype) else x for x in call.inputs]
        trace = Trace(self._plans)
        try:
            given = _traced(trace, [x.view() for x in inputs])
            given += [Lazy.of(trace, x.view(), "parameter") for x in call.weights]
            ids = [x.id for x in given]
            trace.watched = {value for value, wanted in zip(ids, call.wanted, strict=False) if wanted}
            stand_ins = {id(w.array): x for w, x in zip(self.weights(), given[len(inputs) :], strict=True)}
            function = with_arrays(self.function, lambda _, array: stand_ins.get(id(array), array))
            args, kwargs = rebuild(call.form, given)
            made, form = flatten(function(*args, **kwargs), lambda x: isinstance(x, (np.ndarray, np.generic)))
            goals = [x.id if type(x) is Lazy else trace.input(np.asarray(x), "argument") for x in made]
            results, backward, order = trace.evaluate(goals, gradients=True)
        except NeedsNumPy as error:
            raise Unsupported(f"{self.name} cannot be traced: {error}") from None
        finally:
            trace.end()
        self._account(trace, False)

        def pull(cotangents: Sequence[Array | None], stays: bool) -> list[Array | None]:
            found = dict(zip(order, backward(cotangents, stays), strict=True)) if backward else {}
            return [found.get(value) for value in ids]

        return Outcome(form, results, pull if trace.watched else None)

    def explain(self) -> Explanation:
        fallbacks = [Fallback(name, reason, calls) for (name, reason), calls in self._fallbacks.items()]
        return Explanation(self.name, self._plans.reports(), fallbacks, dict(self._refusals.reasons), "NumPy")

    def _account(self, trace: Trace, is_example: bool) -> None:
        if trace.fallbacks:
            self._fallbacks |= trace.fallbacks
            listed = "; ".join(f"{name} ({reason})" for name, reason in trace.fallbacks)
            self._refusals.report(Unsupported(listed), "leaves functions to NumPy")
        if is_example and trace.refusal is not None:
            self._refusals.report(trace.refusal, "cannot be compiled from its examples")
        elif trace.refusal is not None:
            self._refusals.count(trace.refusal)
        elif not is_example and not trace.compiled:
            self._refusals.count(Unsupported("it computes nothing on traced arrays"))
        elif not is_example:
            count("compiled_calls")
            count("fallback_ops", trace.fallbacks.total())


def _distinct(results: list[Lazy]) -> list[Any]:
    """A copy has the id of its original, and must not have its memory."""
    owners: dict[int, Lazy] = {}
    arrays = []
    for x in results:
        array = x.trace.read(x.id)
        borrowed = owners.setdefault(x.id, x) is not x or (x.trace.is_given(array) and None not in x.family)
        arrays.append(array[()] if not x.shape else array.copy() if borrowed else array)
    return arrays


def wrap(source: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    @functools.wraps(source.function, updated=())
    def fast(*args: Any, **kwargs: Any) -> Any:
        return source.call(args, kwargs)

    vars(fast).update(_sol_explain=source.explain, _sol_original=source.function)
    if args or kwargs:
        with np.errstate(all="ignore"):
            source.call(args, kwargs, is_example=True)
    return fast
