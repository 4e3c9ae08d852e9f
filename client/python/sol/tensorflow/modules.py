"""What sol.optimize returns for a tf.Module or a function."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from sol._core.explanation import Explanation
from sol._core.options import Options
from sol._core.program.arrays import Array, converted
from sol._core.program.refusals import Refusals
from sol._core.program.source import Port

from .dispatcher import Dispatcher
from .host import unconverted
from .models import declared_inputs
from .tracing import Subject


def name_of(model: Any) -> str:
    return str(getattr(model, "__name__", None) or getattr(model, "name", None) or type(model).__name__)


class Module(tf.Module):  # type: ignore[misc]
    """Wraps a tf.Module or a function. Any attribute that it lacks is the original's, to read and to set."""

    def __init__(self, original: Any, options: Options) -> None:
        super().__init__(name="optimized")
        self.original = original
        self._dispatcher = Dispatcher(Subject(original, original, Refusals(name_of(original), "TensorFlow"), options))
        self._ports: list[Port] = self._no_dependency((declared_inputs(original) or ([], None))[0])

    @unconverted
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, np.ndarray) for x in args):
            args = tuple(self._cast(x, position) if isinstance(x, np.ndarray) else x for position, x in enumerate(args))
        return self._dispatcher.call(args, kwargs)

    def _cast(self, array: Array, position: int) -> Array:
        """Casts an array to the dtype that the model declares, or a float64 one to that of its variables."""
        if position < len(self._ports):
            return converted(array, self._ports[position].dtype, self._ports[position].name)
        floats = (tf.as_dtype(v.dtype) for v in self.variables if tf.as_dtype(v.dtype).is_floating)
        dtype = next(floats, None) if array.dtype == np.float64 else None
        return array if dtype is None else array.astype(dtype.as_numpy_dtype, copy=False)

    def __getattr__(self, name: str) -> Any:
        if not self._is_originals(name) or (
            name.startswith("_") and name not in getattr(self.original, "__dict__", ())
        ):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_originals(name):
            setattr(self.original, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_originals(name):
            delattr(self.original, name)
        else:
            super().__delattr__(name)

    def _is_originals(self, name: str) -> bool:
        """Whether the attribute is the original's: all but those set in __init__, and TensorFlow's own."""
        is_own = name in vars(self) or name.startswith(("_self_", "_tf_", "__")) or hasattr(tf.Module, name)
        return "_ports" in vars(self) and not is_own

    @property
    def variables(self) -> Any:
        return super().variables or self._dispatcher.variables()

    @property
    def trainable_variables(self) -> Any:
        return tuple(variable for variable in self.variables if variable.trainable)

    def _sol_explain(self) -> Explanation:
        return self._dispatcher.explain()


class Around(tf.Module):  # type: ignore[misc]
    """A Keras model that has been optimized, as a module with its variables."""

    def __init__(self, model: Any) -> None:
        super().__init__(name="optimized")
        self.model = model
        self._sol_explain = model._sol_explain

    @unconverted
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    @property
    def variables(self) -> Any:
        return tuple(variable.value for variable in self.model.variables)

    @property
    def trainable_variables(self) -> Any:
        return tuple(variable.value for variable in self.model.trainable_variables)


def wrap(model: Any, args: Sequence[Any], kwargs: dict[str, Any], options: Options) -> Module:
    fast = Module(model.original if isinstance(model, Module) else model, options)
    if args or kwargs:
        with fast._dispatcher.only_compiling():
            fast(*args, **kwargs)
    return fast
