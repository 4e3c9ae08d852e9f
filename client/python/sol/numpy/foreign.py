"""Another framework's model as a function of NumPy arrays."""

from typing import Any

import numpy as np

from sol._core.program.source import ForeignCall, Source
from sol._core.seed import draw_key
from sol._core.trees import flatten, rebuild


def is_input(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic))


class Model:
    """Its `weights` are arrays of its own, by their names. A call reads them as they are then."""

    def __init__(self, source: Source) -> None:
        self.weights = {name: weight.array.copy() for name, weight in source.named_weights().items()}
        self._source = source
        self._sol_explain = source.explain

    def __call__(self, /, *args: Any, training: bool = False, **kwargs: Any) -> Any:
        inputs, form = flatten((args, kwargs), is_input)
        weights = list(self.weights.values())
        outcome = self._source.run(ForeignCall(form, list(map(np.asarray, inputs)), weights, training, (), draw_key()))
        for position, value in outcome.updates.items():
            weights[position][...] = value
        return rebuild(outcome.form, outcome.results)
