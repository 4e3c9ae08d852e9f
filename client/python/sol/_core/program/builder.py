"""Builds a program, which docs/formats.md describes."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sol import _native

from .arrays import Array, DType, lent, short_name

Node = dict[str, Any]
STEADY = "*"  # A size that is fixed until it is seen to change.


def _written(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"real": str(value)}
    return int(value) if isinstance(value, bool) else value


class Builder:
    """Collects a program's inputs, constants and nodes. Values are integer ids."""

    def __init__(self, framework: str, name: str) -> None:
        self.constants: dict[int, Array] = {}
        self.makers: dict[int, Node] = {}
        self._framework = framework
        self._name = name
        self._inputs: list[Node] = []
        self._nodes: list[Node] = []
        self._main = self._nodes
        self._values = 0

    def fresh(self, count: int) -> list[int]:
        self._values += count
        return list(range(self._values - count, self._values))

    def input(self, name: str, dtype: DType, shape: Sequence[int | str | None], parameter: bool = False) -> int:
        [value] = self.fresh(1)
        self._inputs.append(
            {"id": value, "name": name, "dtype": short_name(dtype), "shape": list(shape), "parameter": parameter}
        )
        return value

    def constant(self, array: Any) -> int:
        short_name((array := np.asarray(array)).dtype)
        [value] = self.fresh(1)
        self.constants[value] = array
        return value

    def add(
        self,
        op: str,
        operands: Sequence[int],
        attributes: Mapping[str, Any] | None = None,
        *,
        name: str = "",
        results: int = 1,
        blocks: Sequence[Node] = (),
    ) -> list[int]:
        made = self.fresh(results)
        written = {key: _written(value) for key, value in (attributes or {}).items()}
        node = {"op": op, "name": name, "in": list(operands), "out": made, "attributes": written, "blocks": blocks}
        self._nodes.append(node)
        self.makers |= dict.fromkeys(made, node)
        return made

    @contextlib.contextmanager
    def block(self, inputs: Sequence[int] = ()) -> Iterator[Node]:
        """A nested block, which gets the nodes that are added meanwhile. The caller fills in its "out"."""
        outer, self._nodes = self._nodes, []
        try:
            yield {"in": list(inputs), "nodes": self._nodes, "out": []}
        finally:
            self._nodes = outer

    @contextlib.contextmanager
    def outermost(self) -> Iterator[None]:
        inner, self._nodes = self._nodes, self._main
        try:
            yield
        finally:
            self._nodes = inner

    def program(self, outputs: Sequence[int], frozen: Mapping[int, Array] | None = None) -> _native.Program:
        """`frozen` has values for some inputs, by their positions, which the program then stores."""
        frozen = frozen or {}
        arrays = self.constants | {self._inputs[position]["id"]: array for position, array in frozen.items()}
        names = {port["id"]: port["name"] for port in self._inputs}
        text = json.dumps(
            {
                "name": self._name,
                "inputs": [port for position, port in enumerate(self._inputs) if position not in frozen],
                "stored": [
                    {"id": i, "name": names.get(i, ""), "dtype": short_name(a.dtype), "shape": a.shape}
                    for i, a in arrays.items()
                ],
                "outputs": [{"id": value} for value in outputs],
                "nodes": self._nodes,
            }
        )
        return _native.Program.parse(self._framework, text, [lent(array) for array in arrays.values()])
