"""One model: ``python -m quantised.job NAME BATCH`` for its speed, or ``NAME errors``. Prints JSON."""

import functools
import json
import multiprocessing
import sys
import types
from typing import Any

import numpy as np
import torch

import peers
import sol
from rounds import Runner, in_turns

from . import figures
from .files import Files, calibration_of
from .subjects import SUBJECTS, Batch, Subject, one_by_one

TIMED_SECONDS = 4
JUDGED_SAMPLES = 24
# Two runtimes round one file differently, and so may be as far apart as each is from the float model.
MOST_DISAGREEMENT = 2


def error_of(result: Any, expected: Any) -> float:
    return float(np.linalg.norm(np.asarray(result) - np.asarray(expected)) / np.linalg.norm(expected))


def with_sol(subject: Subject, inputs: Batch, precision: str, calibrated: bool = False) -> Runner:
    runner = peers.with_sol((subject.model, inputs), precision=precision, freeze=True, autotuning=False)
    if calibrated:
        sol.config["precision"] = precision
        sol.calibrate(vars(runner)["model"], calibration_of(subject))
    return runner


def file_for(path: str, inputs: Batch) -> Any:
    return types.SimpleNamespace(path=path, inputs=[x.numpy() for x in inputs])


def file_to_time(name: str, files: Files, inputs: Batch) -> Any:
    """As ONNX Runtime's manual advises: dynamic quantization for text, and static for pictures."""
    if name != "minilm":
        return file_for(files.ort_dynamic() if files.subject.reads_text else files.ort_static(), inputs)
    from huggingface_hub import hf_hub_download

    published = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    return file_for(published, (*inputs, torch.zeros_like(inputs[0])))


def suits_openvino(file: Any) -> bool:
    """It crashes on some valid files, so another process tries first."""
    trial = multiprocessing.get_context("fork").Process(target=peers.with_openvino, args=[file])
    trial.start()
    trial.join()
    return trial.exitcode == 0


def speeds(name: str, subject: Subject, batch: int) -> dict[str, Any]:
    inputs = subject.samples(batch, 2)
    file = file_to_time(name, Files(name, subject), inputs)
    runners = {"openvino": peers.with_openvino(file)} if suits_openvino(file) else {}
    rivals = [*runners, "onnxruntime"]
    runners["onnxruntime"] = peers.with_onnx_runtime(file)
    runners["sol-file"] = functools.partial(sol.optimize(file.path), *file.inputs)
    theirs, floats = runners["onnxruntime"](), subject.model(*inputs)
    if not (error := error_of(runners["sol-file"](), theirs)) <= MOST_DISAGREEMENT * error_of(theirs, floats):
        sys.exit(f"SOL's result for the file is {error:.3g} from ONNX Runtime's")
    of_file = in_turns(runners, TIMED_SECONDS)

    runners = {"sol-calibrated": with_sol(subject, inputs, "int8", calibrated=True)}
    runners |= {"sol-int8": with_sol(subject, inputs, "int8"), "sol-float32": with_sol(subject, inputs, "float32")}
    for runner in runners.values():
        runner()
    own = in_turns(runners, TIMED_SECONDS)
    ratios = {
        figures.FILE_SPEED: of_file.speed("sol-file", rivals),
        figures.INT8_SPEED: own.ratio("sol-float32", "sol-int8"),
        figures.CALIBRATED_SPEED: own.ratio("sol-float32", "sol-calibrated"),
    }
    return {"ms": of_file.medians(1e3) | own.medians(1e3), "ratios": ratios}


def prepared_bytes(runner: Runner) -> int:
    return sum(network.prepacked_bytes for network in sol.explain(vars(runner)["model"]).networks)


def errors(name: str, subject: Subject) -> dict[str, Any]:
    files, inputs = Files(name, subject), subject.samples(JUDGED_SAMPLES, 3)
    # ONNX Runtime's dynamic scales are for a whole batch, and so are at their best with one sample.
    samples = one_by_one(inputs)
    expected, found, weights = subject.model(*inputs), {}, {}

    def judge(peer: str, make: Any, path: str) -> None:
        runner = make(file := file_for(path, tuple(x.clone() for x in samples[0])))
        results = []
        for sample in samples:
            for buffer, x in zip(file.inputs, sample, strict=True):
                buffer[...] = x
            results.append(runner().clone())
        found[peer] = error_of(torch.cat(results), expected)

    judge("ort-dynamic", peers.with_onnx_runtime, files.ort_dynamic())
    judge("ort-static", peers.with_onnx_runtime, files.ort_static())
    judge("nncf-static", peers.with_openvino, files.nncf_static())
    variants = [("sol-int8", "int8", False), ("sol-calibrated", "int8", True)]
    if has_nibbles := not any(isinstance(each, torch.nn.BatchNorm2d) for each in subject.model.modules()):
        judge("ort-int4", peers.with_onnx_runtime, files.ort_int4())
        judge("nncf-int4", peers.with_openvino, files.nncf_int4())
        variants.append(("sol-int4", "int4", False))
    for peer, precision, calibrated in variants:
        found[peer] = error_of((runner := with_sol(subject, inputs, precision, calibrated))(), expected)
        weights[peer] = prepared_bytes(runner)

    floats = sum(x.nbytes for x in subject.model.parameters())
    ratios = {
        figures.INT8_ERROR: found["sol-int8"] / found["ort-dynamic"],
        figures.CALIBRATED_ERROR: found["sol-calibrated"] / min(found["ort-static"], found["nncf-static"]),
        figures.INT8_WEIGHTS: weights["sol-int8"] / floats,
    }
    if has_nibbles:
        layers = sum(x.weight.nbytes for x in subject.model.modules() if isinstance(x, torch.nn.Linear))
        others = ratios[figures.INT8_WEIGHTS] * (floats - layers)
        ratios[figures.INT4_ERROR] = found["sol-int4"] / min(found["ort-int4"], found["nncf-int4"])
        ratios[figures.INT4_WEIGHTS] = (weights["sol-int4"] - others) / layers
    return {"percent": {peer: 100 * error for peer, error in found.items()}, "ratios": ratios}


if __name__ == "__main__":
    model, task = sys.argv[1].removeprefix(figures.PREFIX), sys.argv[2]
    sol.config["strict"] = True
    with torch.no_grad():
        loaded = SUBJECTS[model]()
        print(json.dumps(errors(model, loaded) if task == "errors" else speeds(model, loaded, int(task))))
