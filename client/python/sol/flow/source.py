"""A model as any other framework sees it: a function of NumPy arrays and of its weights."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._explain import Explanation
from .arrays import Array, DType, Shape
from .runner import Backward
from .trees import Form


class Port(NamedTuple):
    name: str
    dtype: DType
    shape: Shape | None


class Weight(NamedTuple):
    name: str
    array: Array
    trainable: bool


@dataclass
class Call:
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
        """Their values at the start. A result keeps copies, and gives them in each call."""

    @abc.abstractmethod
    def run(self, call: Call) -> Outcome:
        """It writes to none of the arrays. An input is cast to the model's dtype, which its gradient has."""

    @abc.abstractmethod
    def explain(self) -> Explanation: ...

    def prepare(self, call: Call) -> None:
        """Compiles for inputs like these."""
        self.run(call)

    def declared(self) -> tuple[Form, list[Port]] | None:
        """The results, if the model says what they are, and it changes no weights."""
        return None

    def __deepcopy__(self, memo: Any) -> "Source":
        return self


def unique_names(names: Sequence[str]) -> list[str]:
    """Identifiers, since each framework forbids some letters in a weight's name."""
    taken: dict[str, None] = {}
    for name in names:
        stem = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in name).strip("_")
        stem = plain = stem if stem[:1].isalpha() else f"w{stem}"
        number = 0
        while plain in taken:
            plain = f"{stem}_{(number := number + 1)}"
        taken[plain] = None
    return list(taken)
