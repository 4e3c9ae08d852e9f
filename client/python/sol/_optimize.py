import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

from . import _frameworks, _pytorch_releases
from ._choices import environment_switch, unknown
from ._determinism import Determinism
from ._options import Options, checked_examples, checked_options
from ._seed import hand_over_seed

Model = TypeVar("Model", bound=Callable[..., Any])

_PARAMETERS = ("args", "kwargs", "framework", "vdims", "determinism", "shapes")


@overload
def optimize(
    model: Model,
    args: Any = ...,
    kwargs: Mapping[str, Any] | None = ...,
    *,
    framework: None = ...,
    vdims: Sequence[bool] | None = ...,
    determinism: Determinism | None = ...,
    **fwargs: Any,
) -> Model: ...
@overload
def optimize(model: Any, args: Any = ..., kwargs: Mapping[str, Any] | None = ..., **options: Any) -> Any: ...
def optimize(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    framework: str | None = None,
    vdims: Sequence[bool] | None = None,
    determinism: Determinism | None = None,
    **fwargs: Any,
) -> Any:
    """Returns a model that shares `model`'s parameters and runs on compiled kernels.

    Args:
        model: A ``torch.nn.Module``, a Keras model, a ``tf.Module``, a ``ModelProto``, a function of tensors or of
            NumPy arrays, or the path of an ONNX file, a Keras file or a SavedModel.
        args: Example inputs, of which only shapes and dtypes count. With them SOL compiles now, and without them on
            the first call.
        kwargs: Example keyword inputs.
        framework: The result's: "pytorch", "keras", "tensorflow" or "numpy". If it is not the model's own, the result
            has copies of the weights as its parameters.
        vdims: One entry for each variable dimension ``#0``, ``#1``...; ``True`` keeps it variable from the start,
            and ``False`` compiles for each size of it.
        determinism: The liberties that the device may take. By default, those that the framework's switches allow.
        fwargs: Options for the framework's parser. All but PyTorch's take ``shapes={"name": [1, 224, 224, 3]}`` in
            place of example inputs.
    """
    fwargs = {**fwargs.pop("fwargs", {}), **fwargs}
    for name in fwargs.keys() - {"shapes"}:
        raise TypeError(unknown("argument", name, _PARAMETERS))
    if framework not in (None, *_frameworks.RESULTS):
        raise ValueError(unknown("framework", framework, _frameworks.RESULTS))
    options = checked_options(vdims, determinism)
    examples = checked_examples(args, kwargs)
    must_know = bool(framework or fwargs or any(examples)) or environment_switch("SOL_DISABLE")
    source = _frameworks.framework_of(model, examples, must_know)
    if source is None and not must_know:
        return _undecided(model, options)
    if source is None:
        source = "numpy" if fwargs else "tensorflow" if framework == "keras" else framework
    source = source or _frameworks.framework_of_call((), {})
    return _optimized(model, source, framework, examples, fwargs.get("shapes"), options)


def _optimized(model: Any, source: str, result: str | None, examples: Any, shapes: Any, options: Options) -> Any:
    if source == "pytorch" and shapes is not None:
        raise TypeError(
            "a PyTorch model takes example inputs in place of shapes, such as [torch.empty(1, 3, 224, 224)]"
        )
    model = _frameworks.loaded(model, source)
    hand_over_seed()
    if environment_switch("SOL_DISABLE") and _frameworks.is_already(model, source, result):
        return model
    if source != "pytorch" or result not in (None, "pytorch"):
        if "pytorch" in (source, result):
            _pytorch_releases.require_support()
        return _frameworks.optimized(model, source, result, examples, shapes, options)
    if _pytorch_releases.leaves_models_unchanged():
        return model
    from .pytorch.wrappers import wrap

    return wrap(model, examples[0], examples[1], options)


def _undecided(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """A function that names no framework runs in that of each call's tensors."""
    chosen: dict[str, Any] = {}

    def choose(source: str) -> Any:
        if source not in chosen:
            chosen[source] = _optimized(function, source, None, ((), {}), None, options)
            names = [name for name in ("_sol_dispatcher", "_sol_explain") if hasattr(chosen[source], name)]
            vars(fast).pop("_sol_explain", None)
            vars(fast).update({name: getattr(chosen[source], name) for name in names})
        return chosen[source]

    @functools.wraps(function, updated=())
    def fast(*args: Any, **kwargs: Any) -> Any:
        return choose(_frameworks.framework_of_call(args, kwargs))(*args, **kwargs)

    vars(fast)["_sol_original"] = function
    choose(_frameworks.framework_of_call((), {}))
    return fast
