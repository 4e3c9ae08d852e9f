"""What runs a session's calls: SOL's plans, or ONNX Runtime for a model that SOL cannot compile at all."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from sol import _native
from sol._core.choices import environment_switch, unknown
from sol._core.options import Options
from sol._core.program.arrays import Array
from sol._core.program.refusals import Unsupported
from sol.onnx import protobuf, runtime
from sol.onnx.eager import Eager, may_fall_back
from sol.onnx.file import ModelFile
from sol.onnx.source import OnnxSource

from . import errors, providers
from .feeds import Inlet
from .header import Header, NodeArg, Size, node_arg
from .overrides import Overrides, folder_in, has_adapter, overrides_in, with_initializers


class _InferredOutputs:
    """ONNX Runtime completes the outputs' declared types by shape inference. That loads the model, so it is put off."""

    def __init__(self, file: ModelFile, sizes: dict[str, int]) -> None:
        """`sizes` has the free dimensions that the session's options have fixed."""
        self._file = file
        self._sizes = sizes

    @functools.cached_property
    def _types(self) -> dict[str, tuple[str, list[Size]]]:
        try:
            ports = runtime.plain_session(self._file, optimizes=True, threads=1).get_outputs()
        except Exception:
            return {}
        return {port.name: (port.type, [self._sizes.get(size, size) for size in port.shape]) for port in ports}

    def __call__(self, name: str) -> tuple[str, list[Size]] | None:
        return self._types.get(name)


def _stop_if_asked(run_options: Any) -> None:
    if run_options.terminate:
        raise errors.Fail("the run has been stopped, since `terminate` is set in its options")


class CompiledEngine:
    def __init__(self, file: ModelFile, settings: Any, wanted: providers.Providers, options: Options) -> None:
        """`settings` are the session's options."""
        self.source = OnnxSource(file, options)
        header = Header(file)
        overrides = overrides_in(settings, header) if settings is not None else Overrides({}, {})
        if overrides.initializers:
            file = with_initializers(file, header, overrides.initializers)
            self.source = OnnxSource(file, options)
        self.source.program.loosen_scalars()
        self.providers, self.mode = providers.chosen(wanted, settings)
        self.metadata = header.metadata()
        self.explain = self.source.explain
        self._describe_ports(file, header, overrides.shapes)
        self._inlets = [Inlet(port, own.dtype) for port, own in zip(self.inputs, self.source.inputs, strict=True)]
        self._defaults = {
            port.name: Inlet(port, self.source.stored[self.source.defaults[port.name]].array.dtype)
            for port in self.initializers
        }
        self._positions = {port.name: position for position, port in enumerate(self.outputs)}
        if settings is not None and settings.optimized_model_filepath:
            _save(file, header, settings)

    def _describe_ports(self, file: ModelFile, header: Header, shapes: dict[str, list[Size]]) -> None:
        declared = list(map(node_arg, header.inputs))
        ports = [NodeArg(port.name, port.type, shapes.get(port.name, port.shape)) for port in declared]
        self.inputs = [port for port in ports if port.name not in self.source.defaults]
        self.initializers = [port for port in ports if port.name in self.source.defaults and header.allows_overrides]
        self.outputs = list(map(node_arg, header.outputs))
        fixed = {
            name: size
            for before, after in zip(declared, ports, strict=True)
            for name, size in zip(before.shape, after.shape, strict=True)
            if isinstance(name, str) and isinstance(size, int)
        }
        inferred = _InferredOutputs(file, fixed) if runtime.is_installed() else None
        for port in self.outputs:
            port.infer = inferred

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any) -> list[Any]:
        try:
            arrays = [inlet.take(feed[inlet.name]) for inlet in self._inlets]
        except KeyError:
            missing = [inlet.name for inlet in self._inlets if inlet.name not in feed]
            raise ValueError(f"the feed lacks the inputs {missing}, and has {list(feed)}") from None
        live = self._add_replaced(arrays, feed) if len(feed) > len(arrays) else ()
        positions = self._positions_of(names) if names else None
        poll = None
        if run_options is not None:
            poll = functools.partial(_stop_if_asked, run_options)
            poll()
            if self._defaults and runtime.is_installed() and has_adapter(run_options):
                raise errors.NotImplemented("SOL lacks LoRA adapters in RunOptions; give their tensors in the feed")
        try:
            results = self.source.infer(arrays, live, self.mode, poll)
        except _native.Error as error:
            raise errors.for_running(error) from None
        return results if positions is None else [results[position] for position in positions]

    def _add_replaced(self, arrays: list[Array], feed: Mapping[str, Any]) -> tuple[int, ...]:
        """Adds the values that the feed has for initializers, and returns their positions among the stored tensors."""
        known = [*self.source.input_names, *self._defaults]
        for name in feed.keys() - known:
            raise errors.InvalidArgument(unknown("input", name, known or ["none"]))
        names = [name for name in self._defaults if feed.get(name) is not None]
        arrays += [self._defaults[name].take(feed[name]) for name in names]
        return tuple(self.source.defaults[name] for name in names)

    def _positions_of(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"the outputs' names are given as a list, not as {names!r:.80}")
        try:
            return [self._positions[name] for name in names]
        except KeyError as error:
            raise errors.InvalidArgument(unknown("output", error.args[0], self._positions)) from None


def _save(file: ModelFile, header: Header, settings: Any) -> None:
    """Writes `optimized_model_filepath`, which a program may load later. SOL's plans are no ONNX model."""
    if runtime.is_installed():
        with errors.from_onnx_runtime():
            runtime.session(file.source, settings, providers=runtime.ON_CPU)
    elif any(each.integer(protobuf.TENSOR_LOCATION) for each in header.graph.messages(protobuf.GRAPH_INITIALIZER)):
        raise Unsupported("saving a model with external data needs ONNX Runtime, which is not installed")
    else:
        contents = file.contents()
        with open(settings.optimized_model_filepath, "wb") as saved:
            saved.write(contents)


class EagerEngine:
    def __init__(self, eager: Eager) -> None:
        self.eager, session = eager, eager.session
        self.inputs, self.outputs = session.get_inputs(), session.get_outputs()
        self.initializers = session.get_overridable_initializers()
        self.metadata = session.get_modelmeta()
        self.providers = {name: session.get_provider_options().get(name, {}) for name in session.get_providers()}
        self.explain = eager.explain

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any) -> list[Any]:
        return self.call("run", names, feed, run_options)

    def call(self, method: str, *args: Any) -> list[Any]:
        self.eager.count_call()
        with errors.from_onnx_runtime():
            return list(getattr(self.eager.session, method)(*args))


def file_for(model: str | bytes, settings: Any) -> ModelFile:
    """A session's model, with the folder that its options name for external data."""
    file, folder = ModelFile.of(model), folder_in(settings)
    return ModelFile(file.contents(), folder) if folder else file


def engine_for(
    model: str | bytes, settings: Any, wanted: providers.Providers, options: Options, more: Mapping[str, Any]
) -> CompiledEngine | EagerEngine:
    """`more` has the keyword arguments that only ONNX Runtime reads."""
    if isinstance(model, str) and not os.path.exists(model):
        raise errors.NoSuchFile(f"there is no such model: {model!r}")
    file, reason = file_for(model, settings), None
    if not (environment_switch("SOL_DISABLE") and runtime.is_installed()):
        try:
            return CompiledEngine(file, settings, wanted, options)
        except _native.Error as error:
            if not may_fall_back():
                raise errors.for_loading(error) from None
            reason = _native.Error(str(error))
    with errors.from_onnx_runtime():
        session = runtime.session(model, settings, list(wanted.items()) or None, **more)
    return EagerEngine(Eager(file.name, session, reason))
