"""Runs a program under the current settings, and gets its plans from the daemon."""

import contextvars
import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sol import _native
from sol._core.background import Background
from sol._core.config import Placement, config
from sol._core.options import Options
from sol._core.reports import NetworkReport, report_on
from sol._core.request import Network, Plan, Settings, request_plan
from sol._determinism import Determinism

from .arrays import Array, lent, received
from .refusals import NotYet

# Maps gradients for the results to gradients for the inputs. The flag keeps the tape for another pass.
Backward = Callable[[Sequence[Array | None], bool], list[Array | None]]

_MOST_PLANS_EXPLAINED = 64
_default_threads = functools.cache(_native.default_threads)  # OpenMP may later bind this thread to one core.


@dataclass(frozen=True)
class Pullback:
    """The backward pass of a run. It holds the runner, which the tape must not outlive."""

    runner: _native.Runner
    tape: _native.Tape

    def __call__(
        self, cotangents: Sequence[Array | None], stays: bool, stops: Sequence[int] = ()
    ) -> list[Array | None]:
        """A gradient that reaches a result in `stops` goes no further, and is returned after the inputs' gradients."""
        made = self.tape.backward([None if x is None else lent(x) for x in cotangents], stays, list(stops))
        return [None if x is None else received(x) for x in made]


def rearranged(backward: Backward | None, origins: Sequence[int | None], wanted: Sequence[int]) -> Backward:
    """`origins` says what each of the gradients from `backward` belongs to. The result gives those of `wanted`."""

    def pull(cotangents: Sequence[Array | None], stays: bool) -> list[Array | None]:
        found = dict(zip(origins, backward(cotangents, stays), strict=True)) if backward else {}
        return [found.get(origin) for origin in wanted]

    return pull


class Mode(NamedTuple):
    """The framework's current threads, fast-math flags and device."""

    threads: int = 0
    determinism: Determinism = Determinism.Conv_NonDeterministic | Determinism.Conv_TF32  # As in PyTorch.
    placement: Placement | None = None  # It counts unless sol.device.set has chosen a device.


class WatchedRun(NamedTuple):
    program: _native.Program
    inputs: list[Array]
    results: list[Array]


# While it is set, each run is added to it.
watched_runs: contextvars.ContextVar[list[WatchedRun] | None] = contextvars.ContextVar("watched_runs", default=None)


class Runner:
    def __init__(
        self,
        program: _native.Program,
        name: str,
        options: Options,
        live: Sequence[int] = (),
        can_wait: bool = False,
        is_probe: bool = False,
    ) -> None:
        """With `can_wait`, the framework runs calls until a plan is ready. A probe runs once, to locate a fault."""
        self._is_probe = is_probe
        self._program = program
        self._name = name
        self._options = options
        self._live = list(live)
        self._can_wait = can_wait
        self._runners: dict[Any, tuple[_native.Runner, deque[Plan]]] = {}
        self._pending: dict[Any, Background[Plan]] = {}

    def run(
        self, inputs: Sequence[Array], wanted: Sequence[bool] = (), seed: int = 0, mode: Mode | None = None
    ) -> tuple[list[Array], Pullback | None]:
        """`wanted` says which inputs get gradients."""
        runner, plans = self._runner(mode := mode or Mode())
        tape = _native.Tape(list(wanted)) if any(wanted) else None
        made = runner.run(list(map(lent, inputs)), functools.partial(self._plan, mode, plans), seed, tape)
        results = list(map(received, made))
        if (runs := watched_runs.get()) is not None and not self._is_probe:
            runs.append(WatchedRun(self._program, list(inputs), list(results)))
        return results, None if tape is None else Pullback(runner, tape)

    def compile(self, inputs: Sequence[Array], mode: Mode | None = None) -> None:
        """Compiles the plans that depend only on the inputs' shapes."""
        runner, plans = self._runner(mode := mode or Mode())
        runner.compile(list(map(lent, inputs)), functools.partial(self._plan, mode, plans), 0, None)

    def reports(self) -> list[NetworkReport]:
        return [
            report_on(self._name, plan, functools.partial(runner.profile, plan.executable))
            for runner, plans in list(self._runners.values())
            for plan in list(plans)
            if runner.profile(plan.executable)
        ]

    def _runner(self, mode: Mode) -> tuple[_native.Runner, deque[Plan]]:
        if (found := self._runners.get(key := (config.planning, mode))) is None:
            runner = _native.Runner(self._program, self._live, list(self._options.vdims))
            found = self._runners.setdefault(key, (runner, deque(maxlen=_MOST_PLANS_EXPLAINED)))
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
        is_tentative: bool,
    ) -> _native.Executable | None:
        asked = self._options.determinism
        settings = Settings.current(mode.threads or _default_threads(), mode.determinism if asked is None else asked)
        if mode.placement is not None and settings.placement == Placement():
            settings = Settings.current(1, settings.determinism).placed(mode.placement)
        settings = settings.for_probes() if self._is_probe else settings
        network = Network(
            self._program.framework, self._name, model, dimensions, parameter_bytes, outputs, tuple(frozen)
        )
        waits = config["wait"] or not self._can_wait
        try:
            plan = request_plan(network, settings) if waits else self._when_ready(network, settings)
        except _native.Error as error:
            if is_tentative and error.refusals:
                return None
            raise
        plans.append(plan)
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
