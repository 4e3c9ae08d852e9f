import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from . import _precision
from ._choices import unknown
from ._precision import Precision

_DEFAULTS: dict[str, Any] = {
    "autotuning": True,
    "autotuning::budget": 10,
    "wait": True,
    "compile": True,
    "strict": False,
    "verify": True,
    "freeze": False,
    "framework_rng": False,
    "device::keep": "state",
    "precision": "float32",
    **_precision.LISTS,
    "precision::accumulators": types.MappingProxyType({}),
}


class Placement(NamedTuple):
    """What sol.device.set has chosen, or where the tensors are."""

    device: str = "cpu"  # As in protocol.capnp.
    number: int = 0  # The device's index.
    offloads: bool = False  # It has memory of its own.
    options: str = ""
    in_place: bool = False  # The framework has the tensors there itself.
    card: str = ""  # Its UUID.
    via: str = ""  # The command that leads to it, if it is another machine's.
    remote: int | None = None  # Then the connection's number,
    threads: int = 1  # and its threads.


class Planning(NamedTuple):
    """The settings that decide which plan a call gets."""

    autotuning: bool = True
    framework_rng: bool = False
    freeze: bool = False
    precision: Precision = Precision()
    keep: str = "state"
    placement: Placement = Placement()
    # These two come from sol.autotune.set_config.
    keep_layouts: bool = False
    tuning_range: tuple[int, int] | None = None


def _checked(key: str, value: Any) -> Any:
    if key == "device::keep":
        return _precision.choice("value of device::keep", value, ("none", "state", "all"))
    if key == "precision":
        return _precision.choice("precision", value, _precision.MODES)
    if key in _precision.LISTS:
        return _precision.operators(key, value)
    if key == "precision::accumulators":
        return types.MappingProxyType(_precision.accumulators(key, value))
    if isinstance(_DEFAULTS[key], bool):
        if not isinstance(value, int) or value not in (0, 1):
            raise ValueError(f"sol.config[{key!r}] takes True or False, not {value!r}")
        return bool(value)
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not value >= 0:
        raise ValueError(f"sol.config[{key!r}] takes a number of seconds from 0 up, not {value!r}")
    return value


class Config(Mapping[str, Any]):
    """The process's settings, which docs/usage.md lists. An unknown key or a bad value raises at once."""

    def __init__(self) -> None:
        self._values = dict(_DEFAULTS)
        self.planning = Planning()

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
        if key in _precision.LISTS:  # Each operator is in one list. One that is left out goes to `never`.
            for other in _precision.LISTS:
                values[other] = tuple(name for name in values[other] if name not in value)
            values[key] = value
            listed = {*values["precision::always"], *values["precision::follow"]}
            values["precision::never"] = tuple(name for name in _precision.OPERATORS if name not in listed)
        else:
            values[key] = value
        switches = {name: values[name] for name in ("autotuning", "framework_rng", "freeze")}
        self.planning = self.planning._replace(**switches, precision=Precision.of(values), keep=values["device::keep"])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict(self))


config = Config()
