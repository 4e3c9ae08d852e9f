"""The session options that change a model: fixed sizes for its free dimensions, and new values for its initializers.

ONNX Runtime's SessionOptions cannot be asked what has been added to them. So they are applied to a probe: a model with
the real one's inputs, and an empty tensor under each initializer's name. What comes out changed has been overridden.
"""

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sol._core.program.arrays import Array
from sol._core.program.refusals import Unsupported
from sol.onnx import protobuf, runtime
from sol.onnx.file import ModelFile
from sol.onnx.protobuf import Message, field

from .header import Header, Size, dimensions_of, node_arg
from .options import SessionOptions

_PLACEHOLDER = np.zeros((0, 1, 0), np.uint16)
_OPSETS = {"": 17}
_probing = threading.Lock()


class Overrides(NamedTuple):
    shapes: dict[str, list[Size]]  # By the inputs' names.
    initializers: dict[str, Array]


def overrides_in(options: Any, header: Header) -> Overrides:
    """Raises Unsupported if the options change the model in a way that only ONNX Runtime can follow."""
    if not isinstance(options, SessionOptions):
        return _probed(options, header)
    shapes = {}
    for info in header.inputs:
        port = node_arg(info)
        shapes[port.name] = [
            options.sizes_by_denotation.get(given.text(3).lower(), options.sizes_by_name.get(given.text(2), size))
            for given, size in zip(dimensions_of(info), port.shape, strict=True)
        ]
    return Overrides(shapes, {name: value.numpy() for name, value in options.initializers.items()})


def folder_in(options: Any) -> str:
    """The folder that the options, if there are any, name for external data."""
    try:
        return "" if options is None else str(options.get_session_config_entry(runtime.FOLDER_SETTING))
    except RuntimeError:
        return ""


def with_initializers(file: ModelFile, header: Header, values: dict[str, Array]) -> ModelFile:
    """The model with those values in place of its own."""
    graph, parts = header.graph.data, []
    for number, value, place in protobuf.fields(graph):
        name = None
        if number == protobuf.GRAPH_INITIALIZER and isinstance(value, memoryview):
            name = Message(value).text(protobuf.TENSOR_NAME)
        parts.append(field(number, protobuf.tensor(name, values[name])) if name in values else bytes(graph[place]))
    model = header.model.data
    others = [model[place] for number, _, place in protobuf.fields(model) if number != protobuf.MODEL_GRAPH]
    return file.with_contents(b"".join([*others, field(protobuf.MODEL_GRAPH, b"".join(parts))]))


@contextlib.contextmanager
def _without_side_effects(options: Any) -> Iterator[None]:
    quiet = {"enable_profiling": False, "optimized_model_filepath": "", "log_severity_level": runtime.ONLY_FATAL}
    with _probing:
        before = {name: getattr(options, name) for name in quiet}
        try:
            for name, value in quiet.items():
                setattr(options, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(options, name, value)


def _probed(options: Any, header: Header) -> Overrides:
    tensors = header.graph.messages(protobuf.GRAPH_INITIALIZER)
    names = list(dict.fromkeys(each.text(protobuf.TENSOR_NAME) for each in tensors))
    inputs = [info for info in header.inputs if info.text(protobuf.NAME) not in names]
    with _without_side_effects(options):
        files = {_location_of(each) for each in tensors if each.integer(protobuf.TENSOR_LOCATION) == 1}
        if not folder_in(options) and any(_is_in_memory(options, location) for location in files):
            raise Unsupported("its session options replace a file of external data")
        try:
            return Overrides(_probed_shapes(options, inputs), _probed_initializers(options, names))
        except Exception as error:
            raise Unsupported(f"its session options change the model in a way that SOL cannot see: {error}") from None


def _probe(options: Any, graph: bytes) -> Any:
    return runtime.session(protobuf.model(graph, _OPSETS), options, providers=runtime.ON_CPU)


def _probed_shapes(options: Any, inputs: list[Message]) -> dict[str, list[Size]]:
    if all(isinstance(size, int) for info in inputs for size in node_arg(info).shape):
        return {}
    ports = [
        field(number, bytes(info.data)) for info in inputs for number in (protobuf.GRAPH_INPUT, protobuf.GRAPH_OUTPUT)
    ]
    return {port.name: port.shape for port in _probe(options, b"".join(ports)).get_inputs()}


def _yielded(name: str, tensor: bytes) -> bytes:
    """A graph's fields for an initializer that is also an output."""
    return field(protobuf.GRAPH_INITIALIZER, tensor) + field(protobuf.GRAPH_OUTPUT, field(protobuf.NAME, name))


def _probed_initializers(options: Any, names: list[str]) -> dict[str, Array]:
    if not names:
        return {}
    graph = b"".join(_yielded(name, protobuf.tensor(name, _PLACEHOLDER)) for name in names)
    found = zip(names, _probe(options, graph).run(names, {}), strict=True)
    return {name: x for name, x in found if (x.dtype, x.shape) != (_PLACEHOLDER.dtype, _PLACEHOLDER.shape)}


@functools.cache
def _without_inputs() -> Any:
    graph = _yielded("nothing", protobuf.tensor("nothing", _PLACEHOLDER))
    return runtime.plain_session(ModelFile(protobuf.model(graph, _OPSETS)), optimizes=False, threads=1)


def has_adapter(run_options: Any) -> bool:
    """Whether ONNX Runtime's RunOptions have an active LoRA adapter. Its tensors are inputs that this probe lacks."""
    try:
        _without_inputs().run(None, {}, run_options)
    except Exception as error:
        return isinstance(error, runtime.bindings().InvalidArgument)
    return False


def _location_of(tensor: Message) -> str:
    return {entry.text(1): entry.text(2) for entry in tensor.messages(protobuf.TENSOR_EXTERNAL)}.get("location", "")


def _is_in_memory(options: Any, location: str) -> bool:
    """Whether the options hold that file of external data. Only then can a probe in an empty folder read it."""
    byte = field(protobuf.TENSOR_DIMS, 1) + field(protobuf.TENSOR_TYPE, protobuf.number_of(np.dtype(np.uint8)))
    byte += field(protobuf.TENSOR_NAME, "byte") + field(protobuf.TENSOR_LOCATION, 1)
    byte += field(protobuf.TENSOR_EXTERNAL, field(1, "location") + field(2, location))
    with tempfile.TemporaryDirectory() as folder:
        with open(path := os.path.join(folder, "probe.onnx"), "wb") as file:
            file.write(protobuf.model(_yielded("byte", byte), _OPSETS))
        try:
            runtime.session(path, options, providers=runtime.ON_CPU)
        except Exception:
            return False
    return True
