"""A model of ONNX, TensorFlow or NumPy as one frozen plan, for sol.deploy."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from .. import _native
from .._config import Placement, config
from .._determinism import Determinism
from .._exported import Exported, input_names, output_names
from .._onnx_runtime import is_installed
from .._options import Options
from .._request import Network
from .arrays import NAMES, Array, converted, is_float, short_name
from .examples import examples_for, lively, ports_of
from .runner import Mode, Run, watched_runs
from .source import Call
from .trees import Form, flatten, rebuild

Result = TypeVar("Result")
Examples = tuple[Sequence[Any], dict[str, Any]]


def export_flow(model: Any, source: str, examples: Examples, shapes: Any, options: Options) -> Exported:
    """Without examples, the shapes are those that are given or that the model declares."""
    export = {"onnx": _of_onnx, "tensorflow": _of_tensorflow, "numpy": _of_numpy}[source]
    try:
        return export(model, examples, None if any(examples) else shapes or {}, options)
    except _native.Error as error:
        raise _native.Error(f"the model cannot be deployed: {error}") from None


def _tensor(name: str, array: Array) -> _native.DeployedTensor:
    return _native.DeployedTensor(name, short_name(array.dtype), list(array.shape), array.ctypes.data)


def _exported(name: str, run: Run, inputs: list[tuple[str, Array]], origins: list[int], options: Options) -> Exported:
    arrays = [np.require(x, requirements=["C", "A"]) for x in run.inputs]
    names = [port["name"] for port in json.loads(run.flow.ports)["inputs"]]
    given = [_tensor(*each) for each in zip(names, arrays, strict=True)]
    network = _native.DeployedNetwork.of_flow(
        run.flow, list(options.vdims), [_tensor(*each) for each in inputs], given, origins
    )
    size = sum(x.nbytes for x, origin in zip(arrays, origins, strict=True) if origin < 0)
    size += sum(each.array[0].nbytes for each in run.flow.stored)
    flags = Mode().determinism & ~Determinism.Conv_TF32 if options.determinism is None else options.determinism
    return Exported(network, Network(run.flow.framework, name, "", [], size, 0), int(flags), (run, arrays))


def _of_onnx(model: Any, examples: Examples, shapes: Any, options: Options) -> Exported:
    from .. import onnx

    graph = model.graph if isinstance(model, onnx.Model) else onnx.Graph(model, options)
    given, replaced = graph.arranged(*examples) if shapes is None else (examples_for(graph.inputs, shapes), {})
    if replaced:
        raise _native.Error("its weights keep their values")
    if coded := [port.name for port in graph.inputs if port.dtype.name not in NAMES.values()]:
        raise _native.Error(f"C has no type for the input {coded[0]!r}")
    inputs = [(port.name, converted(x, port.dtype, port.name)) for x, port in zip(given, graph.inputs, strict=True)]
    arrays = [x for _, x in inputs]
    exported = _exported(graph.name, Run(graph.flow, arrays, []), inputs, list(range(len(inputs))), options)
    if config["verify"] and is_installed():
        with _rehearsal():
            _on_lively(lambda given: graph.call(given, {}), arrays)
    return exported


def _on_lively(run: Callable[[list[Array]], Result], examples: list[Array]) -> Result:
    """Runs the model on inputs that are not zeros, as far as it takes those."""
    for integers in (True, False):
        try:
            return run([lively(x, integers) for x in examples])
        except Exception as error:
            if "differs from" in str(error):
                raise
    return run(examples)


@contextlib.contextmanager
def _rehearsal() -> Iterator[list[Run]]:
    """The model runs on this machine's processor, untuned, which also verifies it."""
    before, planning = {key: config[key] for key in ("strict", "autotuning", "wait")}, config.planning
    runs: list[Run] = []
    token = watched_runs.set(runs)
    try:
        config["strict"], config["autotuning"], config["wait"] = True, False, True
        config.planning = config.planning._replace(placement=Placement())
        yield runs
    finally:
        watched_runs.reset(token)
        for key, value in before.items():
            config[key] = value
        config.planning = planning


def _only_run(body: Callable[[], tuple[list[Array], Form]]) -> tuple[Run, list[tuple[str, int]]]:
    """With each result's name and its position among the run's."""
    with _rehearsal() as runs:
        results, form = body()
    if len(runs) != 1:
        raise _native.Error("it looks at values as it goes, and so is not one plan" if runs else "it computes nothing")
    positions = []
    for result in map(np.asarray, results):
        same = [i for i, x in enumerate(runs[0].results) if (x.dtype, x.shape) == (result.dtype, result.shape)]
        same = [i for i in same if np.shares_memory(runs[0].results[i], result)] or [
            i for i in same if runs[0].results[i].tobytes() == result.tobytes()
        ]
        if len(same) != 1:
            raise _native.Error("one of its results does not come from its plan")
        positions += same
    return runs[0], list(zip(output_names(form), positions, strict=True))


def _named(exported: Exported, outputs: list[tuple[str, int]]) -> Exported:
    buffers = [buffer for _, buffer in exported.network.outputs]
    exported.network.outputs = [(name, buffers[position]) for name, position in outputs]
    return exported


def _of_tensorflow(model: Any, examples: Examples, shapes: Any, options: Options) -> Exported:
    from ..tensorflow import models
    from ..tensorflow.host import is_tensor
    from ..tensorflow.source import Model

    args, kwargs = examples if shapes is None else (models.examples_of(model, shapes), {})
    source = Model(model, args, kwargs, options)
    given, form = flatten((tuple(args), kwargs), is_tensor)

    def body(arrays: list[Array]) -> tuple[list[Array], Form]:
        outcome = source.run(Call(form, arrays, [weight.array for weight in source.weights()]))
        if outcome.updates:
            raise _native.Error("it writes to its variables")
        return outcome.results, outcome.form

    run, outputs = _on_lively(lambda arrays: _only_run(lambda: body(arrays)), list(map(np.asarray, given)))
    inputs = list(zip(input_names(getattr(model, "call", model), form), run.inputs, strict=False))
    origins = [i if i < len(inputs) else -1 for i in range(len(run.inputs))]
    return _named(_exported(source.name, run, inputs, origins, options), outputs)


def _of_numpy(model: Any, examples: Examples, shapes: Any, options: Options) -> Exported:
    from ..numpy.effects import Effects

    with Effects(model, examples).rehearsing():
        return _of_function(model, examples, shapes, options)


def _of_function(model: Any, examples: Examples, shapes: Any, options: Options) -> Exported:
    from ..numpy.function import Function
    from ..numpy.lazy import is_array

    given, form = flatten(
        examples if shapes is None else (examples_for(ports_of(model, "float64"), shapes), {}), is_array
    )
    function = Function(model, options, is_one_plan=True)

    def trace(arrays: list[Array]) -> tuple[Run, list[tuple[str, int]], list[int]]:
        args, kwargs = rebuild(form, arrays)
        run, outputs = _only_run(lambda: flatten(function.call(args, kwargs), is_array))
        places = {id(array): place for place, array in enumerate(arrays)}
        return run, outputs, [places.get(id(x), -1) for x in run.inputs]

    arrays, (run, outputs, origins) = _on_lively(lambda x: (x, trace(x)), [np.array(x, order="C") for x in given])

    def does_the_same(others: list[Array]) -> bool:
        with np.errstate(all="ignore"):
            other = trace(others)[0]
        steady = zip(run.inputs, other.inputs, origins, strict=True)
        return other.flow is run.flow and all(o >= 0 or a.tobytes() == b.tobytes() for a, b, o in steady)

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
    return _named(_exported(function.name, run, inputs, origins, options), outputs)
