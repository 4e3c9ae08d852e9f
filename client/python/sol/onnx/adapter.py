"""The Adapter for ONNX models and sessions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sol import _native
from sol._core.adapter import Adapter
from sol._core.exported import EntryPoint, Exported, ExportedModule, without_state
from sol._core.frameworks import is_session
from sol._core.options import Examples, Options
from sol._core.program.examples import examples_for
from sol._core.program.export import deploying
from sol._core.program.runner import Mode
from sol._core.program.source import Source

from .eager import Eager
from .export import export
from .file import ModelFile
from .model import EagerModel, Model, load
from .source import OnnxSource


class _Loaded(NamedTuple):
    graph: OnnxSource | Eager
    session: Any = None  # SOL's, if the user has given a session.
    mode: Mode = Mode()


def _loaded_session(given: Any, options: Options) -> _Loaded:
    """A new session, with the given one's model, options and providers."""
    from .sessions.engines import EagerEngine  # These import ONNX Runtime, which other models do not need.
    from .sessions.session import InferenceSession

    if (model := given._model_path or given._model_bytes) is None:
        raise _native.Error("the session does not know its model's file; give that to sol.onnx.InferenceSession")
    providers = [(name, given.get_provider_options().get(name, {})) for name in given.get_providers()]
    providers = [each for each in providers if each[0] != "AzureExecutionProvider"]  # It runs no standard operator.
    session = InferenceSession(model, given.get_session_options(), providers, _sol_options=options)
    engine = session._sol
    if isinstance(engine, EagerEngine):
        return _Loaded(engine.eager, session)
    return _Loaded(engine.source, session, engine.mode)


class OnnxAdapter(Adapter):
    def load(self, model: Any, options: Options) -> _Loaded:
        return _loaded_session(model, options) if is_session(model) else _Loaded(load(ModelFile.of(model), options))

    def examples_for(self, model: _Loaded, shapes: Any) -> Examples:
        return () if isinstance(model.graph, Eager) else examples_for(model.graph.inputs, shapes), {}

    def returns(self, model: _Loaded, result: str | None) -> bool:
        return result in (None, "numpy")

    def runs_unchanged(self, model: _Loaded, result: str | None) -> bool:
        return False

    def optimize(self, model: _Loaded, result: str | None, examples: Examples, options: Options) -> Any:
        graph = model.graph
        if isinstance(graph, OnnxSource) and any(examples):
            graph.compile(*graph.arranged(*examples), model.mode)
        if model.session is not None and result is None:
            return model.session
        return EagerModel(graph) if isinstance(graph, Eager) else Model(graph)

    def source(self, model: _Loaded, examples: Examples, options: Options) -> Source:
        if isinstance(model.graph, Eager):
            raise _native.Error(f"{model.graph.name} cannot run in another framework: {model.graph.reason}")
        return model.graph

    def export(self, entries: Sequence[EntryPoint]) -> ExportedModule:
        return without_state(entries, self._export_one)

    def _export_one(self, model: Any, examples: Examples, shapes: Any, options: Options) -> Exported:
        with deploying():
            return export(model, examples, shapes, options)


adapter = OnnxAdapter()
