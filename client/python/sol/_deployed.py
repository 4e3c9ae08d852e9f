"""Calls a deployed library through ctypes. runtime/deployed/types.h declares its types."""

import ctypes
import os
import platform
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from . import _native
from ._core.choices import unknown
from ._core.program.arrays import Array, converted, dtype_named, lent
from ._core.stats import count

_MOST_DIMENSIONS = 16
_DTYPES = list(_native.dtypes.values())
_descriptors: dict[tuple[int, int], int] = {}  # By the files' devices and inodes.


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * _MOST_DIMENSIONS),
    )


class _Options(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("threads", ctypes.c_uint32),
        ("device", ctypes.c_uint32),
        ("target", ctypes.c_char_p),
        ("runtime", ctypes.c_char_p),
    )


def _pinned(file: Path) -> str:
    """A path that is unique to this inode. For a path that it has seen, dlopen would return the old library."""
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise _native.Error(f"cannot read {file}: {error.strerror}") from None
    about = os.fstat(descriptor)
    if (known := _descriptors.setdefault((about.st_dev, about.st_ino), descriptor)) != descriptor:
        os.close(descriptor)
    return f"/proc/self/fd/{known}"


def _library_in(folder: Path, about: dict[str, Any]) -> ctypes.CDLL:
    file = folder / about["library"]
    if about["system"] != (here := f"{platform.machine()}-linux"):
        raise _native.Error(f"{file} is for {about['system']}, and this machine is {here}")
    if file.suffix == ".a":
        raise _native.Error(f"{file} is a static library, and sol.load needs a shared one")
    try:
        return ctypes.CDLL(path := _pinned(file))
    except OSError as error:
        raise _native.Error(f"cannot load {str(error).replace(path, str(file))}") from None


def _call(function: Any, *arguments: Any) -> None:
    message = ctypes.create_string_buffer(1024)
    if function(*arguments, message) != 0:
        raise _native.Error(message.value.decode(errors="replace"))


class _Instance:
    """Owns one of the library's models, which it closes when nothing refers to it any more."""

    def __init__(self, library: ctypes.CDLL, name: str, model: ctypes.c_void_p) -> None:
        self.library, self.model = library, model
        weakref.finalize(self, library[f"{name}_close"], model).atexit = False  # Another thread may be in a call.

    def call(self, symbol: str, *arguments: Any) -> None:
        _call(getattr(self.library, symbol), self.model, *arguments)


class DeployedMethod:
    """A function of NumPy arrays. It returns one array, a tuple, or None if it has no outputs."""

    def __init__(self, instance: _Instance, name: str, prefix: str, about: dict[str, Any]) -> None:
        self.name = name
        self.input_names: list[str] = [port["name"] for port in about["inputs"]]
        self.output_names: list[str] = [port["name"] for port in about["outputs"]]
        self._dtypes = [dtype_named(port["dtype"]) for port in about["inputs"]]
        self._instance, self._prefix = instance, prefix

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays = self._arranged(args, kwargs)
        inputs = (_Tensor * len(arrays))()
        for tensor, x, dtype in zip(inputs, arrays, self._dtypes, strict=True):
            tensor.data, tensor.bytes = x.ctypes.data, x.nbytes
            tensor.dtype, tensor.rank = _DTYPES.index(dtype.name), x.ndim
            tensor.shape = x.shape[:_MOST_DIMENSIONS]
        outputs = (_Tensor * len(self.output_names))()
        self._instance.call(f"{self._prefix}_shapes", inputs, outputs)
        results = [np.empty(tensor.shape[: tensor.rank], dtype_named(_DTYPES[tensor.dtype])) for tensor in outputs]
        for tensor, result in zip(outputs, results, strict=True):
            tensor.data = result.ctypes.data
        self._instance.call(f"{self._prefix}_run", inputs, outputs)
        count("compiled_calls")
        return results[0] if len(results) == 1 else tuple(results) or None

    def __repr__(self) -> str:
        return f"<deployed method {self.name}: {self.input_names} -> {self.output_names}>"

    def _arranged(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Array]:
        names = self.input_names
        for name in kwargs.keys() - names:
            raise TypeError(unknown("input", name, names or ["none"]))
        if len(args) + len(kwargs) != len(names) or kwargs.keys() != set(names[len(args) :]):
            raise TypeError(f"{self.name} takes the inputs {names}, each once")
        values = [*args, *map(kwargs.get, names[len(args) :])]
        return [lent(converted(*each)) for each in zip(values, self._dtypes, names, strict=True)]


class Deployed:
    """An instance of a deployed model, with a state of its own. Several threads may call it at once.

    A library of one function is called as that. Named methods are in `methods`, and are attributes too.
    """

    def __init__(self, library: ctypes.CDLL, about: dict[str, Any], model: ctypes.c_void_p) -> None:
        self.name: str = about["name"]
        self._about = about
        self._instance = instance = _Instance(library, self.name, model)
        self.methods: dict[str, DeployedMethod] = {
            each["name"]: DeployedMethod(instance, each["name"], each["prefix"], each)
            for each in about.get("methods", ())
        }
        self.state_names: list[str] = [port["name"] for port in about.get("state", ())]
        self._only = None if self.methods else DeployedMethod(instance, self.name, self.name, about)
        if self._only is not None:
            self.input_names, self.output_names = self._only.input_names, self._only.output_names
        target = library[f"{self.name}_target"]
        target.restype = ctypes.c_char_p
        self.target: str = target(model).decode()

    @classmethod
    def open(cls, folder: Path, about: dict[str, Any], target: str | None, threads: int, index: int) -> "Deployed":
        library, model = _library_in(folder, about), ctypes.c_void_p()
        runtime = _pinned(folder / about["runtime"]).encode() if "runtime" in about else None
        options = _Options(ctypes.sizeof(_Options), threads, index, target and target.encode(), runtime)
        weights = os.fsencode(folder / about["weights"])
        _call(library[f"{about['name']}_open"], weights, ctypes.byref(options), ctypes.byref(model))
        return cls(library, about, model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._only is None:
            raise TypeError(f"{self.name} has the methods {list(self.methods)}; call one of those")
        return self._only(*args, **kwargs)

    def __getattr__(self, name: str) -> DeployedMethod:
        methods: dict[str, DeployedMethod] = vars(self).get("methods", {})
        if name not in methods:
            raise AttributeError(unknown("method", name, methods) if methods else f"a deployed model has no {name!r}")
        return methods[name]

    def reset(self) -> None:
        """Takes the state back to its initial value. The next call may then have another batch size."""
        if self.state_names:
            self._instance.library[f"{self.name}_reset"](self._instance.model)

    def share(self) -> "Deployed":
        """Returns another instance, which shares the weights and starts from the initial state."""
        if not self.state_names:  # Such instances could not be told apart, and older libraries lack the function.
            return self
        model = ctypes.c_void_p()
        self._instance.call(f"{self.name}_share", ctypes.byref(model))
        return Deployed(self._instance.library, self._about, model)

    def __repr__(self) -> str:
        calls = list(self.methods) if self._only is None else f"{self.input_names} -> {self.output_names}"
        return f"<deployed model {self.name} on {self.target}: {calls}>"
