"""The devices of this machine."""

import json
from typing import Any

from sol import _native

from .config import Placement


def listed_devices() -> list[dict[str, Any]]:
    return list(json.loads(_native.devices()))


def absence(reason: str) -> _native.Error:
    present = [f"{each['name']} {each['index']} ({each['model']})" for each in listed_devices() if each["available"]]
    return _native.Error(f"{reason}; the devices here are: {', '.join(present)}")


def local_placement(family: str, index: int) -> Placement:
    """The placement for a local GPU. Its index is this process's, and the daemon knows it by its UUID."""
    if (local := _native.local_devices(family)) is None:
        raise _native.Error(f"this build of SOL has no {family} plugin")
    device = local[min(index, len(local) - 1)]
    if device.model and index >= len(local):
        raise absence(f"there is no {family} device {index}")
    if device.unavailable:
        subject = f"{family} {index} ({device.model}) cannot run" if device.model else family
        raise absence(f"{subject}: {device.unavailable}")
    visible = " ".join(dict.fromkeys(each.uuid for each in (device, *local)))
    return Placement(f"{family}:{device.architecture}", index, offloads=True, gpu=visible)
