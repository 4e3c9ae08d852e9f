"""SessionOptions and RunOptions for a machine without ONNX Runtime."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from . import errors


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    """docs/onnx.md says which of these have an effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    entries: dict[str, str] = field(default_factory=dict, init=False)
    initializers: dict[str, Any] = field(default_factory=dict, init=False)
    sizes_by_name: dict[str, int] = field(default_factory=dict, init=False)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self.entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        if key not in self.entries:
            raise errors.Fail(f"the session options have no entry {key!r}")
        return self.entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self.sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self.sizes_by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: Any, /) -> None:
        if name in self.initializers:
            raise errors.InvalidArgument(f"the initializer {name!r} has been added already")
        self.initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any], /) -> None:
        raise errors.NotImplemented("external initializers in memory need ONNX Runtime, which is not installed")

    def register_custom_ops_library(self, path: str, /) -> None:
        raise errors.NotImplemented("a library of custom operators needs ONNX Runtime, which is not installed")


@dataclass(slots=True, eq=False)
class RunOptions:
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self.entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        if key not in self.entries:
            raise errors.Fail(f"the run options have no entry {key!r}")
        return self.entries[key]
