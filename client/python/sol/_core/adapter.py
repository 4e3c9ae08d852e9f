"""What sol.optimize and sol.deploy ask of a framework. Each framework's package implements it in `adapter.py`."""

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .exported import EntryPoint, ExportedModule
from .options import Examples, Options

if TYPE_CHECKING:  # It needs NumPy, which a user of PyTorch may not have.
    from .program.source import Source


class Adapter(abc.ABC):
    """One framework's entry points. `result` names the framework that the user wants back; None is the model's own."""

    def load(self, model: Any, options: Options) -> Any:
        """Reads a model that is given by its path. Any other is returned as it is."""
        return model

    @abc.abstractmethod
    def examples_for(self, model: Any, shapes: Any) -> Examples:
        """Example inputs for the user's `shapes`."""

    @abc.abstractmethod
    def returns(self, model: Any, result: str | None) -> bool:
        """Whether `optimize` can make a model of that framework."""

    def runs_unchanged(self, model: Any, result: str | None) -> bool:
        """Whether the model itself already belongs to that framework, so that SOL_DISABLE can return it."""
        return self.returns(model, result)

    @abc.abstractmethod
    def optimize(self, model: Any, result: str | None, examples: Examples, options: Options) -> Any:
        """A model that runs on plans. It compiles now if there are examples."""

    @abc.abstractmethod
    def source(self, model: Any, examples: Examples, options: Options) -> "Source":
        """The model as other frameworks see it."""

    def adopt(self, source: "Source", result: str) -> Any:
        """Wraps another framework's model as a model of this framework."""
        raise ValueError(f"no model can be turned into one of {result}")

    @abc.abstractmethod
    def export(self, entries: Sequence[EntryPoint]) -> ExportedModule:
        """Freezes each entry point into plans for one library."""
