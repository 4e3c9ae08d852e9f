"""The Adapter for PyTorch. Its modules that need NumPy are imported only when they are used."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from sol._core.adapter import Adapter
from sol._core.exported import EntryPoint, ExportedModule
from sol._core.options import Examples, Options

from .wrappers import wrap

if TYPE_CHECKING:
    from sol._core.program.source import Source

_EXAMPLE = "such as [torch.empty(1, 3, 224, 224)]"


def _load_program(path: str) -> Any:
    try:
        return torch.export.load(path)
    except Exception as error:
        raise ValueError(f"{path} is no file of torch.export.save that this PyTorch can read: {error}") from error


def _module_of(program: Any) -> Any:
    """The program's module, which is called directly or after ``.module()``."""
    module = program.module()
    if not hasattr(module, "module"):
        type(module).module = lambda self: self  # Each GraphModule has a class of its own.
    return module


class PyTorchAdapter(Adapter):
    def load(self, model: Any, options: Options) -> Any:
        if isinstance(model, (str, os.PathLike)):
            model = _load_program(os.fspath(model))
        return _module_of(model) if type(model).__name__ == "ExportedProgram" else model

    def examples_for(self, model: Any, shapes: Any) -> Examples:
        raise TypeError(f"a PyTorch model takes example inputs in place of shapes, {_EXAMPLE}")

    def returns(self, model: Any, result: str | None) -> bool:
        return result in (None, "pytorch")

    def optimize(self, model: Any, result: str | None, examples: Examples, options: Options) -> Any:
        return wrap(model, tuple(examples[0]), examples[1], options)

    def source(self, model: Any, examples: Examples, options: Options) -> "Source":
        from .source import PyTorchSource

        return PyTorchSource(model, options)

    def adopt(self, source: "Source", result: str) -> Any:
        from .foreign import Module

        return Module(source)

    def export(self, entries: Sequence[EntryPoint]) -> ExportedModule:
        from .export.module import export

        if not any(any(entry.examples) for entry in entries):
            raise TypeError(f"a PyTorch model is deployed with example inputs, {_EXAMPLE}")
        return export(entries)


adapter = PyTorchAdapter()
