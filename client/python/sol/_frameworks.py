"""Tells which framework a model is of, and hands it to that adapter. It imports none that the model does not need."""

import errno
import functools
import gc
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ._options import Options

RESULTS = ("pytorch", "keras", "tensorflow", "numpy")
_ORDER = ("pytorch", "tensorflow", "numpy")
_MOST_VISITED = 10_000
_PACKAGES = {"torch": "pytorch", "tensorflow": "tensorflow", "keras": "tensorflow", "numpy": "numpy"}


def _package_of(value: Any) -> str | None:
    kinds = [value] if isinstance(value, (types.FunctionType, types.BuiltinFunctionType)) else type(value).__mro__
    names = [value.__name__] if isinstance(value, types.ModuleType) else [str(kind.__module__) for kind in kinds]
    found = {_PACKAGES.get(name.partition(".")[0]) for name in names}
    return next((each for each in _ORDER if each in found), None)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple, dict)):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        named = map(value.__globals__.get, value.__code__.co_names)
        return [*gc.get_referents(*value.__closure__ or ()), *named, value.__defaults__]
    if isinstance(value, (type, types.ModuleType)):
        return []
    return [*getattr(value, "__dict__", {}).values(), vars(type(value)).get("__call__")]


def _mentioned(root: Any) -> str | None:
    """The first framework among those of all that it names or holds."""
    seen: set[int] = set()
    found, values = set(), [root]
    for value in values:
        if id(value) not in seen and len(seen) < _MOST_VISITED:
            seen.add(id(value))
            found.add(package := _package_of(value))
            values += [] if package else _parts_of(value)
    return next((each for each in _ORDER if each in found), None)


def framework_of(model: Any, examples: Any, must_know: bool) -> str | None:
    """One of "onnx", "pytorch", "tensorflow" and "numpy". None for a function whose arguments will have to tell."""
    if isinstance(model, (str, os.PathLike)):
        if not (path := Path(model)).exists():
            raise FileNotFoundError(errno.ENOENT, "there is no such model", os.fspath(path))
        return "tensorflow" if path.is_dir() or path.suffix.lower() in (".keras", ".h5", ".hdf5") else "onnx"
    if type(model).__name__ == "ModelProto":
        return "onnx"
    if not callable(model) or isinstance(model, type):
        raise TypeError(
            "sol.optimize takes a torch.nn.Module, a Keras model, a tf.Module, an ONNX model, a path or a function of "
            f"tensors, not {model!r:.80}"
        )
    if (own := _package_of(model)) is not None:
        return own
    if (shown := _mentioned(examples)) not in (None, "numpy"):
        return shown
    named = _mentioned(model)
    # A function of any framework's tensors may use NumPy on the side.
    return (named or shown) if named != "numpy" or shown or must_know else None


def framework_of_call(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    if args and type(args[0]).__module__ == "torch":
        return "pytorch"
    return _mentioned((args, kwargs)) or ("pytorch" if "torch" in sys.modules else "numpy")


def is_already(model: Any, source: str, result: str | None) -> bool:
    """Whether it is a model of the framework that is asked for."""
    is_keras = any(kind.__module__.startswith("keras.") for kind in type(model).__mro__)
    return source != "onnx" and result in (None, "keras" if is_keras and source == "tensorflow" else source)


def original_of(function: Any) -> Any:
    """What sol.optimize was given. A decorator around its result copies the attribute, and wraps something else."""
    original = getattr(function, "_sol_original", function)
    return original if getattr(function, "__wrapped__", None) is original else function


def loaded(model: Any, source: str) -> Any:
    if source != "tensorflow" or not isinstance(model, (str, os.PathLike)):
        return model
    from .tensorflow.models import load

    return load(model)


def optimized(
    model: Any,
    source: str,
    result: str | None,
    examples: tuple[Sequence[Any], dict[str, Any]],
    shapes: Any,
    options: Options,
) -> Any:
    """All but a PyTorch model that stays one."""
    from .flow.examples import examples_for, ports_of

    args, kwargs = examples
    shapes = None if args or kwargs else shapes
    if source == "onnx":
        from . import onnx

        graph = onnx.Graph(model, options)
        args = args if shapes is None else examples_for(graph.inputs, shapes)
        return onnx.wrap(graph, args, kwargs) if result in (None, "numpy") else _foreign(graph, result, args, kwargs)
    if source == "numpy":
        from .numpy import function

        args = args if shapes is None else examples_for(ports_of(model, "float64"), shapes)
        traced = function.Function(original_of(model), options)
        return (
            function.wrap(traced, args, kwargs) if result in (None, "numpy") else _foreign(traced, result, args, kwargs)
        )
    if source == "pytorch":
        from .pytorch.source import Model

        return _foreign(Model(model, options), result, args, kwargs)
    from .tensorflow import models, modules
    from .tensorflow import source as tensorflow

    args = args if shapes is None else models.examples_of(model, shapes)
    if models.is_keras(model):
        models.require_keras()
        from .tensorflow import layers

        if result in (None, "keras"):
            return layers.wrap(model, args, kwargs, options)
        if result == "tensorflow":
            return modules.Around(layers.wrap(model, args, kwargs, options))
    elif result in (None, "tensorflow"):
        return modules.wrap(model, args, kwargs, options)
    return _foreign(tensorflow.Model(model, args, kwargs, options), result, args, kwargs)


def _foreign(source: Any, result: str | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    import numpy as np

    from .flow.arrays import dtype_named
    from .flow.source import Call
    from .flow.trees import flatten

    if args or kwargs:
        found, form = flatten((tuple(args), kwargs), lambda x: hasattr(x, "shape") and hasattr(x, "dtype"))
        names = [str(getattr(x.dtype, "name", x.dtype)).removeprefix("torch.") for x in found]
        zeros = [np.zeros(tuple(x.shape), dtype_named(name)) for x, name in zip(found, names, strict=True)]
        source.prepare(Call(form, zeros, [weight.array for weight in source.weights()]))
    if result == "pytorch":
        from .pytorch.foreign import Module

        return Module(source)
    if result == "numpy":
        from .numpy.foreign import Model

        return Model(source)
    from .tensorflow import foreign, models

    if result == "tensorflow":
        return foreign.Module(source)
    models.require_keras()
    from .tensorflow import foreign_keras

    return foreign_keras.Model(source)
