"""Finds the line of the user's code that a message is about. Third-party libraries count as the user's."""

import functools
import sys
import traceback
import types
import weakref

from sol._core.guards.purity import is_standard, package_of

# For the code of Dynamo's graphs: the user's line behind each of its own.
GENERATED: weakref.WeakKeyDictionary[types.CodeType, dict[int, str]] = weakref.WeakKeyDictionary()


@functools.cache
def _is_users(module: object) -> bool:
    package = package_of(module)
    return package not in ("torch", "sol", "numpy") and not is_standard(package)


def users_line() -> str:
    """The innermost one that is running, as "file:line"."""
    frame: types.FrameType = sys._getframe(1)
    while frame.f_back is not None and not _is_users(frame.f_globals.get("__name__")):
        frame = frame.f_back
    origin = GENERATED.get(frame.f_code, {}).get(frame.f_lineno) if frame.f_code.co_filename.startswith("<") else None
    return origin or f"{frame.f_code.co_filename}:{frame.f_lineno}"


def line_of(error: BaseException) -> str:
    """The innermost one that the error has passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [f"{f.f_code.co_filename}:{line}" for f, line in frames if _is_users(f.f_globals.get("__name__"))]
    return lines[-1] if lines else users_line()
