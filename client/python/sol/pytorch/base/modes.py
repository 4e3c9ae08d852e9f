"""PyTorch's switches, as far as they decide what a model computes."""

import torch

from sol._determinism import Determinism

_C = torch._C
_modules = torch.nn.modules.module
_profiler = torch.autograd.profiler
_forward_ad = torch.autograd.forward_ad
OWN_HOOKS: set[int] = set()  # The ids of SOL's global forward hooks, which change no result.


def _precision_from_switches(backend: str, operation: str) -> str:
    """Before 2.9, PyTorch has one switch for all matmuls, and one for cuDNN."""
    if operation == "conv":
        return "tf32" if _C._get_cudnn_allow_tf32() else "ieee"
    precision = _C._get_float32_matmul_precision()
    if precision == "highest":
        return "ieee"
    return "bf16" if (precision, backend) == ("medium", "mkldnn") else "tf32"


_precision = getattr(_C, "_get_fp32_precision_getter", _precision_from_switches)


def obstacle() -> str | None:
    """Describes an active mode in which a plan would not do what the model does. None if there is none."""
    if _C._len_torch_dispatch_stack() or _C._len_torch_function_stack() or _C._is_tracing():
        return "a tracer, a default device or another mode is active"
    if _C._are_functorch_transforms_active() or _forward_ad._current_level >= 0:
        return "a function transform is active"
    pre_hooks = _modules._global_forward_pre_hooks
    if _modules._global_forward_hooks or (
        pre_hooks and any(id(hook) not in OWN_HOOKS for hook in list(pre_hooks.values()))
    ):
        return "a global forward hook is registered"
    if (_modules._global_backward_hooks or _modules._global_backward_pre_hooks) and _C.is_grad_enabled():
        return "a global backward hook is registered"
    return None


def _autocasts() -> tuple[object, ...]:
    return tuple(_C.is_autocast_enabled(device) and _C.get_autocast_dtype(device) for device in ("cpu", "cuda", "xpu"))


def current_mode() -> tuple[object, ...]:
    """The switches that two calls must share to share a plan. The first is whether gradients are on."""
    return (
        _C.is_grad_enabled(),
        _C.is_inference_mode_enabled(),
        _C.get_default_dtype(),
        _C.get_num_threads(),
        _C._is_any_autocast_enabled() and _autocasts(),
        _precision("mkldnn", "matmul"),
        _precision("cuda", "matmul"),
        _precision("cuda", "conv"),
        _C._get_deterministic_algorithms(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
    )


def determinism() -> Determinism:
    """The flags that PyTorch's own switches amount to, which ``sol.optimize`` follows unless it is given others."""
    flags = Determinism(0)
    precisions = {_precision("mkldnn", "matmul"), _precision("cuda", "matmul")}
    if precisions & {"tf32", "bf16"}:
        flags |= Determinism.GEMM_TF32
    if "bf16" in precisions:
        flags |= Determinism.GEMM_BF16
    if _precision("cuda", "conv") == "tf32":
        flags |= Determinism.Conv_TF32
    if not (torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic):
        flags |= Determinism.Conv_NonDeterministic
    return flags


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, during which nothing may wait for the GPU."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def is_profiling() -> bool:
    return bool(_profiler._is_profiler_enabled)
