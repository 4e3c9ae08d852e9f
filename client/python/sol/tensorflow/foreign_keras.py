"""Another framework's model as a Keras model."""

from typing import Any

import keras

from sol._core.explanation import Explanation
from sol._core.program.source import Source, unique_names
from sol._core.trees import flatten, rebuild

from .foreign import Caller
from .host import unconverted


class Model(keras.Model):  # type: ignore[misc]
    def __init__(self, source: Source) -> None:
        super().__init__(name=unique_names([source.name])[0], autocast=False)
        self.supports_jit = False
        self._allow_non_tensor_positional_args = True
        weights = source.named_weights()
        self._own = [
            self.add_weight(
                w.array.shape, "zeros", w.array.dtype.name, trainable=w.trainable, autocast=False, name=name
            )
            for name, w in weights.items()
        ]
        for variable, weight in zip(self._own, weights.values(), strict=True):
            variable.assign(weight.array)
        self._caller = Caller(source)
        self.built = True

    @unconverted
    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        return self._caller.call(args, kwargs, self._values(), bool(training and self.trainable))

    def compute_output_spec(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        inputs, form = flatten((args, kwargs), lambda x: isinstance(x, keras.KerasTensor))
        outline, _ = self._caller.outline(form, inputs, self._values(), False)
        return rebuild(outline.form, [keras.KerasTensor(tuple(spec.shape), spec.dtype.name) for spec in outline.specs])

    def _values(self) -> list[Any]:
        return [variable._value for variable in self._own]

    def _sol_explain(self) -> Explanation:
        return self._caller.source.explain()
