"""A TensorFlow or Keras model as other frameworks see it."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from sol import _native
from sol._core.config import config
from sol._core.explanation import Explanation
from sol._core.options import Options
from sol._core.program.arrays import Array, converted, is_float
from sol._core.program.refusals import Refusals
from sol._core.program.runner import rearranged
from sol._core.program.source import ForeignCall, Outcome, Source, Weight
from sol._core.trees import Form, flatten, rebuild

from .dispatcher import Dispatcher
from .host import is_tensor
from .models import declared_inputs, is_keras
from .modes import current_mode
from .modules import Module, name_of
from .tracing import Subject


def _takes_training(model: Any) -> bool:
    try:
        return is_keras(model) or "training" in inspect.signature(model).parameters
    except (TypeError, ValueError):
        return False


def _plain(variable: Any) -> Any:
    return variable if isinstance(variable, tf.Variable) else variable.value


class TensorFlowSource(Source):
    def __init__(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any], options: Options) -> None:
        model = model.original if isinstance(model, Module) else model
        self.name = name_of(model)
        self._takes_training = _takes_training(model)
        subject = Subject(model, model, Refusals(self.name, "TensorFlow"), options, is_foreign=True)
        self._dispatcher = Dispatcher(subject)
        self._ports = (declared_inputs(model) or ([], None))[0]
        if args or kwargs:  # That makes the variables, and finds those of a function.
            tensors, form = flatten((args, kwargs), is_tensor)
            dtype = next((np.dtype(tf.as_dtype(v.dtype).as_numpy_dtype) for v in self._found_in(model)[:1]), None)
            arrays = self._converted(list(map(np.asarray, tensors)), dtype if dtype and is_float(dtype) else None)
            self._dispatcher.find_bare(self._form_of(form, len(arrays), False), arrays)
        elif is_keras(model) and not model.built:
            raise _native.Error(f"{self.name} has no weights yet; build it, or give example inputs")
        self._variables = [*getattr(model, "variables", ()), *self._found_in(model), *self._dispatcher.variables()]
        self._variables = list({id(_plain(each).handle): each for each in reversed(self._variables)}.values())[::-1]
        self._places = {id(_plain(each).handle): place for place, each in enumerate(self._variables)}

    def weights(self) -> list[Weight]:
        return [
            Weight(getattr(each, "path", each.name).removesuffix(":0"), np.asarray(each.numpy()), each.trainable)
            for each in self._variables
        ]

    def run(self, call: ForeignCall) -> Outcome:
        inputs = self._converted(call.inputs, next((x.dtype for x in call.weights if is_float(x.dtype)), None))
        trace = self._dispatcher.find_bare(self._form_of(call.form, len(inputs), call.training), inputs)
        places = [self._places.get(id(variable.handle)) for variable in trace.variables]
        if strays := [v.name for v, place in zip(trace.variables, places, strict=True) if place is None]:
            raise _native.Error(f"{self.name} uses variables that it did not show, {strays}; give example inputs")
        origins = [*range(len(inputs)), *[len(inputs) + place for place in places if place is not None]]
        given = [*inputs, *call.weights]
        wanted = [call.wanted[origin] for origin in origins] if call.wanted else []
        frozen = config.planning.precision.quantizes
        outputs, backward = trace.run(frozen, current_mode(), [given[origin] for origin in origins], wanted, call.seed)
        count = len(outputs) - len(trace.written)
        updates = {
            origins[len(inputs) + i] - len(inputs): x for i, x in zip(trace.written, outputs[count:], strict=True)
        }
        # Dicts may come in another order than their tensors did.
        order, form = flatten(trace.results.packed(list(map(np.array, range(count)))), is_tensor)
        to_given = rearranged(backward, origins, range(len(given)))

        def pull(cotangents: Sequence[Array | None], stays: bool) -> list[Array | None]:
            seeds = dict(zip(map(int, order), cotangents, strict=True))
            return to_given(list(map(seeds.get, range(count))), stays)

        return Outcome(form, [outputs[int(i)] for i in order], pull if backward else None, updates)

    def explain(self) -> Explanation:
        return self._dispatcher.explain()

    def _form_of(self, form: Form, count: int, training: bool) -> Form:
        if not self._takes_training:
            return form
        args, kwargs = rebuild(form, [np.empty(0)] * count)
        return flatten((args, kwargs | {"training": training}), lambda x: isinstance(x, np.ndarray))[1]

    def _converted(self, arrays: list[Array], dtype: Any) -> list[Array]:
        if len({port.dtype for port in self._ports}) == 1:
            return [converted(x, self._ports[0].dtype, self._ports[0].name) for x in arrays]
        dtype = next((port.dtype for port in self._ports if is_float(port.dtype)), dtype)
        return [x.astype(dtype, copy=False) if dtype and is_float(x.dtype) else x for x in arrays]

    @staticmethod
    def _found_in(model: Any) -> list[Any]:
        """The variables of a loaded model, of a concrete function, or of a function that has a signature."""
        if getattr(model, "input_signature", None) is not None:
            return list(model.get_concrete_function().variables)
        if is_keras(model) or not isinstance(model, tf.__internal__.tracking.Trackable):
            return []
        return [each for each in tf.train.TrackableView(model).descendants() if isinstance(each, tf.Variable)]
