"""Detects which framework a model belongs to, without importing any."""

import errno
import functools
import gc
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

RESULTS = ("pytorch", "keras", "tensorflow", "numpy")
_ORDER = ("pytorch", "tensorflow", "numpy")
_MOST_VISITED = 10_000
_PACKAGES = {"torch": "pytorch", "tensorflow": "tensorflow", "keras": "tensorflow", "numpy": "numpy"}


def _is(value: Any, *kinds: type) -> bool:
    """Unlike isinstance, it runs none of the value's code. A dead weak proxy, for one, would raise."""
    return issubclass(type(value), kinds)


def _package_of(value: Any) -> str | None:
    kinds = [value] if _is(value, types.FunctionType, types.BuiltinFunctionType) else type(value).__mro__
    names = [value.__name__] if _is(value, types.ModuleType) else [str(kind.__module__) for kind in kinds]
    found = {_PACKAGES.get(name.partition(".")[0]) for name in names}
    return next((each for each in _ORDER if each in found), None)


def attribute_values(value: Any) -> list[Any]:
    """Those in its __dict__, read without running its __getattr__ or __getattribute__."""
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return []


def _parts_of(value: Any) -> list[Any]:
    if _is(value, list, tuple, dict):
        return list(dict.values(value) if _is(value, dict) else value)
    if _is(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if _is(value, types.MethodType):
        return [value.__func__, value.__self__]
    if _is(value, types.FunctionType):
        value = original_of(value)  # SOL's own wrapper mentions frameworks that the function may not use.
    if _is(value, types.FunctionType):
        named = map(value.__globals__.get, value.__code__.co_names)
        return [*gc.get_referents(*value.__closure__ or ()), *named, value.__defaults__]
    if _is(value, type, types.ModuleType):
        return []
    return [*attribute_values(value), vars(type(value)).get("__call__")]


def _mentioned(root: Any) -> str | None:
    """The first framework in _ORDER that anything reachable from `root` belongs to."""
    seen: set[int] = set()
    found, values = set(), [root]
    for value in values:
        if id(value) not in seen and len(seen) < _MOST_VISITED:
            seen.add(id(value))
            found.add(package := _package_of(value))
            values += [] if package else _parts_of(value)
    return next((each for each in _ORDER if each in found), None)


def _may_hold_modules(model: Any) -> bool:
    """Whether it is an instance of the user's or a library's class, and leads to PyTorch."""
    is_standard = type(model).__module__.partition(".")[0] in sys.stdlib_module_names
    return not is_standard and _package_of(model) is None and _mentioned(model) == "pytorch"


def is_session(model: Any) -> bool:
    """Whether it is an InferenceSession, of ONNX Runtime or of SOL."""
    homes = ("onnxruntime.", "sol.onnx.")
    return any(
        each.__name__ == "InferenceSession" and each.__module__.startswith(homes) for each in type(model).__mro__
    )


def framework_of(model: Any, examples: Any, must_know: bool) -> str | None:
    """One of "onnx", "pytorch", "tensorflow" and "numpy". None for a function whose arguments will have to tell."""
    if isinstance(model, (str, os.PathLike)):
        if not (path := Path(model)).exists():
            raise FileNotFoundError(errno.ENOENT, "there is no such model", os.fspath(path))
        if path.suffix.lower() == ".pt2":
            return "pytorch"
        return "tensorflow" if path.is_dir() or path.suffix.lower() in (".keras", ".h5", ".hdf5") else "onnx"
    if isinstance(model, bytes) or type(model).__name__ == "ModelProto" or is_session(model):
        return "onnx"
    if not callable(model) and _may_hold_modules(model):
        return "pytorch"
    if not callable(model) or isinstance(model, type):
        raise TypeError(
            "sol.optimize takes a torch.nn.Module or an object that holds one, a Keras model, a tf.Module, "
            f"an ONNX model or session, a path or a function of tensors, not {model!r:.80}"
        )
    if (own := _package_of(model)) is not None:
        return own
    if (shown := _mentioned(examples)) not in (None, "numpy"):
        return shown
    named = _mentioned(model)
    # A function may use NumPy alongside another framework's tensors, so NumPy alone does not decide.
    return (named or shown) if named != "numpy" or shown or must_know else None


def framework_of_call(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    if args and type(args[0]).__module__ == "torch":
        return "pytorch"
    return _mentioned((args, kwargs)) or ("pytorch" if "torch" in sys.modules else "numpy")


def original_of(function: Any) -> Any:
    """The function that sol.optimize was given. A decorator around its result is not unwrapped."""
    original = getattr(function, "_sol_original", function)
    return original if getattr(function, "__wrapped__", None) is original else function
