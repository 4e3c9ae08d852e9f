"""The Adapter for ONNX models."""

from collections.abc import Sequence
from typing import Any

from sol._core.adapter import Adapter
from sol._core.exported import EntryPoint, Exported, ExportedModule, without_state
from sol._core.options import Examples, Options
from sol._core.program.examples import examples_for
from sol._core.program.export import deploying
from sol._core.program.source import Source

from .export import export
from .model import OnnxSource, wrap


class OnnxAdapter(Adapter):
    def load(self, model: Any, options: Options) -> OnnxSource:
        return OnnxSource(model, options)

    def examples_for(self, model: OnnxSource, shapes: Any) -> Examples:
        return examples_for(model.inputs, shapes), {}

    def returns(self, model: OnnxSource, result: str | None) -> bool:
        return result in (None, "numpy")

    def runs_unchanged(self, model: OnnxSource, result: str | None) -> bool:
        return False

    def optimize(self, model: OnnxSource, result: str | None, examples: Examples, options: Options) -> Any:
        return wrap(model, *examples)

    def source(self, model: OnnxSource, examples: Examples, options: Options) -> Source:
        return model

    def export(self, entries: Sequence[EntryPoint]) -> ExportedModule:
        return without_state(entries, self._export_one)

    def _export_one(self, model: Any, examples: Examples, shapes: Any, options: Options) -> Exported:
        with deploying():
            return export(model, examples, shapes, options)


adapter = OnnxAdapter()
