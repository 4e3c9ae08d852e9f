from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

version: str

class Error(RuntimeError):
    transient: bool  # The same request may succeed later.

class CompileRequest:
    def __init__(
        self,
        *,
        framework: str,
        model: str,
        name: str,
        device: str,
        threads: int,
        autotuning: bool,
        compile: bool,
        budget: float,
        sizes: list[int],
    ) -> None: ...

class Compiled:
    hash: str
    hit: bool
    kernels_compiled: int
    kernel_hits: int
    tuning_trials: int

class Executable:
    def __init__(self, compiled: Compiled) -> None: ...
    # None if the plan does not hold for these inputs. `allocate` takes a shape, strides and a dtype's number.
    def run(self, inputs: list[Any], allocate: Callable[[list[int], list[int], int], Any]) -> list[Any] | None: ...
    def arena_bytes(self, inputs: list[Any]) -> int: ...

class _Listener(Protocol):
    def compiling(self, network: str, inputs: list[str], outputs: list[str]) -> None: ...
    def progress(self, stage: str, done: int, total: int) -> None: ...

def compile(request: CompileRequest, listener: _Listener) -> Compiled: ...
def plugins() -> str: ...
def devices() -> str: ...
def clear_cache(job: str) -> None: ...
def render_report(json: str) -> str: ...
def watch_calls(on_code: Callable[[FrameType], None], on_builtin: Callable[[FrameType, Any], bool]) -> None: ...
def set_member(owner: type, name: str, value: Any, /) -> None: ...
def snapshots_hold(snapshots: list[tuple[int, Any, tuple[Any, ...]]]) -> bool: ...
