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


class Deployed:
    """A deployed model as a function of NumPy arrays. Several threads may call it at once."""

    def __init__(self, folder: Path, about: dict[str, Any], target: str | None, threads: int, index: int) -> None:
        self.name: str = about["name"]
        self.input_names: list[str] = [port["name"] for port in about["inputs"]]
        self.output_names: list[str] = [port["name"] for port in about["outputs"]]
        self._dtypes = [dtype_named(port["dtype"]) for port in about["inputs"]]
        self._library = _library_in(folder, about)
        runtime = _pinned(folder / about["runtime"]).encode() if "runtime" in about else None
        options = _Options(ctypes.sizeof(_Options), threads, index, target and target.encode(), runtime)
        self._model = ctypes.c_void_p()
        self._call("open", os.fsencode(folder / about["weights"]), ctypes.byref(options), ctypes.byref(self._model))
        weakref.finalize(self, self._function("close"), self._model).atexit = False  # Another thread may be in a call.
        self._function("target").restype = ctypes.c_char_p
        self.target: str = self._function("target")(self._model).decode()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays = self._arranged(args, kwargs)
        inputs = (_Tensor * len(arrays))()
        for tensor, x, dtype in zip(inputs, arrays, self._dtypes, strict=True):
            tensor.data, tensor.bytes = x.ctypes.data, x.nbytes
            tensor.dtype, tensor.rank = _DTYPES.index(dtype.name), x.ndim
            tensor.shape = x.shape[:_MOST_DIMENSIONS]
        outputs = (_Tensor * len(self.output_names))()
        self._call("shapes", self._model, inputs, outputs)
        results = [np.empty(tensor.shape[: tensor.rank], dtype_named(_DTYPES[tensor.dtype])) for tensor in outputs]
        for tensor, result in zip(outputs, results, strict=True):
            tensor.data = result.ctypes.data
        self._call("run", self._model, inputs, outputs)
        count("compiled_calls")
        return results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        return f"<deployed model {self.name} on {self.target}: {self.input_names} -> {self.output_names}>"

    def _arranged(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Array]:
        names = self.input_names
        for name in kwargs.keys() - names:
            raise TypeError(unknown("input", name, names or ["none"]))
        if len(args) + len(kwargs) != len(names) or kwargs.keys() != set(names[len(args) :]):
            raise TypeError(f"{self.name} takes the inputs {names}, each once")
        values = [*args, *map(kwargs.get, names[len(args) :])]
        return [lent(converted(*each)) for each in zip(values, self._dtypes, names, strict=True)]

    def _function(self, name: str) -> Any:
        return getattr(self._library, f"{self.name}_{name}")

    def _call(self, name: str, *arguments: Any) -> None:
        message = ctypes.create_string_buffer(1024)
        if self._function(name)(*arguments, message) != 0:
            raise _native.Error(message.value.decode(errors="replace"))
