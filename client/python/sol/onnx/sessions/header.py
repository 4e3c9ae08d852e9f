"""What a model's file declares: its inputs, outputs and metadata, in the form that ONNX Runtime gives them."""

from collections.abc import Callable
from dataclasses import dataclass

from sol.onnx import protobuf
from sol.onnx.file import ModelFile
from sol.onnx.protobuf import Message

Size = int | str | None


class NodeArg:
    """An input or an output. A size is a number, a name or None. An unknown rank looks like a scalar's."""

    def __init__(self, name: str, type: str, shape: list[Size]) -> None:
        self.name = name
        self._type = type
        self._shape = shape
        self.infer: Callable[[str], tuple[str, list[Size]] | None] | None = None  # Completes what is declared.

    @property
    def type(self) -> str:
        if not self._type:
            self._complete()
        return self._type

    @property
    def shape(self) -> list[Size]:
        if not self._shape or not all(isinstance(size, int) for size in self._shape):
            self._complete()
        return list(self._shape)

    def _complete(self) -> None:
        if self.infer is not None:
            self._type, self._shape = self.infer(self.name) or (self._type, self._shape)
            self.infer = None

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def dimensions_of(info: Message) -> list[Message]:
    """Those of a ValueInfoProto's tensor. Each has a size (field 1) or a name (2), and may have a denotation (3)."""
    return info.message(2).message(1).message(2).messages(1)


def node_arg(info: Message) -> NodeArg:
    element = info.message(2).message(1).integer(1)
    shape: list[Size] = [
        size.integer(1) if size.integer(1, -1) >= 0 else size.text(2) or None for size in dimensions_of(info)
    ]
    return NodeArg(info.text(protobuf.NAME), f"tensor({protobuf.ELEMENT_NAMES[element]})" if element else "", shape)


class Header:
    """The top levels of a model that SOL's reader has accepted. It keeps the file mapped, so it should not be kept."""

    def __init__(self, file: ModelFile) -> None:
        self.model = Message(file.view())
        self.graph = self.model.message(protobuf.MODEL_GRAPH)
        self.inputs = self.graph.messages(protobuf.GRAPH_INPUT)  # With the initializers that a call may replace.
        self.outputs = self.graph.messages(protobuf.GRAPH_OUTPUT)

    def metadata(self) -> ModelMetadata:
        model, graph = self.model, self.graph
        return ModelMetadata(
            producer_name=model.text(2),
            graph_name=graph.text(protobuf.GRAPH_NAME),
            domain=model.text(4),
            description=model.text(6),
            graph_description=graph.text(10),
            version=model.integer(5, 2**63 - 1),  # ONNX Runtime's number for a model without a version.
            custom_metadata_map={entry.text(1): entry.text(2) for entry in model.messages(14)},
        )

    @property
    def allows_overrides(self) -> bool:
        """Before IR version 4, every initializer had to be listed as an input, and that did not make it one."""
        return self.model.integer(1) >= 4
