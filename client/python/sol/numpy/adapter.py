"""The Adapter for functions of NumPy arrays."""

from collections.abc import Sequence
from typing import Any

from sol._core.adapter import Adapter
from sol._core.exported import EntryPoint, Exported, ExportedModule, without_state
from sol._core.frameworks import original_of
from sol._core.options import Examples, Options
from sol._core.program.examples import examples_for, ports_of
from sol._core.program.export import deploying
from sol._core.program.source import Source

from .effects import Effects
from .export import export
from .foreign import Model
from .function import Function, wrap


class NumpyAdapter(Adapter):
    def examples_for(self, model: Any, shapes: Any) -> Examples:
        return examples_for(ports_of(model, "float64"), shapes), {}

    def returns(self, model: Any, result: str | None) -> bool:
        return result in (None, "numpy")

    def optimize(self, model: Any, result: str | None, examples: Examples, options: Options) -> Any:
        return wrap(self.source(model, examples, options), *examples)

    def source(self, model: Any, examples: Examples, options: Options) -> Function:
        return Function(original_of(model), options)

    def adopt(self, source: Source, result: str) -> Any:
        return Model(source)

    def export(self, entries: Sequence[EntryPoint]) -> ExportedModule:
        return without_state(entries, self._export_one)

    def _export_one(self, model: Any, examples: Examples, shapes: Any, options: Options) -> Exported:
        with deploying(), Effects(model, examples).rehearsing():
            return export(model, examples, shapes, options)


adapter = NumpyAdapter()
