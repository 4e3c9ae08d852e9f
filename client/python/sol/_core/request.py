"""Asks the daemon for a network's plan, and tells the user about it."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass

from sol import _native

from . import log
from .config import Placement, config
from .footprint import Footprint, footprint_of
from .fresh_start import clear_cache_if_asked
from .precision import Precision

_USUAL_BUDGET = 10.0
_MOST_LISTED = 3
_NO_SUCH_DEVICE = "the daemon has no device"  # As in protocol.capnp.


@dataclass(frozen=True)
class Network:
    framework: str
    name: str
    model: str  # What the framework's plugin parses.
    dimensions: list[int]  # This call's input shapes, one after another.
    parameter_bytes: int
    outputs: int  # How many it has.
    frozen: tuple[int, ...] = ()  # The inputs that never change.


@dataclass(frozen=True)
class Settings:
    """The settings as they were at the call, since a compile in the background outlasts it."""

    threads: int
    determinism: int
    autotuning: bool
    budget: float
    compile: bool
    strict: bool
    quiet: bool = False
    freeze: bool = False
    precision: Precision = dataclasses.field(default_factory=Precision)
    keep_layouts: bool = False
    tune_more: bool = False
    may_ask: bool = True  # Whether the model may ask for a plan that it has not had before.
    asks_for_tuning: bool = False  # Whether the user has set a budget or a range.
    placement: Placement = dataclasses.field(default_factory=Placement)

    @classmethod
    def current(cls, threads: int, determinism: int) -> "Settings":
        budget = config["autotuning::budget"]
        planning = config.planning
        return cls(
            planning.placement.threads if planning.placement.offloads else threads,
            int(determinism),
            planning.autotuning,
            _USUAL_BUDGET if budget is None else float(budget),
            config["compile"],
            config["strict"],
            freeze=planning.freeze,
            precision=planning.precision,
            keep_layouts=planning.keep_layouts,
            asks_for_tuning=budget is not None or planning.tuning_range is not None,
            placement=planning.placement,
        )

    @property
    def waits_for_tuning(self) -> bool:
        """Unless the user has asked, the daemon tunes a CPU's plan later, when the machine is idle."""
        place = self.placement
        return self.asks_for_tuning or place.offloads or place.zero_copy or place.remote is not None

    def tuning_first(self) -> "Settings":
        """For a deployed library, which no later tuning would reach."""
        return dataclasses.replace(self, asks_for_tuning=True)

    def placed(self, placement: Placement) -> "Settings":
        return dataclasses.replace(self, placement=placement, threads=1 if placement.zero_copy else self.threads)

    def for_probes(self) -> "Settings":
        """For the parts of a network that are compiled only to find a fault."""
        return dataclasses.replace(self, budget=0.0, quiet=True)

    def for_purpose(self, purpose: str) -> "Settings":
        """For a plan that checks or measures a quantized one, and is not worth tuning."""
        precision = self.precision._replace(purpose=purpose)
        return dataclasses.replace(self.for_probes(), precision=precision, autotuning=False, may_ask=True)

    def in_floats(self) -> "Settings":
        return dataclasses.replace(self, precision=Precision()) if self.precision.quantizes else self


@dataclass(frozen=True)
class Plan:
    executable: _native.Executable
    hash: str
    hit: bool
    footprint: Footprint  # At the sizes of the call that asked for it.
    miss: str
    network: Network
    placement: Placement = dataclasses.field(default_factory=Placement)


class Narration:
    def __init__(self, network: Network, settings: Settings, waiting: Callable[[], None] | None) -> None:
        self.waited = False
        self.waiting = waiting
        self._bar = log.ProgressBar()
        self._network = network
        self._quiet = settings.quiet
        self._tunes = settings.waits_for_tuning and settings.budget > 0

    def progress(self, stage: str, done: int, total: int) -> None:
        if not self._quiet and (self._tunes or stage != "tuning"):
            self._bar.show(stage, done, total)

    def notice(self, text: str) -> None:
        log.warn_once(text)

    def missed(self, text: str) -> None:
        if not self._quiet:
            log.info(f"  cache miss: {text}")

    def compiling(self, network: str, inputs: list[str], outputs: list[str]) -> None:
        self.waited = True
        if self._quiet:
            return
        log.info(f"compiling {self._network.name} ({network[:8]})")
        given, made = (log.listed([f"({each})" for each in side], _MOST_LISTED) for side in (inputs, outputs))
        tensors = f"inputs: {given}; outputs: {made}"
        log.info(f"  {tensors}; parameters: {log.megabytes(self._network.parameter_bytes)}")


def native_request(network: Network, settings: Settings) -> _native.CompileRequest:
    clear_cache_if_asked()
    place = settings.placement
    return _native.CompileRequest(
        framework=network.framework,
        name=log.printable(network.name),
        network=_native.NetworkRequest(network.model, network.dimensions, list(network.frozen)),
        place=_native.Place(place.device, settings.threads, place.gpu, place.remote, place.number, place.zero_copy),
        autotuning=settings.autotuning,
        compile=settings.compile,
        budget=settings.budget if settings.waits_for_tuning else 0.0,
        determinism=settings.determinism,
        precision=settings.precision.native(),
        keep_layouts=settings.keep_layouts,
        tune_more=settings.tune_more,
        compiler_options=place.options,
    )


def _compile(
    network: Network, settings: Settings, narration: Narration
) -> tuple[_native.CompileRequest, _native.Compiled]:
    """Only tuning tells the GPUs of one generation apart."""
    if (place := settings.placement).generation and not settings.autotuning:
        request = native_request(network, settings.placed(place._replace(device=place.generation)))
        try:
            return request, _native.request_plan(request, narration)
        except _native.Error as error:
            if not str(error).startswith(_NO_SUCH_DEVICE):
                raise
    request = native_request(network, settings)
    return request, _native.request_plan(request, narration)


def request_plan(network: Network, settings: Settings, waiting: Callable[[], None] | None = None) -> Plan:
    """`waiting` is called ten times a second, and may raise to give up."""
    narration, start = Narration(network, settings, waiting), time.monotonic()
    request, compiled = _compile(network, settings, narration)
    executable = _native.load_plan(request, compiled)
    footprint = footprint_of(executable, network.dimensions, network.outputs)
    plan = Plan(executable, compiled.hash, compiled.hit, footprint, compiled.miss, network, settings.placement)
    if settings.quiet:
        return plan
    if not narration.waited:
        log.info(f"{network.name} ({compiled.hash[:8]}): cache hit")
        return plan
    work = f"{compiled.kernels_compiled} new kernels, {compiled.kernel_hits} cached, {compiled.tuning_trials} trials"
    log.info(f"  ready in {time.monotonic() - start:.1f} s: {'another request compiled it' if compiled.hit else work}")
    inference, training, _ = plan.footprint
    more = "" if training is None else f", {log.megabytes(training)} for training"
    log.info(f"  estimated peak memory: {log.megabytes(inference)} for inference{more}")
    return plan
