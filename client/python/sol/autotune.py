"""Switches for what SOL tunes, and when: ``sol.autotune.set_config``."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ._core.choices import unknown
from ._core.config import config as _settings

__all__ = ["set_config"]

_SECTIONS = {"kernel": ("enable", "tuning_range"), "layout": ("enable",), "dataloader": ("enable",)}
_DEFAULT_RANGE = (1, 10)
_MOST_BYTES = 1 << 20


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"{name!r} is given twice")
        found[name] = value
    return found


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        text = file.read(_MOST_BYTES + 1)
    if len(text) > _MOST_BYTES:
        raise ValueError("it is larger than 1 MiB")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from None


def _is_range(value: Any) -> bool:
    pair = isinstance(value, Sequence) and len(value) == 2 and all(type(call) is int for call in value)
    return pair and 1 <= value[0] <= value[1]


def _checked(given: Any) -> dict[str, Any]:
    """Returns the values by names such as "kernel.enable"."""
    if not isinstance(given, Mapping):
        raise ValueError(f'the settings must look like {{"kernel": {{"enable": true}}}}, not {given!r:.80}')
    values = {}
    for section, entries in given.items():
        if section not in _SECTIONS:
            raise ValueError(unknown("section", section, _SECTIONS))
        if not isinstance(entries, Mapping):
            raise ValueError(f'{section} must look like {{"enable": true}}, not {entries!r:.80}')
        for name, value in entries.items():
            if name not in _SECTIONS[section]:
                raise ValueError(unknown(f"setting of {section}", name, _SECTIONS[section]))
            if name == "enable" and not isinstance(value, bool):
                raise ValueError(f"{section}.enable takes true or false, not {value!r:.80}")
            if name == "tuning_range" and not _is_range(value):
                raise ValueError(f"kernel.tuning_range takes a first and a last call from 1 up, not {value!r:.80}")
            values[f"{section}.{name}"] = value
    return values


def set_config(config: Mapping[str, Any] | str | os.PathLike[str] | None = None) -> None:
    """Changes what is given and leaves the rest. If anything is wrong, it raises and changes nothing.

    Args:
        config: A dict, the path of a JSON file with one, or ``None`` to enable all three of its sections:

            - ``kernel``: ``enable``, and ``tuning_range``, the first and the last of a model's calls that tune it.
              Until then it runs on heuristic schedules. The default is ``[1, 10]``.
            - ``layout``: ``enable``, whether SOL chooses how tensors lie in memory.
            - ``dataloader``: ``enable``, whether a PyTorch DataLoader is timed and given its best ``num_workers``.
    """
    if isinstance(config, (str, os.PathLike)):
        try:
            values = _checked(_read(Path(config)))
        except ValueError as error:
            raise ValueError(f"{os.fspath(config)!r}: {error}") from None
    else:
        values = _checked({section: {"enable": True} for section in _SECTIONS} if config is None else config)

    if "dataloader.enable" in values:
        from .pytorch import loaders

        loaders.switch(values["dataloader.enable"])
    if "kernel.enable" in values:
        _settings["autotuning"] = values["kernel.enable"]
    planning = _settings.planning
    if values.get("kernel.enable") or "kernel.tuning_range" in values:
        first, last = values.get("kernel.tuning_range") or planning.tuning_range or _DEFAULT_RANGE
        planning = planning._replace(tuning_range=(first, last))
    _settings.planning = planning._replace(keep_layouts=not values.get("layout.enable", not planning.keep_layouts))
