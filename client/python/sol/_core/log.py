"""The logger "sol", which writes to standard error at the level in SOL_LOG."""

import functools
import logging
import os
import sys
import time
from collections.abc import Sequence

from .choices import environment_choice

_LEVELS = {"error": "ERROR", "warn": "WARNING", "warning": "WARNING", "info": "INFO", "debug": "DEBUG"}
_BAR_WIDTH = 30
_QUIET_SECONDS = 10
_LONGEST_MESSAGE = 1000


def printable(text: str) -> str:
    """Escapes unprintable characters, so that users' text cannot control a terminal or start a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clipped(text: str, length: int = _LONGEST_MESSAGE) -> str:
    """Keeps the start, which says what has happened, and the end, which says where and what to do."""
    return text if len(text) <= length else f"{text[: length * 2 // 3]} … {text[-(length // 3) :]}"


def listed(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


class _StandardError(logging.Handler):
    """It looks up the stream for each record, since notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning: " if record.levelno == logging.WARNING else ""
        _write(f"[SOL] {kind}{printable(record.getMessage())}\n")


def _write(text: str) -> None:
    if sys.stderr is not None:
        sys.stderr.write(text)
        sys.stderr.flush()


_logger = logging.getLogger("sol")
if os.environ.get("SOL_LOG") or _logger.level == logging.NOTSET:
    _logger.setLevel(_LEVELS[environment_choice("SOL_LOG", _LEVELS, "info")])
_logger.addHandler(_StandardError())
_logger.propagate = False


def _log(level: int, text: str) -> None:
    # By default, logging.config disables every logger that it is not told about. That must not hide a fallback.
    _logger.disabled = False
    _logger.log(level, clipped(text))


warn, info, debug = (functools.partial(_log, level) for level in (logging.WARNING, logging.INFO, logging.DEBUG))


@functools.cache
def warn_once(text: str) -> None:
    warn(text)


class ProgressBar:
    """Redrawn in place on a terminal or in a notebook. Elsewhere, a line at a stage's end and every ten seconds."""

    def __init__(self) -> None:
        self._shown = time.monotonic()
        self._silent = os.environ.get("LOCAL_RANK", "0") != "0"  # The ranks on a machine share a terminal.

    def show(self, stage: str, done: int, total: int) -> None:
        if self._silent or not _logger.isEnabledFor(logging.INFO):
            return
        if sys.stderr is not None and (sys.stderr.isatty() or type(sys.stderr).__module__ == "ipykernel.iostream"):
            bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, ".")
            _write(f"\r[SOL]   {printable(stage):<9} [{bar}] {done}/{total}" + ("\n" if done == total else ""))
        elif done == total or stage.startswith("waiting") or time.monotonic() > self._shown + _QUIET_SECONDS:
            self._shown = time.monotonic()
            info(f"  {stage} {done}/{total}")
