"""What sol.optimize returns for a tf.Module or a function."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from .._explain import Explanation
from .._options import Options
from .bridge import unconverted
from .dispatcher import Dispatcher


def name_of(model: Any) -> str:
    return str(getattr(model, "__name__", None) or getattr(model, "name", None) or type(model).__name__)


class Module(tf.Module):  # type: ignore[misc]
    """Any attribute that it lacks is the original's."""

    def __init__(self, original: Any, options: Options) -> None:
        super().__init__(name="optimized")
        self.original = original
        self._dispatcher = Dispatcher(original, name_of(original), options)

    @unconverted
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.call(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "original" not in vars(self):
            raise AttributeError(name)
        return getattr(self.original, name)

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
