"""A TensorFlow or Keras model as one frozen plan, for sol.deploy."""

from typing import Any

import numpy as np

from sol import _native
from sol._core.exported import Exported, input_names
from sol._core.options import Examples, Options
from sol._core.program.arrays import Array
from sol._core.program.export import exported_run, on_lively, only_run, with_outputs
from sol._core.program.source import ForeignCall
from sol._core.trees import Form, flatten

from . import models
from .host import is_tensor
from .source import TensorFlowSource


def export(model: Any, examples: Examples, shapes: Any, options: Options) -> Exported:
    args, kwargs = examples if shapes is None else (models.examples_of(model, shapes), {})
    source = TensorFlowSource(model, args, kwargs, options)
    given, form = flatten((tuple(args), kwargs), is_tensor)

    def body(arrays: list[Array]) -> tuple[list[Array], Form]:
        outcome = source.run(ForeignCall(form, arrays, [weight.array for weight in source.weights()]))
        if outcome.updates:
            raise _native.Error("it writes to its variables")
        return outcome.results, outcome.form

    run, outputs = on_lively(lambda arrays: only_run(lambda: body(arrays)), list(map(np.asarray, given)))
    inputs = list(zip(input_names(getattr(model, "call", model), form), run.inputs, strict=False))
    origins = [i if i < len(inputs) else -1 for i in range(len(run.inputs))]
    return with_outputs(exported_run(source.name, run, inputs, origins, options), outputs)
