"""Asks the daemon for a network's plan, and tells the user about it."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass

from . import _log, _native, cache
from ._config import Placement, config
from ._footprint import Footprint, footprint_of
from ._precision import Precision
from ._stats import count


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
    """As they were at the call, since a compile in the background outlasts it."""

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
    placement: Placement = dataclasses.field(default_factory=Placement)

    @classmethod
    def current(cls, threads: int, determinism: int) -> "Settings":
        budget = float(config["autotuning::budget"])
        planning = config.planning
        return cls(
            planning.placement.threads if planning.placement.offloads else threads,
            int(determinism),
            planning.autotuning,
            budget,
            config["compile"],
            config["strict"],
            freeze=planning.freeze,
            precision=planning.precision,
            keep_layouts=planning.keep_layouts,
            placement=planning.placement,
        )

    def placed(self, placement: Placement) -> "Settings":
        return dataclasses.replace(self, placement=placement, threads=1 if placement.in_place else self.threads)

    def for_probes(self) -> "Settings":
        """For the parts of a network that are compiled only to find a fault."""
        return dataclasses.replace(self, budget=0.0, quiet=True)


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
    def __init__(self, network: Network, quiet: bool, waiting: Callable[[], None] | None) -> None:
        self.waited = False
        self.waiting = waiting
        self._bar = _log.ProgressBar()
        self._network = network
        self._quiet = quiet

    def progress(self, stage: str, done: int, total: int) -> None:
        if not self._quiet:
            self._bar.show(stage, done, total)

    def notice(self, text: str) -> None:
        _log.warn_once(text)

    def missed(self, text: str) -> None:
        if not self._quiet:
            _log.info(f"  cache miss: {text}")

    def compiling(self, network: str, inputs: list[str], outputs: list[str]) -> None:
        self.waited = True
        if self._quiet:
            return
        _log.info(f"compiling {self._network.name} ({network[:8]})")
        for kind, tensors in (("input", inputs), ("output", outputs)):
            for position, tensor in enumerate(tensors):
                _log.info(f"  {kind} {position}: {tensor}")
        _log.info(f"  parameters: {_log.megabytes(self._network.parameter_bytes)}")


def _load(compiled: _native.Compiled, network: Network, placement: Placement) -> _native.Executable:
    if placement.in_place:
        return _native.InPlace(compiled, placement.number)
    if placement.remote is not None:
        return _native.Offload(compiled, placement.remote, list(network.frozen), remote=True)
    if placement.offloads:
        return _native.Offload(compiled, placement.number, list(network.frozen))
    return _native.Executable(compiled)


def native_request(network: Network, settings: Settings) -> _native.CompileRequest:
    request = _native.CompileRequest(
        framework=network.framework,
        model=network.model,
        name=_log.printable(network.name),
        device=settings.placement.device,
        threads=settings.threads,
        autotuning=settings.autotuning,
        compile=settings.compile,
        budget=settings.budget,
        dimensions=network.dimensions,
        determinism=settings.determinism,
        frozen=list(network.frozen),
        precision=settings.precision.native(),
        keep_layouts=settings.keep_layouts,
        tune_more=settings.tune_more,
        compiler_options=settings.placement.options,
        card=settings.placement.card,
    )
    request.remote = settings.placement.remote
    return request


def request_plan(network: Network, settings: Settings, waiting: Callable[[], None] | None = None) -> Plan:
    """`waiting` is called ten times a second, and may raise to give up."""
    cache._clear_if_asked()
    start = time.monotonic()
    narration = Narration(network, settings.quiet, waiting)
    compiled = _native.compile(native_request(network, settings), narration)
    executable = _load(compiled, network, settings.placement)
    footprint = footprint_of(executable, network.dimensions, network.outputs)
    plan = Plan(executable, compiled.hash, compiled.hit, footprint, compiled.miss, network, settings.placement)

    if not settings.tune_more:
        count("network_hits" if compiled.hit else "networks_compiled")
    for counter in ("kernels_compiled", "kernel_hits", "tuning_trials"):
        count(counter, getattr(compiled, counter))
    if settings.quiet:
        return plan
    if not narration.waited:
        _log.info(f"{network.name} ({compiled.hash[:8]}): cache hit")
        return plan
    work = f"{compiled.kernels_compiled} new kernels, {compiled.kernel_hits} cached, {compiled.tuning_trials} trials"
    _log.info(f"  ready in {time.monotonic() - start:.1f} s: {'another request compiled it' if compiled.hit else work}")
    inference, training = plan.footprint
    more = "" if training is None else f", {_log.megabytes(training)} for training"
    _log.info(f"  estimated peak memory: {_log.megabytes(inference)} for inference{more}")
    return plan
