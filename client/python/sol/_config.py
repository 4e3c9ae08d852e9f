import types
from collections.abc import Iterator, Mapping
from typing import Any

from ._choices import unknown

_DEFAULTS: dict[str, bool | float] = {
    "autotuning": True,
    "autotuning::budget": 10,
    "wait": True,
    "compile": True,
    "strict": False,
    "verify": True,
    "framework_rng": False,
}


class Config(Mapping[str, Any]):
    """The process's settings, which docs/usage.md lists. An unknown key or a bad value raises at once."""

    def __init__(self) -> None:
        self._values = dict(_DEFAULTS)
        self.current = types.MappingProxyType(self._values)  # Quicker to read.

    def __getitem__(self, key: str) -> Any:
        try:
            return self._values[key]
        except KeyError:
            raise KeyError(unknown("setting", key, _DEFAULTS)) from None

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(self[key], bool):
            if not isinstance(value, int) or value not in (0, 1):
                raise ValueError(f"sol.config[{key!r}] takes True or False, not {value!r}")
            value = bool(value)
        elif isinstance(value, bool) or not isinstance(value, (int, float)) or not value >= 0:
            raise ValueError(f"sol.config[{key!r}] takes a number of seconds from 0 up, not {value!r}")
        self._values[key] = value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


config = Config()
