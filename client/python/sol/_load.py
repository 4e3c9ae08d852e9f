"""sol.load: a deployed model as a function of NumPy arrays. It runs the library itself, and needs no daemon."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _native
from ._core.choices import unknown

if TYPE_CHECKING:
    from ._deployed import Deployed

_FORMAT, _VERSION = "SOL deployed model", 1
_LARGEST_DESCRIPTION = 1 << 24


def load(
    path: str | os.PathLike[str],
    name: str | None = None,
    *,
    target: str | None = None,
    threads: int = 0,
    index: int = 0,
) -> "Deployed":
    """Returns a function that takes arrays by position or by name, and returns one array or a tuple.

    If the library has named methods, those are the result's attributes. `reset` and `share` manage its state.

    It runs the folder's machine code, so load only what you trust.

    Args:
        path: The folder that sol.deploy has written to, or the description in it.
        name: Which model, if the folder has several.
        target: Which of the library's. By default, the first that can run here.
        threads: At most this many.
        index: Which of the machine's GPUs.
    """
    from ._deployed import Deployed

    if not (place := Path(path)).exists():
        raise FileNotFoundError(2, "there is no such deployed model", os.fspath(path))
    files = sorted(place.glob("*.json")) if place.is_dir() else [place]
    found = [(file, about) for file in files if (about := _description_in(file)) is not None]
    names = [str(about.get("name")) for _, about in found]
    if not found:
        raise _native.Error(f"{place} holds no description of a deployed model")
    if name is not None:
        found = [(file, about) for file, about in found if name in (about.get("name"), about.get("title"))]
    if len(found) != 1:
        raise _native.Error(
            f"{place} holds {', '.join(names)}; choose one with name=" if found else unknown("model", name, names)
        )
    file, about = found[0]
    if about.get("version") != _VERSION:
        raise _native.Error(f"{file} has format {about.get('version')!r:.20}, and this SOL reads {_VERSION}")
    try:
        return Deployed.open(file.parent, about, target, threads, index)
    except (KeyError, AttributeError) as error:
        raise _native.Error(f"{file} is damaged, or does not belong to its library: {error}") from None


def _description_in(file: Path) -> dict[str, Any] | None:
    try:
        about = json.loads(file.read_bytes()) if file.is_file() and file.stat().st_size < _LARGEST_DESCRIPTION else None
    except (ValueError, RecursionError):
        return None
    return about if isinstance(about, dict) and about.get("format") == _FORMAT else None
