"""Loads TensorFlow's kinds of models, and says what each declares of its inputs."""

import inspect
import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from sol import _native
from sol._core.program.examples import examples_for, ports_of
from sol._core.program.source import Port

_LFS = b"version https://git-lfs"


def is_keras(model: Any) -> bool:
    return "keras" in sys.modules and isinstance(model, sys.modules["keras"].layers.Layer)


def require_keras() -> Any:
    import keras

    if keras.backend.backend() != "tensorflow":
        raise _native.Error(f"SOL needs Keras's TensorFlow back end, and KERAS_BACKEND chose {keras.backend.backend()}")
    return keras


class Served(tf.Module):  # type: ignore[misc]
    """A SavedModel that has only signatures. Its inputs go by name, or by position in the order of their names."""

    def __init__(self, loaded: Any, path: Path) -> None:
        super().__init__(name="SavedModel")
        names = list(loaded.signatures)
        if "serving_default" not in names and len(names) != 1:
            raise _native.Error(f"{path}: it has no default among the signatures {names}; load it, and give SOL one")
        self.loaded = loaded
        self.signature = loaded.signatures[names[0] if len(names) == 1 else "serving_default"]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        names = sorted(self.signature.structured_input_signature[1])
        if len(args) > len(names):
            raise TypeError(f"the model takes the inputs {names}, and got {len(args)}")
        return self.signature(**dict(zip(names, args, strict=False)), **kwargs)


def load(given: str | os.PathLike[str]) -> Any:
    path = Path(given)
    if path.is_dir() and not any(path.glob("saved_model.pb*")):
        raise _native.Error(f"{path}: not a SavedModel: the folder has no saved_model.pb")
    with (next(path.glob("saved_model.pb*")) if path.is_dir() else path).open("rb") as file:
        start = file.read(len(_LFS))
    if start == _LFS:
        raise _native.Error(f"{path}: it is a Git LFS pointer, and `git lfs pull` fetches the model")
    if path.suffix.lower() == ".keras" and not path.is_dir() and not zipfile.is_zipfile(path):
        raise _native.Error(f"{path}: {'truncated' if start.startswith(b'PK') else 'not a Keras model'}")
    if path.suffix.lower() != ".keras" and not path.is_dir() and not start.startswith(b"\x89HDF"):
        raise _native.Error(f"{path}: not a Keras model: it is no HDF5 file")
    try:
        if not path.is_dir():
            return require_keras().saving.load_model(path, compile=path.suffix.lower() == ".keras")
        loaded = tf.saved_model.load(os.fspath(path))
    except (OSError, ValueError, KeyError, tf.errors.OpError) as error:
        raise _native.Error(f"{path}: truncated or damaged: {error}") from error
    return loaded if callable(loaded) else Served(loaded, path)


def _port_of(name: str, spec: Any) -> Port:
    shape = tf.TensorShape(spec.shape)
    return Port(name, np.dtype(tf.as_dtype(spec.dtype).as_numpy_dtype), None if shape.rank is None else tuple(shape))


def declared_inputs(model: Any) -> tuple[list[Port], Callable[[list[Any]], tuple[Any, ...]]] | None:
    """The declared inputs, and a function that turns values for them into positional arguments."""
    if is_keras(model):
        if (structure := getattr(getattr(model, "_functional", None) or model, "_inputs_struct", None)) is None:
            return None
        ports = [_port_of(x.name, x) for x in tf.nest.flatten(structure)]
        return ports, lambda values: (tf.nest.pack_sequence_as(structure, values),)
    if isinstance(model, Served):
        return [_port_of(*each) for each in sorted(model.signature.structured_input_signature[1].items())], tuple
    function = model if hasattr(model, "input_signature") else inspect.getattr_static(model, "__call__", None)
    specs = getattr(function, "input_signature", None) or ()
    if not specs or not all(isinstance(spec, tf.TensorSpec) for spec in specs):
        return None
    names = [name for name in function.function_spec.arg_names if name != "self"]
    return [_port_of(spec.name or name, spec) for name, spec in zip(names, specs, strict=False)], tuple


def examples_of(model: Any, shapes: Any) -> tuple[Any, ...]:
    ports, arguments = declared_inputs(model) or (ports_of(model.call if is_keras(model) else model, "float32"), tuple)
    return arguments(examples_for(ports, shapes))
