"""With ``sol.autotune``'s range, a model starts on heuristic schedules and is tuned during some of its calls."""

import dataclasses
import time

from sol import _native
from sol._core import log
from sol._core.config import config
from sol._core.request import Network, Plan, Settings, request_plan

from .launch import Launch


class TuningRange:
    """Counts one model's calls, from when the range was set."""

    def __init__(self) -> None:
        self._range: tuple[int, int] | None = None
        self._calls = 0
        self._spent = 0.0

    @property
    def is_ahead(self) -> bool:
        """Whether the current call is before the range or in it."""
        return self._range is not None and self._calls <= self._range[1]

    def follow_settings(self) -> None:
        wanted = config.planning.tuning_range if config.planning.autotuning else None
        if wanted != self._range:
            self._range, self._calls, self._spent = wanted, 0, 0.0

    def count(self) -> None:
        self.follow_settings()
        self._calls += 1

    def limit(self, settings: Settings) -> Settings:
        """The settings for a new plan, with no budget for trials. After the range it still uses known schedules."""
        self.follow_settings()
        if self._range is None:
            return settings
        return dataclasses.replace(settings, autotuning=not self.is_ahead, budget=0.0)

    def tune(self, launches: list[Launch], settings: Settings) -> None:
        """Spends this call's share of the budget on the plans that it has just run."""
        if self._range is None or not self._range[0] <= self._calls <= self._range[1]:
            return
        start = time.monotonic()
        share = (settings.budget - self._spent) / (self._range[1] - self._calls + 1)
        plans: dict[int, Plan] = {}  # By the ids of those that they replace, which launches may share.
        before = [launch.plan for launch in launches]
        for launch, old in zip(launches, before, strict=True):
            if id(old) not in plans:
                plans[id(old)] = (
                    _tuned(old.network, settings.placed(old.placement), share - (time.monotonic() - start)) or old
                )
            if plans[id(old)].executable.notes != old.executable.notes:
                launch.adopt(plans[id(old)])
        self._spent += time.monotonic() - start


def _tuned(network: Network, settings: Settings, seconds: float) -> Plan | None:
    try:
        return request_plan(network, dataclasses.replace(settings, budget=max(seconds, 0), quiet=True, tune_more=True))
    except _native.Error as error:
        log.warn_once(f"{network.name} keeps its schedules: {error}")
        return None
