"""sol.plugins and sol.devices: what the daemon can compile from and for."""

import json
from typing import Any

from . import _native


def _show(report: str) -> list[dict[str, Any]]:
    print(_native.render_report(report), end="")
    return list(json.loads(report))


def plugins() -> list[dict[str, Any]]:
    """Prints and returns the daemon's framework and device plugins."""
    return _show(_native.plugins())


def devices() -> list[dict[str, Any]]:
    """Prints and returns the devices, with the reason for each that cannot run."""
    return _show(_native.devices())
