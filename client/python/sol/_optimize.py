import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from . import _log, _native
from ._choices import environment_switch, unknown
from ._config import config
from ._determinism import Determinism
from ._seed import hand_over_seed

Model = TypeVar("Model")

_PARAMETERS = ("args", "kwargs", "framework", "vdims", "determinism")


def optimize(
    model: Model,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    framework: str | None = None,
    vdims: Sequence[bool] | None = None,
    determinism: Determinism | None = None,
    **fwargs: Any,
) -> Model:
    """Returns a model that shares `model`'s parameters and runs on compiled kernels.

    Args:
        model: A ``torch.nn.Module``, or a function of PyTorch tensors.
        args: Example inputs, of which only shapes and dtypes count. With them SOL compiles now, and without them on
            the first call.
        kwargs: Example keyword inputs.
        framework: The result's framework, which must be the model's own.
        vdims: One entry for each variable dimension ``#0``, ``#1``...; ``True`` keeps it variable from the start,
            and ``False`` compiles for each size of it.
        determinism: The liberties that the device may take. By default, those that the framework's switches allow.
        fwargs: Options for the framework's parser. PyTorch's has none.
    """
    for name in {**fwargs.pop("fwargs", {}), **fwargs}:
        raise TypeError(unknown("argument", name, _PARAMETERS))
    if framework not in (None, "pytorch"):
        raise ValueError(unknown("framework", framework, ["pytorch"]))
    if determinism is not None and not isinstance(determinism, Determinism):
        raise ValueError(f"determinism takes flags such as sol.Determinism.GEMM_TF32, not {determinism!r}")
    if vdims is not None and not (isinstance(vdims, Sequence) and all(isinstance(entry, bool) for entry in vdims)):
        raise ValueError(f"vdims takes a list of True and False, not {vdims!r}")
    if "torch" not in sys.modules or not callable(model) or isinstance(model, type):
        raise TypeError(f"sol.optimize takes a torch.nn.Module or a function of PyTorch tensors, not {model!r:.80}")
    hand_over_seed()
    if environment_switch("SOL_DISABLE"):
        return model

    try:
        from .pytorch import modes
        from .pytorch.options import Options
        from .pytorch.wrappers import wrap

        modes.obstacle(), modes.current_mode(), modes.determinism()  # Each call needs these.
    except (ImportError, AttributeError, TypeError) as error:
        reason = f"SOL does not work with PyTorch {sys.modules['torch'].__version__}: {error!r}"
        if config["strict"]:
            raise _native.Error(reason) from error
        _log.warn(f"the model runs in PyTorch: {reason}")
        return model

    examples = tuple(args) if isinstance(args, (list, tuple)) else () if args is None else (args,)
    return cast(Model, wrap(model, examples, dict(kwargs or {}), Options(tuple(vdims or ()), determinism)))
