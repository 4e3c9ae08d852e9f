"""An ONNX model as one frozen plan, for sol.deploy."""

from typing import Any

from sol import _native
from sol._core.config import config
from sol._core.exported import Exported
from sol._core.frameworks import is_session
from sol._core.options import Examples, Options
from sol._core.program.arrays import NAMES, converted
from sol._core.program.examples import examples_for
from sol._core.program.export import exported_run, on_lively, rehearsal
from sol._core.program.runner import WatchedRun

from .file import ModelFile
from .model import EagerModel, Model
from .runtime import is_installed
from .source import OnnxSource


def _source_of(model: Any, options: Options) -> OnnxSource:
    if isinstance(model, EagerModel):
        raise _native.Error(f"it runs in ONNX Runtime: {model.eager.reason}")
    if is_session(model):
        raise _native.Error("it is a session; give its model's path or bytes")
    if not isinstance(model, Model):
        return OnnxSource(ModelFile.of(model), options, falls_back=False)
    if fallbacks := model.graph.program.fallbacks:
        raise _native.Error(f'ONNX Runtime runs its {fallbacks[0].op} "{fallbacks[0].name}"')
    return model.graph


def export(model: Any, examples: Examples, shapes: Any, options: Options) -> Exported:
    graph = _source_of(model, options)
    given, replaced = graph.arranged(*examples) if shapes is None else (examples_for(graph.inputs, shapes), {})
    if replaced:
        raise _native.Error("its weights keep their values")
    if coded := [port.name for port in graph.inputs if port.dtype.name not in NAMES.values()]:
        raise _native.Error(f"C has no type for the input {coded[0]!r}")
    inputs = [(port.name, converted(x, port.dtype, port.name)) for x, port in zip(given, graph.inputs, strict=True)]
    arrays = [x for _, x in inputs]
    exported = exported_run(
        graph.name, WatchedRun(graph.program, arrays, []), inputs, list(range(len(inputs))), options
    )
    if config.planning.precision.quantizes or (config["verify"] and is_installed()):
        with rehearsal():
            on_lively(lambda given: graph.call(given, {}), arrays)
    return exported
