"""Reads and writes the few messages of onnx.proto that Python has to see, without the protobuf package."""

from collections.abc import Iterator

import numpy as np

from sol._core.program.arrays import Array, DType, dtype_named

# Field numbers. NAME is that of a value's or an attribute's name.
NAME = 1
MODEL_GRAPH = 7
GRAPH_NODE, GRAPH_NAME, GRAPH_INITIALIZER, GRAPH_INPUT, GRAPH_OUTPUT = 1, 2, 5, 11, 12
TENSOR_DIMS, TENSOR_TYPE, TENSOR_NAME, TENSOR_RAW, TENSOR_EXTERNAL, TENSOR_LOCATION = 1, 2, 8, 9, 13, 14

# TensorProto's data types in the order of their numbers, by the names that ONNX Runtime gives them.
ELEMENT_NAMES = (  # noqa: SIM905
    "undefined float uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64 complex64 complex128 "
    "bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz uint4 int4 float4e2m1 float8e8m0 uint2 int2"
).split()
# Their names in NumPy or ml_dtypes, where those differ.
NUMPY_NAMES = {
    "float": "float32",
    "double": "float64",
    "string": "object",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "float8e8m0": "float8_e8m0fnu",
    "float4e2m1": "float4_e2m1fn",
}
_NUMBERS = {NUMPY_NAMES.get(name, name): number for number, name in enumerate(ELEMENT_NAMES)}
_VARINT, _FIXED64, _BYTES = 0, 1, 2
_IR_VERSION = 8


def dtype_numbered(element: int) -> DType:
    return dtype_named(NUMPY_NAMES.get(ELEMENT_NAMES[element], ELEMENT_NAMES[element]))


def number_of(dtype: DType) -> int:
    """Its number among TensorProto's data types, or 0."""
    return _NUMBERS.get(dtype.name, 0)


def type_name(dtype: DType) -> str:
    """As in "tensor(float)"."""
    return f"tensor({ELEMENT_NAMES[number] if (number := number_of(dtype)) else dtype})"


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])


def field(number: int, value: int | str | bytes) -> bytes:
    """One field's encoding. Added to the end of a message, it is merged into that."""
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value % 2**64)
    body = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | _BYTES) + _varint(len(body)) + body


def tensor(name: str, array: Array) -> bytes:
    """A TensorProto."""
    about = b"".join(field(TENSOR_DIMS, size) for size in array.shape) + field(TENSOR_TYPE, number_of(array.dtype))
    return about + field(TENSOR_NAME, name) + field(TENSOR_RAW, np.ascontiguousarray(array).tobytes())


def value_info(name: str, dtype: DType) -> bytes:
    """A ValueInfoProto for a tensor of any shape."""
    return field(NAME, name) + field(2, field(1, field(1, number_of(dtype))))


def node(domain: str, op: str, inputs: list[str], outputs: list[str], attributes: list[bytes]) -> bytes:
    """A NodeProto. An input or an output that is left out has an empty name."""
    names = [*(field(1, name) for name in inputs), *(field(2, name) for name in outputs)]
    return b"".join([*names, field(4, op), *(field(5, each) for each in attributes), field(7, domain)])


def model(graph: bytes, opsets: dict[str, int]) -> bytes:
    """A ModelProto with those fields in its graph, and those versions of the operators' domains."""
    imports = b"".join(field(8, field(1, domain) + field(2, version)) for domain, version in opsets.items())
    return field(1, _IR_VERSION) + field(MODEL_GRAPH, field(GRAPH_NAME, "sol") + graph) + imports


def _varint_at(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[at]
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return value, at


def fields(data: memoryview) -> Iterator[tuple[int, int | memoryview, slice]]:
    """Each field's number, value and place. SOL's reader must have accepted the bytes."""
    at, end = 0, len(data)
    while at < end:
        start = at
        tag, at = _varint_at(data, at)
        value: int | memoryview
        if (kind := tag & 7) == _VARINT:
            value, at = _varint_at(data, at)
        else:
            size, at = _varint_at(data, at) if kind == _BYTES else (8 if kind == _FIXED64 else 4, at)
            value, at = data[at : at + size], at + size
        yield tag >> 3, value, slice(start, at)


class Message:
    """One level of a message. For a field that is not repeated, the last occurrence counts."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self._integers: dict[int, int] = {}
        self._parts: dict[int, list[memoryview]] = {}
        for number, value, _ in fields(data):
            if isinstance(value, int):
                self._integers[number] = value - 2**64 if value >= 2**63 else value
            else:
                self._parts.setdefault(number, []).append(value)

    def integer(self, number: int, default: int = 0) -> int:
        return self._integers.get(number, default)

    def text(self, number: int) -> str:
        return str(self._parts[number][-1], "utf-8", "replace") if number in self._parts else ""

    def message(self, number: int) -> "Message":
        return Message(self._parts[number][-1] if number in self._parts else memoryview(b""))

    def messages(self, number: int) -> list["Message"]:
        return list(map(Message, self._parts.get(number, ())))
