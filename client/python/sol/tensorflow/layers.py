"""What sol.optimize returns for a Keras model or layer: an object of its class that shares all its attributes."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import keras
from keras.src.backend.common import stateless_scope

from sol._core.options import Options
from sol._core.program.refusals import Refusals
from sol._core.trees import flatten, rebuild

from .dispatcher import Dispatcher
from .host import is_tensor, unconverted
from .tracing import Subject

_STEPS = ("train_function", "test_function", "predict_function")
_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


class Compiled:
    """Runs a layer compiled. Keras passes losses and the mode implicitly; here they are arguments and results."""

    def __init__(self, layer: Any, options: Options) -> None:
        self.layer = layer
        self.dispatcher = Dispatcher(Subject(self._explicit, layer, Refusals(layer.name, "TensorFlow"), options))
        self.steps: dict[str, tuple[Any, Any]] = {}  # Each with the loss that it was made for.

    @unconverted
    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if stateless_scope.in_stateless_scope():  # Keras only works out shapes, or has other values for the variables.
            return self.layer.call(*args, **kwargs)
        context = tuple([item for item in vars(self.layer._get_call_context()).items() if item[0] != "entry_layer"])
        result, losses = self.dispatcher.call((args, kwargs), {}, context)
        self.layer._losses.extend(losses)
        return result

    def _explicit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        parts = self.layer._flatten_layers()
        earlier = [len(part._losses) for part in parts]
        return self.layer.call(*args, **kwargs), _taken_losses(parts, earlier)


@unconverted
def _taken_losses(parts: list[Any], earlier: list[int]) -> list[Any]:
    losses = []
    for part, count in zip(parts, earlier, strict=True):
        losses += part._losses[count:]
        part._losses[:] = part._losses[:count]
    return losses


def compiled_in(model: Any) -> Compiled | None:
    return getattr(model, "_sol_compiled", None) if type(model) in _subclasses.values() else None


def _own_step(name: str) -> property:
    """A step function that is separate from the original's. Both are dropped when either model is recompiled."""

    def get(self: Any) -> Any:
        step, loss = self._sol_compiled.steps.get(name, (None, None))
        return step if loss is vars(self).get("_loss_tracker") else None

    def put(self: Any, step: Any) -> None:
        self._sol_compiled.steps[name] = step, vars(self).get("_loss_tracker")
        if step is None:
            vars(self)[name] = None

    return property(get, put)


def _subclass_of(base: Any) -> Any:
    if (known := _subclasses.get(base)) is not None:
        return known

    @unconverted
    @functools.wraps(base.call)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._sol_compiled.call(args, kwargs)

    members: dict[str, Any] = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {
        "__slots__": ("_sol_compiled",),
        "__class__": property(lambda self: base),  # So that it is saved as the original is.
        "__reduce__": lambda self: self._sol_compiled.layer.__reduce__(),
        "call": call,
        "supports_jit": property(lambda self: False, lambda self, value: None),
        "_sol_explain": lambda self: self._sol_compiled.dispatcher.explain(),
    }
    if issubclass(base, keras.Model):
        members |= {name: _own_step(name) for name in _STEPS}
        members["jit_compile"] = property(lambda self: False, lambda self, value: None)
    subclass = _subclasses[base] = type(base)(base.__name__, (base,), members)
    return subclass


def wrap(layer: Any, args: Sequence[Any], kwargs: dict[str, Any], options: Options) -> Any:
    if (earlier := compiled_in(layer)) is not None:
        layer = earlier.layer
    fast = object.__new__(_subclass_of(type(layer)))
    object.__setattr__(fast, "__dict__", vars(layer))
    object.__setattr__(fast, "_sol_compiled", Compiled(layer, options))
    if args or kwargs:
        tensors, form = flatten((args, kwargs), is_tensor)
        zeros = rebuild(form, map(keras.ops.zeros_like, tensors))
        with fast._sol_compiled.dispatcher.only_compiling():
            fast(*zeros[0], **zeros[1])
    return fast
