"""sol.optimize: finds a model's framework, and hands the model to that framework's adapter."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

from ._adapters import adapter_for, pytorch_is_unusable
from ._core import frameworks
from ._core.choices import environment_switch, unknown
from ._core.options import Examples, Options, checked_examples, checked_options
from ._core.seed import hand_over_seed
from ._determinism import Determinism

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
        model: A ``torch.nn.Module``, an object that holds some (such as a pipeline), an ``ExportedProgram``, a Keras
            model, a ``tf.Module``, a ``ModelProto`` or its bytes, an ``onnxruntime.InferenceSession``, a function of
            tensors or of NumPy arrays, or the path of a ``.pt2`` file, an ONNX file, a Keras file or a SavedModel.
        args: Example inputs, of which only shapes and dtypes count. With them SOL compiles now, and without them on
            the first call.
        kwargs: Example keyword inputs.
        framework: The result's: "pytorch", "keras", "tensorflow" or "numpy". If it is not the model's own, the result
            has copies of the weights as its parameters.
        vdims: One entry for each variable dimension ``#0``, ``#1``...; ``True`` keeps it variable from the start,
            and ``False`` compiles for each size of it.
        determinism: The fast-math flags. By default, those that the framework's switches allow.
        fwargs: Options for the framework's parser. All but PyTorch's take ``shapes={"name": [1, 224, 224, 3]}`` in
            place of example inputs.
    """
    fwargs = {**fwargs.pop("fwargs", {}), **fwargs}
    for name in fwargs.keys() - {"shapes"}:
        raise TypeError(unknown("argument", name, _PARAMETERS))
    if framework not in (None, *frameworks.RESULTS):
        raise ValueError(unknown("framework", framework, frameworks.RESULTS))
    options = checked_options(vdims, determinism)
    examples = checked_examples(args, kwargs)
    must_know = bool(framework or fwargs or any(examples)) or environment_switch("SOL_DISABLE")
    source = frameworks.framework_of(model, examples, must_know)
    if source is None and not must_know:
        return _undecided(model, options)
    if source is None:
        source = "numpy" if fwargs else "tensorflow" if framework == "keras" else framework
    source = source or frameworks.framework_of_call((), {})
    return _optimized(model, source, framework, examples, fwargs.get("shapes"), options)


def _optimized(model: Any, source: str, result: str | None, examples: Examples, shapes: Any, options: Options) -> Any:
    is_disabled = environment_switch("SOL_DISABLE")
    runs_as_it_is = not isinstance(model, (str, os.PathLike)) and type(model).__name__ != "ExportedProgram"
    if source == "pytorch" and result in (None, "pytorch") and runs_as_it_is and (is_disabled or pytorch_is_unusable()):
        hand_over_seed()
        return model
    if is_disabled and result is None and frameworks.is_session(model):
        return model
    adapter = adapter_for(source)
    model = adapter.load(model, options)
    hand_over_seed()
    if is_disabled and adapter.runs_unchanged(model, result):
        return model
    # Examples outrank shapes, except that PyTorch's adapter refuses shapes outright.
    if shapes is not None and (source == "pytorch" or not any(examples)):
        examples = adapter.examples_for(model, shapes)
    if result is None or adapter.returns(model, result):
        return adapter.optimize(model, result, examples, options)
    host, foreign = adapter_for(result), adapter.source(model, examples, options)
    if any(examples):
        foreign.prepare_examples(examples)
    return host.adopt(foreign, result)


def _undecided(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """Wraps a function whose framework is unknown. Each call picks the framework of its tensors."""
    chosen: dict[str, Any] = {}

    def choose(source: str) -> Any:
        if source not in chosen:
            chosen[source] = _optimized(function, source, None, ((), {}), None, options)
            names = [name for name in ("_sol_dispatcher", "_sol_explain") if hasattr(chosen[source], name)]
            if "_sol_dispatcher" in names:  # It may turn out to be another framework's, and need no call of this one.
                chosen[source]._sol_dispatcher.on_first_use()
            vars(fast).pop("_sol_explain", None)
            vars(fast).update({name: getattr(chosen[source], name) for name in names})
        return chosen[source]

    @functools.wraps(function, updated=())
    def fast(*args: Any, **kwargs: Any) -> Any:
        return choose(frameworks.framework_of_call(args, kwargs))(*args, **kwargs)

    vars(fast)["_sol_original"] = function
    choose(frameworks.framework_of_call((), {}))
    return fast
