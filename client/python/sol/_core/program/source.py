"""A model as any other framework sees it: a function of NumPy arrays and of its weights."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sol._core.explanation import Explanation
from sol._core.options import Examples
from sol._core.trees import Form, flatten

from .arrays import Array, DType, Shape, dtype_named
from .runner import Backward


class Port(NamedTuple):
    name: str
    dtype: DType
    shape: Shape | None


class Weight(NamedTuple):
    name: str
    array: Array
    trainable: bool


@dataclass
class ForeignCall:
    form: Form  # Of a tuple that holds the positional arguments and the keyword arguments.
    inputs: list[Array]
    weights: list[Array]
    training: bool = False
    wanted: Sequence[bool] = ()  # Which of the inputs, and then of the weights, get gradients.
    seed: int = 0  # With the same one, it draws the same random numbers.


@dataclass
class Outcome:
    form: Form
    results: list[Array]
    backward: Backward | None = None
    updates: dict[int, Array] = field(default_factory=dict)  # New values, by the weights' positions.


class Source(abc.ABC):
    name: str

    @abc.abstractmethod
    def weights(self) -> list[Weight]:
        """The initial values. The wrapping model keeps copies, and passes them in each call."""

    @abc.abstractmethod
    def run(self, call: ForeignCall) -> Outcome:
        """Runs one call, and writes to none of its arrays. Inputs and their gradients get the model's dtypes."""

    @abc.abstractmethod
    def explain(self) -> Explanation: ...

    def named_weights(self) -> dict[str, Weight]:
        """The weights by names that any framework accepts."""
        weights = self.weights()
        return dict(zip(unique_names([weight.name for weight in weights]), weights, strict=True))

    def prepare(self, call: ForeignCall) -> None:
        """Compiles for inputs like these."""
        self.run(call)

    def prepare_examples(self, examples: Examples) -> None:
        """Like `prepare`, for any framework's tensors, of which only the shapes and dtypes count."""
        found, form = flatten((tuple(examples[0]), examples[1]), lambda x: hasattr(x, "shape") and hasattr(x, "dtype"))
        names = [str(getattr(x.dtype, "name", x.dtype)).removeprefix("torch.") for x in found]
        zeros = [np.zeros(tuple(x.shape), dtype_named(name)) for x, name in zip(found, names, strict=True)]
        self.prepare(ForeignCall(form, zeros, [weight.array for weight in self.weights()]))

    def declared(self) -> tuple[Form, list[Port]] | None:
        """The results' form and types, if the model declares them and changes no weights."""
        return None

    def __deepcopy__(self, memo: Any) -> "Source":
        return self


def unique_names(names: Sequence[str]) -> list[str]:
    """Turns names into distinct identifiers, since each framework forbids some characters in a weight's name."""
    taken: dict[str, None] = {}
    for name in names:
        stem = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in name).strip("_")
        stem = plain = stem if stem[:1].isalpha() else f"w{stem}"
        number = 0
        while plain in taken:
            plain = f"{stem}_{(number := number + 1)}"
        taken[plain] = None
    return list(taken)
