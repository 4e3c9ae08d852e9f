"""Runs a flow under the current settings, and gets its plans from the daemon."""

import contextvars
import functools
import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _native
from .._background import Background
from .._config import Placement, config
from .._determinism import Determinism
from .._explain import NetworkReport, report_on
from .._options import Options
from .._request import Network, Plan, Settings, request_plan
from .arrays import Array, lent, received
from .refusals import NotYet

# From gradients for the results to gradients for the inputs. The flag keeps what it needs for another pass.
Backward = Callable[[Sequence[Array | None], bool], list[Array | None]]

_MOST_PLANS_EXPLAINED = 64


@dataclass(frozen=True)
class Pullback:
    """The backward pass of a run. It holds the network, which the tape must not outlive."""

    network: _native.Network
    tape: _native.Tape

    def __call__(
        self, cotangents: Sequence[Array | None], stays: bool, stops: Sequence[int] = ()
    ) -> list[Array | None]:
        """What reaches a result in `stops` goes no further, and follows the inputs' gradients."""
        made = self.tape.backward([None if x is None else lent(x) for x in cotangents], stays, list(stops))
        return [None if x is None else received(x) for x in made]


@functools.cache
def default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() and int(asked) > 0 else _native.usable_cores()


class Mode(NamedTuple):
    """What a framework's switches say."""

    threads: int = 0
    determinism: Determinism = Determinism.Conv_NonDeterministic | Determinism.Conv_TF32  # As in PyTorch.
    placement: Placement | None = None  # It counts unless sol.device.set has chosen a device.


class Run(NamedTuple):
    flow: _native.Flow
    inputs: list[Array]
    results: list[Array]


# While it is set, each run is added to it.
watched_runs: contextvars.ContextVar[list[Run] | None] = contextvars.ContextVar("watched_runs", default=None)


class Runner:
    def __init__(
        self,
        flow: _native.Flow,
        name: str,
        options: Options,
        live: Sequence[int] = (),
        can_wait: bool = False,
        is_probe: bool = False,
    ) -> None:
        """With `can_wait`, a framework can stand in until a plan is ready. A probe runs once, in search of a fault."""
        self._is_probe = is_probe
        self._flow = flow
        self._name = name
        self._options = options
        self._live = list(live)
        self._can_wait = can_wait
        self._networks: dict[Any, tuple[_native.Network, deque[Plan]]] = {}
        self._pending: dict[Any, Background[Plan]] = {}

    def run(
        self, inputs: Sequence[Array], wanted: Sequence[bool] = (), seed: int = 0, mode: Mode | None = None
    ) -> tuple[list[Array], Pullback | None]:
        """`wanted` says which inputs get gradients."""
        network, plans = self._network(mode := mode or Mode())
        tape = _native.Tape(list(wanted)) if any(wanted) else None
        made = network.run(list(map(lent, inputs)), functools.partial(self._plan, mode, plans), seed, tape)
        results = list(map(received, made))
        if (runs := watched_runs.get()) is not None and not self._is_probe:
            runs.append(Run(self._flow, list(inputs), list(results)))
        return results, None if tape is None else Pullback(network, tape)

    def compile(self, inputs: Sequence[Array], wanted: Sequence[bool] = (), mode: Mode | None = None) -> None:
        """As far as the inputs' shapes decide the plans."""
        network, plans = self._network(mode := mode or Mode())
        tape = _native.Tape(list(wanted)) if any(wanted) else None
        network.compile(list(map(lent, inputs)), functools.partial(self._plan, mode, plans), 0, tape)

    def reports(self) -> list[NetworkReport]:
        return [
            report_on(self._name, plan, functools.partial(network.profile, plan.executable))
            for network, plans in list(self._networks.values())
            for plan in list(plans)
            if network.profile(plan.executable)
        ]

    def _network(self, mode: Mode) -> tuple[_native.Network, deque[Plan]]:
        if (found := self._networks.get(key := (config.planning, mode))) is None:
            network = _native.Network(self._flow, self._live, list(self._options.vdims))
            found = self._networks.setdefault(key, (network, deque(maxlen=_MOST_PLANS_EXPLAINED)))
        return found

    def _plan(
        self,
        mode: Mode,
        plans: deque[Plan],
        model: str,
        dimensions: list[int],
        parameter_bytes: int,
        outputs: int,
        frozen: list[int],
    ) -> _native.Executable:
        asked = self._options.determinism
        settings = Settings.current(mode.threads or default_threads(), mode.determinism if asked is None else asked)
        if mode.placement is not None and settings.placement == Placement():
            settings = Settings.current(1, settings.determinism).placed(mode.placement)
        settings = settings.for_probes() if self._is_probe else settings
        network = Network(self._flow.framework, self._name, model, dimensions, parameter_bytes, outputs, tuple(frozen))
        waits = config["wait"] or not self._can_wait
        plans.append(plan := request_plan(network, settings) if waits else self._when_ready(network, settings))
        return plan.executable

    def _when_ready(self, network: Network, settings: Settings) -> Plan:
        if (job := self._pending.get(key := (network.model, settings))) is None:
            job = self._pending[key] = Background(functools.partial(request_plan, network, settings))
        elif not job.running():
            self._pending.pop(key, None)
            if job.error is not None:
                raise job.error
            if job.result is not None:
                return job.result
        raise NotYet("its plan is not ready yet")
