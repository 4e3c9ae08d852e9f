"""A NumPy function as one frozen plan, for sol.deploy."""

from typing import Any

import numpy as np

from sol import _native
from sol._core.exported import Exported, input_names
from sol._core.options import Examples, Options
from sol._core.program.arrays import Array, is_float
from sol._core.program.examples import examples_for, ports_of
from sol._core.program.export import exported_run, on_lively, only_run, with_outputs
from sol._core.program.runner import WatchedRun
from sol._core.trees import flatten, rebuild

from .function import Function
from .lazy import is_array


def export(model: Any, examples: Examples, shapes: Any, options: Options) -> Exported:
    arguments = examples if shapes is None else (examples_for(ports_of(model, "float64"), shapes), {})
    given, form = flatten(arguments, is_array)
    function = Function(model, options, is_one_plan=True)

    def trace(arrays: list[Array]) -> tuple[WatchedRun, list[tuple[str, int]], list[int]]:
        args, kwargs = rebuild(form, arrays)
        run, outputs = only_run(lambda: flatten(function.call(args, kwargs), is_array))
        places = {id(array): place for place, array in enumerate(arrays)}
        return run, outputs, [places.get(id(x), -1) for x in run.inputs]

    arrays, (run, outputs, origins) = on_lively(lambda x: (x, trace(x)), [np.array(x, order="C") for x in given])

    def does_the_same(others: list[Array]) -> bool:
        with np.errstate(all="ignore"):
            other = trace(others)[0]
        steady = zip(run.inputs, other.inputs, origins, strict=True)
        return other.program is run.program and all(o >= 0 or a.tobytes() == b.tobytes() for a, b, o in steady)

    # A state that sums its inputs would stay as it is for zeros.
    shifted = [np.array(x + 1, x.dtype) if is_float(x.dtype) else x for x in arrays]
    if not (does_the_same(shifted) and does_the_same(arrays)):
        raise _native.Error("it does something else in each call, as with random numbers or a state of its own")
    # Its Python sees real sizes, so only its author can say that it does the same for every batch.
    if options.vdims[:1] == (True,):
        batch = next((x.shape[:1] for x in arrays if x.ndim), None)
        if not does_the_same([np.concatenate([x, x[:1]]) if x.shape[:1] == batch else x for x in arrays]):
            raise _native.Error("it does something else for another batch size; leave out vdims")
    options = options._replace(vdims=options.vdims[:1] or (False,))
    inputs = list(zip(input_names(model, form), arrays, strict=True))
    return with_outputs(exported_run(function.name, run, inputs, origins, options), outputs)
