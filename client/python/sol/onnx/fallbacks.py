"""Runs single nodes of a model in ONNX Runtime, each as a model of its own."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from sol import _native
from sol._core.program.arrays import Array, DType, lent, received, short_name
from sol._core.program.refusals import Unsupported
from sol._core.program.runner import Mode

from . import protobuf, runtime
from .file import ModelFile
from .protobuf import field

# A larger constant is an input of its node's model, since a model without external data is limited to 2 GB.
_MOST_INITIALIZER_BYTES = 2**28
# Each node's session has threads of its own. With more nodes than this, they all run on the caller's thread.
_MOST_THREAD_POOLS = 8
_OPSET_FOR_EXTENSIONS = 17  # The standard opset beside a node of another domain.
_WORDS_FOR_UNKNOWN = ("is not a registered function/op", "No Op registered")


class _Node:
    def __init__(self, given: _native.Fallback, data: memoryview) -> None:
        """`data` has the model's bytes."""
        source = json.loads(given.source)
        self.subject = f'{given.op} "{given.name}"'
        self.stored, self.used = given.stored, given.used
        self.operator: tuple[str, str, int] = source["domain"], source["op"], source["opset"]
        # No name in a subgraph among the attributes is likely to be one of these.
        self.inputs = ["" if value < 0 else f"sol:in:{i}" for i, value in enumerate(source["in"])]
        self.given = [name for name in self.inputs if name]
        self.outputs = [f"sol:out:{i}" for i in range(len(given.used))]
        # Inside a function, an attribute's message may be the caller's, which has another name.
        self.attributes = [
            bytes(data[start : start + length]) + field(protobuf.NAME, name)
            for name, (start, length) in source["attributes"].items()
        ]

    def model(self, operands: Sequence[Array], constants: Sequence[bool], outputs: list[str]) -> bytes:
        domain, op, opset = self.operator
        parts = [field(protobuf.GRAPH_NODE, protobuf.node(domain, op, self.inputs, outputs, self.attributes))]
        for name, x, is_constant in zip(self.given, operands, constants, strict=True):
            if is_constant:
                parts.append(field(protobuf.GRAPH_INITIALIZER, protobuf.tensor(name, x)))
            else:
                parts.append(field(protobuf.GRAPH_INPUT, protobuf.value_info(name, x.dtype)))
        parts += [
            field(protobuf.GRAPH_OUTPUT, field(protobuf.NAME, name))
            for name, is_used in zip(outputs, self.used, strict=True)
            if is_used
        ]
        return protobuf.model(b"".join(parts), {"": _OPSET_FOR_EXTENSIONS} | {domain: opset})


def _is_known(domain: str, op: str, opset: int) -> bool:
    """Whether ONNX Runtime has the operator. It looks that up before it finds that this node lacks its inputs."""
    graph = field(protobuf.GRAPH_NODE, protobuf.node(domain, op, [], ["y"], []))
    graph += field(protobuf.GRAPH_OUTPUT, field(protobuf.NAME, "y"))
    try:
        runtime.plain_session(ModelFile(protobuf.model(graph, {domain: opset})), optimizes=False, threads=1)
    except Exception as error:
        return not any(words in str(error) for words in _WORDS_FOR_UNKNOWN)
    return True


class Fallbacks:
    """The FallbackRunner of an ONNX model's program."""

    def __init__(self, file: ModelFile, program: _native.Program) -> None:
        data = file.view()
        self._file = file
        self._has_codings = program.has_codings
        self._nodes = {each.number: _Node(each, data) for each in program.fallbacks}
        self._sessions: dict[tuple[int, tuple[DType, ...], tuple[bool, ...], int], Any] = {}

    def are_known(self) -> bool:
        return all(_is_known(*operator) for operator in {node.operator for node in self._nodes.values()})

    def __call__(self, live: Sequence[int], mode: Mode, number: int, operands: list[Any]) -> list[tuple[Array, str]]:
        node, arrays = self._nodes[number], list(map(received, operands))
        constants = tuple(
            position >= 0 and position not in live and x.nbytes <= _MOST_INITIALIZER_BYTES
            for position, x in zip(node.stored, arrays, strict=True)
        )
        key = number, tuple(x.dtype for x in arrays), constants, mode.threads
        if (session := self._sessions.get(key)) is None:
            self._require_plain(node, arrays)
            session = self._sessions.setdefault(key, self._session(node, arrays, constants, mode))
        feed = {name: x for name, x, is_constant in zip(node.given, arrays, constants, strict=True) if not is_constant}
        with runtime.as_sol_errors(node.subject):
            results = session.run(None, feed)
        self._require_plain(node, results)
        return [(lent(x), short_name(x.dtype)) for x in results]

    def _require_plain(self, node: _Node, values: Sequence[Any]) -> None:
        for x in values:
            if not isinstance(x, np.ndarray) or x.dtype.kind not in "biuf":
                raise Unsupported(f"SOL lacks {node.subject}, and cannot exchange its tensors with ONNX Runtime")
            if self._has_codings and x.dtype == np.uint8:  # The program does not say which bytes are really uint8.
                raise Unsupported(f"SOL lacks {node.subject}, whose bytes may stand for a smaller or a float type")

    def _session(self, node: _Node, operands: Sequence[Array], constants: Sequence[bool], mode: Mode) -> Any:
        threads = mode.threads if len(self._nodes) <= _MOST_THREAD_POOLS else 1
        # Some unused outputs must have a name, and some optional ones need inputs that the node may lack.
        sparse = [name if is_used else "" for name, is_used in zip(node.outputs, node.used, strict=True)]
        complaints = []
        for outputs in [node.outputs] if all(node.used) else [node.outputs, sparse]:
            file = self._file.with_contents(node.model(operands, constants, outputs))
            try:
                return runtime.plain_session(file, optimizes=True, threads=threads)
            except Exception as error:
                complaints.append(error)
        raise Unsupported(f"SOL lacks {node.subject}, and ONNX Runtime cannot run it by itself: {complaints[0]}")
