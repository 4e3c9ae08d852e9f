"""The ways to run a model, each with PyTorch's number of threads and in float32 unless it says otherwise."""

import functools
import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from models import Workload
from rounds import TUNING_SECONDS, Runner


def with_sol(workload: Workload, **settings: Any) -> Runner:
    import sol

    fast = sol.optimize(workload[0])
    own = {"strict": True, "autotuning": True, "freeze": False, "precision": "float32"} | settings
    sol.config["autotuning::budget"] = sol.config["autotuning::budget"] or TUNING_SECONDS

    def run() -> Any:
        for key, value in own.items():  # They are the process's, and SOL's other variants share that.
            if sol.config[key] != value:
                sol.config[key] = value
        return fast(*workload[1])

    vars(run)["model"] = fast
    return run


def with_torch_compile(workload: Workload, freezing: bool = False) -> Runner:
    from torch._inductor import config

    compiled = torch.compile(workload[0], dynamic=False, options={"freezing": freezing} if freezing else None)
    with config.patch(freezing=freezing):  # Dynamo reads it too, to keep the parameters in the graph.
        compiled(*workload[1])
    return lambda: compiled(*workload[1])


class OnnxFile:
    """Exported once for the two peers that read it, by another process while this one compiles the other peers."""

    def __init__(self, workload: Workload) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._path = str(Path(self._folder.name) / "model.onnx")
        self.inputs = [tensor.numpy() for tensor in workload[1]]
        self._exporter = multiprocessing.get_context("fork").Process(target=self._export, args=[workload])
        self._exporter.start()

    def _export(self, workload: Workload) -> None:
        torch.set_num_threads(1)  # The pool has lost its threads in the fork.
        torch.onnx.export(*workload, self._path, verbose=False)

    @property
    def path(self) -> str:
        self._exporter.join()
        if self._exporter.exitcode != 0:
            sys.exit("the export to ONNX failed")
        return self._path


def with_onnx_runtime(file: OnnxFile) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin during a call as usual, but not on into the next peer's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file.path, options, ["CPUExecutionProvider"])
    feed = {port.name: array for port, array in zip(session.get_inputs(), file.inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def with_openvino(file: OnnxFile) -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or importing it reports that to Intel.
    import openvino

    options = {
        "INFERENCE_PRECISION_HINT": "f32",  # It would choose bfloat16 where the processor has it.
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = (core := openvino.Core()).read_model(file.path)
    model.reshape({position: x.shape for position, x in enumerate(file.inputs)})  # Variable sizes would slow it.
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda: torch.from_numpy(request.infer(file.inputs, share_inputs=True, share_outputs=True)[0])


def eager(workload: Workload) -> Runner:
    return functools.partial(workload[0], *workload[1])
