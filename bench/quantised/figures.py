"""The names of the figures, and their targets."""

from pathlib import Path

from summary import Targets

from .subjects import SUBJECTS

PREFIX = "quantised-"
JOBS = [PREFIX + name for name in SUBJECTS]

FILE_SPEED = "file's speed / faster of ONNX Runtime, OpenVINO"
INT8_SPEED = "int8's speed / frozen float32's"
CALIBRATED_SPEED = "calibrated int8's speed / frozen float32's"
INT8_ERROR = "int8's error / ONNX Runtime's dynamic"
CALIBRATED_ERROR = "calibrated error / lower of ONNX Runtime, NNCF"
INT4_ERROR = "int4's error / lower of ONNX Runtime, NNCF"
INT8_WEIGHTS = "int8's weights / float32's"
INT4_WEIGHTS = "int4 layers' weights / float32's"


def _multiplies_bytes() -> bool:
    """Without such instructions, the peers use one whose sums saturate, and SOL a slower one."""
    return not {"avx512_vnni", "avx_vnni", "asimddp"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def targets(batches: tuple[int, ...]) -> Targets:
    """Of each model."""
    floors = {f"{batch}: {FILE_SPEED}": (0.95 if _multiplies_bytes() else 0.9, True) for batch in batches}
    errors = dict.fromkeys((INT8_ERROR, CALIBRATED_ERROR, INT4_ERROR), (1.0, False))
    return floors | errors | {INT8_WEIGHTS: (0.27, False), INT4_WEIGHTS: (0.16, False)}


def mean_targets() -> Targets:
    """Of the geometric means over all models and batches."""
    file, own = (1.15, 2.7) if _multiplies_bytes() else (0.9, 1.7)
    return {FILE_SPEED: (file, True), INT8_SPEED: (own, True)}
