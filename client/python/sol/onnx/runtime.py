"""Reaches the real ONNX Runtime, even where SOL has been put in its place."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

from sol import _native

from .file import ModelFile

FOLDER_SETTING = "session.model_external_initializers_file_folder_path"
ONLY_FATAL = 4  # A log severity.
ON_CPU = ("CPUExecutionProvider",)


@functools.cache
def is_installed() -> bool:
    spec = importlib.util.find_spec("onnxruntime")
    return spec is not None and spec.name == "onnxruntime"  # It may be another name for sol.onnx.


@functools.cache
def classes() -> Any:
    """The module that defines InferenceSession, IOBinding and OrtValue."""
    return importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")


@functools.cache
def bindings() -> Any:
    """The module that defines the options and the exceptions."""
    return importlib.import_module("onnxruntime.capi.onnxruntime_pybind11_state")


def base_for(name: str) -> Any:
    """A base class that lets SOL's class of that name pass `isinstance` checks for ONNX Runtime's."""
    return getattr(classes(), name) if is_installed() else object


def session(*args: Any, **kwargs: Any) -> Any:
    """Takes the arguments of onnxruntime.InferenceSession, and is not affected by sol.onnx.install."""
    real = classes().InferenceSession
    made = real.__new__(real)
    getattr(real.__init__, "_sol_original", real.__init__)(made, *args, **kwargs)
    return made


def plain_session(file: ModelFile, optimizes: bool, threads: int = 0) -> Any:
    """A silent session on the CPU, whose idle threads leave the cores to SOL's."""
    options = bindings().SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = ONLY_FATAL, threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_cpu_mem_arena = optimizes
    if not optimizes:
        options.graph_optimization_level = bindings().GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    if file.folder:
        options.add_session_config_entry(FOLDER_SETTING, file.folder)
    return session(file.source, options, providers=ON_CPU)


@contextlib.contextmanager
def as_sol_errors(subject: str = "the model") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _native.Error(f"ONNX Runtime has failed to run {subject}: {error}") from error
