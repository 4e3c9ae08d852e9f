"""The Adapter for TensorFlow and Keras. Keras modules are imported only after `require_keras` has passed."""

import os
from collections.abc import Sequence
from typing import Any

from sol._core.adapter import Adapter
from sol._core.exported import EntryPoint, Exported, ExportedModule, without_state
from sol._core.options import Examples, Options
from sol._core.program.export import deploying
from sol._core.program.source import Source

from . import foreign, models, modules
from .export import export
from .source import TensorFlowSource


class TensorFlowAdapter(Adapter):
    def load(self, model: Any, options: Options) -> Any:
        return models.load(model) if isinstance(model, (str, os.PathLike)) else model

    def examples_for(self, model: Any, shapes: Any) -> Examples:
        return models.examples_of(model, shapes), {}

    def returns(self, model: Any, result: str | None) -> bool:
        return result in (None, "tensorflow") or (result == "keras" and models.is_keras(model))

    def runs_unchanged(self, model: Any, result: str | None) -> bool:
        return result in (None, "keras" if models.is_keras(model) else "tensorflow")

    def optimize(self, model: Any, result: str | None, examples: Examples, options: Options) -> Any:
        if not models.is_keras(model):
            return modules.wrap(model, *examples, options)
        models.require_keras()
        from . import layers

        fast = layers.wrap(model, *examples, options)
        return modules.Around(fast) if result == "tensorflow" else fast

    def source(self, model: Any, examples: Examples, options: Options) -> Source:
        if models.is_keras(model):
            models.require_keras()
        return TensorFlowSource(model, *examples, options)

    def adopt(self, source: Source, result: str) -> Any:
        if result == "tensorflow":
            return foreign.Module(source)
        models.require_keras()
        from . import foreign_keras

        return foreign_keras.Model(source)

    def export(self, entries: Sequence[EntryPoint]) -> ExportedModule:
        return without_state(entries, self._export_one)

    def _export_one(self, model: Any, examples: Examples, shapes: Any, options: Options) -> Exported:
        model = self.load(model, options)
        with deploying():
            return export(model, examples, shapes, options)


adapter = TensorFlowAdapter()
