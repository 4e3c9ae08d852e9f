"""What the adapters that write programs need to make one frozen plan of a model, for sol.deploy."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from sol import _native
from sol._core.config import Placement, config
from sol._core.exported import Exported, output_names
from sol._core.options import Options
from sol._core.request import Network
from sol._core.trees import Form
from sol._determinism import Determinism

from .arrays import Array, short_name
from .calibration import calibrated
from .examples import lively
from .refusals import Mismatch, StrictMismatch
from .runner import Mode, WatchedRun, watched_runs

Result = TypeVar("Result")


@contextlib.contextmanager
def deploying() -> Iterator[None]:
    try:
        yield
    except _native.Error as error:
        raise _native.Error(f"the model cannot be deployed: {error}") from None


def _tensor(name: str, array: Array) -> _native.DeployedTensor:
    return _native.DeployedTensor(name, short_name(array.dtype), list(array.shape), array.ctypes.data)


def exported_run(
    name: str, run: WatchedRun, inputs: list[tuple[str, Array]], origins: list[int], options: Options
) -> Exported:
    arrays = [np.require(x, requirements=["C", "A"]) for x in run.inputs]
    names = [port["name"] for port in json.loads(run.program.ports)["inputs"]]
    given = [_tensor(*each) for each in zip(names, arrays, strict=True)]
    program = calibrated(run.program, options.quantization, config.planning.precision)
    network = _native.FrozenModel.of_program(
        program, list(options.vdims), [_tensor(*each) for each in inputs], given, origins
    )
    size = sum(x.nbytes for x, origin in zip(arrays, origins, strict=True) if origin < 0)
    size += sum(each.array[0].nbytes for each in run.program.stored)
    flags = Mode().determinism & ~Determinism.Conv_TF32 if options.determinism is None else options.determinism
    return Exported(network, Network(run.program.framework, name, "", [], size, 0), int(flags), (run, arrays, program))


def on_lively(run: Callable[[list[Array]], Result], examples: list[Array]) -> Result:
    """Runs the model on nonzero inputs if it accepts them, and on the examples otherwise."""
    for integers in (True, False):
        try:
            return run([lively(x, integers) for x in examples])
        except (Mismatch, StrictMismatch):
            raise
        except Exception:
            continue
    return run(examples)


@contextlib.contextmanager
def rehearsal() -> Iterator[list[WatchedRun]]:
    """Runs the model on this machine's CPU, untuned and strict, which also verifies it. Yields the programs' runs."""
    before, planning = {key: config[key] for key in ("strict", "autotuning", "wait")}, config.planning
    runs: list[WatchedRun] = []
    token = watched_runs.set(runs)
    try:
        config["strict"], config["autotuning"], config["wait"] = True, False, True
        config.planning = config.planning._replace(placement=Placement())
        yield runs
    finally:
        watched_runs.reset(token)
        for key, value in before.items():
            config[key] = value
        config.planning = planning


def only_run(body: Callable[[], tuple[list[Array], Form]]) -> tuple[WatchedRun, list[tuple[str, int]]]:
    """The one program run that `body` makes, and each result's name and position among that run's results."""
    with rehearsal() as runs:
        results, form = body()
    if len(runs) != 1:
        raise _native.Error("it looks at values as it goes, and so is not one plan" if runs else "it computes nothing")
    positions = []
    for result in map(np.asarray, results):
        same = [i for i, x in enumerate(runs[0].results) if (x.dtype, x.shape) == (result.dtype, result.shape)]
        same = [i for i in same if np.shares_memory(runs[0].results[i], result)] or [
            i for i in same if runs[0].results[i].tobytes() == result.tobytes()
        ]
        if len(same) != 1:
            raise _native.Error("one of its results does not come from its plan")
        positions += same
    return runs[0], list(zip(output_names(form), positions, strict=True))


def with_outputs(exported: Exported, outputs: list[tuple[str, int]]) -> Exported:
    buffers = [buffer for _, buffer in exported.network.outputs]
    exported.network.outputs = [(name, buffers[position]) for name, position in outputs]
    return exported
