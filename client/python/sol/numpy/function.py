"""Runs a function of NumPy arrays. Its Python runs in each call, so it needs no guards."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sol._core.explanation import Explanation, Fallback
from sol._core.options import Options
from sol._core.program.arrays import Array, converted, is_float, short_name
from sol._core.program.refusals import Refusals, Unsupported
from sol._core.program.runner import rearranged
from sol._core.program.source import ForeignCall, Outcome, Source, Weight
from sol._core.stats import count
from sol._core.trees import Form, flatten, rebuild

from . import arithmetic, shapes
from .captured import reachable_arrays, with_arrays
from .effects import Effects
from .kept import Keepers
from .lazy import Lazy, Run, is_array
from .plans import Plans

arithmetic.add_rules()
shapes.add_rules()


def _traced(trace: Run, arrays: Sequence[Array]) -> list[Lazy]:
    batch = next((x.shape[0] for x in arrays if x.ndim), None)
    return [Lazy.over(trace, x, "batch" if x.shape[:1] == (batch,) else "argument") for x in arrays]


def _needs_real_arrays(error: Exception) -> bool:
    """Whether native code may have rejected a traced array. If the fault is the caller's, NumPy will show it."""
    return isinstance(error, TypeError) or (isinstance(error, ValueError) and "read-only" in str(error))


class Function(Source):
    def __init__(self, function: Callable[..., Any], options: Options, is_one_plan: bool = False) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self.function = function
        self._is_one_plan = is_one_plan
        self._quantization = options.quantization
        self._plans = Plans(self.name, options)
        self._refusals = Refusals(self.name, "NumPy")
        self._fallbacks: Counter[tuple[str, str]] = Counter()
        self._untraceable: Unsupported | None = None
        self._has_effects: bool | None = False if is_one_plan else None  # None until a call has been watched.
        self._weights: list[Weight] = []
        self._keepers = Keepers()

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        arrays, form = flatten((args, kwargs), is_array)
        if any(type(x) is Lazy and not x.trace.over for x in arrays):  # It is part of a larger function.
            return self.function(*args, **kwargs)
        arrays = [x.plain if type(x) is Lazy else x for x in arrays]
        if (refusal := self._untraceable or _obstacle_in(arrays)) is None:
            trace = Run(self._plans, is_one_plan=self._is_one_plan)
            effects = Effects(self.function, (args, kwargs)) if self._has_effects is None else None
            try:
                result = self._trace(trace, form, arrays, effects.watching() if effects else contextlib.nullcontext())
            except (TypeError, ValueError) as error:
                if not _needs_real_arrays(error) or not self._takes_back(trace, effects):
                    raise
                refusal = Unsupported(f"it does not take traced arrays: {error}")
                result = self.function(*args, **kwargs)
                self._untraceable = refusal
                self._refusals.count(refusal)
                return result
            self._has_effects = effects.has_any() if effects else self._has_effects
            self._keepers.replace(trace.memory.holders())
            self._account(trace, is_example=False)
            return result
        result = self.function(*args, **kwargs)
        self._refusals.count(refusal)
        return result

    def prepare_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Compiles for example arguments, without side effects."""
        arrays, form = flatten((args, kwargs), is_array)
        trace, zeros = Run(self._plans, verifies=False), list(map(np.zeros_like, arrays))
        try:
            with np.errstate(all="ignore"):
                self._trace(trace, form, zeros, Effects(self.function, (args, kwargs)).rehearsing())
        except (Unsupported, TypeError) as error:
            self._refusals.report(error, "cannot be compiled from its examples")
        else:
            self._account(trace, is_example=True)

    def _trace(self, trace: Run, form: Form, arrays: list[Any], watch: contextlib.AbstractContextManager[None]) -> Any:
        given = [x for x in arrays if type(x) is np.ndarray]
        traced = iter(_traced(trace, given))
        args, kwargs = rebuild(form, [next(traced) if type(x) is np.ndarray else x for x in arrays])
        with watch:
            try:
                trace.memory.protect(given, () if self._is_one_plan else reachable_arrays(self.function))
                results, shape = flatten(self.function(*args, **kwargs), lambda x: type(x) is Lazy)
                trace.memory.settle()
                values = [x.typed(trace.memory.read(x.place)) for x in results if self._is_one_plan]
            finally:
                trace.end()
        return rebuild(shape, values if self._is_one_plan else [x.plain for x in results])

    def _takes_back(self, trace: Run, effects: Effects | None) -> bool:
        """Whether the call can be rerun in NumPy, after undoing its effects. If not, the next call is watched."""
        if effects is None:
            has_effects, self._has_effects = self._has_effects, None
            return not has_effects and not trace.memory.has_written
        if can := effects.can_be_undone():
            effects.undo()
        self._untraceable = None if can else Unsupported("it does not take traced arrays")
        return can

    def weights(self) -> list[Weight]:
        def note(name: str, array: Array) -> Array:
            self._weights.append(Weight(name, array, True))
            return array

        if not self._weights:
            with_arrays(self.function, note)
        return self._weights

    def run(self, call: ForeignCall) -> Outcome:
        dtype = next((x.dtype for x in call.weights), None)
        inputs = [converted(x, dtype, "input") if dtype and is_float(x.dtype) else x for x in call.inputs]
        trace = Run(self._plans, is_one_plan=True)
        try:
            given = _traced(trace, [x.view() for x in inputs])
            given += [Lazy.over(trace, x.view(), "parameter") for x in call.weights]
            ids = [x.id for x in given]
            trace.watched = {value for value, wanted in zip(ids, call.wanted, strict=False) if wanted}
            stand_ins = {id(w.array): x for w, x in zip(self.weights(), given[len(inputs) :], strict=True)}
            function = with_arrays(self.function, lambda _, array: stand_ins.get(id(array), array))
            args, kwargs = rebuild(call.form, given)
            made, form = flatten(function(*args, **kwargs), lambda x: isinstance(x, (np.ndarray, np.generic)))
            goals = [x.id if type(x) is Lazy else trace.input(np.asarray(x), "argument") for x in made]
            results, backward, order = trace.evaluate(goals, gradients=True)
        finally:
            trace.over = True
        self._account(trace, False)
        return Outcome(form, results, rearranged(backward, order, ids) if trace.watched else None)

    def explain(self) -> Explanation:
        fallbacks = [Fallback(name, reason, calls) for (name, reason), calls in self._fallbacks.items()]
        return Explanation(
            self.name,
            self._plans.reports(),
            fallbacks,
            dict(self._refusals.reasons),
            "NumPy",
            quantization=[*self._quantization.reports.values()],
        )

    def _account(self, trace: Run, is_example: bool) -> None:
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


def _obstacle_in(arrays: list[Any]) -> Unsupported | None:
    try:
        for array in arrays:
            short_name(array.dtype)
    except Unsupported as error:
        return error
    return None


def wrap(source: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    @functools.wraps(source.function, updated=())
    def fast(*args: Any, **kwargs: Any) -> Any:
        return source.call(args, kwargs)

    vars(fast).update(_sol_explain=source.explain, _sol_original=source.function)
    if args or kwargs:
        source.prepare_for(args, kwargs)
    return fast
