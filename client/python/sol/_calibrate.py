"""sol.calibrate: gathers statistics of each layer's input, from which plans choose their scales and their rounding."""

import contextlib
import math
import statistics
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ._core import log
from ._core.config import config
from ._core.quantization.measurements import Measurement, NotFinite, layers_of, receiving_from_all_threads
from ._core.quantization.state import Calibration, Quantization, Statistics, counted

# A layer keeps more bits if its error is so many times the median layer's, and it is among this share of the worst.
_OUTLYING = 3
_MOST_KEPT = 0.1
_NEGLIGIBLE = 0.01

_calibrated: dict[int, Quantization] = {}  # By the ids of the models.


def quantization_of(model: Any) -> Quantization | None:
    """That of an optimized model, or of one of its methods, if it may have been calibrated."""
    model = getattr(model, "__self__", model)
    if "sol.pytorch.wrappers" in sys.modules:
        from sol.pytorch.wrappers import dispatcher_in

        if (dispatcher := dispatcher_in(model)) is not None:
            return dispatcher.options.quantization
    return _calibrated.get(id(model))


def calibrate(model: Callable[..., Any], batches: Iterable[Any]) -> None:
    """Improves the precisions "int8" and "int4" for one model, from a few typical inputs. They stay in this process.

    Args:
        model: What sol.optimize has returned, or anything that calls it, such as its ``generate``.
        batches: Each is one call's arguments: a tuple or a list of them, a dict of them by name, or the only one.
    """
    if isinstance(batches, (str, Mapping)) or hasattr(batches, "shape") or not isinstance(batches, Iterable):
        raise TypeError(f"sol.calibrate takes a list of batches, not one {type(batches).__name__}; put it in brackets")
    if not (calls := list(batches)):
        raise ValueError("sol.calibrate has got no batches, so no layer has statistics; the model is as it was")
    precision = config["precision"] if config.planning.precision.quantizes else "int8"
    if precision != config["precision"]:
        log.warn('the calibration takes effect once sol.config["precision"] is "int8" or "int4"')

    found: dict[Quantization, Calibration] = {}
    faults: list[str] = []
    _run(model, calls, precision, "ranges", lambda each: _gather(each, found, faults))
    _require_signals(found)
    before = {owner: owner.calibration for owner in found}
    try:
        for owner, own in found.items():
            owner.calibration = None if faults else own
        measurements: list[Measurement] = []
        _run(model, calls, precision, "errors", measurements.append)
        # It raises first if weights are not finite, since they are the likely cause of any faults.
        kept = _keep_bits(measurements, found, precision)
        if faults:
            raise NotFinite(f"layer {faults[0]} gets inputs that are NaN, infinite or too large to calibrate")
    except BaseException:
        for owner, old in before.items():
            owner.calibration = old
        raise
    finally:
        config.retire_quantized_plans()
    for owner in found:
        owner.reports.clear()
    _remember(getattr(model, "__self__", model), next(iter(found)))
    layers = counted(sum(len(own.statistics) for own in found.values()), "layer")
    more = f"; more bits go to {counted(len(kept), 'layer')}: {log.listed(kept, 3)}" if kept else ""
    log.info(f"calibrated {layers} on {counted(len(calls), 'batch', 'es')}{more}")


def _gather(measured: Measurement, found: dict[Quantization, Calibration], faults: list[str]) -> None:
    new = Statistics(*measured.figures)
    own = found.setdefault(measured.owner, Calibration())
    own.weights |= measured.beside
    if new.lowest and min(new.lowest) > max(new.highest):  # It has had no rows.
        return
    if not math.isfinite(sum(new.mean_square)):
        faults.append(measured.name)
    if (known := own.statistics.setdefault(measured.key, new)) is not new:
        known.add(new)


def _require_signals(found: dict[Quantization, Calibration]) -> None:
    """A later layer that has got only zeros stays uncalibrated."""
    if not found:
        raise ValueError(
            "sol.calibrate has found no layer to quantize; it takes a model from sol.optimize that runs compiled"
        )
    first = next((each for own in found.values() for each in own.statistics.values()), None)
    if first is None or not any(first.mean_square):
        cause = "its batches have no samples" if first is None else "the first layer gets only zeros"
        raise ValueError(f"sol.calibrate needs typical inputs, but {cause}; the model is as it was")
    for own in found.values():
        own.statistics = {key: each for key, each in own.statistics.items() if any(each.mean_square)}


def _keep_bits(measurements: list[Measurement], found: dict[Quantization, Calibration], precision: str) -> list[str]:
    layers = {
        (owner, key): layer
        for (owner, key), layer in layers_of(measurements).items()
        if owner in found and key in found[owner].statistics
    }
    limit = max(_OUTLYING * statistics.median([layer.error for layer in layers.values()] or [0]), _NEGLIGIBLE)
    worst = sorted(layers, key=lambda key: -layers[key].error)[: math.ceil(_MOST_KEPT * len(layers))]
    kept = [key for key in worst if layers[key].error > limit]
    for owner, key in kept:
        found[owner].keep_bits.add((precision, key))
    return [layers[key].name for key in kept]


def _remember(model: Any, quantization: Quantization) -> None:
    with contextlib.suppress(TypeError):
        weakref.finalize(model, _calibrated.pop, id(model), None)
        _calibrated[id(model)] = quantization


@contextlib.contextmanager
def _measuring(precision: str, purpose: str) -> Iterator[None]:
    before = {key: config[key] for key in ("precision", "wait", "autotuning")}
    torch = sys.modules.get("torch")
    try:
        config["precision"], config["wait"], config["autotuning"] = precision, True, False
        config.retire_quantized_plans()
        config.planning = config.planning._replace(precision=config.planning.precision._replace(purpose=purpose))
        with torch.no_grad() if torch else contextlib.nullcontext():
            yield
    finally:
        for key, value in before.items():
            config[key] = value


def _run(
    model: Callable[..., Any], calls: list[Any], precision: str, purpose: str, receiver: Callable[[Measurement], None]
) -> None:
    with _measuring(precision, purpose), receiving_from_all_threads(receiver):
        for batch in calls:
            if isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*(batch if isinstance(batch, (tuple, list)) else (batch,)))
