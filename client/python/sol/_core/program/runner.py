"""Runs a program under the current settings, and gets its plans from the daemon."""

import contextvars
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from sol import _native
from sol._core.background import Background
from sol._core.config import Placement, Planning, config
from sol._core.options import Options
from sol._core.precision import Precision
from sol._core.quantization import audit
from sol._core.quantization.measurements import Measurement, layers_of, receiving
from sol._core.reports import NetworkReport, report_on
from sol._core.request import Network, Plan, Settings, request_plan
from sol._core.stats import count
from sol._core.tolerance import TOLERANCES
from sol._determinism import Determinism

from .arrays import Array, is_float, lent, received
from .calibration import calibrated, deliver_from
from .refusals import Mismatch, NotYet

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


class _Counted:
    """A function that counts its calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.calls = 0
        self._function = function

    def __call__(self, *args: Any) -> Any:
        self.calls += 1
        return self._function(*args)


class WatchedRun(NamedTuple):
    program: _native.Program
    inputs: list[Array]
    results: list[Array]


# While it is set, each run is added to it.
watched_runs: contextvars.ContextVar[list[WatchedRun] | None] = contextvars.ContextVar("watched_runs", default=None)


class FallbackRunner(Protocol):
    def __call__(self, live: Sequence[int], mode: Mode, number: int, operands: list[Any]) -> list[tuple[Array, str]]:
        """Runs the program's node of that number in the framework. The rest is as for _native.Runner."""


class _Variant(NamedTuple):
    """The program under one set of settings."""

    program: _native.Program
    runner: _native.Runner
    plan: Callable[..., _native.Executable | None]
    plans: deque[Plan]
    measured: Callable[[list[int], list[Any]], None] | None
    fallback: Callable[[int, list[Any]], list[tuple[Array, str]]] | None
    counts: bool  # Whether its runs serve the user's calls.


class Runner:
    def __init__(
        self,
        program: _native.Program,
        name: str,
        options: Options,
        live: Sequence[int] = (),
        can_wait: bool = False,
        is_probe: bool = False,
        fallback: FallbackRunner | None = None,
    ) -> None:
        """With `can_wait`, the framework runs calls until a plan is ready. A probe runs once, to locate a fault."""
        self._is_probe = is_probe
        self._fallback = fallback
        self._program = program
        self._name = name
        self._options = options
        self._live = list(live)
        self._can_wait = can_wait
        self._runners: dict[tuple[Planning, Mode, Precision], _Variant] = {}
        self._audited: set[tuple[Planning, Mode]] = set()
        self._floats: tuple[int, list[Array]] = 0, []  # The id of the latest audit's results, and those in floats.
        self._latest: tuple[Planning, Mode, _Variant] | None = None  # What `infer` has last used.
        self._pending: dict[Any, Background[Plan]] = {}

    def run(
        self, inputs: Sequence[Array], wanted: Sequence[bool] = (), seed: int = 0, mode: Mode | None = None
    ) -> tuple[list[Array], Pullback | None]:
        """`wanted` says which inputs get gradients."""
        mode, precision = mode or Mode(), self._precision(any(wanted))
        if precision.quantizes and precision.purpose == "run" and (config.planning, mode) not in self._audited:
            results, pullback = self._audit(inputs, seed, mode, precision), None
        else:
            results, pullback = self._run(self._runner(mode, precision), inputs, wanted, seed)
        if (runs := watched_runs.get()) is not None and not self._is_probe:
            runs.append(WatchedRun(self._program, list(inputs), list(results)))
        return results, pullback

    def infer(
        self, inputs: Sequence[Array], seed: int, mode: Mode, poll: Callable[[], None] | None = None
    ) -> list[Array]:
        """A run without gradients, at the least cost. A long run calls `poll` now and then, which may raise."""
        latest, planning = self._latest, config.planning
        if latest is None or latest[0] is not planning or latest[1] is not mode or watched_runs.get() is not None:
            if watched_runs.get() is not None or (
                planning.precision.quantizes and (planning, mode) not in self._audited
            ):
                return self.run(inputs, (), seed, mode)[0]
            latest = self._latest = planning, mode, self._runner(mode, self._precision(False))
        variant = latest[2]
        if variant.fallback is not None:
            return self._run(variant, inputs, (), seed, poll)[0]
        made = variant.runner.run(list(map(lent, inputs)), variant.plan, seed, None, variant.measured, poll, None)
        return list(map(received, made))

    def in_floats(
        self, results: list[Array], inputs: Sequence[Array], seed: int = 0, mode: Mode | None = None
    ) -> list[Array]:
        """What to compare with the framework's, given the results of a run without gradients."""
        precision, (audited, floats), self._floats = self._precision(False), self._floats, (0, [])
        if not precision.quantizes or precision.measures:
            return results
        if audited == id(results):
            return floats
        return self._run(self._new_runner(mode or Mode(), Precision(), "run"), inputs, (), seed)[0]

    def compile(self, inputs: Sequence[Array], mode: Mode | None = None) -> None:
        """Compiles the plans that depend only on the inputs' shapes."""
        variant = self._runner(mode or Mode(), self._precision(False))
        variant.runner.compile(list(map(lent, inputs)), variant.plan, 0, None)

    def reports(self) -> list[NetworkReport]:
        return [
            report_on(self._name, plan, functools.partial(variant.runner.profile, plan.executable))
            for variant in list(self._runners.values())
            for plan in list(variant.plans)
            if variant.measured is None and variant.runner.profile(plan.executable)
        ]

    def _precision(self, has_gradients: bool) -> Precision:
        precision = config.planning.precision
        if precision.quantizes and has_gradients:
            audit.warn_of_gradients(self._name, precision.dtype)
        return Precision() if precision.quantizes and (has_gradients or self._is_probe) else precision

    def _run(
        self,
        variant: _Variant,
        inputs: Sequence[Array],
        wanted: Sequence[bool],
        seed: int,
        poll: Callable[[], None] | None = None,
    ) -> tuple[list[Array], Pullback | None]:
        tape = _native.Tape(list(wanted)) if any(wanted) else None
        fallback = None if variant.fallback is None else _Counted(variant.fallback)
        made = variant.runner.run(list(map(lent, inputs)), variant.plan, seed, tape, variant.measured, poll, fallback)
        if fallback is not None and variant.counts:
            count("fallback_ops", fallback.calls)
        return list(map(received, made)), None if tape is None else Pullback(variant.runner, tape)

    def _audit(self, inputs: Sequence[Array], seed: int, mode: Mode, precision: Precision) -> list[Array]:
        """The first run with quantized weights."""
        own = self._runner(mode, precision)
        results = self._run(own, inputs, (), seed)[0]
        measurements: list[Measurement] = []

        def run_for(purpose: str) -> list[Array]:
            return self._run(self._new_runner(mode, precision, purpose, own.program), inputs, (), seed)[0]

        with receiving(measurements.append):
            floats = run_for("errors")
        layers_of(measurements)  # For its checks.
        fast, exact = ([x for x in each if is_float(x.dtype)] for each in (results, floats))
        if config["verify"] and measurements:
            plain = [x for x in run_for("plain") if is_float(x.dtype)]
            tolerance = max((TOLERANCES.get(x.dtype.name, 0.0) for x in (*fast, *inputs)), default=0.0)
            if fault := audit.fault_in(fast, plain, exact, tolerance):
                raise Mismatch(f"verification failed: {fault}")
        audit.report(self._options.quantization, self._name, precision.dtype, measurements, fast, exact)
        self._audited.add((config.planning, mode))
        self._floats = (id(results), floats) if config["verify"] else (0, [])
        return results

    def _runner(self, mode: Mode, precision: Precision) -> _Variant:
        if (found := self._runners.get(key := (config.planning, mode, precision))) is None:
            for old in [
                old for old in self._runners if old[2].quantizes and old[2].calibrations != config.calibrations
            ]:
                self._runners.pop(old, None)
            found = self._runners.setdefault(key, self._new_runner(mode, precision))
        return found

    def _new_runner(
        self, mode: Mode, precision: Precision, purpose: str | None = None, program: _native.Program | None = None
    ) -> _Variant:
        """With a `purpose`, it only checks another."""
        precision = precision._replace(purpose=purpose) if purpose else precision
        owner, plans = self._options.quantization, deque[Plan](maxlen=_MOST_PLANS_EXPLAINED)
        program = program or calibrated(self._program, owner, precision)
        return _Variant(
            program,
            _native.Runner(program, self._live, list(self._options.vdims)),
            functools.partial(self._plan, mode, precision, purpose is not None, plans),
            plans,
            functools.partial(deliver_from, program, owner, precision.purpose) if precision.measures else None,
            None if self._fallback is None else functools.partial(self._fallback, self._live, mode),
            purpose is None and not self._is_probe,
        )

    def _plan(
        self,
        mode: Mode,
        precision: Precision,
        only_checks: bool,
        plans: deque[Plan],
        model: str,
        dimensions: list[int],
        parameter_bytes: int,
        outputs: int,
        frozen: list[int],
        is_tentative: bool,
        nodes: list[int],
    ) -> _native.Executable | None:
        """The `refusals` of an error that it raises go by the nodes' numbers in the program."""
        asked = self._options.determinism
        settings = Settings.current(mode.threads or _default_threads(), mode.determinism if asked is None else asked)
        if mode.placement is not None and settings.placement == Placement():
            settings = Settings.current(1, settings.determinism).placed(mode.placement)
        settings = dataclasses.replace(settings.for_probes() if self._is_probe else settings, precision=precision)
        settings = settings.for_purpose(precision.purpose) if only_checks else settings
        network = Network(
            self._program.framework, self._name, model, dimensions, parameter_bytes, outputs, tuple(frozen)
        )
        waits = config["wait"] or only_checks or not self._can_wait
        try:
            plan = request_plan(network, settings) if waits else self._when_ready(network, settings)
        except _native.Error as error:
            if is_tentative and error.refusals:
                return None
            error.refusals = {nodes[i]: why for i, why in error.refusals.items() if i < len(nodes)}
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
