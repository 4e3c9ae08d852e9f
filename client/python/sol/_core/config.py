"""sol.config, and the part of it that decides which plan a call gets."""

import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .choices import unknown
from .precision import LISTS, MODES, OPERATORS, Precision, accumulators, choice, operators

_DEFAULTS: dict[str, Any] = {
    "autotuning": True,
    "autotuning::budget": None,
    "wait": True,
    "compile": True,
    "strict": False,
    "verify": True,
    "freeze": False,
    "framework_rng": False,
    "libraries": "auto",
    "device::keep": "state",
    "precision": "float32",
    **LISTS,
    "precision::accumulators": types.MappingProxyType({}),
}


class Placement(NamedTuple):
    """What sol.device.set has chosen, or where the tensors are."""

    device: str = "cpu"  # As in protocol.capnp.
    number: int = 0  # The device's index.
    offloads: bool = False  # Whether it has memory of its own.
    options: str = ""
    zero_copy: bool = False  # Whether the framework already has the tensors on it.
    gpu: str = ""  # Its UUID, and then those of the others that this process sees.
    generation: str = ""  # As `device`, a target for all GPUs of its kind, for which the daemon needs no card.
    via: str = ""  # The command that leads to it, if it is another machine's.
    remote: int | None = None  # The number of the connection to that machine.
    threads: int = 1  # The thread count for that machine.


class Planning(NamedTuple):
    """The settings that decide which plan a call gets."""

    autotuning: bool = True
    framework_rng: bool = False
    freeze: bool = False
    libraries: str = "auto"
    precision: Precision = Precision()
    keep: str = "state"
    placement: Placement = Placement()
    # `keep_layouts` and `tuning_range` come from sol.autotune.set_config.
    keep_layouts: bool = False
    tuning_range: tuple[int, int] | None = None

    @property
    def freezes(self) -> bool:
        return self.freeze or self.precision.quantizes


def _checked(key: str, value: Any) -> Any:
    if key == "device::keep":
        return choice("value of device::keep", value, ("none", "state", "all"))
    if key == "libraries":
        return choice("value of libraries", value, ("auto", "always", "never"))
    if key == "precision":
        return choice("precision", value, MODES)
    if key in LISTS:
        return operators(key, value)
    if key == "precision::accumulators":
        return types.MappingProxyType(accumulators(key, value))
    if isinstance(_DEFAULTS[key], bool):
        if not isinstance(value, int) or value not in (0, 1):
            raise ValueError(f"sol.config[{key!r}] takes True or False, not {value!r}")
        return bool(value)
    if value is not None and (isinstance(value, bool) or not isinstance(value, (int, float)) or not value >= 0):
        raise ValueError(f"sol.config[{key!r}] takes None or a number of seconds from 0 up, not {value!r}")
    return value


class Config(Mapping[str, Any]):
    """The process's settings, which docs/usage.md lists. An unknown key or a bad value raises at once."""

    def __init__(self) -> None:
        self._values = dict(_DEFAULTS)
        self.planning = Planning()
        self.calibrations = 0  # As in Precision.

    def __getitem__(self, key: str) -> Any:
        try:
            value = self._values[key]
        except KeyError:
            raise KeyError(unknown("setting", key, _DEFAULTS)) from None
        return dict(value) if isinstance(value, types.MappingProxyType) else value

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in _DEFAULTS:
            raise KeyError(unknown("setting", key, _DEFAULTS))
        values = self._values
        value = _checked(key, value)
        if key in LISTS:  # Each operator is in one list. One that is left out goes to `never`.
            for other in LISTS:
                values[other] = tuple(name for name in values[other] if name not in value)
            values[key] = value
            listed = {*values["precision::always"], *values["precision::follow"]}
            values["precision::never"] = tuple(name for name in OPERATORS if name not in listed)
        else:
            values[key] = value
        switches = {name: values[name] for name in ("autotuning", "framework_rng", "freeze", "libraries")}
        precision = Precision.of(values, self.calibrations)
        self.planning = self.planning._replace(**switches, precision=precision, keep=values["device::keep"])

    def retire_quantized_plans(self) -> None:
        """For when a model's calibration has changed."""
        self.calibrations += 1
        self.planning = self.planning._replace(precision=Precision.of(self._values, self.calibrations))

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict(self))


config = Config()
