"""Chooses the device that models run on."""

import json
import os
import shlex
from collections.abc import Sequence

from . import _native
from ._core.choices import unknown
from ._core.config import Placement, config
from ._core.devices import absence, listed_devices, local_placement

_NAME_LETTERS = frozenset("abcdefghijklmnopqrstuvwxyz0123456789_")


def set(name: str, index: int = 0, *, options: str = "", via: str | Sequence[str] | None = None) -> None:
    """Runs later calls on that device, and copies their inputs and results. Raises if it is absent.

    Args:
        name: One of ``sol.devices()``, or ``"cpu"``. With a target in its place, as ``sol.plugins()`` lists them,
            models are compiled for that target, which need not be here.
        index: Which of the devices of that name.
        options: Words for the device's compiler, which docs/devices.md lists.
        via: A command that leads to the machine whose device it is, such as ``"ssh board"``.
    """
    if not isinstance(name, str) or not isinstance(options, str):
        raise TypeError(f"sol.device.set takes a name and options as text, not {name!r:.80} and {options!r:.80}")
    if isinstance(index, bool) or not isinstance(index, int) or not 0 <= index < 2**31:
        raise ValueError(f"a device's index is a whole number from 0 up, not {index!r:.80}")
    family, colon, target = name.partition(":")
    if via is not None:
        remote, device, threads = _native.reach(command := command_of(via), name, index)
        placement = Placement(device, index, offloads=True, via=command, remote=remote, threads=threads)
    elif not colon and _has_driver(family):
        placement = local_placement(family, index)
    elif colon:
        placement = Placement(_target(family, target), index, offloads=_has_driver(family))
    else:
        placement = _host(name, index)
    config.planning = config.planning._replace(placement=placement._replace(options=_options(family, options)))


def command_of(via: object) -> str:
    if isinstance(via, (list, tuple)) and via and all(isinstance(word, (str, os.PathLike)) for word in via):
        return shlex.join(map(os.fspath, via))
    if not isinstance(via, str) or not via.strip():
        raise TypeError(f"via takes a command, such as 'ssh board', or a list of its words, not {via!r:.80}")
    return via


def _has_driver(family: str) -> bool:
    return _NAME_LETTERS.issuperset(family) and _native.local_devices(family) is not None


def _options(family: str, text: str) -> str:
    if not text.split():
        return ""
    plugins = [each for each in json.loads(_native.plugins()) if each["name"] == family]
    known = [word for plugin in plugins for word in plugin.get("options", "").split()]
    for word in text.split():
        if word not in known:
            raise ValueError(
                unknown("compiler option", word, known) if known else f"{family} takes no compiler options"
            )
    return " ".join(sorted(frozenset(text.split())))


def _target(family: str, target: str) -> str:
    known = [name for plugin in json.loads(_native.plugins()) for name in plugin.get("targets", "").split()]
    if (name := f"{family}:{target}") not in known:
        raise _native.Error(
            f"{unknown('target', name, known)}, of {', '.join(known)}" if known else "no plugin has targets"
        )
    return name


def _host(name: str, index: int) -> Placement:
    if (name, index) != ("cpu", 0):
        devices = [each for each in listed_devices() if each["available"]]
        if not any((each["name"], each["index"]) == (name, index) for each in devices):
            if name == "cpu" or any(each["name"] == name for each in devices):
                raise absence(f"there is no {name} device {index}")
            raise absence(unknown("device", name, ["cpu", *(each["name"] for each in devices)]))
    return Placement("cpu" if name in ("x86", "arm64") else name)
