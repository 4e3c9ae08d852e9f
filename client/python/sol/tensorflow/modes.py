"""TensorFlow's switches and scopes, as far as they decide how a model runs."""

import os

import tensorflow as tf
from tensorflow.python.framework import config
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

from sol import _native
from sol._core.devices import local_placement
from sol._core.program.runner import Mode
from sol._determinism import Determinism


def determinism() -> Determinism:
    """The flags that TensorFlow's own switches amount to, which ``sol.optimize`` follows unless it is given others."""
    flags = Determinism(0) if config.is_op_determinism_enabled() else Determinism.Conv_NonDeterministic
    if tf.config.experimental.tensor_float_32_execution_enabled():
        flags |= Determinism.GEMM_TF32 | Determinism.Conv_TF32
    return flags


def _gpu() -> int | None:
    """The driver's index of the GPU that TensorFlow would put an operation on here. None for the CPU."""
    if not (usable := tf.config.get_visible_devices("GPU")):
        return None
    spec = tf.DeviceSpec.from_string(tf.zeros(()).device)
    if spec.device_type == "CPU":
        return None
    return int(usable[min(spec.device_index or 0, len(usable) - 1)].name.rpartition(":")[2])


def current_mode() -> Mode:
    if (index := _gpu()) is not None:
        return Mode(1, determinism(), local_placement("amd" if tf.test.is_built_with_rocm() else "nvidia", index))
    # No CPU has TF32, and without the flag the kernels are shared with PyTorch's.
    return Mode(tf.config.threading.get_intra_op_parallelism_threads(), determinism() & ~Determinism.GEMM_TF32)


def can_stand_in() -> bool:
    """Whether TensorFlow can run a function for SOL. In a graph that needs a second inter-op thread."""
    asked = os.environ.get("TF_NUM_INTEROP_THREADS", "")
    threads = tf.config.threading.get_inter_op_parallelism_threads() or (int(asked) if asked.isdecimal() else 0)
    return bool(tf.executing_eagerly() or (threads or _native.usable_cores()) > 1)


def is_saving() -> bool:
    """A SavedModel has to hold TensorFlow's own operations."""
    return bool(save_context.in_save_context())


def obstacle() -> str | None:
    if not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        return "XLA is compiling the function around it"
    return "a distribution strategy is active" if tf.distribute.has_strategy() else None
