"""Asks the daemon for a network's plan, and tells the user about it."""

import time
from dataclasses import dataclass
from typing import Any

from . import _log, _native, cache
from ._config import config
from ._stats import count


@dataclass(frozen=True)
class Network:
    framework: str
    name: str
    model: str  # What the framework's plugin parses.
    sizes: list[int]  # This call's values of #0, #1...
    threads: int
    parameter_bytes: int
    call_bytes: int  # Of this call's inputs and outputs.


class _Narration:
    def __init__(self, network: Network) -> None:
        self.waited = False
        self.progress = _log.ProgressBar().show
        self._network = network

    def compiling(self, network: str, inputs: list[str], outputs: list[str]) -> None:
        self.waited = True
        _log.info(f"compiling {self._network.name} ({network[:8]})")
        for kind, tensors in (("input", inputs), ("output", outputs)):
            for position, tensor in enumerate(tensors):
                _log.info(f"  {kind} {position}: {tensor}")
        _log.info(f"  parameters: {_log.megabytes(self._network.parameter_bytes)}")


def request_plan(network: Network, inputs: list[Any]) -> _native.Executable:
    """`inputs` serve only to estimate memory, and never leave the process."""
    cache._clear_if_asked()
    start = time.monotonic()
    narration = _Narration(network)
    request = _native.CompileRequest(
        framework=network.framework,
        model=network.model,
        name=_log.printable(network.name),
        device="cpu",
        threads=network.threads,
        autotuning=config["autotuning"],
        compile=config["compile"],
        budget=float(config["autotuning::budget"]),
        sizes=network.sizes,
    )
    compiled = _native.compile(request, narration)
    executable = _native.Executable(compiled)

    count("network_hits" if compiled.hit else "networks_compiled")
    for counter in ("kernels_compiled", "kernel_hits", "tuning_trials"):
        count(counter, getattr(compiled, counter))
    if not narration.waited:
        _log.info(f"{network.name} ({compiled.hash[:8]}): cache hit")
        return executable
    work = f"{compiled.kernels_compiled} new kernels, {compiled.kernel_hits} cached, {compiled.tuning_trials} trials"
    _log.info(f"  ready in {time.monotonic() - start:.1f} s: {'another request compiled it' if compiled.hit else work}")
    peak = network.parameter_bytes + network.call_bytes + executable.arena_bytes(inputs)
    _log.info(f"  estimated peak memory: {_log.megabytes(peak)}")
    return executable
