"""What the guards have to know of a framework."""

from dataclasses import dataclass

from .purity import MACHINERY, is_standard, package_of


@dataclass(frozen=True)
class Framework:
    package: str  # Its code reads the model's state. Of its own globals, only the identity counts.
    tensors: tuple[type, ...]
    layers: tuple[type, ...]
    tables: tuple[str, ...] = ()  # The attributes in which a layer keeps its layers and tensors.
    atoms: frozenset[type] = frozenset()  # Classes of values that never change.
    bookkeeping: tuple[str, ...] = ()  # Prefixes of the names of the modules whose objects need no guard.
    unread: frozenset[str] = frozenset()  # Attributes of a layer that only the framework itself uses.
    machinery: frozenset[str] = frozenset()  # Packages that it builds on, whose code and objects need no guard.
    wrapped: tuple[str, ...] = ("__wrapped__",)  # The attributes in which such an object holds one of the user's.
    # Its functions, by module and name, that make calls on behalf of the user's code. Only a framework that runs
    # rewritten copies of the user's functions has any, as TensorFlow's AutoGraph does.
    callers: frozenset[tuple[str, str]] = frozenset()

    def owns(self, package: str) -> bool:
        """Whether it is one of the libraries that do the framework's work, or SOL."""
        return package in (self.package, "numpy", "sol") or package in self.machinery

    def is_library(self, module: object) -> bool:
        return self.owns(package_of(module)) or is_standard(package_of(module))

    def is_machinery(self, module: str) -> bool:
        return package_of(module) in MACHINERY | self.machinery or module.startswith(self.bookkeeping)
