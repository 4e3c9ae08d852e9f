"""Type stubs for the extension module in client/python/native."""

import enum
import os
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

version: str
dtypes: dict[str, str]  # From their names in the IR to those in the frameworks, in the order of their numbers.

class Error(RuntimeError):
    transient: bool  # The same request may succeed later.
    unsupported: bool  # The request may be valid, but SOL lacks something that it needs.
    refusals: dict[int, str]  # The reason for each node that a framework's plugin cannot translate.

class Purpose(enum.Enum):
    run = ...
    plain = ...
    errors = ...
    ranges = ...

class Precision:
    def __init__(
        self, dtype: str, always: list[str], follow: list[str], accumulators: dict[str, str], purpose: Purpose, /
    ) -> None: ...

# The next three are as in client/connection/daemon.h.
class NetworkRequest:
    def __init__(self, model: str, dimensions: list[int] = ..., frozen: list[int] = ...) -> None: ...

class Place:
    def __init__(
        self,
        device: str,
        threads: int,
        gpu: str = "",
        remote: int | None = None,
        index: int = 0,
        zero_copy: bool = False,
    ) -> None: ...

class CompileRequest:
    def __init__(
        self,
        *,
        framework: str,
        name: str,
        network: NetworkRequest,
        place: Place,
        autotuning: bool,
        compile: bool,
        budget: float,
        determinism: int = 0,
        precision: Precision = ...,
        keep_layouts: bool = False,
        tune_more: bool = False,
        compiler_options: str = "",
    ) -> None: ...

class Compiled:
    hash: str
    hit: bool
    kernels_compiled: int
    kernel_hits: int
    tuning_trials: int
    miss: str

# The next three are as in native/allocator.h.
class ZeroCopy:
    def __init__(
        self,
        device: tuple[int, int],
        copy: Callable[[Any], Any],
        stream: Callable[[], int],
        host_inputs: set[int],
        graphs: dict[int, Callable[[bytes, Callable[[], object]], None]],
        waits_for_calls: bool,
        /,
    ) -> None: ...

class Residency:
    def __init__(
        self, wrap: Callable[[Resident], Any], unwrap: Callable[[Any, Executable], Any], outputs: set[int], /
    ) -> None: ...

class Allocator:
    def __init__(
        self,
        empty: Callable[..., Any],
        dtypes: tuple[Any, ...],
        /,
        zero_copy: ZeroCopy | None = None,
        residency: Residency | None = None,
    ) -> None: ...

# An allocator for one call, in place of the Allocator. It takes a shape, strides and a dtype's number.
_Allocate = Callable[[list[int], list[int], int], Any]

class Contents:
    def __init__(self, ranges: list[tuple[int, int]], /) -> None: ...
    def unchanged(self) -> bool: ...

# The tensors, the integers and the objects.
def match_patterns(
    patterns: tuple[Any, ...], values: tuple[Any, ...], /
) -> tuple[list[Any], list[int], list[Any]] | None: ...

class Guard:
    def __init__(self, snapshots: list[tuple[int, Any, tuple[Any, ...]]]) -> None: ...
    def holds(self) -> bool: ...

# As in client/execution/executable.h.
class Timing:
    kernel: int
    function: int
    seconds: float
    operations: float
    bytes: int
    weights: list[tuple[int, int]]
    buffers: list[int]
    outputs: int

def usable_cores() -> int: ...

# The fields of SolCeilings.
def measure_ceilings(runtime: str, threads: int) -> tuple[float, float, float, int]: ...

# The state of one call as it goes through the stages of a plan.
class Execution:
    timings: list[Timing] | None  # If it is a list, stages append their launches to it, and skip their checks.
    is_on_host: bool
    def fits(self, buffer: int, tensor: Any, /) -> bool: ...
    def blank(self, buffer: int, /, allocate: _Allocate | None = None) -> Any: ...
    # Returns the outputs by buffer, or None if a check fails. It writes into the tensors in `given`, and the `resident`
    # outputs may stay on the device.
    def run(
        self, stage: int, inputs: list[Any], given: dict[int, Any], resident: set[int], arena: _Allocate | None, /
    ) -> dict[int, Any] | None: ...
    def bytes(self, buffer: int, /) -> int: ...
    def waits(self) -> bool: ...  # Whether the forward pass would wait for its device, to read a condition.
    def arena_bytes(self, stage: int, /) -> int: ...

class Prepacked: ...
class PrepackCache: ...

# A plan that is loaded on its device. `run`, `prepack` and `begin` return None if it does not fit the inputs.
class Executable:
    is_on_host: bool
    copies: bool  # Whether its tensors are on the host, and are copied to and from its device.
    prepacked_from: list[int]
    stages: list[tuple[list[int], list[int], list[Any], list[Any]]]  # sol/_core/stages.py names their fields.
    threads: int
    notes: str
    aliases: dict[int, int]  # For each output buffer that may be given an input's memory, that input.
    prepacking: list[list[int]]
    allocated_by_calls: set[int]  # The buffers that a library call allocates, unless it is given them.
    # `given` has tensors for some output buffers.
    def run(
        self,
        inputs: list[Any],
        allocator: Allocator,
        prepacked: Prepacked | None = None,
        given: dict[int, Any] | None = None,
    ) -> list[Any] | None: ...
    def profile(self, inputs: list[Any], allocator: Allocator, prepacked: Prepacked | None = None) -> list[Timing]: ...
    def steps_at(self, dimensions: list[int], /) -> list[Timing]: ...
    def prepack(
        self, inputs: list[Any], allocator: Allocator, versions: dict[int, int], cache: PrepackCache, /
    ) -> Prepacked | None: ...
    def begin(self, inputs: list[Any], allocator: Allocator, /) -> Execution | None: ...
    # The bytes of each buffer, of each stage's arena, and of all that is prepacked.
    def bytes_at(self, dimensions: list[int], /) -> tuple[list[int], list[int], int]: ...
    def variables(self, buffer: int, /) -> list[int]: ...
    # The fields of CopyCosts, over all its calls.
    def copy_costs(self) -> tuple[int, float, int]: ...

# A result that has stayed on its device.
class Resident:
    layout: tuple[list[int], list[int], int]  # Its shape, its strides and its dtype's number.
    def serves(self, plan: Executable, /) -> bool: ...
    def fetch(self, allocator: Allocator, /) -> Any: ...

# An array of unsigned integers that have the elements' width, and the dtype's number.
_Exported = tuple[Any, int]

# These four are as in client/program.
class Stored:
    name: str
    trainable: bool
    optional: bool
    array: _Exported

class Fallback:
    number: int
    op: str
    name: str
    source: str  # JSON, as docs/formats.md describes it.
    stored: list[int]  # Each given operand's position among the stored tensors, or -1.
    used: list[bool]  # For each result.

# Takes a node's number and its operands, and returns each result with the IR's name for its dtype.
_RunFallback = Callable[[int, list[_Exported]], list[tuple[Any, str]]]

class Program:
    has_codings: bool
    fallbacks: list[Fallback]
    name: str
    framework: str
    ports: str
    stored: list[Stored]
    draws: bool
    nodes: list[tuple[str, str]]  # Each one's operator and name.
    def names_across(self, cut: int, /) -> list[str] | None: ...
    def calibrated(self, entries: list[tuple[int, Any, bool]], /) -> Program: ...
    def part(self, start: int, end: int, dtypes: list[str], /) -> Program: ...
    @staticmethod
    def parse(framework: str, json: str, arrays: list[Any], /) -> Program: ...
    @staticmethod
    def open(framework: str, path: str | os.PathLike[str], falls_back: bool, /) -> Program: ...
    @staticmethod
    def read(framework: str, data: bytes, path: str | None, falls_back: bool, /) -> Program: ...
    def with_fallbacks(self, numbers: list[int], /) -> Program: ...
    def nodes_like(self, number: int, /) -> list[int]: ...
    def require_translatable(self) -> None: ...
    def loosen_scalars(self) -> None: ...

class Tape:
    def __init__(self, wanted: list[bool], /) -> None: ...
    def backward(self, cotangents: list[Any], stays: bool, stops: list[int], /) -> list[_Exported | None]: ...

class Runner:
    def __init__(self, program: Program, live: list[int], vdims: list[bool], /) -> None: ...
    # `plan` takes the fields of PlanRequest.
    def run(
        self,
        inputs: list[Any],
        plan: Callable[..., Executable | None],
        seed: int,
        tape: Tape | None,
        measured: Callable[[list[int], list[Any]], None] | None,
        poll: Callable[[], None] | None,
        fallback: _RunFallback | None,
        /,
    ) -> list[_Exported]: ...
    def compile(
        self, inputs: list[Any], plan: Callable[..., Executable | None], seed: int, tape: Tape | None, /
    ) -> bool: ...
    def interpret(self, inputs: list[Any], /, fallback: _RunFallback | None = None) -> list[_Exported]: ...
    def profile(self, plan: Executable, /) -> list[Timing]: ...

class LocalDevice:
    model: str
    architecture: str
    unavailable: str  # Why it cannot run.
    uuid: str

# None unless such a runtime lists its devices.
def local_devices(runtime: str) -> list[LocalDevice] | None: ...
def default_threads() -> int: ...
def counters() -> list[tuple[str, int]]: ...

# It may also have waiting(), missed(text) and notice(text), as client/connection/daemon.h describes them.
class _Listener(Protocol):
    def compiling(self, network: str, inputs: list[str], outputs: list[str]) -> None: ...
    def progress(self, stage: str, done: int, total: int) -> None: ...

def request_plan(request: CompileRequest, listener: _Listener, /) -> Compiled: ...
def load_plan(request: CompileRequest, compiled: Compiled, /) -> Executable: ...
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

# An example of a tensor of the state, its number there, and the buffer that gets its new value or -1.
class StateUse:
    def __init__(self, example: DeployedTensor, number: int, update: int, /) -> None: ...

class FrozenModel:
    inputs: list[DeployedTensor]
    outputs: list[tuple[str, int]]
    def __init__(
        self,
        model: str,
        inputs: list[DeployedTensor],
        weights: list[DeployedTensor],
        sources: list[int],
        outputs: list[tuple[str, int]],
        state: list[StateUse],
        /,
    ) -> None: ...
    @staticmethod
    def of_program(
        program: Program,
        vdims: list[bool],
        inputs: list[DeployedTensor],
        given: list[DeployedTensor],
        origins: list[int],
        /,
    ) -> FrozenModel: ...

# An initial value at the address 0 is zeros.
class StateTensor:
    def __init__(self, initial: DeployedTensor, batch_axis: int, /) -> None: ...

class DeployedMethod:
    def __init__(
        self, name: str, inputs: list[DeployedTensor], plans: list[FrozenModel], batch_input: int, /
    ) -> None: ...

class DeployedModule:
    def __init__(self, methods: list[DeployedMethod], state: list[StateTensor], /) -> None: ...

class Destination:
    def __init__(self, devices: str, system: str, via: str, index: int, threads: int, /) -> None: ...

# Returns the folder's description.
def deploy(
    module: DeployedModule,
    name: str,
    folder: os.PathLike[str],
    destination: Destination,
    static: bool,
    settings: CompileRequest,
    listener: object,
    /,
) -> str: ...
