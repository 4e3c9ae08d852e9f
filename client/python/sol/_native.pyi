import os
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

version: str

class Error(RuntimeError):
    transient: bool  # The same request may succeed later.

class Precision:
    def __init__(self, dtype: str, always: list[str], follow: list[str], accumulators: dict[str, str], /) -> None: ...

class CompileRequest:
    remote: int | None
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
        sizes: list[int] = ...,
        dimensions: list[int] = ...,
        determinism: int = 0,
        frozen: list[int] = ...,
        precision: Precision = ...,
        keep_layouts: bool = False,
        tune_more: bool = False,
        compiler_options: str = "",
        card: str = "",
    ) -> None: ...

class Compiled:
    hash: str
    hit: bool
    kernels_compiled: int
    kernel_hits: int
    tuning_trials: int
    miss: str

class Allocator:
    # `empty` takes a shape and strides, as tuples, and the one of `dtypes` that has the output's number.
    def __init__(self, empty: Callable[..., Any], dtypes: tuple[Any, ...]) -> None: ...

_Allocate = Allocator | Callable[[list[int], list[int], int], Any]

class Contents:
    def __init__(self, ranges: list[tuple[int, int]], /) -> None: ...
    def unchanged(self) -> bool: ...

class Guard:
    def __init__(self, snapshots: list[tuple[int, Any, tuple[Any, ...]]]) -> None: ...
    def holds(self) -> bool: ...

# These three are as in plan.capnp.
class Seed:
    output: int
    cotangent: int
    presence: int

class Gradient:
    of: int
    buffer: int
    sources: list[int]

class Stage:
    inputs: list[int]
    outputs: list[int]
    seeds: list[Seed]
    gradients: list[Gradient]

# As in executable.h.
class Timing:
    kernel: int
    seconds: float
    operations: float
    bytes: int
    weights: list[tuple[int, int]]
    buffers: list[int]

def usable_cores() -> int: ...

# The fields of SolCeilings.
def measure_ceilings(runtime: str, threads: int) -> tuple[float, float, float, int]: ...

# One call's way through the stages of a plan.
class Pass:
    timings: list[Timing] | None  # If it is a list, stages add their launches to it, and pass over their checks.
    def fits(self, buffer: int, tensor: Any) -> bool: ...
    def blank(self, buffer: int, allocate: _Allocate) -> Any: ...
    # The outputs go by their buffers, and `allocate` makes the arena. False if a check fails.
    def run(self, stage: int, inputs: list[Any], outputs: dict[int, Any], allocate: _Allocate) -> bool: ...
    def bytes(self, buffer: int) -> int: ...
    def arena_bytes(self, stage: int) -> int: ...
    def prepared_bytes(self) -> int: ...

class Prepared: ...
class Shelf: ...

class Executable:
    prepared_from: list[int]
    threads: int
    def __init__(self, compiled: Compiled) -> None: ...
    # None if the plan does not hold for these inputs. `allocate` takes a shape, strides and a dtype's number.
    def run(self, inputs: list[Any], allocate: _Allocate, prepared: Prepared | None = None) -> list[Any] | None: ...
    def prepare(self, inputs: list[Any], versions: dict[int, int], shelf: Shelf) -> Prepared | None: ...
    def profile(self, inputs: list[Any], allocate: _Allocate, prepared: Prepared | None = None) -> list[Timing]: ...
    def arena_bytes(self, inputs: list[Any]) -> int: ...
    def arena_bytes_at(self, dimensions: list[int]) -> int: ...
    def variables(self, buffer: int) -> list[int]: ...
    def begin(self, inputs: list[Any]) -> Pass | None: ...
    def pass_at(self, dimensions: list[int]) -> Pass: ...
    stages: list[Stage]  # The forward pass, and then those of the backward pass.
    notes: str

# A result that has stayed on its device.
class Resident:
    layout: tuple[list[int], list[int], int]  # Its shape, its strides and its dtype's number.
    def serves(self, plan: Offload) -> bool: ...
    def fetch(self, allocate: Allocator) -> Any: ...

# As a Pass. An input is a tensor or a Resident, and so is an output, which is one if its buffer is `staying`.
class Visit:
    timings: list[Timing] | None
    def fits(self, buffer: int, tensor: Any) -> bool: ...
    def blank(self, buffer: int, allocate: Allocator) -> Any: ...
    def prepare(self, inputs: list[Any], shelf: Shelf) -> Prepared: ...
    def run(
        self, stage: int, inputs: list[Any], staying: set[int], allocate: Allocator, prepared: Prepared | None = None
    ) -> list[Any] | None: ...

# A plan for a device with memory of its own. It runs only through a Visit.
class Offload(Executable):
    frozen: list[int]
    def __init__(self, compiled: Compiled, device: int, frozen: list[int], remote: bool = False) -> None: ...
    def visit(self, inputs: list[Any]) -> Visit | None: ...
    # The fields of OffloadCosts, over all its calls.
    def costs(self) -> tuple[int, float, int]: ...

# As in native/in_place.cpp.
class Lender:
    def __init__(
        self, place: tuple[int, int], allocate: Allocator, bring: Callable[[Any], Any], stream: Callable[[], int], /
    ) -> None: ...

# As a Pass. An input that is on the host or misaligned is copied.
class Stay:
    timings: list[Timing] | None
    def fits(self, buffer: int, tensor: Any) -> bool: ...
    def blank(self, buffer: int) -> Any: ...
    def prepare(self, inputs: list[Any], versions: dict[int, int], shelf: Shelf) -> Prepared: ...
    def run(self, stage: int, inputs: list[Any], prepared: Prepared | None = None) -> list[Any] | None: ...

# A plan for tensors that the framework has on a device. It runs only through a Stay.
class InPlace(Executable):
    def __init__(self, compiled: Compiled, device: int) -> None: ...
    # None unless the plan holds for these inputs, and just those at the positions `guests` are on the host.
    def stay(self, inputs: list[Any], lender: Lender, guests: set[int]) -> Stay | None: ...

# An array of unsigned integers that have the elements' width, and the dtype's number.
_Exported = tuple[Any, int]

# These four are as in client/flow.
class Stored:
    name: str
    trainable: bool
    optional: bool
    array: _Exported

class Flow:
    name: str
    framework: str
    ports: str
    stored: list[Stored]
    draws: bool
    nodes: list[tuple[str, str]]  # Each one's operator and name.
    def names_across(self, cut: int, /) -> list[str] | None: ...
    def part(self, start: int, end: int, dtypes: list[str], /) -> Flow: ...
    @staticmethod
    def parse(framework: str, json: str, arrays: list[Any], /) -> Flow: ...
    @staticmethod
    def open(framework: str, path: str | os.PathLike[str], /) -> Flow: ...
    @staticmethod
    def read(framework: str, data: bytes, /) -> Flow: ...

class Tape:
    def __init__(self, wanted: list[bool], /) -> None: ...
    def backward(self, cotangents: list[Any], stays: bool, stops: list[int], /) -> list[_Exported | None]: ...

class Network:
    def __init__(self, flow: Flow, live: list[int], vdims: list[bool], /) -> None: ...
    # `plan` takes the fields of PlanRequest.
    def run(
        self, inputs: list[Any], plan: Callable[..., Executable], seed: int, tape: Tape | None, /
    ) -> list[_Exported]: ...
    def compile(self, inputs: list[Any], plan: Callable[..., Executable], seed: int, tape: Tape | None, /) -> bool: ...
    def interpret(self, inputs: list[Any], /) -> list[_Exported]: ...
    def profile(self, plan: Executable, /) -> list[Timing]: ...

# The fields of Traffic.
def traffic() -> tuple[int, int, int]: ...

# Each one's model, architecture, why it cannot run, and UUID. None unless such a runtime lists its devices.
def local_devices(runtime: str) -> list[tuple[str, str, str, str]] | None: ...

# It may also have waiting(), missed(text) and notice(text), as client/daemon.h describes them.
class _Listener(Protocol):
    def compiling(self, network: str, inputs: list[str], outputs: list[str]) -> None: ...
    def progress(self, stage: str, done: int, total: int) -> None: ...

def compile(request: CompileRequest, listener: _Listener) -> Compiled: ...
def kernel_source(symbol: str) -> str: ...
def plugins() -> str: ...
def devices() -> str: ...
def clear_cache(job: str) -> None: ...
def render_report(json: str) -> str: ...
def watch_calls(
    on_code: Callable[[FrameType], int],
    on_builtin: Callable[[FrameType, Any], bool],
    on_result: Callable[[FrameType, Any], None],
) -> None: ...
def call_unwatched(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any: ...
def set_member(owner: type, name: str, value: Any, /) -> None: ...
def snapshots_hold(snapshots: list[tuple[int, Any, tuple[Any, ...]]]) -> bool: ...

# A remote device's number, its target and its threads.
def reach(via: str, device: str, index: int, /) -> tuple[int, str, int]: ...

# These three are as in client/deploy.
class DeployedTensor:
    def __init__(self, name: str, dtype: str, shape: list[int], address: int, /) -> None: ...

class DeployedNetwork:
    outputs: list[tuple[str, int]]
    def __init__(
        self,
        model: str,
        inputs: list[DeployedTensor],
        weights: list[DeployedTensor],
        sources: list[int],
        outputs: list[tuple[str, int]],
        /,
    ) -> None: ...
    @staticmethod
    def of_flow(
        flow: Flow, vdims: list[bool], inputs: list[DeployedTensor], given: list[DeployedTensor], origins: list[int], /
    ) -> DeployedNetwork: ...

class Destination:
    def __init__(self, devices: str, system: str, via: str, index: int, threads: int, /) -> None: ...

# Returns the folder's description, and what to add to the counters.
def deploy(
    network: DeployedNetwork,
    name: str,
    folder: os.PathLike[str],
    destination: Destination,
    static: bool,
    settings: CompileRequest,
    listener: object,
    /,
) -> tuple[str, list[tuple[str, int]]]: ...
