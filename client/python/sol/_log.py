"""Messages on standard error, at the level in SOL_LOG."""

import functools
import os
import sys

from ._choices import unknown

_LEVELS = {"error": 0, "warn": 1, "warning": 1, "info": 2, "debug": 3}
_BAR_WIDTH = 30


def _chosen_level() -> int:
    name = os.environ.get("SOL_LOG", "").strip().lower() or "info"
    if name not in _LEVELS:
        raise ValueError(unknown("value of SOL_LOG", os.environ["SOL_LOG"], _LEVELS))
    return _LEVELS[name]


_level = _chosen_level()


def printable(text: str) -> str:
    """Users' text, unable to steer a terminal or to start a line of its own."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


def _write(level: str, text: str, start: str = "", end: str = "\n") -> None:
    if _LEVELS[level] <= _level and sys.stderr is not None:
        sys.stderr.write(f"{start}[SOL] {printable(text)}{end}")
        sys.stderr.flush()


def warn(text: str) -> None:
    _write("warn", "warning: " + text)


@functools.cache
def warn_once(text: str) -> None:
    warn(text)


def info(text: str) -> None:
    _write("info", text)


def debug(text: str) -> None:
    _write("debug", text)


class ProgressBar:
    """Redrawn in place on a terminal or in a notebook. Elsewhere, a plain line for each quarter of a stage."""

    def __init__(self) -> None:
        self._shown: tuple[str, int] | None = None
        self._silent = os.environ.get("LOCAL_RANK", "0") != "0"  # The ranks on a machine share a terminal.

    def show(self, stage: str, done: int, total: int) -> None:
        if self._silent:
            return
        if sys.stderr is not None and (sys.stderr.isatty() or type(sys.stderr).__module__ == "ipykernel.iostream"):
            bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, ".")
            _write("info", f"  {stage:<9} [{bar}] {done}/{total}", "\r", "\n" if done == total else "")
        elif (quarter := (stage, 4 * done // total)) != self._shown:
            self._shown = quarter
            info(f"  {stage} {done}/{total}")
