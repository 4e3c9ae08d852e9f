"""A session's exceptions. Each is a sol.Error, and also ONNX Runtime's class of that name where that is installed."""

import contextlib
from collections.abc import Iterator
from typing import Any

from sol import _native
from sol.onnx import runtime

__all__ = [
    "EPFail",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]


def _exception(name: str) -> type[_native.Error]:
    theirs: Any = [getattr(runtime.bindings(), name)] if runtime.is_installed() else []
    return type(name, (*theirs, _native.Error), {"__module__": __name__})


EPFail = _exception("EPFail")
Fail = _exception("Fail")
InvalidArgument = _exception("InvalidArgument")
InvalidGraph = _exception("InvalidGraph")
InvalidProtobuf = _exception("InvalidProtobuf")
NoSuchFile = _exception("NoSuchFile")
NotImplemented = _exception("NotImplemented")
RuntimeException = _exception("RuntimeException")


@contextlib.contextmanager
def from_onnx_runtime() -> Iterator[None]:
    """Raises ONNX Runtime's exceptions as the classes here."""
    try:
        yield
    except Exception as error:
        if (name := type(error).__name__) in __all__ and not isinstance(error, _native.Error):
            raise globals()[name](str(error)) from None
        raise


def for_loading(error: _native.Error) -> _native.Error:
    """The exception for a model that SOL has refused."""
    if error.unsupported:
        return NotImplemented(str(error))
    is_unreadable = any(words in str(error) for words in ("not an ONNX model", "truncated: it ends", "a damaged ONNX"))
    return (InvalidProtobuf if is_unreadable else InvalidGraph)(str(error))


def for_running(error: _native.Error) -> _native.Error:
    """The exception for a call that has failed."""
    if type(error).__name__ in __all__:
        return error
    return (InvalidArgument if "an index is out of range" in str(error) else Fail)(str(error))
