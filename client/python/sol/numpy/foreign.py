"""Another framework's model as a function of NumPy arrays."""

from typing import Any

import numpy as np

from .. import _seed
from ..flow.source import Call, Source, unique_names
from ..flow.trees import flatten, rebuild


def is_input(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic))


class Model:
    """Its `weights` are arrays of its own, by their names. A call reads them as they are then."""

    def __init__(self, source: Source) -> None:
        weights = source.weights()
        self.weights = dict(
            zip(unique_names([w.name for w in weights]), [w.array.copy() for w in weights], strict=True)
        )
        self._source = source
        self._sol_explain = source.explain

    def __call__(self, /, *args: Any, training: bool = False, **kwargs: Any) -> Any:
        inputs, form = flatten((args, kwargs), is_input)
        weights = list(self.weights.values())
        outcome = self._source.run(Call(form, list(map(np.asarray, inputs)), weights, training, (), _seed.draw()))
        for position, value in outcome.updates.items():
            weights[position][...] = value
        return rebuild(outcome.form, outcome.results)
